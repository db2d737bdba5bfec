/*
 * A stand-in for libibverbs.so.1, for what Soft-RoCE lacks. It aborts on misuse.
 *
 * VERBS_DOUBLE lists its devices, separated by spaces, each as NAME[,SETTING=NUMBER...]:
 *   odp          general ODP capabilities: 1 for ranges, 3 with the implicit MR
 *   rc, ud       ODP operations of each transport, as in ibv_odp_transport_cap_bits
 *   prefetch     1: it has ibv_advise_mr
 *   dmabuf       1: it registers dma-bufs, for which any mappable file serves
 *   max_mr_size, max_mr
 *   fail         the errno of every registration
 *   denied       1: it cannot be opened
 *   down         1: its port is down
 *   infiniband   1: it has a LID, and refuses global routes
 *
 * Transfers run within one process. A pinned region reaches the pages that it was registered on, and
 * an on-demand one whatever is mapped now. verbs_double_pause() keeps requests in flight.
 */
#include <infiniband/verbs.h>
#include <stdbool.h>

#undef ibv_query_port
#undef ibv_reg_mr

#define MAX_OBJECTS 1024

struct device {
	struct ibv_device ibv;
	unsigned long odp, rc, ud, prefetch, dmabuf, max_mr_size, max_mr, fail, denied, down, infiniband;
	unsigned long live_mrs;
};

struct pd {
	struct ibv_pd ibv;
	int users;
};

struct mr {
	struct ibv_mr ibv;
	uint64_t iova;
	unsigned int access;
	char *mapping; /* of a dma-buf from its start, or a copy of read-only pages */
	size_t offset;
};

#define COUNTERS(X) \
	X(registrations) X(live_mrs) X(live_pds) X(relaxed_mrs) X(odp_mrs) X(implicit_mrs) X(dmabuf_mrs) \
	X(capability_queries) X(prefetches) X(prefetched_bytes) X(write_prefetches) X(waited_prefetches) \
	X(in_flight)

#define FIELD(name) unsigned long name;
extern struct counters { COUNTERS(FIELD) } counters;

extern pthread_mutex_t big_lock;

static inline void unlock(pthread_mutex_t **held)
{
	pthread_mutex_unlock(*held);
}

/* Holds the one lock until the end of the block. */
#define LOCKED \
	pthread_mutex_t *held __attribute__((cleanup(unlock))) = &big_lock; \
	pthread_mutex_lock(held)

#define REQUIRE(condition) ((condition) ? (void)0 : misuse(__func__, #condition))
_Noreturn void misuse(const char *function, const char *condition);

static inline struct device *device_of(struct ibv_context *context)
{
	return (struct device *)context->device;
}

/* The region of this PD that has the key, covers the range and grants the rights, or NULL. */
struct mr *find_mr(struct ibv_pd *pd, uint32_t key, bool remote, uint64_t addr, size_t len,
		   unsigned int access);

/* These need the lock. The first returns an errno, and the last whether every page was there. */
int get_pages(struct mr *mr);
void put_pages(struct mr *mr);
enum direction { TO_WIRE, FROM_WIRE };
bool move_bytes(const struct mr *mr, uint64_t addr, size_t len, enum direction direction);

int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags,
	      struct ibv_sge *list, uint32_t count);
extern const struct ibv_context_ops queue_ops;

/* A plain verbs program's view of one device: a PD, and a queue pair that is connected to itself. */
#ifndef RIG_H
#define RIG_H

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define LEN (64 * KIB)
#define LOCAL IBV_ACCESS_LOCAL_WRITE
#define REMOTE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
_Noreturn void fail(const char *file, int line, const char *condition);

struct rig {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp; /* made at the first write, and again after one that failed */
};

struct ibv_context *open_first_device(void);
struct rig rig_open(void);
void rig_close(struct rig *rig);
void rig_disconnect(struct rig *rig);

char *map(size_t len);
/* Puts fresh pages at an address, by a system call that no hook in libc sees. */
void remap(void *addr, size_t len);

/* Writes fresh bytes from the start of `source` to a peer's address. Says whether that completed. */
bool write_through(struct rig *rig, const struct ibv_mr *source, uint64_t to, uint32_t rkey, size_t len);
/* The same into all of `target`, which must then hold those bytes. */
void prove(struct rig *rig, const struct ibv_mr *source, const struct ibv_mr *target);

struct test {
	const char *name;
	void (*run)(void);
};
extern const struct test cache_tests[], verbs_tests[], process_tests[], dmabuf_tests[];

#endif

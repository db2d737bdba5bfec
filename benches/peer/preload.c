/* ibv_reg_mr and ibv_dereg_mr in a program under `pinfold run`, on the first RDMA device. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/ptrace.h>

#include "peer.h"

#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

struct pair {
	struct ibv_pd *pd;
	struct request *buffer;
};

static struct ibv_context *open_device(void)
{
	int count;
	struct ibv_device **devices = ibv_get_device_list(&count);
	struct ibv_context *context;

	MUST(devices && count > 0 && (context = ibv_open_device(devices[0])));
	return context;
}

static void *open_pair(const char *remote_keys)
{
	static struct pair pair;

	MUST(setenv("PINFOLD_REMOTE_KEYS", remote_keys, 1) == 0);
	MUST(pair.pd = ibv_alloc_pd(open_device()));
	pair.buffer = lay_out(1, 64 * KIB);
	return &pair;
}

/* The header's macro calls this function for UCX and libfabric, whose rights are no constant. */
static void run_pairs(void *arg, size_t count)
{
	struct ibv_pd *pd = ((struct pair *)arg)->pd;
	const struct request *at = ((struct pair *)arg)->buffer;

	while (count--) {
		struct ibv_mr *mr = ibv_reg_mr_iova2(pd, at->addr, at->len, (uintptr_t)at->addr, RIGHTS);

		MUST(mr);
		__asm__ volatile("" : : "r"(mr->lkey));
		ibv_dereg_mr(mr);
	}
}

static double time_pairs(void *pair)
{
	double start = now_ns();

	run_pairs(pair, 4);
	return (now_ns() - start) / 4;
}

/* The preload passes through a PD that it did not see being made. */
static void time_beside_plain_verbs(const char *work, size_t len)
{
	void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);
	__typeof__(ibv_alloc_pd) *alloc_unseen = dlsym(verbs, "ibv_alloc_pd");
	struct ibv_context *context = open_device();
	struct request *buffer = lay_out(1, len);
	struct pair served = { ibv_alloc_pd(context), buffer }, plain = { NULL, buffer };
	struct contender contenders[] = { { .run = time_pairs, .arg = &served },
					  { .run = time_pairs, .arg = &plain } };

	MUST(alloc_unseen && served.pd && (plain.pd = alloc_unseen(context)));
	run_pairs(&served, 2);
	race(contenders, COUNT(contenders), 21);
	row(work, "µs", contenders[0].median / 1000, "plain verbs", contenders[1].median / 1000, ANY_COST, 0);
}

void weigh_preload(void)
{
	const struct traced cached = { open_pair, run_pairs, "cached" }, revoked = { open_pair, run_pairs, "revoked" };
	double ucx = stops_per_lap(traced_hit(NULL), PTRACE_SINGLESTEP);

	row("`pinfold run`, cached keys, counted", "instructions", stops_per_lap(cached, PTRACE_SINGLESTEP),
	    "UCX's hit", ucx, AT_MOST, 1);
	/* A traced system call stops twice. */
	printf("| `pinfold run`, system calls | cached keys: %.0f | revoked keys: %.0f | | | |\n",
	       stops_per_lap(cached, PTRACE_SYSCALL) / 2, stops_per_lap(revoked, PTRACE_SYSCALL) / 2);
	time_beside_plain_verbs("`pinfold run`, revoked keys, 64 KiB, emulated", 64 * KIB);
	time_beside_plain_verbs("`pinfold run`, revoked keys, 1 MiB, emulated", MIB);
	time_beside_plain_verbs("`pinfold run`, revoked keys, 16 MiB, emulated", 16 * MIB);
}

/* The corners of verbs. What these print must be the same with the preload as without. */
#include <dlfcn.h>
#include <string.h>
#include <sys/mman.h>

#include "rig.h"

#define SHOW(status) (errno = 0, show(#status, (status)))

static int show(const char *call, int status)
{
	printf("%s: %d, errno %d\n", call, status, status ? errno : 0);
	return status;
}

static int fails(struct ibv_mr *mr)
{
	return !mr || ibv_dereg_mr(mr);
}

static void errors(void)
{
	struct rig rig = rig_open();
	char *memory = map(3 * LEN), *read_only = memory + LEN, *hole = memory + 2 * LEN;
	struct ibv_mr *mr;

	/* So that a hit could hide each error. */
	CHECK(!fails(ibv_reg_mr(rig.pd, memory, 3 * LEN, REMOTE)));
	SHOW(fails(ibv_reg_mr(rig.pd, memory, LEN, IBV_ACCESS_REMOTE_WRITE)));
	SHOW(fails(ibv_reg_mr(rig.pd, memory, LEN, IBV_ACCESS_REMOTE_ATOMIC)));
	SHOW(fails(ibv_reg_mr(rig.pd, memory, LEN, 1 << 15)));
	SHOW(fails(ibv_reg_mr(rig.pd, memory, LEN, LOCAL | IBV_ACCESS_HUGETLB)));
	SHOW(fails(ibv_reg_mr(rig.pd, memory, 0, LOCAL)));
	SHOW(fails(ibv_reg_mr(rig.pd, memory, SIZE_MAX, LOCAL)));
	SHOW(fails(ibv_reg_mr(rig.pd, NULL, LEN, LOCAL)));
	SHOW(fails(ibv_reg_dmabuf_mr(rig.pd, 0, LEN, 0, -1, LOCAL)));
	remap(read_only, LEN);
	CHECK(!mprotect(read_only, LEN, PROT_READ) && !munmap(hole, LEN));
	SHOW(fails(ibv_reg_mr(rig.pd, hole, LEN, LOCAL)));
	SHOW(fails(ibv_reg_mr(rig.pd, read_only, LEN, LOCAL)));
	SHOW(fails(ibv_reg_mr(rig.pd, read_only, LEN, IBV_ACCESS_REMOTE_READ)));

	CHECK(mr = ibv_reg_mr(rig.pd, memory, LEN, REMOTE));
	CHECK(SHOW(ibv_dealloc_pd(rig.pd)) == EBUSY);
	prove(&rig, mr, mr);
	CHECK(!ibv_dereg_mr(mr));
	/* Now only its queue pair is in the way. */
	CHECK(SHOW(ibv_dealloc_pd(rig.pd)) == EBUSY);
	CHECK(!fails(ibv_reg_mr(rig.pd, memory, LEN, LOCAL)));
	rig_close(&rig);
}

static void other_iova(void)
{
	/* Not linked, since the double of libibverbs lacks it. */
	__typeof__(ibv_reg_mr_iova) *reg_mr_iova = dlsym(RTLD_DEFAULT, "ibv_reg_mr_iova");
	struct rig rig = rig_open();
	char *to = map(LEN);
	struct ibv_mr *source = ibv_reg_mr(rig.pd, map(LEN), LEN, LOCAL), *target;

	CHECK(source && !fails(ibv_reg_mr(rig.pd, to, LEN, REMOTE)));
	CHECK(target = reg_mr_iova(rig.pd, to, LEN, MIB, REMOTE));
	CHECK(write_through(&rig, source, MIB, target->rkey, LEN) && !memcmp(source->addr, to, LEN));
	CHECK(!fails(source) && !fails(target));
	rig_close(&rig);
}

static void reregister_with(__typeof__(ibv_rereg_mr) *rereg)
{
	struct rig rig = rig_open();
	char *first = map(LEN), *second = map(LEN);
	struct ibv_mr *source = ibv_reg_mr(rig.pd, map(LEN), LEN, LOCAL);
	struct ibv_mr *target = ibv_reg_mr(rig.pd, first, LEN, REMOTE);
	struct ibv_mr *twin = ibv_reg_mr(rig.pd, first, LEN, REMOTE);

	CHECK(SHOW(rereg(target, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, NULL, 0, 0)));
	prove(&rig, source, target);
	if (!SHOW(rereg(target, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, second, LEN / 2, 0))) {
		CHECK(target->addr == second && target->length == LEN / 2);
		prove(&rig, source, target);
	}
	if (!SHOW(rereg(target, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, LOCAL)))
		CHECK(!write_through(&rig, source, (uintptr_t)target->addr, target->rkey, 8));
	prove(&rig, source, twin);
	CHECK(!fails(source) && !fails(target) && !fails(twin));
	rig_close(&rig);
}

static void reregister(void)
{
	reregister_with(ibv_rereg_mr);
}

/* The device is closed over a PD, an MR and an idle region, and the program goes on. */
static void close_early(void)
{
	char *from = map(LEN), *to = map(LEN);

	for (int lap = 0; lap < 2; lap++) {
		struct rig rig = rig_open();
		struct ibv_mr *source = ibv_reg_mr(rig.pd, from, LEN, LOCAL);

		prove(&rig, source, ibv_reg_mr(rig.pd, to, LEN, REMOTE));
		CHECK(!fails(source) && !ibv_close_device(rig.context));
		remap(from, LEN);
		remap(to, LEN);
	}
}

#define TAKE(name) ((__typeof__(name) *)take(#name))

static void *take(const char *name)
{
	void *function = dlvsym(dlopen("libibverbs.so.1", RTLD_NOW), name, "IBVERBS_1.1");

	CHECK(function);
	return function;
}

/* Each call is made by name or through dlvsym, in every combination. */
static void through_dlvsym(void)
{
	char *from = map(LEN), *to = map(LEN);

	for (int ways = 0; ways < 16; ways++) {
#define EITHER(bit, name) (ways & (bit) ? TAKE(name) : (name))
		struct rig rig = { .context = open_first_device() };
		struct ibv_mr *source, *target;

		CHECK(rig.pd = EITHER(1, ibv_alloc_pd)(rig.context));
		source = EITHER(2, ibv_reg_mr)(rig.pd, from, LEN, LOCAL);
		target = EITHER(2, ibv_reg_mr)(rig.pd, to, 64, REMOTE);
		prove(&rig, source, target);
		CHECK(!EITHER(4, ibv_dereg_mr)(source) && !EITHER(4, ibv_dereg_mr)(target));
		rig_disconnect(&rig);
		CHECK(!EITHER(8, ibv_dealloc_pd)(rig.pd) && !TAKE(ibv_close_device)(rig.context));
	}
	reregister_with(TAKE(ibv_rereg_mr));
}

const struct test verbs_tests[] = {
	{ "errors", errors }, { "other-iova", other_iova }, { "reregister", reregister },
	{ "close-early", close_early }, { "dlvsym", through_dlvsym }, {},
};

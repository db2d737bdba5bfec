/* What the cache does for a program, and must not cost it. */
#include <string.h>
#include <sys/resource.h>

#include "rig.h"

static void rounds(int flags, int remap_every)
{
	struct rig rig = rig_open();
	char *from = map(LEN), *to = map(LEN);

	for (int round = 1; round <= 12; round++) {
		struct ibv_mr *source, *target;

		if (remap_every && round % remap_every == 0)
			remap(to, LEN);
		/* The header's macro picks a different function for each of these. */
		source = ibv_reg_mr(rig.pd, from, LEN, LOCAL);
		target = ibv_reg_mr(rig.pd, to + 8, LEN - 8, flags);
		prove(&rig, source, target);
		CHECK(target->context == rig.context && target->pd == rig.pd);
		CHECK(target->addr == to + 8 && target->length == LEN - 8);
		CHECK(!ibv_dereg_mr(source) && !ibv_dereg_mr(target));
	}
	rig_close(&rig);
}

static void reuse(void)
{
	rounds(REMOTE, 0);
}

static void relaxed(void)
{
	rounds(REMOTE | IBV_ACCESS_RELAXED_ORDERING, 0);
}

static void remapped(void)
{
	rounds(REMOTE, 4);
}

/* Prints what a peer can do with the key of 64 bytes. */
static void reach(void)
{
	struct rig rig = rig_open();
	struct ibv_mr *source = ibv_reg_mr(rig.pd, map(LEN), LEN, LOCAL), *target;
	char *to = map(LEN) + 64;
	uint32_t rkey;

	CHECK(!ibv_dereg_mr(ibv_reg_mr(rig.pd, to - 64, LEN, REMOTE)));
	prove(&rig, source, target = ibv_reg_mr(rig.pd, to, 64, REMOTE));
	rkey = target->rkey;
	printf("past the end: %d\n", write_through(&rig, source, (uintptr_t)to + 64, rkey, 8));
	CHECK(!ibv_dereg_mr(target));
	printf("afterwards: %d\n", write_through(&rig, source, (uintptr_t)to, rkey, 8));
	CHECK(target = ibv_reg_mr(rig.pd, to, 64, LOCAL));
	printf("with no right: %d\n", write_through(&rig, source, (uintptr_t)to, target->rkey, 8));
	CHECK(!ibv_dereg_mr(source) && !ibv_dereg_mr(target));
	rig_close(&rig);
}

/* More PDs than a domain has NICs, twice over. */
static void many_pds(void)
{
	struct ibv_context *context = open_first_device();
	char *from = map(64), *to = map(64);
	struct rig rigs[66];

	for (int lap = 0; lap < 2; lap++) {
		for (struct rig *rig = rigs; rig < rigs + 66; rig++) {
			struct ibv_mr *source, *target;

			*rig = (struct rig){ .context = context, .pd = ibv_alloc_pd(context) };
			CHECK(rig->pd && (source = ibv_reg_mr(rig->pd, from, 64, LOCAL)));
			if ((rig - rigs) % 13 == 0) {
				prove(rig, source, target = ibv_reg_mr(rig->pd, to, 64, REMOTE));
				CHECK(!ibv_dereg_mr(target));
				rig_disconnect(rig);
			}
			CHECK(!ibv_dereg_mr(source));
		}
		for (struct rig *rig = rigs; rig < rigs + 66; rig++)
			CHECK(!ibv_dealloc_pd(rig->pd));
	}
	CHECK(!ibv_close_device(context));
}

/* With 3 MiB idle in as many regions, one that the cache cannot express needs 6 MiB. */
static void make_room(int flags)
{
	struct rig rig = rig_open();
	struct ibv_mr *mr;

	for (int i = 0; i < 3; i++) {
		CHECK(mr = ibv_reg_mr(rig.pd, map(2 * MIB), MIB, LOCAL));
		CHECK(!ibv_dereg_mr(mr));
	}
	CHECK(mr = ibv_reg_mr(rig.pd, map(6 * MIB), 6 * MIB, LOCAL | flags));
	CHECK(!ibv_dereg_mr(mr));
	rig_close(&rig);
}

static void room_in_memlock(void)
{
	struct rlimit limit;

	CHECK(!getrlimit(RLIMIT_MEMLOCK, &limit) && limit.rlim_cur == 8 * MIB);
	make_room(IBV_ACCESS_MW_BIND);
}

/* For a device of three MRs. */
static void room_in_keys(void)
{
	make_room(IBV_ACCESS_ON_DEMAND);
}

const struct test cache_tests[] = {
	{ "reuse", reuse }, { "relaxed", relaxed }, { "remapped", remapped }, { "reach", reach },
	{ "many-pds", many_pds }, { "room-in-memlock", room_in_memlock }, { "room-in-keys", room_in_keys }, {},
};

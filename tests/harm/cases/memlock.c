/* RLIMIT_MEMLOCK is shared: with the program's own registrations, other domains and other ranks. */
#include <infiniband/verbs.h>

#include "case.h"

#define LIMIT (8 * MIB)
#define PIECE (256 * KIB)

/* An io_uring charges the limit of the user, so root's cases each take a user of their own. */
static void limit(void)
{
	limit_locked_memory(LIMIT);
	if (getuid())
		skip("it needs a user whose limit no other process draws on");
	OK(setresuid(1000000 + getpid(), 0, 0));
}

static void stream(struct device *device)
{
	char *pool = map(NULL, LIMIT);

	for (size_t at = 0; at < LIMIT; at += PIECE)
		transfer_hits(device, pool + at, PIECE);
}

CASE(one_acquire_gets_nearly_the_whole_limit, "uffd module none")
{
	struct device *devices[3];

	limit();
	for (size_t i = 0; i < COUNT(devices); i++)
		devices[i] = open_device(NULL);
	for (size_t i = 0; i < COUNT(devices); i++)
		stream(devices[i]);
	transfer_hits(devices[0], map(NULL, LIMIT - MIB), LIMIT - MIB);
}

static void register_without_pinfold(struct device *device, size_t len)
{
	struct iovec buffer = { map(NULL, len), len };
	struct io_uring ring;

	if (device->pair) {
		CHECK(ibv_reg_mr(device->pair->pd, buffer.iov_base, len, IBV_ACCESS_LOCAL_WRITE));
	} else {
		OK(io_uring_queue_init(2, &ring, 0));
		OK(io_uring_register_buffers(&ring, &buffer, 1));
	}
}

static void leave_the_program_its_part(int domains)
{
	struct device *devices[domains];

	limit();
	for (int i = 0; i < domains; i++)
		devices[i] = open_device(NULL);
	for (int i = 0; i < domains; i++)
		stream(devices[i]);
	register_without_pinfold(devices[0], LIMIT / 2 - MIB);
}

CASE(a_domain_leaves_half_of_the_limit, "uffd module none")
{
	leave_the_program_its_part(1);
}

CASE(several_domains_leave_half_of_the_limit, "uffd module none")
{
	leave_the_program_its_part(3);
}

/* Each rank streams in turn, and then stays. */
static void stream_on_four_ranks(void)
{
	if (!linux_at_least(6, 4))
		skip("this kernel's io_uring unpins late, with no cache too");
	limit();
	for (int rank = 0; rank < 4; rank++) {
		if (start_a_rank()) {
			stream(open_ring(NULL));
			stay();
		}
	}
}

CASE(ranks_of_one_user_share_the_limit, "uffd module none")
{
	stream_on_four_ranks();
}

CASE(ranks_that_a_launcher_counts_share_the_limit, "uffd module none")
{
	setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "4", 1);
	stream_on_four_ranks();
}

/* A persistent request on the header of each buffer that was once sent whole. */
CASE(small_leases_stay_on_buffers_that_were_sent_whole, "uffd module none")
{
	pinfold_lease leases[16];
	struct device *device;

	limit();
	device = open_device(NULL);
	for (size_t i = 0; i < COUNT(leases); i++) {
		char *buffer = map(NULL, MIB);

		transfer_hits(device, buffer, MIB);
		OK(pinfold_acquire(device->domain, 0, buffer, PAGE, PINFOLD_LOCAL_WRITE, &leases[i]));
	}
	transfer_hits(device, map(NULL, LIMIT / 2 - MIB), LIMIT / 2 - MIB);
}

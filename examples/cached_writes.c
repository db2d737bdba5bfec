/*
 * Writes a buffer to a file a hundred times, with an io_uring as the NIC, and registers it once.
 *
 *   cc cached_writes.c $(pkg-config --cflags --libs pinfold liburing)
 */
#include <inttypes.h>
#include <liburing.h>
#include <pinfold.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LEN (64 << 10)

static void die(const char *why)
{
	fprintf(stderr, "%s\n", why);
	exit(1);
}

static void check(int result)
{
	if (result < 0)
		die(pinfold_last_error());
}

int main(void)
{
	char *buffer = malloc(LEN), *written = malloc(LEN);
	FILE *file = tmpfile();
	struct io_uring ring;
	pinfold_domain *domain;
	uint64_t hits, misses;
	uint32_t nic;

	if (!buffer || !written || !file || io_uring_queue_init(8, &ring, 0))
		die("cannot get memory, a file and an io_uring");
	check(pinfold_domain_open(NULL, &domain));
	check(pinfold_domain_add_io_uring(domain, ring.ring_fd, 64, &nic));

	for (int round = 1; round <= 100; round++) {
		struct pinfold_lease lease;
		struct io_uring_cqe *done;

		memset(buffer, round, LEN);
		check(pinfold_acquire(domain, nic, buffer, LEN, 0, &lease));
		io_uring_prep_write_fixed(io_uring_get_sqe(&ring), fileno(file), buffer, LEN, 0, lease.keys.lkey);
		if (io_uring_submit(&ring) != 1 || io_uring_wait_cqe(&ring, &done) || done->res != LEN)
			die("the write failed");
		io_uring_cqe_seen(&ring, done);
		pinfold_release(&lease);

		if (pread(fileno(file), written, LEN, 0) != LEN || memcmp(written, buffer, LEN))
			die("the file holds other bytes");
	}
	check(pinfold_stat(domain, "hits", &hits));
	check(pinfold_stat(domain, "misses", &misses));
	printf("%" PRIu64 " hits, %" PRIu64 " misses\n", hits, misses);
	check(pinfold_domain_close(domain));
	return 0;
}

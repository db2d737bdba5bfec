#include <sys/syscall.h>

#include "ring.h"

static void *map_part(int fd, off_t part)
{
	void *memory = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, part);

	CHECK(memory != MAP_FAILED);
	return memory;
}

void ring_add(struct ring *ring, pinfold_domain *domain)
{
	memset(ring, 0, sizeof(*ring));
	ring->fd = syscall(SYS_io_uring_setup, 1, &ring->layout);
	CHECK(ring->fd >= 0);
	ring->queues = map_part(ring->fd, IORING_OFF_SQ_RING);
	ring->request = map_part(ring->fd, IORING_OFF_SQES);
	OK(pipe(ring->pipe));
	OK(pinfold_domain_add_io_uring(domain, ring->fd, 64, &ring->nic));
}

/* The eight bytes that the device sees at addr. */
uint64_t ring_read(struct ring *ring, const struct pinfold_lease *lease, const void *addr)
{
	const struct io_cqring_offsets *done = &ring->layout.cq_off;
	uint32_t *tail = (void *)(ring->queues + ring->layout.sq_off.tail);
	uint32_t *head = (void *)(ring->queues + done->head);
	struct io_uring_cqe *results = (void *)(ring->queues + done->cqes);
	uint64_t seen;

	*ring->request = (struct io_uring_sqe){
		.opcode = IORING_OP_WRITE_FIXED,
		.fd = ring->pipe[1],
		.addr = (uintptr_t)addr,
		.len = sizeof(seen),
		.buf_index = lease->keys.lkey,
	};
	__atomic_add_fetch(tail, 1, __ATOMIC_RELEASE);
	CHECK(syscall(SYS_io_uring_enter, ring->fd, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1);
	CHECK(results[*head % ring->layout.cq_entries].res == sizeof(seen));
	__atomic_add_fetch(head, 1, __ATOMIC_RELEASE);
	CHECK(read(ring->pipe[0], &seen, sizeof(seen)) == sizeof(seen));
	return seen;
}

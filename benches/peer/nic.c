/* A NIC that counts, and can also pin as an io_uring's fixed buffers. */
#include <liburing.h>

#include "peer.h"

/* A cookie is a length in whole pages, with a buffer's index in its low bits. */
#define INDEX_BITS 12
#define BUFFERS (1u << INDEX_BITS)

static struct io_uring ring;
static unsigned int free_buffers[BUFFERS], free_count;

void nic_start_pinning(struct nic *nic)
{
	nic->pins = true;
	if (ring.ring_fd)
		return;
	MUST(io_uring_queue_init(4, &ring, 0) == 0);
	MUST(io_uring_register_buffers_sparse(&ring, BUFFERS) == 0);
	for (; free_count < BUFFERS; free_count++)
		free_buffers[free_count] = free_count;
}

static void set_buffer(unsigned int index, void *addr, size_t len)
{
	struct iovec buffer = { addr, len };
	bool pinned_within_memlock_limit =
		io_uring_register_buffers_update_tag(&ring, index, &buffer, NULL, 1) == 1;

	MUST(pinned_within_memlock_limit);
}

uint64_t nic_register(struct nic *nic, void *addr, size_t len)
{
	unsigned int index = 0;

	if (nic->pins) {
		MUST(free_count > 0);
		index = free_buffers[--free_count];
		set_buffer(index, addr, len);
	}
	nic->registrations++;
	nic->bytes += len;
	/* pinfold's own thread may deregister meanwhile. */
	uint64_t pinned = __atomic_add_fetch(&nic->pinned, len, __ATOMIC_RELAXED);

	if (pinned > nic->peak)
		nic->peak = pinned;
	return len | index;
}

void nic_deregister(struct nic *nic, uint64_t cookie)
{
	unsigned int index = cookie % BUFFERS;

	if (nic->pins) {
		set_buffer(index, NULL, 0);
		free_buffers[free_count++] = index;
	}
	__atomic_sub_fetch(&nic->pinned, cookie - index, __ATOMIC_RELAXED);
}

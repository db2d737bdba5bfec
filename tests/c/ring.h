/* An io_uring as a NIC: what it reads through a key is what was pinned. */
#pragma once

#include <linux/io_uring.h>

#include "check.h"

struct ring {
	struct io_uring_params layout;
	struct io_uring_sqe *request;
	char *queues;
	int fd, pipe[2];
	uint32_t nic;
};

void ring_add(struct ring *ring, pinfold_domain *domain);
uint64_t ring_read(struct ring *ring, const struct pinfold_lease *lease, const void *addr);

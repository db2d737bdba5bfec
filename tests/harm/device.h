/* A domain whose NIC 0 pins memory and moves bytes: an io_uring, or an RDMA device. */
#pragma once

#include <liburing.h>

#include "rig.h"

#define WRONG_BYTES 1

struct device {
	pinfold_domain *domain;
	pthread_mutex_t lock;
	uint64_t stamp;
	/* An io_uring moves words through a file. */
	struct io_uring ring;
	int file;
	/* An RDMA device moves them through `word`, over a queue pair that is its own peer. */
	struct ibv_qp *pair;
	struct ibv_mr *word;
};

struct device *open_ring(const char *settings);
/* Soft-RoCE in the guest, else an io_uring. */
struct device *open_device(const char *settings);
void close_device(struct device *device);

/* The word that the device sees at `addr`. */
uint64_t device_read(struct device *device, const pinfold_lease *lease, const void *addr);
/*
 * Leases a range, and moves a word at each end of it, both ways if `access` allows. Gives 0,
 * WRONG_BYTES or the acquire's error.
 */
int transfer(struct device *device, char *addr, size_t len, uint32_t access);
/* A transfer that must work. It says whether it needed no registration. */
bool transfer_hits(struct device *device, char *addr, size_t len);

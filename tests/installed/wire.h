/* An application's own queue pair, on Soft-RoCE. It knows nothing of pinfold. */
#pragma once

#include <infiniband/verbs.h>

struct wire *wire_open(struct ibv_pd *pd);
uint32_t wire_number(const struct wire *wire);
/* To a queue pair on the same device. */
void wire_connect(struct wire *wire, uint32_t number);
void wire_close(struct wire *wire);

/* Posts a receive, then a send, and waits for both. */
void wire_exchange(struct wire *wire, const void *out, uint32_t out_key, void *in, uint32_t in_key, size_t len);
/* Reads bytes as a peer would, through a remote key. The wire is connected to itself. */
void wire_read(struct wire *wire, const void *addr, uint32_t rkey, void *seen, size_t len);

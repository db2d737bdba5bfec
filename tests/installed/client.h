/* A small communication library built on pinfold. Valid as C and as C++. */
#pragma once

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "check.h"

#ifdef __cplusplus
extern "C" {
#endif

#define LEN ((size_t)64 << 10)

/* `nic` is an RDMA device, or "io_uring". It fails unless the domain gets this watch. */
struct client *client_open(const char *nic, const char *watch);
/* Puts new bytes in the buffer, and fails unless the NIC sees them. Says whether the lease was a hit. */
int client_send(struct client *client, char *buffer);
/* How many times its log callback has been told of a refused call. */
int client_complaints(const struct client *client);
void client_make_a_mistake(struct client *client);
void client_close(struct client *client);

#ifdef __cplusplus
}
#endif

/* A mapping that does not merge with its neighbours. */
static inline char *map_buffer(void)
{
	char *guarded = (char *)mmap(NULL, 3 * LEN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	TRUE(guarded != MAP_FAILED);
	OK(mprotect(guarded + LEN, LEN, PROT_READ | PROT_WRITE));
	return (char *)memset(guarded + LEN, 1, LEN);
}

/* Puts other pages behind the same addresses. */
static inline void remap(char *buffer)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;

	OK(munmap(buffer, LEN));
	TRUE(mmap(buffer, LEN, PROT_READ | PROT_WRITE, flags, -1, 0) == buffer);
	memset(buffer, 1, LEN);
}

/* Assertions for the C tests. */
#pragma once

#include <errno.h>
#include <pinfold.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(condition)                                                                  \
	do {                                                                              \
		if (!(condition)) {                                                       \
			fprintf(stderr, "%s:%d: %s (last error: %s)\n", __FILE__, __LINE__, \
				#condition, pinfold_last_error());                        \
			_exit(1);                                                         \
		}                                                                         \
	} while (0)

#define OK(call) CHECK((call) == 0)

/* The call fails with this errno, and its message has these words. */
#define REFUSED(call, code, words) CHECK((call) == -(code) && strstr(pinfold_last_error(), words))

#define PAGE ((size_t)sysconf(_SC_PAGESIZE))

static inline char *map(void *where, size_t len)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | (where ? MAP_FIXED : 0);
	char *memory = mmap(where, len, PROT_READ | PROT_WRITE, flags, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

static inline uint64_t counter(pinfold_domain *domain, const char *name)
{
	uint64_t value;

	OK(pinfold_stat(domain, name, &value));
	return value;
}

static inline uint32_t watch_of(pinfold_domain *domain)
{
	uint32_t watch;

	OK(pinfold_domain_watch(domain, &watch, NULL, 0));
	return watch;
}

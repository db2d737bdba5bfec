#pragma once

#include <time.h>

#include "device.h"

static inline double nanoseconds_of(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

static inline double nanoseconds(void)
{
	return nanoseconds_of(CLOCK_MONOTONIC);
}

/* Runs `body` in a child, so that each measurement starts from a fresh process. */
#define IN_A_CHILD(body)               \
	do {                           \
		pid_t child_ = fork(); \
		if (!child_) {         \
			body;          \
			_exit(0);      \
		}                      \
		OK(wait_for(child_));  \
	} while (0)

/* Caches every other page of a new mapping as an idle region. */
char *add_regions(pinfold_domain *domain, long count);
/* Leases one page this many times. */
pinfold_lease *hold(pinfold_domain *domain, long count);
void release_all(pinfold_lease *leases, long count);

/* Each prints a table, and gives how many of its figures are past their bound. */
int measure_calls(void);
int measure_bulk(void);
int measure_uncached(void);
int measure_host(void);

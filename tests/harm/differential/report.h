/* What one run of a random program leaves, in memory that it shares with the runner. */
#pragma once

#include "../device.h"

#define PHASES 4
#define MOST_THREADS 4
#define MOST_STEPS 2000

struct outcome {
	char action[24];
	/* 0, or what the step's call gave. No address enters it. */
	int result;
};

struct report {
	struct outcome outcomes[PHASES][MOST_THREADS][MOST_STEPS];
	/* The most that were seen. */
	atomic_long mappings, idle_bytes, idle_bytes_after_fork, misses_in_a_row;
	/* Totals. System calls are those of `counted_acquires` acquires and their releases. */
	atomic_long registrations, hits, buffers_sent, system_calls, counted_acquires;
	long max_bytes;
};

/* `steps` is for each thread in each phase. */
void run_program(uint64_t seed, int steps, struct report *report);

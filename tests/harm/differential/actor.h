/* One thread of a random program. Its choices depend on its seed alone. */
#pragma once

#include "report.h"

enum memory { UNUSED, HEAP, ANONYMOUS, SHARED, FILE_SHARED, FILE_PRIVATE, BREAK, GLOBAL, STACK };

struct buffer {
	enum memory kind;
	char *start;
	size_t len;
	int file;
	/* Its first word, which no transfer touches. */
	uint64_t mark;
	/* It is no longer certain to be one mapping, which mremap needs. */
	bool patched;
};

#define OWN_BYTES (128 * KIB)

struct actor {
	uint64_t random;
	struct buffer buffers[12];
	/* OWN_BYTES each. */
	char *global, *stack;
	/* No other thread of the program runs. */
	bool alone;
	struct device *device;
	struct report *report;
};

/* A number below `bound`, by SplitMix64. */
static inline uint64_t draw(uint64_t *state, uint64_t bound)
{
	uint64_t bits = *state += 0x9e3779b97f4a7c15;

	bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
	bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
	return (bits ^ bits >> 31) % bound;
}

static inline void raise_to(atomic_long *most, long value)
{
	long seen = *most;

	while (seen < value && !atomic_compare_exchange_weak(most, &seen, value))
		continue;
}

void take_a_step(struct actor *actor, struct outcome *outcome);
void free_buffers(struct actor *actor);

/* What side.py calls in pinfold.c and in bare.c. Any failure is printed, and ends the process. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct block {
	uint64_t from, to, len;
};

/* Does what needs no peer. The target does it first. */
void contender_open(bool is_target, const char *variant, int port, char *memory, size_t len);

/* Both sides call it at once. After it the target's main thread makes no call. */
void contender_meet(void);

/*
 * Puts the blocks and waits until they are visible at the target, `times` over. Bare libfabric has
 * up to `window` writes out, each of up to `piece` bytes.
 */
void contender_put(const struct block *blocks, size_t count, size_t times, size_t piece, size_t window);

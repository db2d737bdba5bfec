/* Clocks, interleaved rounds, and rows of the table. */
#include <sys/mman.h>
#include <time.h>

#include "peer.h"

size_t page_size;

void die(const char *what)
{
	fprintf(stderr, "failed: %s (%m; %s)\n", what, pinfold_last_error());
	exit(1);
}

double now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

uint64_t next_random(uint64_t *state)
{
	*state = *state * 6364136223846793005u + 1442695040888963407u;
	return *state >> 33;
}

char *map_untouched(size_t len)
{
	char *memory = mmap(NULL, len, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	MUST(memory != MAP_FAILED);
	return memory;
}

struct request *lay_out(size_t count, size_t len)
{
	struct request *buffers = calloc(count, sizeof(*buffers));
	char *memory = map_untouched(count * (len + page_size));

	MUST(buffers);
	for (size_t i = 0; i < count; i++)
		buffers[i] = (struct request){ memory + i * (len + page_size), len };
	return buffers;
}

static int ascending(const void *left, const void *right)
{
	double a = *(const double *)left, b = *(const double *)right;

	return (a > b) - (a < b);
}

/*
 * Contenders take turns, in a changing order, so that a noisy spell and what one leaves in the
 * CPU's caches fall on all of them. The first round warms up.
 */
void race(struct contender *contenders, size_t count, int rounds)
{
	double times[count][MOST_ROUNDS];
	size_t order[count];
	uint64_t seed = 4;

	MUST(rounds <= MOST_ROUNDS);
	for (size_t i = 0; i < count; i++)
		order[i] = i;
	for (int round = -1; round < rounds; round++)
		for (size_t turn = 0; turn < count; turn++) {
			size_t drawn = turn + next_random(&seed) % (count - turn), i = order[drawn];

			order[drawn] = order[turn];
			order[turn] = i;
			times[i][round < 0 ? 0 : round] = contenders[i].run(contenders[i].arg);
		}
	for (size_t i = 0; i < count; i++) {
		qsort(times[i], rounds, sizeof(double), ascending);
		contenders[i].median = times[i][rounds / 2];
	}
}

/* AT_LEAST bounds a rate, and AT_MOST a cost. */
void row(const char *work, const char *unit, double ours, const char *against, double theirs,
	 enum bound bound, double target)
{
	bool of_rates = bound == ANY_RATE || bound == AT_LEAST;
	double ratio = of_rates ? theirs / ours : ours / theirs;

	printf("| %s | %.1f %s | %s: %.1f %s | %.2fx %s |", work, ours, unit, against, theirs, unit,
	       ratio, of_rates ? "the rate" : "the cost");
	if (bound == ANY_COST || bound == ANY_RATE)
		puts(" | |");
	else
		printf(" %s %.2f | %s |\n", bound == AT_LEAST ? "≥" : "≤", target,
		       (bound == AT_LEAST ? ratio >= target : ratio <= target) ? "met" : "**missed**");
	fflush(stdout);
}

/*
 * The batch of bench.py, from C.
 *
 * usage: batch EXPORTED_IN_HEX BLOCK_SIZE
 *
 * For each number on standard input it runs that many batches, and prints their median seconds.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include <pinfold.h>

#define TRY(call) do { if (call) return fprintf(stderr, "%s\n", pinfold_last_error()), 1; } while (0)

/* As in bench.py. */
enum { BLOCKS = 1000, POOL_BLOCKS = 2003, LOCAL_STEP = 701, REMOTE_STEP = 1201 };
enum { MOST_BATCHES = 1000, LONGEST_EXPORT = 1 << 16 };

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static int ascending(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
	static unsigned char exported[LONGEST_EXPORT];
	static struct pinfold_block blocks[BLOCKS];
	static double seconds[MOST_BATCHES];
	struct pinfold_memory_kind *kind;
	struct pinfold_domain *domain;
	struct pinfold_team *team;
	pinfold_segment segment;
	uint32_t endpoint, rank;
	size_t size, len = 0;
	char *pool;
	int count;

	if (argc != 3)
		return fprintf(stderr, "usage: batch EXPORTED_IN_HEX BLOCK_SIZE\n"), 2;
	while (len < sizeof(exported) && sscanf(argv[1] + 2 * len, "%2hhx", &exported[len]) == 1)
		len++;
	size = atol(argv[2]);
	pool = mmap(NULL, POOL_BLOCKS * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (pool == MAP_FAILED)
		return perror("mmap"), 1;
	memset(pool, 'C', POOL_BLOCKS * size);

	TRY(pinfold_domain_open(NULL, &domain));
	TRY(pinfold_domain_add_devices(domain, "all", NULL));
	TRY(pinfold_team_create(domain, 0, 1, NULL, &team));
	TRY(pinfold_endpoint_create(team, NULL, 0, &endpoint));
	/* The fastest source that C has: its blocks are neither classified nor leased. */
	TRY(pinfold_memory_kind_create(domain, "host", &kind));
	TRY(pinfold_segment_create(kind, pool, POOL_BLOCKS * size, &segment));
	TRY(pinfold_peer_add(team, exported, len, &rank));
	for (size_t i = 0; i < BLOCKS; i++)
		blocks[i] = (struct pinfold_block){
			.local = pool + i * LOCAL_STEP % POOL_BLOCKS * size,
			.len = size,
			.remote = { .rank = rank, .offset = i * REMOTE_STEP % POOL_BLOCKS * size },
			.operation = PINFOLD_PUT,
		};

	while (scanf("%d", &count) == 1 && count > 0 && count <= MOST_BATCHES) {
		for (int i = 0; i < count; i++) {
			double start = now();

			TRY(pinfold_batch(team, endpoint, blocks, BLOCKS, NULL, 0, NULL));
			seconds[i] = now() - start;
		}
		qsort(seconds, count, sizeof(*seconds), ascending);
		printf("%.9f\n", seconds[count / 2]);
		fflush(stdout);
	}
	return 0;
}

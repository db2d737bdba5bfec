/* Work on many things at once, at two sizes, while another thread hits on something else. */
#include <sys/resource.h>

#include "costs.h"

#define USUAL 5000

static pinfold_domain *domain;
static char *pool;
static pinfold_lease *leases;
static pinfold_region **regions;
static pinfold_slot *slots;

static void cache(long count)
{
	pool = add_regions(domain, count);
}

static void lease_a_pool(long count)
{
	static pinfold_lease lease;

	pool = map(NULL, 2 * count * PAGE);
	OK(pinfold_acquire(domain, 0, pool, 2 * count * PAGE, 0, &lease));
}

static void lease_each(long count)
{
	pool = map(NULL, 2 * count * PAGE);
	leases = calloc(count, sizeof(*leases));
	for (long i = 0; i < count; i++)
		OK(pinfold_acquire(domain, 0, pool + 2 * i * PAGE, PAGE, 0, &leases[i]));
}

static void preregister_each(long count)
{
	pool = map(NULL, 2 * count * PAGE);
	regions = calloc(count, sizeof(*regions));
	for (long i = 0; i < count; i++)
		OK(pinfold_preregister(domain, pool + 2 * i * PAGE, PAGE, 0, NULL, &regions[i]));
}

static void allocate_each(long count)
{
	pinfold_spaces *spaces;

	OK(pinfold_spaces_open(domain, &spaces));
	slots = calloc(count, sizeof(*slots));
	for (long i = 0; i < count; i++)
		OK(pinfold_slot_allocate(spaces, "host", PAGE, 0, &slots[i], NULL));
}

static void invalidate_at_once(long count)
{
	OK(pinfold_invalidate(domain, pool, 2 * count * PAGE));
}

static void invalidate_deferred_each(long count)
{
	for (long i = 0; i < count; i++)
		OK(pinfold_invalidate_deferred(domain, pool + 2 * i * PAGE, PAGE));
	EVENTUALLY(counted_bytes < (long)(4 * PAGE));
}

static void invalidate_each(long count)
{
	for (long i = 0; i < count; i++)
		OK(pinfold_invalidate(domain, pool + 2 * i * PAGE, PAGE));
}

static void discard_each(long count)
{
	for (long i = 0; i < count; i++)
		OK(madvise(pool + 2 * i * PAGE, PAGE, MADV_DONTNEED));
}

static void lease_each_and_invalidate(long count)
{
	lease_each(count);
	invalidate_at_once(count);
}

static void release_leases(long count)
{
	release_all(leases, count);
}

static void release_regions(long count)
{
	for (long i = 0; i < count; i++)
		pinfold_region_release(regions[i]);
}

static void free_slots(long count)
{
	for (long parity = 0; parity < 2; parity++)
		for (long i = parity; i < count; i += 2)
			OK(pinfold_slot_free(slots[i]));
}

/* Windows of equal length that overlap by half, and so do not merge. */
static void overlap(long count)
{
	pool = map(NULL, (count + 1) * PAGE);
	for (long i = 0; i < count; i++)
		use(domain, 0, pool + i * PAGE, 2 * PAGE);
}

/* Each holds all the earlier ones, and none can be merged away while it is leased. */
static void lease_prefixes(long count)
{
	pinfold_lease lease;

	pool = map(NULL, count * PAGE);
	for (long i = 1; i <= count / 10; i++)
		OK(pinfold_acquire(domain, 0, pool, i * PAGE, 0, &lease));
}

static void flush(long count)
{
	OK(pinfold_flush(domain));
}

static void fork_once(long count)
{
	IN_A_CHILD();
}

static pinfold_domain *second;

static void fill_a_second_domain(long count)
{
	add_regions(second = open_domain("max_bytes=1000G", 1), count);
}

static void close_it(long count)
{
	OK(pinfold_domain_close(second));
}

static const struct job {
	const char *name;
	void (*prepare)(long count), (*run)(long count);
	/* It would evict the other thread's region, which is therefore pre-registered. */
	bool empties_the_cache;
} jobs[] = {
	{ "misses", NULL, cache },
	{ "misses that overlap", NULL, overlap },
	{ "misses, all held", NULL, lease_each },
	{ "a tenth as many growing prefixes, all held", NULL, lease_prefixes },
	{ "one `invalidate` of them all", cache, invalidate_at_once },
	{ "one `invalidate` of them all, held", lease_each, invalidate_at_once },
	{ "`invalidate_deferred` of each, until unpinned", cache, invalidate_deferred_each },
	{ "`invalidate` of pages under one lease", lease_a_pool, invalidate_each },
	{ "`madvise` of pages under one lease", lease_a_pool, discard_each },
	{ "`release` of invalid regions", lease_each_and_invalidate, release_leases },
	{ "`preregister`", NULL, preregister_each },
	{ "`region_release`", preregister_each, release_regions },
	{ "`slot_allocate`", NULL, allocate_each },
	{ "`slot_free`", allocate_each, free_slots },
	{ "`flush`", cache, flush, true },
	{ "`fork`", cache, fork_once, true },
	{ "`domain_close` of another domain", fill_a_second_domain, close_it },
};

struct figures {
	double time, worst_hit;
	/* How often the hitting thread slept. Being preempted does not count. */
	long sleeps;
};

static char *unrelated;
static atomic_bool hitting, done;

static void *keep_hitting(void *argument)
{
	struct figures *figures = argument;
	struct rusage before, after;

	use(domain, 0, unrelated, PAGE);
	OK(getrusage(RUSAGE_THREAD, &before));
	hitting = true;
	while (!done) {
		double start = nanoseconds_of(CLOCK_THREAD_CPUTIME_ID), spent;

		use(domain, 0, unrelated, PAGE);
		spent = nanoseconds_of(CLOCK_THREAD_CPUTIME_ID) - start;
		if (spent > figures->worst_hit)
			figures->worst_hit = spent;
	}
	OK(getrusage(RUSAGE_THREAD, &after));
	figures->time = -nanoseconds_of(CLOCK_THREAD_CPUTIME_ID);
	figures->sleeps = after.ru_nvcsw - before.ru_nvcsw;
	return NULL;
}

/* Keeps the least of each figure. */
static void measure(const struct job *job, long count, struct figures *best)
{
	struct figures figures = { 0 };
	pinfold_region *region;
	bool first = !best->time;
	pthread_t hitter;
	double start;

	domain = open_domain("max_bytes=1000G", 1);
	unrelated = map(reserve(PAGE), PAGE);
	if (job->empties_the_cache)
		OK(pinfold_preregister(domain, unrelated, PAGE, PINFOLD_LOCAL_WRITE, NULL, &region));
	if (job->prepare)
		job->prepare(count);
	/* Processor time, which other work on the machine changes little. */
	start = nanoseconds_of(CLOCK_PROCESS_CPUTIME_ID);
	hitter = start_thread(keep_hitting, &figures);
	EVENTUALLY(hitting);
	job->run(count);
	done = true;
	join_thread(hitter);
	figures.time += nanoseconds_of(CLOCK_PROCESS_CPUTIME_ID) - start;
	if (first || figures.time < best->time)
		best->time = figures.time;
	if (first || figures.worst_hit < best->worst_hit)
		best->worst_hit = figures.worst_hit;
	if (first || figures.sleeps < best->sleeps)
		best->sleeps = figures.sleeps;
}

int measure_bulk(void)
{
	int over = 0;

	puts("| work | ms for 5,000 | ms for 50,000 | growth | dearest hit, µs | times it slept |\n|---|--:|--:|--:|--:|--:|");
	for (const struct job *job = jobs; job < jobs + COUNT(jobs); job++) {
		struct figures *small = (void *)map_shared(PAGE), *large = small + 1;
		double growth;

		for (int round = 0; round < 2; round++) {
			IN_A_CHILD(measure(job, USUAL, small));
			IN_A_CHILD(measure(job, 10 * USUAL, large));
		}
		growth = large->time / small->time;
		over += (growth > 30) + (large->sleeps > 0);
		printf("| %s | %.1f | %.1f | %.0f%s | %.0f | %ld%s |\n", job->name, small->time / 1e6, large->time / 1e6,
		       growth, growth > 30 ? " !" : "", large->worst_hit / 1e3, large->sleeps, large->sleeps ? " !" : "");
	}
	return over;
}

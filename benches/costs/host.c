/* What a domain costs the program around it, with no cache and under the default watch. */
#include <dirent.h>

#include "costs.h"

#define LEN (16 * PAGE)

static pinfold_domain *domain;

static char *map_and_use(char *where)
{
	char *buffer = memset(map(where, LEN), 1, LEN);

	if (!domain)
		domain = open_domain(NULL, 1);
	use(domain, 0, buffer, LEN);
	use(domain, 0, buffer, LEN);
	return buffer;
}

static double locked_kib(void)
{
	size_t before;

	OK(mlockall(MCL_FUTURE));
	before = status_bytes("VmLck:");
	map_and_use(NULL);
	return (status_bytes("VmLck:") - before - LEN) / KIB;
}

static double address_space_kib(void)
{
	size_t before = status_bytes("VmSize:");

	map_and_use(NULL);
	return (status_bytes("VmSize:") - before - LEN) / KIB;
}

static double threads(void)
{
	map_and_use(NULL);
	return number_in("/proc/self/status", "Threads:") - 1;
}

static long open_files(void)
{
	DIR *folder = opendir("/proc/self/fd");
	long count = 0;

	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

static void *use_a_new_mapping(void *unused)
{
	return map_and_use(reserve(LEN));
}

static double descriptors(void)
{
	long before = open_files();

	for (int i = 0; i < 32; i++)
		join_thread(start_thread(use_a_new_mapping, NULL));
	return open_files() - before;
}

/* The median time of `change` on a buffer that has been leased. */
static double microseconds_to(void (*change)(char *))
{
	char *room = reserve(LEN);
	double times[501];

	for (size_t i = 0, at; i < COUNT(times); i++) {
		char *buffer = map_and_use(room);
		double start = nanoseconds(), time;

		change(buffer);
		time = nanoseconds() - start;
		for (at = i; at && times[at - 1] > time; at--)
			times[at] = times[at - 1];
		times[at] = time;
	}
	return times[COUNT(times) / 2] / 1e3;
}

static void unmap(char *buffer)
{
	OK(munmap(buffer, LEN));
}

static void discard(char *buffer)
{
	OK(madvise(buffer, LEN, MADV_DONTNEED));
}

static double unmapping(void)
{
	return microseconds_to(unmap);
}

static double discarding(void)
{
	return microseconds_to(discard);
}

/* Each piece is watched before the next is mapped, so they stay apart. */
static double nanoseconds_across(long pieces)
{
	char *room = reserve(pieces * LEN);
	double least = 1e18;

	for (long i = 0; i < pieces; i++)
		map_and_use(room + i * LEN);
	for (int i = 0; i < 200; i++) {
		double start = nanoseconds(), time;

		use(domain, 0, room, pieces * LEN);
		time = nanoseconds() - start;
		least = time < least ? time : least;
	}
	return least;
}

static double across_100(void)
{
	return nanoseconds_across(100);
}

static double across_1000(void)
{
	return nanoseconds_across(1000);
}

static void measure(double (*figure)(void), const char *watch, double *result)
{
	if (watch)
		setenv("PINFOLD_WATCH", watch, 1);
	*result = figure();
}

int measure_host(void)
{
	static const struct {
		const char *name;
		double (*figure)(void);
	} rows[] = {
		{ "KiB locked under `mlockall(MCL_FUTURE)`", locked_kib },
		{ "KiB of address space", address_space_kib },
		{ "threads", threads },
		{ "descriptors, after misses on 32 threads", descriptors },
		{ "µs to `munmap` 16 pages that were leased", unmapping },
		{ "µs to discard them with `madvise`", discarding },
		{ "ns to acquire again a range of 100 pieces, each leased as it was mapped", across_100 },
		{ "the same with 1,000", across_1000 },
	};
	double *results = (double *)map_shared(PAGE);

	puts("| one domain | no cache | cache |\n|---|--:|--:|");
	for (size_t i = 0; i < COUNT(rows); i++) {
		IN_A_CHILD(measure(rows[i].figure, "none", &results[0]));
		IN_A_CHILD(measure(rows[i].figure, NULL, &results[1]));
		printf("| %s | %.0f | %.0f |\n", rows[i].name, results[0], results[1]);
	}
	return 0;
}

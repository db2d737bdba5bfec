/* Acquires under the default watch against those with no cache: on an io_uring, or Soft-RoCE in the guest. */
#include "costs.h"

#define ACQUIRES (in_guest() ? 200 : 1000)
#define FILES 50

static char *room, *shared;

static char *one_shot(long i, size_t len)
{
	return map(room, len);
}

static char *used_twice(long i, size_t len)
{
	return i % 2 ? room : map(room, len);
}

static char *among_hits(long i, size_t len)
{
	return i % 5 ? map(room, len) : i ? room + 2 * len : map(room + 2 * len, len);
}

static char *kept_apart(long i, size_t len)
{
	return map(room + i * (len + PAGE), len);
}

static char *side_by_side(long i, size_t len)
{
	return map(room + i * len, len);
}

static char *from_the_heap(long i, size_t len)
{
	return malloc(len);
}

static char *discarded(long i, size_t len)
{
	if (!i)
		map(room, len);
	OK(madvise(room, len, MADV_DONTNEED));
	return room;
}

static char *shared_again(long i, size_t len)
{
	return shared;
}

static char *shared_once(long i, size_t len)
{
	CHECK(mmap(room, len, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == room);
	return room;
}

static char *same_again(long i, size_t len)
{
	return i ? room : map(room, len);
}

static char *sliding(long i, size_t len)
{
	return (i ? room : map(room, ACQUIRES * len)) + i * len / 4;
}

static char *inside_a_one_shot(long i, size_t len)
{
	return map(room, 300 * len) + 100 * len;
}

/* Two mappings of each file, as of a table's header and its body. */
static char *private_files(long i, size_t len)
{
	char *header = room + i % FILES * 3 * len;

	if (i < FILES) {
		int file = memfd_create("table", 0);

		OK(ftruncate(file, 2 * len));
		CHECK(mmap(header, 2 * len, READ_WRITE, MAP_PRIVATE | MAP_FIXED, file, 0) == header);
		OK(mprotect(header, len, PROT_READ));
		close(file);
	}
	return header + len;
}

static const struct pattern {
	const char *name;
	char *(*buffer)(long i, size_t len);
} patterns[] = {
	{ "one buffer, again and again", same_again },
	{ "a new mapping, unmapped after one use", one_shot },
	{ "a new mapping, unmapped after two", used_twice },
	{ "four such of one use, then a buffer that hits", among_hits },
	{ "a new mapping, kept", kept_apart },
	{ "a new mapping beside the last, kept", side_by_side },
	{ "a new heap buffer, kept", from_the_heap },
	{ "one buffer, discarded after each use", discarded },
	{ "a part of a new mapping, unmapped after one use", inside_a_one_shot },
	{ "a window that slides by a quarter", sliding },
	{ "50 private file mappings in turn", private_files },
	{ "one shared buffer, again and again", shared_again },
	{ "a new shared mapping, unmapped after one use", shared_once },
};

static const struct setting {
	size_t len;
	long mappings;
	bool old_kernel;
} settings[] = {
	{ 4 * KIB, 5000, false }, { 64 * KIB, 0, false }, { 4 * KIB, 0, false },
	{ 4 * KIB, 0, true },  { 4 * KIB, 5000, true }, { 64 * KIB, 5000, true },
};

/* Keeps the least time of each acquire and its release, since other work on the machine only adds time. */
static void measure(const struct pattern *pattern, const struct setting *setting, const char *watch, double *least)
{
	size_t len = (setting->len + PAGE - 1) / PAGE * PAGE;
	struct device *device;
	double total = 0;

	if (setting->old_kernel)
		imitate_old_kernel();
	room = reserve(ACQUIRES * (len + PAGE));
	shared = map_shared(len);
	if (!in_guest())
		add_mappings(setting->mappings);
	device = open_device(watch);
	for (long i = 0; i < ACQUIRES; i++) {
		char *buffer = memset(pattern->buffer(i, len), 1, len);
		double start = nanoseconds(), spent;

		use(device->domain, 0, buffer, len);
		spent = nanoseconds() - start;
		if (!least[i] || spent < least[i])
			least[i] = spent;
		/* A run that is far over its bound is cut short. */
		if (i == ACQUIRES - 1 || ((total += spent) > 2e9 && i > 2 * FILES)) {
			transfer_hits(device, buffer, len);
			return;
		}
	}
}

static double ratio_of(const double *cached, const double *plain)
{
	double with = 0, without = 0;

	for (long i = 0; i < ACQUIRES && cached[i] && plain[i]; i++) {
		with += cached[i];
		without += plain[i];
	}
	return with / without;
}

int measure_uncached(void)
{
	/* The guest has a real old kernel, and is slow. */
	const struct setting *end = settings + (in_guest() ? 1 : COUNT(settings));
	int over = 0;

	if (in_guest())
		add_mappings(settings->mappings);
	printf("| each acquire is of |");
	for (const struct setting *it = settings; it < end; it++)
		printf(" %zu KiB%s%s |", it->len / KIB, it->mappings ? ", crowded" : "", it->old_kernel ? ", old" : "");
	printf("\n|---|");
	for (const struct setting *it = settings; it < end; it++)
		printf("--:|");
	puts("");
	for (const struct pattern *pattern = patterns; pattern < patterns + COUNT(patterns); pattern++) {
		printf("| %s |", pattern->name);
		for (const struct setting *it = settings; it < end; it++) {
			double *plain = (double *)map_shared(2 * ACQUIRES * sizeof(*plain));
			double *cached = plain + ACQUIRES, ratio;

			for (int round = 0; round < 3; round++) {
				IN_A_CHILD(measure(pattern, it, "watch=none", plain));
				IN_A_CHILD(measure(pattern, it, NULL, cached));
			}
			ratio = ratio_of(cached, plain);
			over += ratio > 3;
			printf(" %.1f%s |", ratio, ratio > 3 ? " !" : "");
		}
		puts("");
	}
	return over;
}

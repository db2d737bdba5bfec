/* What is cached, and how many system calls an acquire makes. */
#include <dlfcn.h>

#include "case.h"

#define LEN (16 * PAGE)

static long calls_to_use(pinfold_domain *domain, const char *buffer, size_t len)
{
	long before = system_calls;

	use(domain, 0, buffer, len);
	return system_calls - before;
}

/* What the library itself spends on an acquire that it never tries to cache. */
static long calls_with_no_cache(void)
{
	pinfold_domain *domain = open_domain("watch=none", 1);
	char *buffer = map(NULL, LEN);

	use(domain, 0, buffer, LEN);
	return calls_to_use(domain, buffer, LEN);
}

static void hit_the_second_time(struct device *device, char *buffer, size_t len)
{
	transfer_hits(device, buffer, len);
	CHECK(transfer_hits(device, buffer, len));
}

static void *use_each_kind_twice(void *device)
{
	char on_stack[LEN];

	hit_the_second_time(device, on_stack, LEN);
	hit_the_second_time(device, map(NULL, LEN), LEN);
	for (size_t len = 64; len <= MIB; len *= 4)
		hit_the_second_time(device, malloc(len), len);
	return NULL;
}

static void use_each_kind_on_two_threads(void)
{
	struct device *device = open_device(NULL);

	use_each_kind_twice(device);
	join_thread(start_thread(use_each_kind_twice, device));
}

CASE(the_second_acquire_hits, "uffd module")
{
	use_each_kind_on_two_threads();
}

CASE(the_second_acquire_hits_on_an_old_kernel, "uffd")
{
	imitate_old_kernel();
	add_mappings(2000);
	use_each_kind_on_two_threads();
}

static atomic_bool stop;
static atomic_long discards;

static void *discard(void *domain)
{
	char *heap = map(reserve(LEN), LEN);

	use(domain, 0, heap, LEN);
	use(domain, 0, heap, LEN);
	for (; !stop; discards++)
		OK(madvise(heap, LEN, MADV_DONTNEED));
	return NULL;
}

CASE(an_acquire_does_not_wait_out_other_threads_frees, "uffd")
{
	pinfold_domain *domain = open_domain(NULL, 1);
	char *buffer = map(reserve(LEN), LEN);
	pthread_t threads[24];

	use(domain, 0, buffer, LEN);
	for (size_t i = 0; i < COUNT(threads); i++)
		threads[i] = start_thread(discard, domain);
	EVENTUALLY(discards > 500);
	count_system_calls();
	/* It may probe again for as long as the registration took, which here is a few calls' time. */
	for (int i = 0; i < 200; i++)
		AT_MOST(calls_to_use(domain, buffer, LEN), 500);
	stop = true;
	for (size_t i = 0; i < COUNT(threads); i++)
		join_thread(threads[i]);
	/* The buffer was cached all along. */
	CHECK(hits(domain, buffer, LEN));
}

/* A range whose pages were each watched before the next was mapped. */
static char *map_with_seams(pinfold_domain *domain, long seams)
{
	char *room = reserve((seams + 1) * PAGE);

	for (long i = 0; i <= seams; i++) {
		*map(room + i * PAGE, PAGE) = 1;
		use(domain, 0, room + i * PAGE, PAGE);
		use(domain, 0, room + i * PAGE, PAGE);
	}
	return room;
}

CASE(calls_do_not_grow_with_seams, "uffd")
{
	pinfold_domain *domain = open_domain(NULL, 1);

	count_system_calls();
	for (long seams = 1; seams <= 100; seams *= 10) {
		char *range = map_with_seams(domain, seams);
		size_t len = (seams + 1) * PAGE;

		use(domain, 0, range, len);
		use(domain, 0, range, len);
		AT_MOST(calls_to_use(domain, range, len), 8);
		/* A scan of many short mappings would cost as much as registering them. */
		if (seams < 8 || linux_at_least(6, 11))
			CHECK(hits(domain, range, len) == (seams < 16));
	}
}

CASE(a_change_between_seams_is_seen, "uffd")
{
	struct device *device = open_device(NULL);
	char *range = map_with_seams(device->domain, 5);

	hit_the_second_time(device, range, 6 * PAGE);
	for (int i = 0; i < 6; i++) {
		map(range + i * PAGE, PAGE);
		transfer_hits(device, range + i * PAGE, PAGE);
		transfer_hits(device, range, 6 * PAGE);
	}
}

/* The calls of `count` acquires, each on a new mapping that is then taken away. */
static long calls_for_one_shots(pinfold_domain *domain, char *room, long count)
{
	long calls = 0;

	while (count--) {
		*map(room, LEN) = 1;
		calls += calls_to_use(domain, room, LEN);
	}
	return calls;
}

CASE(the_watch_backs_off_and_resumes, "uffd")
{
	pinfold_domain *domain = open_domain(NULL, 1);
	char *room = reserve(LEN);

	count_system_calls();
	for (int round = 0; round < 2; round++) {
		char *kept = map(reserve(LEN), LEN);
		long misses = 0;

		calls_for_one_shots(domain, room, 100);
		/* Arming each one would take three calls or more. */
		AT_MOST(calls_for_one_shots(domain, room, 100), 100 * (calls_with_no_cache() + 1));
		while (!hits(domain, kept, LEN))
			AT_MOST(++misses, MISSES_TO_RESUME);
	}
}

CASE(an_old_kernel_is_not_asked_for_every_mapping, "uffd")
{
	char *room = reserve(100 * 2 * LEN), *shared = map_shared(LEN);
	pinfold_domain *domain;
	long fresh = 0, again = 0;

	imitate_old_kernel();
	add_mappings(2000);
	domain = open_domain(NULL, 1);
	count_system_calls();
	for (int i = 0; i < 100; i++)
		fresh += calls_to_use(domain, map(room + i * 2 * LEN, LEN), LEN);
	for (int i = 0; i < 100; i++)
		again += calls_to_use(domain, shared, LEN);
	/* One reading of /proc/self/maps is over 20 calls here. */
	AT_MOST(fresh, 100 * 16);
	AT_MOST(again, 100 * (calls_with_no_cache() + 3));
}

/* The first page of such an array belongs to the file. */
static void use_global(char *array, size_t len)
{
	struct device *device = open_device(NULL);
	bool can_cache = watch_of(device->domain) == PINFOLD_WATCH_MODULE || linux_at_least(6, 7);

	transfer_hits(device, array, len);
	CHECK(transfer_hits(device, array, len) || !can_cache);
	/* Discarding gives the file's pages back. */
	OK(madvise((void *)(((uintptr_t)array + PAGE) & -PAGE), len / 2, MADV_DONTNEED));
	transfer_hits(device, array, len / 2);
}

CASE(a_global_array_of_the_program, "uffd module")
{
	static char filled[256 * KIB] = { 1 };

	use_global(filled, sizeof(filled));
}

CASE(a_global_array_of_a_library, "uffd module")
{
	void *plugin = open_plugin();

	use_global(dlsym(plugin, "plugin_array"), 256 * KIB);
	OK(dlclose(plugin));
	use_global(dlsym(open_plugin(), "plugin_array"), 256 * KIB);
}

CASE(a_private_file_mapping_is_right_after_truncation, "uffd module")
{
	struct device *device = open_device(NULL);
	int file = memfd_create("file", 0);
	char *buffer;

	OK(ftruncate(file, LEN));
	CHECK((buffer = mmap(NULL, LEN, READ_WRITE, MAP_PRIVATE, file, 0)) != MAP_FAILED);
	for (int i = 0; i < 3; i++) {
		transfer_hits(device, buffer, LEN);
		transfer_hits(device, buffer, LEN);
		OK(ftruncate(file, 0));
		OK(ftruncate(file, LEN));
	}
}

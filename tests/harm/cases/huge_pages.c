/* Idle regions keep no huge page that the program needs. Only the guest has a pool to itself. */
#include "case.h"

static size_t free_huge_bytes(void)
{
	if (!in_guest())
		skip("it needs a pool of huge pages to itself");
	return number_in("/proc/meminfo", "HugePages_Free:") * number_in("/proc/meminfo", "Hugepagesize:") * KIB;
}

static char *map_huge(size_t len)
{
	char *memory = mmap(NULL, len, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

CASE(huge_pages_can_be_mapped_again_at_once, "uffd module")
{
	size_t len = free_huge_bytes() / 8 * 5;
	struct device *device = open_device(NULL);

	for (int i = 0; i < 3; i++) {
		char *buffer = map_huge(len);

		transfer_hits(device, buffer, len);
		OK(munmap(buffer, len));
	}
	close_device(device);
}

CASE(a_few_huge_pages_are_cached, "module")
{
	size_t len = free_huge_bytes() / 8;
	struct device *device = open_device(NULL);
	char *buffer = map_huge(len);

	transfer_hits(device, buffer, len);
	CHECK(transfer_hits(device, buffer, len));
	close_device(device);
}

/* Each mapping is cached while the pool has room, which the later ones then take. */
CASE(idle_huge_pages_stay_within_the_free_part, "module")
{
	size_t len = free_huge_bytes() / 8;
	struct device *device = open_device(NULL);

	for (int i = 0; i < 7; i++) {
		transfer_hits(device, map_huge(len), len);
		AT_MOST(counter(device->domain, "pinned_bytes"), free_huge_bytes());
	}
	close_device(device);
}

/* The program takes the rest of the pool after the first buffer was cached. */
CASE(huge_pages_can_be_mapped_again_from_a_full_pool, "uffd module none")
{
	size_t len = free_huge_bytes() / 4;
	struct device *device = open_device(NULL);

	for (int i = 0; i < 8; i++) {
		char *buffer = map_huge(len), *rest;

		transfer_hits(device, buffer, len);
		rest = map_huge(3 * len);
		OK(munmap(buffer, len));
		OK(munmap(map_huge(len), len));
		OK(munmap(rest, 3 * len));
	}
	close_device(device);
}

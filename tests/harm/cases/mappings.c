/* However a program allocates, the uffd watch adds at most its budget of mappings. */
#include <malloc.h>

#include "case.h"

/* What the program's own threads and heaps may add. */
#define OWN_MAPPINGS 64

static pinfold_domain *domain;
static long pieces, mappings_before;

/* Chooses enough pieces to pass the budget, if each cost a mapping. */
static void begin(void)
{
	pieces = mapping_budget() * 3 / 2;
	if (pieces > 200000)
		skip("vm.max_map_count is too large to reach");
	domain = open_domain(NULL, 1);
	mappings_before = mappings();
}

static void check_budget(void)
{
	AT_MOST(mappings() - mappings_before, mapping_budget() + OWN_MAPPINGS);
}

/* The hit keeps the watch from backing off. The write keeps the kernel from merging later. */
static void write_and_use(char *buffer, size_t len)
{
	CHECK(buffer);
	buffer[len - 1] = 1;
	use(domain, 0, buffer, len);
	use(domain, 0, buffer, len);
}

static void *allocate(void *count)
{
	for (long i = 0; i < (long)count; i++)
		write_and_use(malloc(2 * PAGE), 2 * PAGE);
	return NULL;
}

CASE(thread_heaps_grow, "uffd")
{
	pthread_t threads[3];

	begin();
	for (size_t i = 0; i < COUNT(threads); i++)
		threads[i] = start_thread(allocate, (void *)(pieces / COUNT(threads)));
	for (size_t i = 0; i < COUNT(threads); i++)
		join_thread(threads[i]);
	check_budget();
}

CASE(the_break_grows, "uffd")
{
	begin();
	for (long i = 0; i < pieces; i++) {
		char *piece = sbrk(PAGE);

		CHECK(piece != (void *)-1);
		write_and_use(piece, PAGE);
	}
	check_budget();
}

static char *map_side_by_side(void)
{
	char *room = reserve(pieces * PAGE);

	for (long i = 0; i < pieces; i++)
		write_and_use(map(room + i * PAGE, PAGE), PAGE);
	return room;
}

CASE(adjacent_mmaps, "uffd")
{
	begin();
	map_side_by_side();
	check_budget();
}

CASE(adjacent_mmaps_on_an_old_kernel, "uffd")
{
	imitate_old_kernel();
	begin();
	for (long i = 0; i < pieces; i++)
		write_and_use(map(NULL, PAGE), PAGE);
	check_budget();
}

CASE(domains_share_the_budget, "uffd")
{
	begin();
	for (int i = 0; i < 2; i++) {
		map_side_by_side();
		OK(pinfold_domain_close(domain));
		domain = open_domain(NULL, 1);
	}
	check_budget();
}

CASE(scattered_leases_in_one_mapping, "uffd")
{
	char *pool;

	begin();
	pool = map(NULL, 2 * pieces * PAGE);
	for (long i = 0; i < pieces; i++)
		write_and_use(pool + 2 * i * PAGE, PAGE);
	check_budget();
}

enum refill { LEASED, UNLEASED, AFTER_CLOSE };

static void punch_and_refill(enum refill how)
{
	char *pool;

	begin();
	pool = map(NULL, 2 * pieces * PAGE);
	write_and_use(pool, 2 * pieces * PAGE);
	if (how == AFTER_CLOSE)
		OK(pinfold_domain_close(domain));
	for (long i = 0; i < pieces; i++) {
		char *hole = pool + 2 * i * PAGE;

		/* In one call, so that no other thread can map into the hole. */
		*map(hole, PAGE) = 1;
		if (how == LEASED)
			write_and_use(hole, PAGE);
	}
	check_budget();
}

CASE(holes_refilled_and_leased, "uffd")
{
	punch_and_refill(LEASED);
}

CASE(holes_refilled_with_no_further_call, "uffd")
{
	punch_and_refill(UNLEASED);
}

CASE(holes_refilled_after_the_domain_closed, "uffd")
{
	punch_and_refill(AFTER_CLOSE);
}

CASE(a_reservation_is_committed_in_steps, "uffd")
{
	char *room;

	begin();
	room = reserve(pieces * PAGE);
	for (long i = 0; i < pieces; i++) {
		OK(mprotect(room + i * PAGE, PAGE, READ_WRITE));
		write_and_use(room + i * PAGE, PAGE);
	}
	check_budget();
}

CASE(unmapping_gives_the_budget_back, "uffd")
{
	char *buffer = map(reserve(PAGE), PAGE);
	long misses = 0;

	begin();
	OK(munmap(map_side_by_side(), pieces * PAGE));
	while (!hits(domain, buffer, PAGE))
		AT_MOST(++misses, MISSES_TO_RESUME);
}

CASE(keys_are_right_past_the_budget, "uffd")
{
	struct device *device = open_device(NULL);
	char *room;

	begin();
	room = map_side_by_side();
	for (long i = 0; i < pieces; i += pieces / 20) {
		transfer_hits(device, room + i * PAGE, PAGE);
		transfer_hits(device, map(room + i * PAGE, PAGE), PAGE);
	}
}

/* A runtime gives pages back by mapping over them. In the end no page of a pool is the watched one. */
CASE(pools_are_recycled_page_by_page, "uffd")
{
	long pages;

	begin();
	pages = mapping_budget() / 2;
	for (int round = 0; round < 8; round++) {
		char *pool = map(reserve(pages * PAGE), pages * PAGE);

		write_and_use(pool, pages * PAGE);
		for (int i = 0; i < 2000; i++)
			use(domain, 0, pool, PAGE);
		for (long parity = 0; parity < 2; parity++)
			for (long i = parity; i < pages; i += 2)
				*map(pool + i * PAGE, PAGE) = 1;
	}
	check_budget();
}

/* Each is large enough for a mapping of its own. */
CASE(large_buffers_are_freed_and_results_kept, "uffd")
{
	const size_t len = 16 * PAGE;

	begin();
	CHECK(mallopt(M_MMAP_THRESHOLD, len));
	for (long i = 0; i < pieces; i++) {
		char *sent = malloc(len);

		write_and_use(sent, len);
		CHECK(calloc(1, len));
		free(sent);
		CHECK(calloc(1, len));
	}
	check_budget();
}

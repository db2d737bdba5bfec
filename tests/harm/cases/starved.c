/* When malloc fails, a call works or gives ENOMEM. */
#include "case.h"

/* What the heap has left. Freeing gives none of it back. */
static atomic_long bytes_left;
static atomic_bool was_refused;

static bool fits(size_t len)
{
	/* A heap that has a large block free has room for small ones once that is freed. */
	if (len >= 16 * KIB ? (long)len <= bytes_left : (bytes_left -= len) >= 0)
		return true;
	was_refused = true;
	return false;
}

static bool worked(int result)
{
	CHECK(!result || result == -ENOMEM);
	return !result;
}

static void ignore_key(void *ctx, const pinfold_dead_key *key)
{
}

static void lease_in_every_way(pinfold_domain *domain)
{
	char *pool = map(NULL, 64 * PAGE);
	pinfold_region *region;
	pinfold_lease lease;
	pinfold_keys keys;
	uint64_t count;

	for (int i = 0; i < 8; i++) {
		if (!worked(pinfold_acquire(domain, 0, pool + i * PAGE, 4 * PAGE, 0, &lease)))
			continue;
		worked(pinfold_lease_keys(&lease, 1, &keys));
		if (i == 5)
			OK(pinfold_invalidate(domain, pool + i * PAGE, PAGE));
		pinfold_release(&lease);
	}
	if (worked(pinfold_acquire_exact(domain, 0, pool, 100, 0, &lease)))
		pinfold_release(&lease);
	if (worked(pinfold_preregister(domain, pool + 32 * PAGE, PAGE, 0, NULL, &region)))
		pinfold_region_release(region);
	CHECK(pinfold_acquire(domain, 9, pool, PAGE, 0, &lease) < 0);
	worked(pinfold_stat(domain, "hits", &count));
	OK(munmap(pool, 64 * PAGE));
	OK(pinfold_invalidate_deferred(domain, pool, 64 * PAGE));
	OK(pinfold_flush(domain));
}

/* Runs `work` with an empty heap, and then with more and more room, until that is enough. */
static void starve_in_turn(pinfold_domain *(*prepare)(void), void (*work)(pinfold_domain *))
{
	bool *starved = (bool *)map_shared(PAGE);
	long room = 0;

	do {
		pid_t child = fork();

		if (!child) {
			pinfold_domain *domain = prepare ? prepare() : NULL;

			bytes_left = room;
			may_allocate = fits;
			work(domain);
			if (domain)
				OK(pinfold_domain_close(domain));
			*starved = was_refused;
			_exit(counted_bytes != 0);
		}
		if (wait_for(child)) {
			fprintf(stderr, "with %ld bytes of heap left\n", room);
			_exit(1);
		}
		room += 16 + room / 16;
	} while (*starved);
	CHECK(room > 16);
}

static pinfold_domain *open_with_two_nics(void)
{
	return open_domain(NULL, 2);
}

CASE(the_heap_is_full_while_leasing, "uffd manual none")
{
	starve_in_turn(open_with_two_nics, lease_in_every_way);
}

static void open_and_close(pinfold_domain *domain)
{
	uint32_t nic;

	if (!worked(pinfold_domain_open(NULL, &domain)))
		return;
	worked(pinfold_domain_add_registrar(domain, &counting_nic, NULL, &nic));
	worked(pinfold_domain_on_key_death(domain, ignore_key, NULL));
	OK(pinfold_domain_close(domain));
}

CASE(the_heap_is_full_while_opening, "uffd manual")
{
	starve_in_turn(NULL, open_and_close);
}

static void allocate_slots(pinfold_domain *domain)
{
	pinfold_spaces *spaces;
	pinfold_slot slot;

	if (!worked(pinfold_spaces_open(domain, &spaces)))
		return;
	if (worked(pinfold_slot_allocate(spaces, "host", 100, 0, &slot, NULL)))
		OK(pinfold_slot_free(slot));
	if (worked(pinfold_slot_register(spaces, map(NULL, PAGE), PAGE, 0, &slot)))
		OK(pinfold_slot_deregister(slot));
	pinfold_spaces_close(spaces);
}

CASE(the_heap_is_full_in_spaces, "manual")
{
	starve_in_turn(open_with_two_nics, allocate_slots);
}

static void exchange_descriptors(pinfold_domain *domain)
{
	pinfold_descriptor_table *table;
	pinfold_region *region;
	char bytes[256];
	size_t len = sizeof(bytes);

	if (!worked(pinfold_preregister(domain, map(NULL, PAGE), PAGE, PINFOLD_REMOTE_READ, NULL, &region)))
		return;
	if (worked(pinfold_region_pack(region, bytes, &len)) && worked(pinfold_descriptor_table_create(&table))) {
		worked(pinfold_descriptor_insert(table, bytes, len, NULL));
		pinfold_descriptor_table_destroy(table);
	}
	pinfold_region_release(region);
}

CASE(the_heap_is_full_in_descriptors, "manual")
{
	starve_in_turn(open_with_two_nics, exchange_descriptors);
}

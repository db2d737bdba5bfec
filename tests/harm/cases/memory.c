/* What is idle never costs the program memory that it needs, and a shortage never aborts it. */
#include <sys/resource.h>

#include "case.h"

CASE(idle_bytes_stay_within_the_cap, "uffd module manual")
{
	pinfold_domain *domain = open_domain("max_bytes=1M", 1);
	char *pool = map(NULL, 16 * MIB);

	for (size_t at = 0, len = PAGE; at + len <= 16 * MIB; at += len, len += PAGE) {
		use(domain, 0, pool + at, len);
		AT_MOST(counted_bytes, MIB);
	}
	CHECK(counted_bytes);
}

CASE(the_default_cap_is_a_quarter_of_memory, "manual")
{
	AT_MOST(counter(open_domain(NULL, 1), "max_bytes"), number_in("/proc/meminfo", "MemTotal:") * KIB / 4);
}

static void slide(int nics, size_t window, size_t step, size_t growth)
{
	const size_t steps = 200, span = window + steps * (step + growth);
	pinfold_domain *domain = open_domain(NULL, nics);
	char *pool = map(NULL, span);

	for (size_t i = 0; i < steps; i++) {
		pinfold_lease lease;
		pinfold_keys keys;

		OK(pinfold_acquire(domain, i % nics, pool + i * step, window + i * growth, 0, &lease));
		for (int nic = 0; nic < nics; nic++)
			OK(pinfold_lease_keys(&lease, nic, &keys));
		pinfold_release(&lease);
	}
	AT_MOST(counter(domain, "pinned_bytes"), 2 * span);
	AT_MOST(counted_bytes, 2 * span * nics);
	OK(pinfold_domain_close(domain));
}

CASE(a_window_pins_twice_its_span_on_many_nics, "uffd manual")
{
	for (int nics = 1; nics <= 64; nics *= 4) {
		slide(nics, 32 * PAGE, PAGE, 0);
		slide(nics, 32 * PAGE, 7 * PAGE, 0);
		slide(nics, 32 * PAGE, 0, PAGE);
	}
}

CASE(a_window_pins_twice_its_span_on_nics_in_turn, "uffd manual")
{
	const size_t window = 32 * PAGE, steps = 400, span = window + steps * PAGE;
	pinfold_domain *domain = open_domain(NULL, 4);
	char *pool = map(NULL, span);

	for (size_t i = 0; i < steps; i++)
		use(domain, i % 4, pool + i * PAGE, window);
	AT_MOST(counter(domain, "pinned_bytes"), 2 * span);
}

CASE(a_domain_locks_little_under_mlockall, "uffd module manual none")
{
	char *buffer = map(NULL, PAGE);
	pinfold_domain *domain;
	size_t before;

	OK(mlockall(MCL_FUTURE));
	before = status_bytes("VmLck:");
	domain = open_domain(NULL, 1);
	use(domain, 0, buffer, PAGE);
	/* The domain's threads get work, and so their heaps if they allocate. */
	map(buffer, PAGE);
	OK(pinfold_invalidate_deferred(domain, buffer, PAGE));
	EVENTUALLY(!counted_bytes);
	AT_MOST(status_bytes("VmLck:") - before, 4 * MIB);
}

static void limit_address_space(size_t spare)
{
	OK(setrlimit(RLIMIT_AS, &(struct rlimit){ status_bytes("VmSize:") + spare, RLIM_INFINITY }));
}

/* With no cache each of these acquires would work, so evicting must make room for it. */
CASE(idle_regions_make_room_under_rlimit_as, "uffd manual")
{
	const long regions = 20000;

	for (size_t spare = 256 * KIB; spare <= 2 * MIB; spare *= 4) {
		pid_t child = fork();

		if (!child) {
			pinfold_domain *domain = open_domain(NULL, 1);
			char *pool = map(NULL, 2 * regions * PAGE);

			use(domain, 0, pool, PAGE);
			limit_address_space(spare);
			for (long i = 0; i < regions; i++)
				use(domain, 0, pool + 2 * i * PAGE, PAGE);
			OK(pinfold_domain_close(domain));
			_exit(counted_bytes != 0);
		}
		OK(wait_for(child));
	}
}

CASE(held_regions_end_in_enomem_under_rlimit_as, "uffd manual none")
{
	const long most = 200000;
	pinfold_domain *domain = open_domain(NULL, 1);
	pinfold_lease *leases = calloc(most, sizeof(*leases));
	char *pool = map(NULL, 2 * most * PAGE);
	long held = 0;
	int error;

	use(domain, 0, pool, PAGE);
	limit_address_space(MIB);
	while (!(error = pinfold_acquire(domain, 0, pool + 2 * held * PAGE, PAGE, 0, &leases[held])))
		CHECK(++held < most);
	CHECK(error == -ENOMEM && *pinfold_last_error());
	while (held--)
		pinfold_release(&leases[held]);
	use(domain, 0, pool + PAGE, PAGE);
	OK(pinfold_domain_close(domain));
	CHECK(!counted_bytes);
}

CASE(mlockall_after_opening_locks_little_too, "uffd module manual none")
{
	size_t before = status_bytes("VmSize:");

	use(open_domain(NULL, 1), 0, map(NULL, PAGE), PAGE);
	/* mlockall(MCL_CURRENT) holds the whole address space against RLIMIT_MEMLOCK. */
	AT_MOST(status_bytes("VmSize:") - before, 8 * MIB);
}

/* Ten times the work takes about ten times the instructions, as callgrind counts them. */
#include <valgrind/callgrind.h>

#include "case.h"

#define USUAL 300

static pinfold_domain *domain;
static const char *case_name;
static char *pool;
static pinfold_lease leases[10 * USUAL];
static pinfold_region *regions[10 * USUAL];

static char *page(long i)
{
	return pool + 2 * i * PAGE;
}

static void lease_the_pool(long count)
{
	OK(pinfold_acquire(domain, 0, pool, page(count) - pool, 0, leases));
}

static void lease_each(long count)
{
	for (long i = 0; i < count; i++)
		OK(pinfold_acquire(domain, 0, page(i), PAGE, 0, &leases[i]));
}

static void release_each(long count)
{
	for (long i = 0; i < count; i++)
		pinfold_release(&leases[i]);
}

static void lease_and_release_each(long count)
{
	lease_each(count);
	release_each(count);
}

static void invalidate_each(long count)
{
	for (long i = 0; i < count; i++)
		OK(pinfold_invalidate(domain, page(i), PAGE));
}

static void lease_and_invalidate_each(long count)
{
	lease_each(count);
	invalidate_each(count);
}

static void preregister_each(long count)
{
	for (long i = 0; i < count; i++)
		OK(pinfold_preregister(domain, page(i), PAGE, 0, NULL, &regions[i]));
}

static void release_regions(long count)
{
	for (long i = 0; i < count; i++)
		pinfold_region_release(regions[i]);
}

static void evict(long count)
{
	for (long i = 0; i < count; i++)
		use(domain, 0, page(i) + PAGE, PAGE);
	CHECK(counter(domain, "evictions") >= (uint64_t)count / 2);
}

static void invalidate_a_gigabyte_elsewhere(long count)
{
	for (long i = 0; i < count / 30; i++)
		OK(pinfold_invalidate(domain, page(count) + 32 * MIB, 1024 * MIB));
}

/* Starts this case again under callgrind, which writes each count to a file named after it. */
static void enter_callgrind(const char *name)
{
	char option[128];

	case_name = name;
	if (RUNNING_ON_VALGRIND)
		return;
	if (in_guest())
		skip("the guest would only count the same");
	OK(chdir(beside_the_program("")));
	snprintf(option, sizeof(option), "--callgrind-out-file=%s", name);
	execlp("valgrind", "valgrind", "-q", "--tool=callgrind", option, "./cases", "--one", name, NULL);
	CHECK(!"valgrind is installed");
}

static long instructions(const char *settings, void (*prepare)(long), void (*work)(long), long count)
{
	static int dumps;
	char file[128];
	long total;

	domain = open_domain(settings, 1);
	pool = map(NULL, 2 * count * PAGE);
	if (prepare)
		prepare(count);
	CALLGRIND_ZERO_STATS;
	work(count);
	CALLGRIND_DUMP_STATS;
	snprintf(file, sizeof(file), "%s.%d", case_name, ++dumps);
	total = number_in(file, "\nsummary:");
	OK(unlink(file));
	return total;
}

static void must_be_linear(const char *settings, void (*prepare)(long), void (*work)(long))
{
	long usual = instructions(settings, prepare, work, USUAL);

	CHECK(usual > USUAL);
	AT_MOST(instructions(settings, prepare, work, 10 * USUAL), 15 * usual);
}

CASE(no_work_is_quadratic, "manual")
{
	enter_callgrind(__func__);
	must_be_linear(NULL, NULL, lease_each);
	must_be_linear(NULL, lease_the_pool, invalidate_each);
	must_be_linear(NULL, lease_each, invalidate_each);
	must_be_linear(NULL, lease_and_invalidate_each, release_each);
	must_be_linear(NULL, NULL, preregister_each);
	must_be_linear(NULL, preregister_each, release_regions);
	must_be_linear("max_regions=16", lease_and_release_each, evict);
}

CASE(a_long_range_costs_nothing_for_regions_elsewhere, "manual")
{
	enter_callgrind(__func__);
	must_be_linear(NULL, lease_and_release_each, invalidate_a_gigabyte_elsewhere);
}

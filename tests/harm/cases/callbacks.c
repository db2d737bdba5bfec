/* Each callback makes each call, from each call that can run it. */
#include "case.h"

static pinfold_domain *domain;
static pinfold_spaces *spaces;
static char *buffer;

static void acquire_the_same_range(void)
{
	use(domain, 0, buffer, PAGE);
}

static void acquire_on_the_other_nic(void)
{
	use(domain, 1, buffer + 64, 64);
}

static void invalidate(void)
{
	OK(pinfold_invalidate(domain, buffer, PAGE));
}

static void flush(void)
{
	OK(pinfold_flush(domain));
}

static void discard(void)
{
	OK(madvise(buffer + PAGE, PAGE, MADV_DONTNEED));
	counter(domain, "regions");
}

static void preregister(void)
{
	pinfold_region *region;

	OK(pinfold_preregister(domain, buffer + PAGE, PAGE, 0, NULL, &region));
	pinfold_region_release(region);
}

static void allocate_a_slot(void)
{
	pinfold_space_info info = { .size = sizeof(info) };
	pinfold_slot slot;

	OK(pinfold_slot_allocate(spaces, "host", 64, 0, &slot, NULL));
	OK(pinfold_spaces_query(spaces, "host", &info));
	OK(pinfold_slot_free(slot));
	OK(pinfold_spaces_trim(spaces));
}

static void add_a_nic(void)
{
	add_counting_nic(domain);
}

static void (*const calls[])(void) = {
	acquire_the_same_range, acquire_on_the_other_nic, invalidate, flush, discard, preregister,
	allocate_a_slot, add_a_nic,
};

static void miss_and_invalidate(void)
{
	acquire_the_same_range();
	invalidate();
}

static void fill_and_flush(void)
{
	acquire_the_same_range();
	acquire_on_the_other_nic();
	flush();
}

static void evict(void)
{
	for (int i = 0; i < 8; i++)
		use(domain, 0, buffer + 2 * i * PAGE, PAGE);
}

static void invalidate_on_the_domains_thread(void)
{
	acquire_the_same_range();
	OK(pinfold_invalidate_deferred(domain, buffer, PAGE));
}

static void (*const causes[])(void) = {
	miss_and_invalidate, fill_and_flush, evict, invalidate_on_the_domains_thread, preregister, allocate_a_slot,
};

static void (*_Atomic pending)(void);
static atomic_int callbacks_to_pass;
static atomic_bool returned;

static void call_back_in(void)
{
	void (*call)(void) = callbacks_to_pass-- > 0 ? NULL : atomic_exchange(&pending, NULL);

	if (call) {
		call();
		returned = true;
	}
}

static void call_back_in_for_a_key(void *ctx, const pinfold_dead_key *key)
{
	call_back_in();
}

static void try_every_pair(bool on_key_death)
{
	for (size_t i = 0; i < COUNT(calls) * COUNT(causes) * 2; i++) {
		void (*cause)(void) = causes[i / 2 / COUNT(calls)];

		domain = open_domain("max_regions=4", 2);
		buffer = map(NULL, 16 * PAGE);
		OK(pinfold_spaces_open(domain, &spaces));
		if (on_key_death)
			OK(pinfold_domain_on_key_death(domain, call_back_in_for_a_key, NULL));
		/* The second callback of a cause is often the second NIC's. */
		callbacks_to_pass = i % 2 && cause != miss_and_invalidate && cause != invalidate_on_the_domains_thread;
		returned = false;
		pending = calls[i / 2 % COUNT(calls)];
		cause();
		EVENTUALLY(returned);
		pinfold_spaces_close(spaces);
		OK(pinfold_domain_close(domain));
		CHECK(!counted_bytes);
	}
}

CASE(registering_calls_back_in, "uffd module manual")
{
	on_register = call_back_in;
	try_every_pair(false);
}

CASE(deregistering_calls_back_in, "uffd module manual")
{
	on_deregister = call_back_in;
	try_every_pair(false);
}

CASE(a_key_death_callback_calls_back_in, "uffd module manual")
{
	try_every_pair(true);
}

static pthread_mutex_t big_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static atomic_bool registering;
static char *contested;

static void take_the_big_lock(void)
{
	registering = true;
	OK(pthread_mutex_lock(&big_lock));
	OK(pthread_mutex_unlock(&big_lock));
}

static void *use_the_contested(void *domain)
{
	use(domain, 0, contested, PAGE);
	return NULL;
}

CASE(a_miss_holds_the_lock_that_anothers_callback_wants, "uffd manual none")
{
	pinfold_domain *own = open_domain(NULL, 1);
	pthread_t other;

	contested = map(NULL, PAGE);
	on_register = take_the_big_lock;
	OK(pthread_mutex_lock(&big_lock));
	other = start_thread(use_the_contested, own);
	EVENTUALLY(registering);
	use_the_contested(own);
	OK(pthread_mutex_unlock(&big_lock));
	join_thread(other);
	OK(pinfold_domain_close(own));
	CHECK(!counted_bytes);
}

static pinfold_domain *closed_too_soon;
static int closing_gave;

static void try_to_close(void)
{
	closing_gave = pinfold_domain_close(closed_too_soon);
}

CASE(a_callback_cannot_close_its_domain, "manual")
{
	closed_too_soon = open_domain(NULL, 1);
	use(closed_too_soon, 0, map(NULL, PAGE), PAGE);
	on_deregister = try_to_close;
	OK(pinfold_flush(closed_too_soon));
	CHECK(closing_gave == -EBUSY);
	OK(pinfold_domain_close(closed_too_soon));
}

/* Idle regions cost a fork nothing, and no callback holds it up. */
#include "case.h"

#define LEN (4 * MIB)

static void fork_and_wait(void)
{
	pid_t child = fork();

	if (!child)
		_exit(0);
	OK(wait_for(child));
}

/* The kernel copies pinned pages for a child, and shares the others. */
static size_t bytes_copied_by_fork(void)
{
	size_t *copied = (size_t *)map_shared(PAGE);
	pid_t child = fork();

	if (!child) {
		*copied = number_in("/proc/self/smaps_rollup", "Private_Dirty:") * KIB;
		_exit(0);
	}
	OK(wait_for(child));
	return *copied;
}

CASE(a_child_shares_idle_pages, "uffd module manual")
{
	struct device *device = open_device(NULL);
	char *buffer = map(NULL, LEN);

	transfer_hits(device, buffer, LEN);
	CHECK(transfer_hits(device, buffer, LEN));
	AT_MOST(bytes_copied_by_fork(), LEN / 2);
	transfer_hits(device, buffer, LEN);
	CHECK(transfer_hits(device, buffer, LEN));
}

CASE(a_setting_keeps_idle_regions, "uffd module manual")
{
	char *buffer = map(NULL, LEN);
	struct device *device;

	setenv("PINFOLD_KEEP_ON_FORK", "on", 1);
	device = open_device(NULL);
	transfer_hits(device, buffer, LEN);
	CHECK(bytes_copied_by_fork() >= LEN);
	CHECK(transfer_hits(device, buffer, LEN));
}

CASE(every_domain_gives_way_but_keeps_what_is_held, "uffd module manual")
{
	pinfold_domain *first = open_domain(NULL, 1), *second = open_domain(NULL, 1);
	char *pool = map(NULL, 8 * PAGE);
	pinfold_region *region;
	pinfold_lease lease;

	use(first, 0, pool, PAGE);
	use(second, 0, pool + 2 * PAGE, PAGE);
	OK(pinfold_acquire(first, 0, pool + 4 * PAGE, PAGE, 0, &lease));
	OK(pinfold_preregister(second, pool + 6 * PAGE, PAGE, PINFOLD_LOCAL_WRITE, NULL, &region));
	fork_and_wait();
	CHECK(counted_bytes == (long)(2 * PAGE));
	CHECK(hits(second, pool + 6 * PAGE, PAGE));
}

static pthread_mutex_t program_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int callbacks_entered;

static void take_the_programs_lock(void)
{
	callbacks_entered++;
	pthread_mutex_lock(&program_lock);
	pthread_mutex_unlock(&program_lock);
}

static void take_it_for_a_key(void *ctx, const pinfold_dead_key *key)
{
	take_the_programs_lock();
}

static void fork_with_the_lock_held(pinfold_domain *domain)
{
	char *pool = map(NULL, 200 * PAGE);

	for (int i = 0; i < 100; i++)
		use(domain, 0, pool + 2 * i * PAGE, PAGE);
	pthread_mutex_lock(&program_lock);
	fork_and_wait();
	fork_and_wait();
	pthread_mutex_unlock(&program_lock);
	OK(pinfold_domain_close(domain));
	CHECK(callbacks_entered == 100 && !counted_bytes);
}

CASE(deregistering_wants_a_lock_that_the_forker_holds, "uffd module manual")
{
	on_deregister = take_the_programs_lock;
	fork_with_the_lock_held(open_domain(NULL, 1));
}

CASE(a_key_death_callback_wants_a_lock_that_the_forker_holds, "uffd module manual")
{
	pinfold_domain *domain = open_domain(NULL, 1);

	OK(pinfold_domain_on_key_death(domain, take_it_for_a_key, NULL));
	fork_with_the_lock_held(domain);
}

static void *miss(void *domain)
{
	use(domain, 0, map(NULL, PAGE), PAGE);
	return NULL;
}

CASE(another_thread_is_stuck_in_a_callback, "uffd module manual")
{
	pinfold_domain *domain = open_domain(NULL, 1);
	pthread_t thread;

	miss(domain);
	on_register = take_the_programs_lock;
	pthread_mutex_lock(&program_lock);
	thread = start_thread(miss, domain);
	EVENTUALLY(callbacks_entered);
	fork_and_wait();
	pthread_mutex_unlock(&program_lock);
	join_thread(thread);
}

static void fork_once(void)
{
	on_register = on_deregister = NULL;
	fork_and_wait();
}

CASE(a_callback_forks, "uffd module manual")
{
	pinfold_domain *domain = open_domain(NULL, 1);

	miss(domain);
	on_register = fork_once;
	miss(domain);
	CHECK(!on_register);
	on_deregister = fork_once;
	OK(pinfold_domain_close(domain));
	CHECK(!on_deregister && !counted_bytes);
}

/* libibverbs then keeps registered pages out of a child. */
CASE(rdmav_fork_safe_leaves_no_holes, "uffd module")
{
	struct device *device;
	char *buffer = map(NULL, 8 * PAGE);
	pid_t child;

	if (!in_guest())
		skip("it needs an RDMA device");
	setenv("RDMAV_FORK_SAFE", "1", 1);
	device = open_device("kernel_registration=off");
	transfer_hits(device, buffer, 8 * PAGE);
	CHECK(transfer_hits(device, buffer, 8 * PAGE));
	memset(buffer, 5, 8 * PAGE);
	child = fork();
	if (!child)
		_exit(buffer[3 * PAGE] != 5);
	OK(wait_for(child));
}

/* Life in another's process: the loader, cancellation and signal handlers. */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "case.h"

static struct device *device;
static atomic_int lives;

static void live_and_close(char *array, size_t len)
{
	struct device *own = open_ring(NULL);
	char *buffer = map(NULL, len);

	/* An older io_uring refuses the first page, which is the file's. */
	transfer_hits(own, array + len / 2, len / 2);
	transfer_hits(own, buffer, len);
	OK(munmap(buffer, len));
	close_device(own);
	lives++;
}

static void open_for_the_plugin(char *array, size_t len)
{
	device = open_device(NULL);
	transfer_hits(device, array, len);
}

static void close_for_the_plugin(char *array, size_t len)
{
	transfer_hits(device, array, len);
	close_device(device);
	lives++;
}

CASE(a_constructor_opens_and_a_destructor_closes, "uffd module manual none")
{
	on_load = open_for_the_plugin;
	on_unload = close_for_the_plugin;
	for (int i = 0; i < 3; i++)
		OK(dlclose(open_plugin()));
	CHECK(lives == 3);
}

CASE(the_first_domain_opens_in_a_destructor, "uffd module manual none")
{
	on_unload = live_and_close;
	OK(dlclose(open_plugin()));
	CHECK(lives == 1);
	/* And one more at exit. */
	open_plugin();
}

static atomic_bool loading;

static void hold_the_loaders_lock(char *array, size_t len)
{
	loading = true;
	EVENTUALLY(lives);
}

static void *load(void *unused)
{
	return open_plugin();
}

CASE(a_domain_lives_during_another_threads_dlopen, "uffd module manual none")
{
	static char array[128 * KIB];
	pthread_t loader;

	on_load = hold_the_loaders_lock;
	loader = start_thread(load, NULL);
	EVENTUALLY(loading);
	live_and_close(array, sizeof(array));
	join_thread(loader);
}

static void reach_a_cancellation_point(void)
{
	pthread_testcancel();
}

/* It makes no call of its own that is a cancellation point. */
static void call_everything(void)
{
	pinfold_domain *domain = open_domain(NULL, 2);
	pinfold_space_info info = { .size = sizeof(info) };
	char *pool = map(NULL, 8 * PAGE);
	pinfold_spaces *spaces;
	pinfold_region *region;
	pinfold_lease lease;
	pinfold_keys keys;
	pinfold_slot slot;

	use(domain, 0, map_shared(PAGE), PAGE);
	use(domain, 0, pool, PAGE);
	OK(pinfold_acquire(domain, 0, pool, PAGE, 0, &lease));
	OK(pinfold_lease_keys(&lease, 1, &keys));
	OK(pinfold_invalidate(domain, pool, PAGE));
	pinfold_release(&lease);
	use(domain, 0, pool, PAGE);
	OK(pinfold_invalidate_deferred(domain, pool, PAGE));
	OK(pinfold_preregister(domain, pool + 4 * PAGE, PAGE, 0, NULL, &region));
	pinfold_region_release(region);
	OK(pinfold_spaces_open(domain, &spaces));
	OK(pinfold_spaces_query(spaces, "host", &info));
	OK(pinfold_slot_allocate(spaces, "host", 100, 0, &slot, NULL));
	OK(pinfold_slot_free(slot));
	pinfold_spaces_close(spaces);
	counter(domain, "hits");
	OK(pinfold_flush(domain));
	OK(pinfold_domain_close(domain));
}

static void *call_while_cancelled(void *unused)
{
	OK(pthread_cancel(pthread_self()));
	call_everything();
	lives++;
	pthread_testcancel();
	return NULL;
}

static void cancel_a_caller(void)
{
	CHECK(join_thread(start_thread(call_while_cancelled, NULL)) == PTHREAD_CANCELED);
	CHECK(lives == 1 && !counted_bytes);
}

CASE(no_call_is_a_cancellation_point, "uffd module manual none")
{
	cancel_a_caller();
}

CASE(nor_is_one_whose_callback_has_one, "uffd module manual none")
{
	on_register = on_deregister = reach_a_cancellation_point;
	cancel_a_caller();
}

static void leave(int signal)
{
	exit(0);
}

/* Forks a process whose SIGALRM handler exits, and whose line of counters goes nowhere. */
static pid_t fork_a_leaver(bool stats)
{
	pid_t child = fork();

	if (!child) {
		if (stats) {
			setenv("PINFOLD_STATS", "1", 1);
			CHECK(dup2(open("/dev/null", O_WRONLY), STDERR_FILENO) >= 0);
		}
		signal(SIGALRM, leave);
	}
	return child;
}

static __thread long allocations_left;

static bool interrupt_an_allocation(size_t len)
{
	if (!--allocations_left)
		raise(SIGALRM);
	return true;
}

/* An allocation is a place where pinfold may hold a lock. */
CASE(exit_from_a_handler_inside_malloc, "uffd manual")
{
	const int finished = 3;

	for (int stats = 0; stats < 2; stats++) {
		int status = 0;

		for (long nth = 1; !status; nth += 1 + nth / 32) {
			pid_t child = fork_a_leaver(stats);

			if (!child) {
				allocations_left = nth;
				may_allocate = interrupt_an_allocation;
				call_everything();
				_exit(finished);
			}
			status = wait_for(child);
		}
		CHECK(WIFEXITED(status) && WEXITSTATUS(status) == finished);
	}
}

CASE(exit_from_a_handler_at_any_time, "uffd module manual")
{
	for (int i = 0; i < (in_guest() ? 6 : 100); i++) {
		pid_t child = fork_a_leaver(i % 2);

		if (!child) {
			pinfold_domain *domain = open_domain("max_regions=8", 1);
			char *pool = map(NULL, 64 * PAGE);

			OK(setitimer(ITIMER_REAL, &(struct itimerval){ .it_value.tv_usec = 200 + 17 * i }, NULL));
			for (size_t step = 0;; step++)
				use(domain, 0, pool + step % 32 * 2 * PAGE, PAGE);
		}
		OK(wait_for(child));
	}
}

static atomic_int handled_by;

static void note_the_thread(int signal)
{
	handled_by = gettid();
}

CASE(signals_go_to_the_programs_threads, "uffd module manual")
{
	sigset_t blocked;

	use(open_domain(NULL, 1), 0, map(NULL, PAGE), PAGE);
	signal(SIGUSR1, note_the_thread);
	sigfillset(&blocked);
	OK(pthread_sigmask(SIG_BLOCK, &blocked, NULL));
	OK(kill(getpid(), SIGUSR1));
	OK(pthread_sigmask(SIG_UNBLOCK, &blocked, NULL));
	EVENTUALLY(handled_by);
	CHECK(handled_by == gettid());
}

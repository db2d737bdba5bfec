/* The uffd watch's thread and descriptors never hold up the program, and do not outstay it. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include "case.h"

#define LEN (16 * PAGE)

static char *map_and_use(pinfold_domain *domain)
{
	char *buffer = map(reserve(LEN), LEN);

	*buffer = 1;
	use(domain, 0, buffer, LEN);
	use(domain, 0, buffer, LEN);
	return buffer;
}

static char *live_and_close(void)
{
	pinfold_domain *domain = open_domain(NULL, 1);
	char *buffer = map_and_use(domain);

	OK(pinfold_domain_close(domain));
	return buffer;
}

CASE(the_process_ends_with_its_last_thread, "uffd module none")
{
	live_and_close();
	pthread_exit(NULL);
}

static void *use_and_unmap(void *domain)
{
	OK(munmap(map_and_use(domain), LEN));
	return NULL;
}

/* As a daemon does. The numbers then belong to other files. */
CASE(descriptors_are_closed_between_two_domains, "uffd module none")
{
	pinfold_domain *domain;

	live_and_close();
	OK(syscall(SYS_close_range, 3, ~0u, 0));
	for (int i = 0; i < 32; i++)
		CHECK(epoll_create1(0) >= 0);
	domain = open_domain(NULL, 1);
	join_thread(start_thread(use_and_unmap, domain));
	use_and_unmap(domain);
}

CASE(descriptors_are_closed_while_a_child_lives, "uffd module none")
{
	char *buffer = live_and_close();

	if (!fork())
		for (;;)
			pause();
	OK(syscall(SYS_close_range, 3, ~0u, 0));
	OK(munmap(buffer, LEN));
}

static char *scratch;
static atomic_int discards;

static void discard_scratch(int signal)
{
	madvise(scratch, LEN, MADV_DONTNEED);
	discards++;
}

static void *miss_until_done(void *domain)
{
	char *pool = map(NULL, 64 * PAGE);

	for (size_t step = 0; discards < (in_guest() ? 100 : 500); step++)
		use(domain, 0, pool + step % 32 * 2 * PAGE, PAGE);
	return NULL;
}

/* So does a handler that calls exit(), if a destructor then frees a buffer. */
CASE(a_signal_handler_frees_memory, "uffd module none")
{
	const struct timeval period = { .tv_usec = in_guest() ? 5000 : 500 };
	pinfold_domain *domain = open_domain("max_regions=8", 1);

	scratch = map_and_use(domain);
	signal(SIGALRM, discard_scratch);
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL));
	miss_until_done(domain);
}

static atomic_int stops;

static void stay_stopped(int signal)
{
	int stop = ++stops;

	EVENTUALLY(discards >= stop);
}

/* A garbage collector stops the other threads with a signal, wherever they are. */
CASE(memory_is_freed_while_the_world_is_stopped, "uffd module none")
{
	pinfold_domain *domain = open_domain("max_regions=8", 1);
	pthread_t thread;

	scratch = map_and_use(domain);
	signal(SIGUSR1, stay_stopped);
	thread = start_thread(miss_until_done, domain);
	while (discards < (in_guest() ? 100 : 500)) {
		usleep(1000);
		OK(pthread_kill(thread, SIGUSR1));
		EVENTUALLY(stops > discards);
		discard_scratch(0);
	}
	join_thread(thread);
}

static void bind_to(int cpu)
{
	cpu_set_t only;

	CPU_ZERO(&only);
	CPU_SET(cpu, &only);
	OK(sched_setaffinity(0, sizeof(only), &only));
}

static atomic_bool moved, freed;

static void *free_on_the_other_cpu(void *domain)
{
	bind_to(1);
	moved = true;
	usleep(20000);
	use_and_unmap(domain);
	freed = true;
	return NULL;
}

CASE(the_opener_polls_in_real_time_on_its_own_cpu, "uffd module none")
{
	if (!in_guest())
		skip("it takes a CPU for itself");
	bind_to(0);
	OK(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 1 }));
	start_thread(free_on_the_other_cpu, open_domain(NULL, 1));
	EVENTUALLY(moved);
	while (!freed)
		continue;
}

static void *grow_and_unmap(void *domain)
{
	for (size_t step = 0; !freed; step++) {
		size_t len = (1 + step % 13) * PAGE;
		char *buffer = map(NULL, len), *grown;

		*buffer = 1;
		/* Hits keep the watch from backing off. */
		for (int i = 0; i < 20; i++)
			use(domain, 0, buffer, len);
		grown = mremap(buffer, len, 4 * len, MREMAP_MAYMOVE);
		/* Another thread's arming can cut it for a moment. */
		OK(grown == MAP_FAILED ? munmap(buffer, len) : munmap(grown, 4 * len));
	}
	return NULL;
}

/* munmap frees an address before it raises its event, and the list lacks what mremap has added. */
CASE(a_late_event_leaves_the_next_mapping_alone, "uffd")
{
	pinfold_domain *domain = open_domain(NULL, 1);
	pthread_t threads[4];

	for (size_t i = 0; i < COUNT(threads); i++)
		threads[i] = start_thread(grow_and_unmap, domain);
	for (int i = 0; i < (in_guest() ? 100 : 1500); i++) {
		size_t len = (1 + i % 11) * PAGE;
		char *buffer = map(NULL, len);
		pinfold_region *region;

		OK(pinfold_preregister(domain, buffer, len, 0, NULL, &region));
		sched_yield();
		OK(pinfold_region_check(region));
		pinfold_region_release(region);
		OK(munmap(buffer, len));
	}
	freed = true;
	for (size_t i = 0; i < COUNT(threads); i++)
		join_thread(threads[i]);
}

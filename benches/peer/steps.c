/* Counts a hit's instructions and system calls by tracing it, which is exact under emulation too. */
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "peer.h"

#define HITS 100

static long stops_during(struct traced traced, size_t hits, int resume)
{
	pid_t child = fork();
	long stops = 0;
	int status;

	if (child == 0) {
		void *state = traced.open(traced.settings);

		traced.run(state, 2);
		MUST(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0);
		raise(SIGSTOP);
		traced.run(state, hits);
		raise(SIGSTOP);
		_exit(0);
	}
	MUST(waitpid(child, &status, 0) == child && WIFSTOPPED(status));
	do {
		MUST(ptrace(resume, child, 0, 0) == 0 && waitpid(child, &status, 0) == child);
		stops++;
	} while (WSTOPSIG(status) == SIGTRAP);
	kill(child, SIGKILL);
	waitpid(child, &status, 0);
	return stops;
}

double stops_per_lap(struct traced traced, int resume)
{
	long more = stops_during(traced, 2 * HITS, resume) - stops_during(traced, HITS, resume);

	return (double)more / HITS;
}

static struct request *buffer;

static void *open_cache(const char *settings)
{
	struct cache *cache = cache_open(settings, UNLIMITED, UNLIMITED);

	buffer = lay_out(1, 64 * KIB);
	return cache;
}

static void run_hits(void *cache, size_t laps)
{
	cache_run(cache, buffer, 1, laps);
}

struct traced traced_hit(const char *settings)
{
	return (struct traced){ open_cache, run_hits, settings };
}

/* `settings` name the watch to compare with `manual`; NULL is UCX. The counts include the loop. */
void count_steps(const char *settings)
{
	double manual = stops_per_lap(traced_hit("watch=manual"), PTRACE_SINGLESTEP);
	double other = stops_per_lap(traced_hit(settings), PTRACE_SINGLESTEP);

	if (!settings) {
		row("hit, counted", "instructions", manual, "UCX", other, ANY_COST, 0);
		return;
	}
	/* A traced system call stops twice. */
	double calls = stops_per_lap(traced_hit(settings), PTRACE_SYSCALL) / 2;

	printf("| hit with `%s`, counted | %.0f instructions, %.0f system calls | `manual`: %.0f | %+.0f | ≤ +20, and none | %s |\n",
	       settings, other, calls, manual, other - manual,
	       calls == 0 && other <= manual + 20 ? "met" : "**missed**");
}

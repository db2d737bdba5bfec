/* Counts a hit's instructions and system calls by tracing it, which is exact under emulation too. */
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "peer.h"

#define HITS 100

static long stops_during(const char *settings, size_t hits, int resume)
{
	pid_t child = fork();
	long stops = 0;
	int status;

	if (child == 0) {
		struct cache *cache = cache_open(settings, UNLIMITED, UNLIMITED);
		struct request *buffer = lay_out(1, 64 * KIB);

		cache_run(cache, buffer, 1, 2);
		MUST(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0);
		raise(SIGSTOP);
		cache_run(cache, buffer, 1, hits);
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

static double per_hit(const char *settings, int resume)
{
	long more = stops_during(settings, 2 * HITS, resume) - stops_during(settings, HITS, resume);

	return (double)more / HITS;
}

/* `settings` name the watch to compare with `manual`; NULL is UCX. The counts include the loop. */
void count_steps(const char *settings)
{
	double manual = per_hit("watch=manual", PTRACE_SINGLESTEP);
	double other = per_hit(settings, PTRACE_SINGLESTEP);

	if (!settings) {
		row("hit, counted", "instructions", manual, "UCX", other, ANY_COST, 0);
		return;
	}
	/* A traced system call stops twice. */
	double calls = per_hit(settings, PTRACE_SYSCALL) / 2;

	printf("| hit with `%s`, counted | %.0f instructions, %.0f system calls | `manual`: %.0f | %+.0f | ≤ +20, and none | %s |\n",
	       settings, other, calls, manual, other - manual,
	       calls == 0 && other <= manual + 20 ? "met" : "**missed**");
}

/*
 * usage: differential FIRST_SEED SEEDS STEPS [ALLOCATOR]
 *
 * Runs each seed's program with no cache and under each automatic watch, with each allocator, and
 * compares the reports.
 */
#include <dlfcn.h>
#include <inttypes.h>
#include <sys/wait.h>

#include "report.h"

/* Allocators and thread stacks vary by a few mappings from run to run. */
#define STRAY_MAPPINGS 64
/* Three times the two of a registration, averaged over acquires that were picked at random. */
#define CALLS_PER_ACQUIRE 6

static const struct allocator {
	const char *name, *library;
} allocators[] = { { "glibc", "" }, { "jemalloc", "libjemalloc.so.2" }, { "mimalloc", "libmimalloc.so.2" } };

struct run {
	struct report *report;
	int file;
};

static struct report *map_report(int file)
{
	struct report *report = mmap(NULL, sizeof(*report), READ_WRITE, MAP_SHARED, file, 0);

	CHECK(report != MAP_FAILED);
	return report;
}

static struct run new_run(void)
{
	int file = memfd_create("report", 0);

	return (struct run){ map_report(file), file };
}

static bool finishes(const struct run *run, const char *watch, uint64_t seed, char *steps)
{
	char seed_text[24], file_text[24];
	int status;

	OK(ftruncate(run->file, 0));
	OK(ftruncate(run->file, sizeof(*run->report)));
	snprintf(seed_text, sizeof(seed_text), "%" PRIu64, seed);
	snprintf(file_text, sizeof(file_text), "%d", run->file);
	setenv("PINFOLD_WATCH", watch, 1);
	status = run_self((char *[]){ "differential", "--program", seed_text, steps, file_text, NULL });
	if (WIFSIGNALED(status))
		printf("the program ended by: %s\n", strsignal(WTERMSIG(status)));
	return !status;
}

static bool outcomes_agree(const struct report *plain, const struct report *cached)
{
	for (size_t i = 0; i < PHASES * MOST_THREADS; i++) {
		size_t phase = i / MOST_THREADS, thread = i % MOST_THREADS;
		const struct outcome *want = plain->outcomes[phase][thread], *got = cached->outcomes[phase][thread];

		for (int step = 0; step < MOST_STEPS && *want[step].action; step++) {
			if (!memcmp(&want[step], &got[step], sizeof(*want)))
				continue;
			printf("phase %zu, thread %zu, step %d: %s gave %d, and with no cache %s gave %d\n", phase,
			       thread, step, got[step].action, got[step].result, want[step].action, want[step].result);
			return false;
		}
	}
	return true;
}

static bool within(const char *what, long value, long bound)
{
	if (value > bound)
		printf("%s: %ld, over %ld\n", what, value, bound);
	return value <= bound;
}

static bool does_no_harm(const struct report *plain, const struct report *cached)
{
	bool good = outcomes_agree(plain, cached);

	good &= within("mappings added", cached->mappings - plain->mappings, mapping_budget() + STRAY_MAPPINGS);
	good &= within("idle bytes", cached->idle_bytes, cached->max_bytes);
	good &= within("idle bytes after a fork", cached->idle_bytes_after_fork, 0);
	good &= within("misses in a row on one buffer", cached->misses_in_a_row, MISSES_TO_RESUME);
	good &= within("registrations", cached->registrations, plain->registrations);
	/* An old kernel's mappings are read once in a while, which a short run cannot average out. */
	good &= within("system calls", cached->system_calls, CALLS_PER_ACQUIRE * cached->counted_acquires + 100);
	if (!cached->hits)
		printf("nothing was cached\n");
	if (!cached->buffers_sent)
		printf("the device moved no buffer's bytes\n");
	return good && cached->hits && cached->buffers_sent;
}

static int be_the_program(char **arguments)
{
	Dl_info allocator;

	CHECK(dladdr(dlsym(RTLD_DEFAULT, "malloc"), &allocator) && strstr(allocator.dli_fname, getenv("LD_PRELOAD")));
	run_program(strtoull(arguments[0], NULL, 0), atoi(arguments[1]), map_report(atoi(arguments[2])));
	return 0;
}

int main(int argc, char **argv)
{
	static const char *const watches[] = { "none", "uffd", "module" };
	long runs = 0, failures = 0;
	struct run plain, cached;
	uint64_t first;

	if (argc == 5 && !strcmp(argv[1], "--program"))
		return be_the_program(argv + 2);
	if (argc < 4 || atoi(argv[3]) < 1 || atoi(argv[3]) > MOST_STEPS) {
		fprintf(stderr, "usage: differential FIRST_SEED SEEDS STEPS [ALLOCATOR], with 1 to %d steps\n", MOST_STEPS);
		return 2;
	}
	setlinebuf(stdout);
	/* These two would keep freed pages for longer than a run lasts. mimalloc's releases differ in the names. */
	setenv("MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0", 1);
	setenv("MIMALLOC_PAGE_RESET", "1", 1);
	setenv("MIMALLOC_DECOMMIT_DELAY", "0", 1);
	setenv("MIMALLOC_PURGE_DELAY", "0", 1);
	plain = new_run();
	cached = new_run();
	first = strtoull(argv[1], NULL, 0);

	for (uint64_t seed = first; seed - first < strtoull(argv[2], NULL, 0); seed++) {
		for (const struct allocator *it = allocators; it < allocators + COUNT(allocators); it++) {
			if (argc > 4 && strcmp(argv[4], it->name))
				continue;
			setenv("LD_PRELOAD", it->library, 1);
			for (size_t i = 0; i < COUNT(watches) - !in_guest(); i++) {
				if (!can_open(watches[i])) {
					printf("skipped under %s: the kernel is too old\n", watches[i]);
					continue;
				}
				runs++;
				if (finishes(i ? &cached : &plain, watches[i], seed, argv[3]) &&
				    (!i || does_no_harm(plain.report, cached.report)))
					continue;
				printf("FAILED: seed %" PRIu64 " with %s under %s. To repeat it: tools/test harm "
				       "--seed %" PRIu64 " --seeds 1 --steps %s%s%s\n",
				       seed, it->name, watches[i], seed, argv[3], in_guest() ? " --kernel " : "",
				       getenv("VM_KERNEL") ?: "");
				failures++;
				if (!i)
					break;
			}
		}
	}
	printf("%ld runs, %ld failed\n", runs, failures);
	return failures || !runs;
}

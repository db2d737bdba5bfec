/* A random program: its surroundings, and phases in which one thread or several take steps. */
#include "actor.h"

static char globals[MOST_THREADS][OWN_BYTES];

struct part {
	struct actor actor;
	struct outcome *outcomes;
	int steps;
	/* How many small buffers it then allocates and leases, keeping them all. */
	long hoard;
};

static void hoard(struct part *part)
{
	char **buffers = calloc(part->hoard, sizeof(*buffers));

	for (long i = 0; i < part->hoard; i++) {
		CHECK((buffers[i] = malloc(PAGE)));
		*buffers[i] = 1;
		use(part->actor.device->domain, 1, buffers[i], PAGE);
		use(part->actor.device->domain, 1, buffers[i], PAGE);
	}
	raise_to(&part->actor.report->mappings, mappings());
	for (long i = 0; i < part->hoard; i++)
		free(buffers[i]);
	free(buffers);
}

static void *play(void *argument)
{
	struct part *part = argument;
	struct actor *actor = &part->actor;
	char stack[OWN_BYTES];

	actor->stack = stack;
	for (int step = 0; step < part->steps; step++) {
		take_a_step(actor, &part->outcomes[step]);
		if (actor->alone)
			raise_to(&actor->report->idle_bytes, counter(actor->device->domain, "pinned_bytes"));
	}
	raise_to(&actor->report->mappings, mappings());
	if (part->hoard)
		hoard(part);
	free_buffers(actor);
	actor->stack = NULL;
	return NULL;
}

static void live_in_a_constructor(char *array, size_t len)
{
	pinfold_domain *domain = open_domain(NULL, 1);

	use(domain, 0, array, len);
	OK(pinfold_domain_close(domain));
}

void run_program(uint64_t seed, int steps, struct report *report)
{
	static const char *const caps[] = { NULL, NULL, "max_bytes=1M", "max_bytes=4M, max_regions=6" };
	/* The seed's low bits choose these, so that any four seeds in a row have each of them. */
	bool hoards = seed % 4 == 0, old_kernel = seed % 2, counts_calls = seed % 4 == 1 || seed % 4 == 2;
	long hoarded = mapping_budget() < 20000 ? mapping_budget() * 5 / 4 : 20000;
	uint64_t random = seed;
	struct device *device;

	if (old_kernel)
		imitate_old_kernel();
	add_mappings(draw(&random, 2) ? 1000 : 2);
	if (seed % 4 == 3)
		limit_locked_memory(8 * MIB);
	on_load = on_unload = draw(&random, 2) ? live_in_a_constructor : NULL;
	device = open_device(caps[draw(&random, COUNT(caps))]);
	add_counting_nic(device->domain);
	report->max_bytes = counter(device->domain, "max_bytes");

	for (int phase = 0; phase < PHASES; phase++) {
		int threads = phase % 2 == 0 ? 2 + draw(&random, MOST_THREADS - 1) : 1;
		struct part parts[MOST_THREADS];
		pthread_t started[MOST_THREADS];

		/* Counting slows every later call. */
		if (phase == PHASES - 1 && counts_calls)
			count_system_calls();
		for (int i = 0; i < threads; i++) {
			parts[i] = (struct part){
				.actor = { .random = draw(&random, UINT64_MAX), .global = globals[i],
					   .alone = threads == 1, .device = device, .report = report },
				.outcomes = report->outcomes[phase][i],
				.steps = steps,
				.hoard = hoards && phase == 2 && i == 1 ? hoarded : 0,
			};
			if (i)
				started[i] = start_thread(play, &parts[i]);
		}
		play(&parts[0]);
		for (int i = 1; i < threads; i++)
			join_thread(started[i]);
	}
	report->registrations = counter(device->domain, "registrations");
	report->hits = counter(device->domain, "hits");
	close_device(device);
	CHECK(!counted_bytes);
}

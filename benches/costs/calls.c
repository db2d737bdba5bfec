/* The time of each call in a usual domain, and with ten times as much of one thing. */
#include "costs.h"

enum dimension { REGIONS, HELD, EVER_HELD, CHANGES, NICS, THREADS, LENGTH, DIMENSIONS };

static const char *const dimension_names[] = { "regions", "held", "ever held", "changes", "NICs", "threads", "length" };
static const long usual[DIMENSIONS] = { 5000, 1000, 5000, 5000, 4, 16, 256 * KIB };

static struct {
	pinfold_domain *domain;
	size_t len;
	uint32_t last_nic;
	int dmabuf;
	/* `hot` stays cached. `cold` is not, between measurements. */
	char *hot, *cold, *vast, *changing;
	long changes;
	pinfold_lease lease;
	pinfold_region *region;
	pinfold_spaces *spaces;
	pinfold_slot slot;
	pinfold_descriptor_table *table;
	uint64_t key;
	char packed[8192];
	size_t packed_len;
} scene;

static double spent;

#define TIMED(call)                                 \
	do {                                        \
		double start_ = nanoseconds();      \
		call;                               \
		spent += nanoseconds() - start_;    \
	} while (0)

/* For a call that is quicker than the clock. */
#define TIMED_IN_A_ROW(call)                               \
	do {                                               \
		double start_ = nanoseconds();             \
		for (int i_ = 0; i_ < 16; i_++)            \
			call;                              \
		spent += (nanoseconds() - start_) / 16;    \
	} while (0)

static void forget_cold(void)
{
	OK(pinfold_invalidate(scene.domain, scene.cold, scene.len));
}

static void hit(void)
{
	TIMED_IN_A_ROW(use(scene.domain, 0, scene.hot, scene.len));
}

static void try_once(void)
{
	pinfold_lease lease;

	if (!pinfold_try_acquire(scene.domain, 0, scene.hot, scene.len, PINFOLD_LOCAL_WRITE, &lease))
		pinfold_release(&lease);
}

static void try_hit(void)
{
	TIMED_IN_A_ROW(try_once());
}

/* The hit that follows keeps the uffd watch from backing off. */
static void miss(void)
{
	TIMED(use(scene.domain, 0, scene.cold, scene.len));
	use(scene.domain, 0, scene.cold, scene.len);
	forget_cold();
}

static void miss_on_a_gigabyte(void)
{
	TIMED(use(scene.domain, 0, scene.vast, 1024 * MIB));
	OK(pinfold_invalidate(scene.domain, scene.vast, PAGE));
}

static void invalidate_a_gigabyte(void)
{
	TIMED(OK(pinfold_invalidate(scene.domain, scene.vast, 1024 * MIB)));
}

static void exact(void)
{
	pinfold_lease lease;

	TIMED(OK(pinfold_acquire_exact(scene.domain, 0, scene.cold, scene.len, 0, &lease)); pinfold_release(&lease));
}

static void hit_of_a_kind(void)
{
	pinfold_lease lease;

	TIMED(OK(pinfold_acquire_kind(scene.domain, 0, PINFOLD_KIND_SYSTEM, scene.hot, scene.len, 0, &lease));
	      pinfold_release(&lease));
}

/* A counting NIC takes any file for a dma-buf. */
static void use_the_dmabuf(void)
{
	pinfold_lease lease;

	OK(pinfold_acquire_dmabuf(scene.domain, 0, scene.dmabuf, 0, scene.len, 0, &lease));
	pinfold_release(&lease);
}

static void dmabuf_hit(void)
{
	use_the_dmabuf();
	TIMED(use_the_dmabuf());
}

static void invalidate_dmabuf(void)
{
	use_the_dmabuf();
	TIMED(OK(pinfold_invalidate_dmabuf(scene.domain, scene.dmabuf)));
}

static void known_keys(void)
{
	pinfold_keys keys;

	TIMED_IN_A_ROW(OK(pinfold_lease_keys(&scene.lease, scene.last_nic, &keys)));
}

static void new_keys(void)
{
	pinfold_lease lease;
	pinfold_keys keys;

	OK(pinfold_acquire(scene.domain, 0, scene.cold, scene.len, 0, &lease));
	TIMED(OK(pinfold_lease_keys(&lease, scene.last_nic, &keys)));
	pinfold_release(&lease);
	forget_cold();
}

static void lease_query(void)
{
	pinfold_lease_info info = { .size = sizeof(info) };

	TIMED_IN_A_ROW(OK(pinfold_lease_query(&scene.lease, &info)));
}

static void invalidate(void)
{
	use(scene.domain, 0, scene.cold, scene.len);
	TIMED(forget_cold());
}

static void invalidate_under_a_lease(void)
{
	static long next;

	TIMED(OK(pinfold_invalidate(scene.domain, scene.changing + (next++ % scene.changes * 2 + 1) * PAGE, 64)));
}

static void last_release(void)
{
	pinfold_lease lease;

	OK(pinfold_acquire(scene.domain, 0, scene.cold, scene.len, 0, &lease));
	forget_cold();
	TIMED(pinfold_release(&lease));
}

static void invalidate_deferred(void)
{
	use(scene.domain, 0, scene.cold, scene.len);
	TIMED(OK(pinfold_invalidate_deferred(scene.domain, scene.cold, scene.len)));
	forget_cold();
}

static void read_a_counter(void)
{
	TIMED(counter(scene.domain, "hits"));
}

static void describe_domain(void)
{
	uint32_t count;

	TIMED(watch_of(scene.domain); OK(pinfold_domain_nic_count(scene.domain, &count)));
}

static void count_leases(void)
{
	TIMED(counter(scene.domain, "leases"));
}

static pinfold_region *preregister_at(char *addr)
{
	pinfold_region *region;

	OK(pinfold_preregister(scene.domain, addr, scene.len, PINFOLD_REMOTE_READ, NULL, &region));
	return region;
}

static void preregister(void)
{
	pinfold_region *region;

	TIMED(region = preregister_at(scene.cold));
	pinfold_region_release(region);
}

static void region_release(void)
{
	pinfold_region *region = preregister_at(scene.cold);

	TIMED(pinfold_region_release(region));
}

static void pack(void)
{
	scene.packed_len = sizeof(scene.packed);
	TIMED(OK(pinfold_region_key(scene.region, &scene.key));
	      OK(pinfold_region_pack(scene.region, scene.packed, &scene.packed_len)));
}

static void remove_and_insert(void)
{
	TIMED(OK(pinfold_descriptor_remove(scene.table, scene.key));
	      OK(pinfold_descriptor_insert(scene.table, scene.packed, scene.packed_len, NULL)));
}

static void descriptor_query(void)
{
	pinfold_descriptor_info info = { .size = sizeof(info) };

	TIMED_IN_A_ROW(OK(pinfold_descriptor_query(scene.table, scene.key, &info)));
}

static void resolve(void)
{
	pinfold_remote_address remote;

	TIMED_IN_A_ROW(OK(pinfold_descriptor_resolve(scene.table, scene.key, scene.last_nic, 0, scene.len, &remote)));
}

static void allocate_and_free(void)
{
	pinfold_slot slot;

	TIMED(OK(pinfold_slot_allocate(scene.spaces, "host", scene.len, 0, &slot, NULL)); OK(pinfold_slot_free(slot)));
}

static void register_and_deregister(void)
{
	pinfold_slot slot;

	TIMED(OK(pinfold_slot_register(scene.spaces, scene.cold, scene.len, 0, &slot));
	      OK(pinfold_slot_deregister(slot)));
}

static void describe_slot(void)
{
	pinfold_slot_info info = { .size = sizeof(info) };
	pinfold_keys keys;

	TIMED(OK(pinfold_slot_query(scene.slot, &info)); OK(pinfold_slot_keys(scene.slot, scene.last_nic, &keys)));
}

/* A tenth of the length, so that both sizes fit the processor's cache. */
static void slot_memset(void)
{
	TIMED(OK(pinfold_slot_memset(scene.slot, 0, 1, scene.len / 10)));
}

static void spaces_query(void)
{
	pinfold_space_info info = { .size = sizeof(info) };

	TIMED(OK(pinfold_spaces_query(scene.spaces, "host", &info)));
}

static void spaces_list(void)
{
	char names[1024];

	TIMED(OK(pinfold_spaces_list(scene.spaces, names, &(size_t){ sizeof(names) })));
}

static void spaces_trim(void)
{
	TIMED(OK(pinfold_spaces_trim(scene.spaces)));
}

static void spaces_open_and_close(void)
{
	pinfold_spaces *spaces;

	TIMED(OK(pinfold_spaces_open(scene.domain, &spaces)); pinfold_spaces_close(spaces));
}

static void domain_open_and_close(void)
{
	TIMED(OK(pinfold_domain_close(open_domain(NULL, scene.last_nic + 1))));
}

/* Last, since it fills the cache to its limit. */
static void miss_and_evict(void)
{
	static const long ring = 1 << 19;
	static char *pool;
	static long next;

	if (!pool) {
		pool = map(NULL, 2 * ring * PAGE);
		for (uint64_t before = counter(scene.domain, "evictions"); counter(scene.domain, "evictions") == before;)
			for (int i = 0; i < 100; i++)
				use(scene.domain, 0, pool + next++ * 2 * PAGE, PAGE);
	}
	TIMED(use(scene.domain, 0, pool + next++ % ring * 2 * PAGE, PAGE));
}

#define BY(dimension) (1u << (dimension))

static const struct call {
	const char *name;
	void (*run)(void);
	/* The dimensions that are part of its job, with which it may grow. */
	unsigned int job;
} calls[] = {
	{ "`acquire` and `release`, a hit", hit },
	{ "`try_acquire` and `release`", try_hit },
	{ "`acquire` and `release`, a miss", miss },
	{ "the same, on 1 GiB", miss_on_a_gigabyte },
	{ "`acquire_exact` and `release`", exact },
	{ "`acquire_kind` and `release`, a hit", hit_of_a_kind },
	{ "`acquire_dmabuf` and `release`, a hit", dmabuf_hit },
	{ "`invalidate_dmabuf`", invalidate_dmabuf, BY(THREADS) },
	{ "`lease_keys`, registered", known_keys },
	{ "`lease_keys`, not yet", new_keys },
	{ "`lease_query`", lease_query },
	{ "`invalidate`, one idle region", invalidate, BY(THREADS) },
	{ "`invalidate`, 1 GiB with no region", invalidate_a_gigabyte },
	{ "`invalidate` under a lease", invalidate_under_a_lease },
	{ "`release`, the last of an invalid region", last_release, BY(THREADS) },
	{ "`invalidate_deferred`", invalidate_deferred },
	{ "`stat` of hits", read_a_counter, BY(THREADS) | BY(NICS) },
	{ "`stat` of leases", count_leases, BY(THREADS) | BY(NICS) | BY(HELD) },
	{ "`domain_watch` and `domain_nic_count`", describe_domain },
	{ "`preregister`", preregister, BY(NICS) },
	{ "`region_release`", region_release, BY(NICS) | BY(THREADS) },
	{ "`region_key` and `region_pack`", pack, BY(NICS) },
	{ "`descriptor_remove` and `_insert`", remove_and_insert, BY(NICS) },
	{ "`descriptor_query`", descriptor_query, BY(NICS) },
	{ "`descriptor_resolve`", resolve },
	{ "`slot_allocate` and `_free`", allocate_and_free },
	{ "`slot_register` and `_deregister`", register_and_deregister, BY(NICS) },
	{ "`slot_query` and `slot_keys`", describe_slot },
	{ "`slot_memset`", slot_memset, BY(LENGTH) },
	{ "`spaces_query`", spaces_query },
	{ "`spaces_list`", spaces_list },
	{ "`spaces_trim`", spaces_trim },
	{ "`spaces_open` and `_close`", spaces_open_and_close },
	{ "`domain_open`, NICs and `_close`", domain_open_and_close, BY(NICS) },
	{ "`acquire` and `release`, evicting", miss_and_evict, BY(THREADS) },
};

static atomic_long threads_ready;

static void *hit_and_stay(void *unused)
{
	use(scene.domain, 0, scene.hot, scene.len);
	threads_ready++;
	pause();
	return NULL;
}

/* A tenth as many slots and descriptors as regions, and a free gap beside each slot. */
static void add_slots_and_descriptors(long count)
{
	pinfold_preregister_options one_nic = { .size = sizeof(one_nic), .nics = &(uint32_t){ 0 }, .nic_count = 1 };
	pinfold_slot *slots = calloc(2 * count, sizeof(*slots));

	OK(pinfold_spaces_open(scene.domain, &scene.spaces));
	for (long i = 0; i < 2 * count; i++)
		OK(pinfold_slot_allocate(scene.spaces, "host", PAGE, 0, &slots[i], NULL));
	for (long i = 0; i < count; i++)
		OK(pinfold_slot_free(slots[2 * i]));
	OK(pinfold_slot_allocate(scene.spaces, "host", scene.len, 0, &scene.slot, NULL));

	OK(pinfold_descriptor_table_create(&scene.table));
	for (uint64_t key = 1; key <= (uint64_t)count; key++) {
		one_nic.key = &(uint64_t){ key << 32 };
		OK(pinfold_preregister(scene.domain, scene.cold, PAGE, PINFOLD_REMOTE_READ, &one_nic, &scene.region));
		pack();
		OK(pinfold_descriptor_insert(scene.table, scene.packed, scene.packed_len, NULL));
		pinfold_region_release(scene.region);
	}
	scene.region = preregister_at(map(NULL, scene.len));
	pack();
	OK(pinfold_descriptor_insert(scene.table, scene.packed, scene.packed_len, NULL));
}

static void set_the_scene(const long *size)
{
	static pinfold_lease on_changing;
	char settings[64];

	snprintf(settings, sizeof(settings), "max_bytes=1000G, max_regions=%ld", size[REGIONS] + 1000);
	scene.domain = open_domain(settings, size[NICS]);
	scene.last_nic = size[NICS] - 1;
	scene.len = size[LENGTH];
	OK(ftruncate(scene.dmabuf = memfd_create("dmabuf", 0), scene.len));
	scene.hot = map(reserve(scene.len), scene.len);
	scene.cold = map(reserve(scene.len), scene.len);
	scene.vast = map(reserve(1024 * MIB), 1024 * MIB);
	OK(pinfold_acquire(scene.domain, 0, scene.hot, scene.len, PINFOLD_LOCAL_WRITE, &scene.lease));
	add_slots_and_descriptors(size[REGIONS] / 10);
	add_regions(scene.domain, size[REGIONS]);
	release_all(hold(scene.domain, size[EVER_HELD]), size[EVER_HELD]);
	hold(scene.domain, size[HELD]);
	for (long i = 0; i < size[THREADS]; i++)
		start_thread(hit_and_stay, NULL);
	EVENTUALLY(threads_ready == size[THREADS]);

	scene.changes = size[CHANGES];
	scene.changing = map(NULL, 2 * scene.changes * PAGE);
	OK(pinfold_acquire(scene.domain, 0, scene.changing, 2 * scene.changes * PAGE, 0, &on_changing));
	for (long i = 0; i < scene.changes; i++)
		invalidate_under_a_lease();
}

/* The mean of the quickest of several batches, since other work on the machine only adds time. */
static double time_of(const struct call *call)
{
	const int batches = 9, runs = 40;
	double least = 1e18;

	for (int batch = 0; batch < batches; batch++) {
		spent = 0;
		for (int run = 0; run < runs; run++)
			call->run();
		if (spent / runs < least)
			least = spent / runs;
	}
	return least;
}

static void time_every_call(int grown, double *times)
{
	long size[DIMENSIONS];

	for (int i = 0; i < DIMENSIONS; i++)
		size[i] = usual[i] * (i == grown ? 10 : 1);
	set_the_scene(size);
	for (size_t i = 0; i < COUNT(calls); i++) {
		double time = time_of(&calls[i]);

		if (!times[i] || time < times[i])
			times[i] = time;
	}
}

int measure_calls(void)
{
	double (*times)[COUNT(calls)] = (void *)map_shared((DIMENSIONS + 1) * sizeof(*times));
	const double *usual_times = times[DIMENSIONS];
	int over = 0;

	for (int round = 0; round < 2; round++)
		for (int grown = 0; grown <= DIMENSIONS; grown++)
			IN_A_CHILD(time_every_call(grown, times[grown]));

	printf("| call | ns |");
	for (int i = 0; i < DIMENSIONS; i++)
		printf(" %s |", dimension_names[i]);
	puts("\n|---|--:|--:|--:|--:|--:|--:|--:|--:|");
	for (size_t call = 0; call < COUNT(calls); call++) {
		printf("| %s | %.0f |", calls[call].name, usual_times[call]);
		for (int i = 0; i < DIMENSIONS; i++) {
			double growth = times[i][call] / usual_times[call];
			bool is_over = growth > (calls[call].job & BY(i) ? 30 : 3);

			printf(" %.1f%s |", growth, is_over ? " !" : "");
			over += is_over;
		}
		puts("");
	}
	return over;
}

/*
 * Threads allocate, acquire, transfer and free, while the heap is trimmed, regions are evicted,
 * callbacks allocate, and domains open and close. It ends, and no key is stale.
 *
 * usage: churn malloc|mmap ROUNDS
 */
#include <dlfcn.h>
#include <inttypes.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "ring.h"

enum { THREADS = 3, LONGEST_LEASE = 64 << 10 };

/* In the builds that have hooks: reports unmaps to this domain, or with NULL stops. */
void report_unmaps_to(pinfold_domain *domain) __attribute__((weak));

static pinfold_domain *domain;
static uint32_t allocating_nic;
static bool use_mmap;
static unsigned int rounds;
static atomic_int working = THREADS;
/* Shows ThreadSanitizer that dereg comes after reg: it cannot see the library's own locks. */
static atomic_uint callbacks;

/* An allocator gives memory back from inside the callbacks too. */
static int allocating_reg(void *ctx, void *addr, size_t len, uint32_t access,
			  struct pinfold_keys *keys, void **cookie)
{
	(void)ctx, (void)access;
	*keys = (struct pinfold_keys){ (uintptr_t)addr, len };
	*cookie = malloc(4 * len);
	callbacks++;
	return *cookie ? 0 : -ENOMEM;
}

static void freeing_dereg(void *ctx, void *cookie)
{
	(void)ctx;
	callbacks++;
	free(cookie);
}

static const struct pinfold_registrar_ops allocating = {
	.size = sizeof(allocating),
	.reg = allocating_reg,
	.dereg = freeing_dereg,
};

/* What allocators do after a while, done now. */
static void trim(void)
{
	int (*mallctl)(const char *, void *, size_t *, void *, size_t) = dlsym(RTLD_DEFAULT, "mallctl");
	void (*mi_collect)(bool) = dlsym(RTLD_DEFAULT, "mi_collect");

	if (mallctl)
		OK(mallctl("arena.4096.purge", NULL, NULL, NULL, 0));
	else if (mi_collect)
		mi_collect(true);
	else
		malloc_trim(0);
}

static void transfer(struct ring *ring, char *buffer, size_t len, uint64_t stamp)
{
	char *last = buffer + len - sizeof(stamp);
	struct pinfold_lease lease;
	struct pinfold_keys keys;

	memcpy(buffer, &stamp, sizeof(stamp));
	memcpy(last, &stamp, sizeof(stamp));
	OK(pinfold_acquire(domain, ring->nic, buffer, len, PINFOLD_LOCAL_WRITE, &lease));
	if (ring_read(ring, &lease, buffer) != stamp || ring_read(ring, &lease, last) != stamp)
		CHECK(!"stale key");
	OK(pinfold_lease_keys(&lease, allocating_nic, &keys));
	CHECK(keys.lkey <= (uintptr_t)buffer && (uintptr_t)buffer + len <= keys.lkey + keys.rkey);
	pinfold_release(&lease);
}

static void *work(void *number)
{
	unsigned int seed = (uintptr_t)number, round;
	uint64_t stamp = (uint64_t)seed << 32;
	struct ring ring;

	ring_add(&ring, domain);
	for (round = 0; round < rounds; round++) {
		size_t size = (size_t)24 << rand_r(&seed) % 18;
		size_t len = size < LONGEST_LEASE ? size : LONGEST_LEASE;
		char *buffer = use_mmap ? map(NULL, size) : malloc(size);

		CHECK(buffer);
		transfer(&ring, buffer, len, stamp++);
		transfer(&ring, buffer, len, stamp++);
		if (use_mmap)
			OK(munmap(buffer, size));
		else
			free(buffer);
		if (round % 8 == 0)
			trim();
	}
	working--;
	return NULL;
}

static void open_use_and_close(void)
{
	char *buffer = calloc(1, LONGEST_LEASE);
	struct pinfold_lease lease;
	pinfold_domain *passing;
	uint32_t nic;

	OK(pinfold_domain_open(NULL, &passing));
	OK(pinfold_domain_add_registrar(passing, &allocating, NULL, &nic));
	OK(pinfold_acquire(passing, nic, buffer, LONGEST_LEASE, 0, &lease));
	pinfold_release(&lease);
	free(buffer);
	OK(pinfold_domain_close(passing));
}

int main(int argc, char **argv)
{
	struct pinfold_config config = { .size = sizeof(config), .max_regions = 8 };
	pthread_t threads[THREADS];
	Dl_info allocator;
	uintptr_t i;

	CHECK(argc == 3);
	use_mmap = !strcmp(argv[1], "mmap");
	rounds = atoi(argv[2]);
	alarm(120);
	/* glibc would raise its thresholds, and soon give nothing back. */
	mallopt(M_TRIM_THRESHOLD, 64 << 10);

	OK(pinfold_domain_open(&config, &domain));
	OK(pinfold_domain_add_registrar(domain, &allocating, NULL, &allocating_nic));
	if (report_unmaps_to)
		report_unmaps_to(domain);
	for (i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, work, (void *)(i + 1)));
	while (working) {
		open_use_and_close();
		usleep(2000);
	}
	for (i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));

	CHECK(dladdr(dlsym(RTLD_DEFAULT, "malloc"), &allocator));
	printf("none stale with %s: %" PRIu64 " hits, %" PRIu64 " invalidations\n",
	       allocator.dli_fname, counter(domain, "hits"), counter(domain, "invalidations"));
	CHECK(watch_of(domain) == PINFOLD_WATCH_NONE || counter(domain, "invalidations"));
	if (report_unmaps_to)
		report_unmaps_to(NULL);
	OK(pinfold_domain_close(domain));
	return 0;
}

/* usage: beside_ucx NIC WATCH. UCX's rcache, with its hooks in libc, caches the same buffers. */
#include <malloc.h>
#include <ucm/api/ucm.h>
#include <ucp/api/ucp_version.h>
#include <ucs/memory/rcache.h>
#include <unistd.h>

#include "client.h"

static int registrations;

static ucs_status_t count(void *context, ucs_rcache_t *cache, void *arg, ucs_rcache_region_t *region, uint16_t flags)
{
	registrations++;
	return UCS_OK;
}

static void forget(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region)
{
}

static void describe(void *context, ucs_rcache_t *cache, ucs_rcache_region_t *region, char *text, size_t len)
{
	*text = 0;
}

/* Says whether it was a hit. */
static int ucx_get(ucs_rcache_t *cache, char *buffer)
{
	ucs_rcache_region_t *region;
	int before = registrations;

#if UCP_API_MINOR >= 16
	OK(ucs_rcache_get(cache, buffer, LEN, getpagesize(), PROT_READ, NULL, &region));
#else
	OK(ucs_rcache_get(cache, buffer, LEN, PROT_READ, NULL, &region));
#endif
	ucs_rcache_region_put(cache, region);
	return registrations == before;
}

/* Both miss, then both hit. */
static void use_in_both(struct client *client, ucs_rcache_t *cache, char *buffer)
{
	for (int hits = 0; hits <= 1; hits++) {
		EQUAL(ucx_get(cache, buffer), hits);
		EQUAL(client_send(client, buffer), hits);
	}
}

int main(int argc, char **argv)
{
	static const ucs_rcache_ops_t ops = { .mem_reg = count, .mem_dereg = forget, .dump_region = describe };
	ucs_rcache_params_t params = {
		.region_struct_size = sizeof(ucs_rcache_region_t), .ops = &ops,
		.ucm_events = UCM_EVENT_VM_UNMAPPED, .ucm_event_priority = 1000,
		.max_regions = -1, .max_size = -1, .max_unreleased = -1,
#if UCP_API_MINOR < 16
		.alignment = getpagesize(), .max_alignment = getpagesize(),
#endif
	};
	ucs_rcache_t *cache;

	EQUAL(argc, 3);
	OK(ucs_rcache_create(&params, "beside pinfold", NULL, &cache));

	struct client *client = client_open(argv[1], argv[2]);
	char *buffer = map_buffer();

	/* UCX misses after the first round only if its hooks are at work. */
	for (int round = 0; round < 3; round++) {
		use_in_both(client, cache, buffer);
		remap(buffer);
	}
	TRUE(mallopt(M_MMAP_THRESHOLD, 16 * LEN));
	for (int round = 0; round < 3; round++) {
		char *block = malloc(64 * LEN);

		use_in_both(client, cache, block + LEN);
		free(block);
	}
	client_close(client);
	ucs_rcache_destroy(cache);
	return 0;
}

/* Puts through pinfold's C API, with its default settings. PINFOLD_FABRIC chooses the provider. */
#include <stdio.h>
#include <stdlib.h>

#include <pinfold.h>

#include "contender.h"

#define TRY(call) do { if (call) fprintf(stderr, "%s\n", pinfold_last_error()), exit(1); } while (0)

static struct pinfold_domain *domain;
static struct pinfold_team *team;
static pinfold_segment segment;
static uint32_t rank, endpoint;
static char meeting[32], *source;

void contender_open(bool is_target, const char *variant, int port, char *memory, size_t len)
{
	struct pinfold_memory_kind *kind;

	rank = !is_target;
	source = memory;
	snprintf(meeting, sizeof(meeting), "127.0.0.1:%d", port);
	TRY(pinfold_domain_open(NULL, &domain));
	TRY(pinfold_domain_add_devices(domain, "all", NULL));
	if (is_target) {
		/* Not pinfold_attach, so that every contender gets the same kind of pages. */
		TRY(pinfold_memory_kind_create(domain, "host", &kind));
		TRY(pinfold_segment_create(kind, memory, len, &segment));
	}
}

void contender_meet(void)
{
	struct pinfold_tcp *tcp;

	TRY(pinfold_tcp_join(meeting, rank, 2, 20000, &tcp));
	TRY(pinfold_team_create(domain, rank, 2, NULL, &team));
	TRY(pinfold_endpoint_create(team, NULL, 0, &endpoint));
	if (segment)
		TRY(pinfold_bind(team, endpoint, segment));
	TRY(pinfold_publish(team, &endpoint, segment != 0, pinfold_tcp_all_gather, tcp));
	pinfold_tcp_close(tcp);
}

void contender_put(const struct block *blocks, size_t count, size_t times, size_t piece, size_t window)
{
	struct pinfold_block *batch = calloc(count, sizeof(*batch));

	if (!batch)
		abort();
	for (size_t i = 0; i < count; i++)
		batch[i] = (struct pinfold_block){
			.local = source + blocks[i].from,
			.len = blocks[i].len,
			.remote.offset = blocks[i].to,
			.operation = PINFOLD_PUT,
		};
	while (times--) {
		if (count == 1)
			TRY(pinfold_put(team, endpoint, batch->remote, batch->local, batch->len, NULL));
		else
			TRY(pinfold_batch(team, endpoint, batch, count, NULL, 0, NULL));
	}
	free(batch);
}

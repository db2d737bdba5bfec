/*
 * Each rank puts a greeting in the next rank's segment, and says so with a notice. It takes the
 * three steps that pinfold_attach would take at once. Start it with a launcher, or once for each rank:
 *
 *     cc put_get.c $(pkg-config --cflags --libs pinfold) -o put_get
 *     mpirun -n 4 ./put_get
 *     ./put_get 10.0.0.1:7471 RANK SIZE
 *
 * On a machine with no RDMA device, set PINFOLD_FABRIC=tcp.
 */
#include <stdio.h>
#include <stdlib.h>

#include <pinfold.h>

#define TRY(call) do { if (call) return fprintf(stderr, "%s\n", pinfold_last_error()), 1; } while (0)

int main(int argc, char **argv)
{
	struct pinfold_location next = { 0 };
	struct pinfold_memory_kind *kind;
	struct pinfold_domain *domain;
	uint32_t rank, size, ep, sender;
	struct pinfold_team *team;
	struct pinfold_pmix *pmix = NULL;
	struct pinfold_tcp *tcp = NULL;
	pinfold_all_gather all_gather;
	void *ranks;
	pinfold_segment segment;
	char inbox[100], text[100];
	size_t len;

	if (argc == 1) {
		TRY(pinfold_pmix_join(&pmix, &rank, &size));
		all_gather = pinfold_pmix_all_gather;
		ranks = pmix;
	} else if (argc == 4) {
		rank = atoi(argv[2]);
		size = atoi(argv[3]);
		TRY(pinfold_tcp_join(argv[1], rank, size, 60000, &tcp));
		all_gather = pinfold_tcp_all_gather;
		ranks = tcp;
	} else {
		return fprintf(stderr, "usage: put_get [ADDRESS_OF_RANK_0:PORT RANK SIZE]\n"), 2;
	}

	TRY(pinfold_domain_open(NULL, &domain));
	TRY(pinfold_domain_add_devices(domain, "all", NULL));
	TRY(pinfold_team_create(domain, rank, size, NULL, &team));
	TRY(pinfold_endpoint_create(team, NULL, 0, &ep));
	TRY(pinfold_memory_kind_create(domain, "host", &kind));

	TRY(pinfold_segment_create(kind, inbox, sizeof(inbox), &segment));
	TRY(pinfold_bind(team, ep, segment));
	TRY(pinfold_publish(team, &ep, 1, all_gather, ranks));

	next.rank = (rank + 1) % size;
	len = snprintf(text, sizeof(text), "hello from rank %u", rank) + 1;
	TRY(pinfold_put_notify(team, ep, next, text, len, "done", 4, NULL));
	TRY(pinfold_notice_receive(team, text, sizeof(text), 60000, &sender, &len));
	printf("rank %u has: %s\n", rank, inbox);

	/* A barrier, so that no peer is still at work on this rank. */
	TRY(all_gather(ranks, NULL, NULL, 0));
	TRY(pinfold_segment_destroy(segment));
	TRY(pinfold_team_destroy(team));
	pinfold_memory_kind_destroy(kind);
	pinfold_tcp_close(tcp);
	pinfold_pmix_close(pmix);
	TRY(pinfold_domain_close(domain));
	return 0;
}

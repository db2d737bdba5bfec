/*
 * usage: FI_MR_CACHE_MONITOR=memhooks|userfaultfd beside_libfabric NIC WATCH
 *
 * The MR cache of libfabric's verbs provider is at work in the same process, on the same NIC.
 */
#include <rdma/fi_domain.h>

#include "client.h"

static struct fid_domain *open_domain(const char *nic)
{
	struct fi_info *hints = fi_allocinfo(), *found;
	struct fid_fabric *fabric;
	struct fid_domain *domain;

	hints->caps = FI_MSG | FI_RMA;
	hints->mode = FI_CONTEXT | FI_RX_CQ_DATA;
	hints->ep_attr->type = FI_EP_MSG;
	hints->fabric_attr->prov_name = strdup("verbs");
	hints->domain_attr->name = strdup(nic);
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	OK(fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &found));
	OK(fi_fabric(found->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, found, &domain, NULL));
	return domain;
}

/* Says whether it was a hit: Soft-RoCE gives each registration another key. */
static int fabric_get(struct fid_domain *domain, char *buffer, uint64_t *last_key)
{
	uint64_t before = *last_key;
	struct fid_mr *mr;

	OK(fi_mr_reg(domain, buffer, LEN, FI_SEND | FI_REMOTE_READ, 0, 0, 0, &mr, NULL));
	*last_key = fi_mr_key(mr);
	OK(fi_close(&mr->fid));
	return *last_key == before;
}

int main(int argc, char **argv)
{
	const char *monitor = getenv("FI_MR_CACHE_MONITOR");

	TRUE(argc == 3 && monitor);

	struct fid_domain *fabric = open_domain(argv[1]);
	struct client *client = client_open(argv[1], argv[2]);
	char *fabric_first = map_buffer(), *pinfold_first = map_buffer();
	/* A mapping belongs to one userfaultfd: the second to ask for it does not cache it. */
	int both_cache = strcmp(monitor, "userfaultfd") || strcmp(argv[2], "uffd");
	uint64_t keys[2] = { 0 };

	for (int round = 0; round < 3; round++) {
		for (int hits = 0; hits <= 1; hits++) {
			EQUAL(fabric_get(fabric, fabric_first, &keys[0]), hits);
			EQUAL(client_send(client, fabric_first), hits && both_cache);
			EQUAL(client_send(client, pinfold_first), hits);
			EQUAL(fabric_get(fabric, pinfold_first, &keys[1]), hits && both_cache);
		}
		remap(fabric_first);
		remap(pinfold_first);
	}
	client_close(client);
	OK(fi_close(&fabric->fid));
	return 0;
}

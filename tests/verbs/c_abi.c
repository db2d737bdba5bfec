/* Run by c_abi.rs, which describes the devices. */
#include <infiniband/verbs.h>

#include "../c/check.h"

#define PIECE 0x10000

static pinfold_domain *domain;
static _Alignas(PIECE) char memory[2 * PIECE];

static void discovery(void)
{
	struct pinfold_nic_options options = { .size = sizeof(options), .flags = PINFOLD_NIC_DMABUF };
	struct pinfold_nic_info nic = { .size = sizeof(nic) };
	struct pinfold_port_info port = { .size = sizeof(port) };
	struct ibv_context *context;
	struct ibv_pd *pd;
	char names[4];
	size_t len = 3;
	uint32_t count;

	CHECK(pinfold_rdma_devices(names, &len) == -ENOBUFS && len == 4);
	CHECK(!pinfold_rdma_devices(names, &len) && !strcmp(names, "a,b"));
	CHECK(pinfold_domain_add_devices(domain, "a, nope", NULL) == -ENODEV);
	CHECK(pinfold_domain_add_devices(domain, " , ", NULL) == -EINVAL);
	CHECK(pinfold_domain_add_device(domain, "a", &options, &count) == -EINVAL);
	CHECK(!pinfold_domain_add_devices(domain, NULL, NULL));
	CHECK(!pinfold_domain_nic_count(domain, &count) && count == 2);

	CHECK(!pinfold_nic_query(domain, 1, &nic) && !strcmp(nic.name, "b"));
	CHECK(nic.max_registration_size == PIECE && nic.numa_node == -1 && nic.ports == 1 && !nic.flags);
	CHECK(!pinfold_nic_query_port(domain, 1, 1, &port));
	CHECK(port.active && port.link == PINFOLD_LINK_INFINIBAND && port.lid == 7 && port.mtu == 4096);
	CHECK(pinfold_nic_query_port(domain, 1, 0, &port) == -EINVAL);

	CHECK(!pinfold_nic_verbs(domain, 0, &context, &pd));
	CHECK(pd->context == context && !strcmp(context->device->name, "a"));
	pinfold_domain *borrower;
	options.flags = PINFOLD_NIC_RELAXED_ORDERING;
	CHECK(!pinfold_domain_open(NULL, &borrower) && !pinfold_domain_add_pd_with(borrower, pd, &options, &count));
	CHECK(!pinfold_nic_query(borrower, count, &nic));
	CHECK(nic.flags == (PINFOLD_NIC_RELAXED_ORDERING | PINFOLD_NIC_DMABUF));
	CHECK(!pinfold_domain_close(borrower));
}

static void descriptors(void)
{
	uint64_t chosen = 42, key;
	struct pinfold_preregister_options options = { .size = sizeof(options), .key = &chosen };
	struct pinfold_descriptor_info info = { .size = sizeof(info) };
	struct pinfold_remote_address remote;
	struct pinfold_lease lease;
	pinfold_descriptor_table *peer;
	pinfold_region *region;
	char packed[256];
	size_t len;

	CHECK(!pinfold_preregister(domain, memory, sizeof(memory), PINFOLD_REMOTE_READ, &options, &region));
	CHECK(!pinfold_region_pack(region, NULL, &len) && len <= sizeof(packed));
	CHECK(!pinfold_region_pack(region, packed, &len) && !pinfold_descriptor_table_create(&peer));
	CHECK(pinfold_descriptor_insert(peer, packed, len - 1, &key) == -EBADMSG);
	CHECK(!pinfold_descriptor_insert(peer, packed, len, &key) && key == chosen);
	CHECK(!pinfold_descriptor_query(peer, key, &info));
	CHECK(info.len == sizeof(memory) && info.nics == 3 && info.access == PINFOLD_REMOTE_READ);

	CHECK(!pinfold_descriptor_resolve(peer, key, 1, PIECE + 8, 8, &remote));
	CHECK(!pinfold_acquire(domain, 1, memory + PIECE + 8, 8, PINFOLD_REMOTE_READ, &lease));
	CHECK(remote.rkey == lease.keys.rkey && remote.addr == (uintptr_t)memory + PIECE + 8 && remote.reach == PIECE - 8);
	pinfold_release(&lease);
	CHECK(pinfold_descriptor_resolve(peer, key, 1, PIECE - 1, 2, &remote) == -EMSGSIZE);
	CHECK(pinfold_descriptor_resolve(peer, key, 1, sizeof(memory), 1, &remote) == -ERANGE);
	CHECK(!pinfold_descriptor_remove(peer, key));
	CHECK(pinfold_descriptor_resolve(peer, key, 1, 0, 1, &remote) == -ENOENT);
	pinfold_descriptor_table_destroy(peer);
	pinfold_region_release(region);
}

static void on_demand(void)
{
	struct pinfold_odp_capabilities can = { .size = sizeof(can) };
	struct pinfold_odp_options options = { .size = sizeof(options), .scope = 3 };
	struct pinfold_keys keys;
	pinfold_odp_lease *lease;
	uint32_t pinned;

	CHECK(!pinfold_odp_query(domain, 0, &can) && can.ranges && can.whole_address_space);
	CHECK(can.operations[PINFOLD_TRANSPORT_DATAGRAM] == PINFOLD_ODP_SEND);
	CHECK(pinfold_odp_acquire(domain, 0, memory, 8, 0, &options, &lease) == -EINVAL);
	CHECK(pinfold_odp_acquire(domain, 1, memory, 8, 0, NULL, &lease) == -EOPNOTSUPP);
	options.scope = PINFOLD_ODP_WHOLE_ADDRESS_SPACE;
	options.policy = PINFOLD_ODP_PREFER;
	CHECK(pinfold_odp_acquire(domain, 0, memory, 8, PINFOLD_REMOTE_READ, &options, &lease) == -EACCES);

	for (uint32_t nic = 0; nic < 2; nic++) {
		CHECK(!pinfold_odp_acquire(domain, nic, memory, 8, PINFOLD_LOCAL_WRITE, &options, &lease));
		CHECK(!pinfold_odp_keys(lease, &keys, &pinned) && pinned == nic);
		CHECK(!pinfold_odp_prefetch(lease, memory, 8, PINFOLD_PREFETCH_WRITE | PINFOLD_PREFETCH_WAIT));
		CHECK(pinfold_odp_prefetch(lease, memory, 8, 4) == -EINVAL);
		CHECK(pinfold_domain_close(domain) == -EBUSY);
		pinfold_odp_release(lease);
	}
}

static void revocable_keys(void)
{
	struct pinfold_lease_info info = { .size = sizeof(info) };
	struct pinfold_lease lease;
	uint32_t has;

	for (uint32_t nic = 0; nic < 2; nic++) {
		CHECK(!pinfold_nic_has_windows(domain, nic, &has) && has == (nic == 0));
		OK(pinfold_acquire_revocable(domain, nic, memory + 3, 5, PINFOLD_REMOTE_READ, &lease));
		OK(pinfold_lease_query(&lease, &info));
		CHECK(info.addr == memory + 3 && info.len == 5 && info.access == PINFOLD_REMOTE_READ);
		CHECK((lease.keys.rkey != ((struct ibv_mr *)info.cookie)->rkey) == has);
		pinfold_release(&lease);
	}
	REFUSED(pinfold_nic_has_windows(domain, 2, &has), EINVAL, "no NIC 2");
	REFUSED(pinfold_acquire_revocable(domain, 0, memory, 5, 16, &lease), EINVAL, "access flag");
}

int main(void)
{
	CHECK(!pinfold_domain_open(NULL, &domain));
	discovery();
	descriptors();
	on_demand();
	revocable_keys();
	CHECK(!pinfold_domain_close(domain));
	return 0;
}

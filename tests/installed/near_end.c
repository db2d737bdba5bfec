/*
 * usage: near_end NIC FAR_END
 *
 * Sends and receives on cached keys, with a protection domain of its own. The other end is the
 * program in far-end/, which checks each message and answers with its complement.
 */
#include <pinfold.h>
#include <unistd.h>

#include "client.h"
#include "wire.h"

#define ROUNDS 12
#define REMAP_EVERY 4

static struct ibv_pd *open_pd(const char *nic)
{
	struct ibv_device **device = ibv_get_device_list(NULL);

	while (device && *device && strcmp(ibv_get_device_name(*device), nic))
		device++;
	TRUE(device && *device);
	return ibv_alloc_pd(ibv_open_device(*device));
}

static void exchange(pinfold_domain *domain, uint32_t nic, struct wire *wire, char *out, char *in, int round)
{
	struct pinfold_lease sent, received;

	for (size_t at = 0; at < LEN; at++)
		out[at] = at % 251 + round;
	OK(pinfold_acquire(domain, nic, out, LEN, 0, &sent));
	OK(pinfold_acquire(domain, nic, in, LEN, PINFOLD_LOCAL_WRITE, &received));
	wire_exchange(wire, out, sent.keys.lkey, in, received.keys.lkey, LEN);
	pinfold_release(&sent);
	pinfold_release(&received);
	for (size_t at = 0; at < LEN; at++)
		EQUAL(in[at], (char)~out[at]);
}

int main(int argc, char **argv)
{
	EQUAL(argc, 3);

	struct ibv_pd *pd = open_pd(argv[1]);
	struct wire *wire = wire_open(pd);
	char *out = map_buffer(), *in = map_buffer(), *command;
	pinfold_domain *domain;
	uint64_t hits, by_module;
	uint32_t nic, watch, far_number;
	FILE *far;

	TRUE(asprintf(&command, "'%s' %s %u %d %zu", argv[2], argv[1], wire_number(wire), ROUNDS, LEN) > 0);
	TRUE(far = popen(command, "r"));
	EQUAL(fscanf(far, "%u", &far_number), 1);
	wire_connect(wire, far_number);

	OK(pinfold_domain_open(NULL, &domain));
	OK(pinfold_domain_add_pd(domain, pd, &nic));
	for (int round = 0; round < ROUNDS; round++) {
		if (round % REMAP_EVERY == 0) {
			remap(out);
			remap(in);
		}
		exchange(domain, nic, wire, out, in, round);
	}
	OK(pclose(far));

	OK(pinfold_domain_watch(domain, &watch, NULL, 0));
	OK(pinfold_stat(domain, "hits", &hits));
	OK(pinfold_stat(domain, "kernel_registrations", &by_module));
	EQUAL(hits, 2 * (ROUNDS - ROUNDS / REMAP_EVERY));
	EQUAL(by_module, watch == PINFOLD_WATCH_MODULE ? 2 * ROUNDS - hits : 0);
	wire_close(wire);
	OK(pinfold_domain_close(domain));
	OK(ibv_dealloc_pd(pd));
	return 0;
}

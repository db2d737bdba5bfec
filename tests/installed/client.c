#include "client.h"

#include <errno.h>
#include <liburing.h>
#include <pinfold.h>
#include <unistd.h>

#include "wire.h"

struct client {
	pinfold_domain *domain;
	uint32_t nic;
	struct wire *wire;	/* or else: */
	struct io_uring ring;
	FILE *file;
	int complaints;
	char seen[LEN];
};

static void hear(void *ctx, uint32_t level, const char *message)
{
	struct client *client = ctx;

	if (strstr(message, "there is no counter"))
		client->complaints++;
	else if (level != PINFOLD_LOG_INFO)
		fprintf(stderr, "pinfold: %s\n", message);
}

struct client *client_open(const char *nic, const char *watch)
{
	static const char *const watches[] = {
		[PINFOLD_WATCH_MODULE] = "module", [PINFOLD_WATCH_UFFD] = "uffd", [PINFOLD_WATCH_NONE] = "none",
	};
	struct client *client = calloc(1, sizeof(*client));
	struct ibv_context *context;
	struct ibv_pd *pd;
	uint32_t got;

	OK(pinfold_log_add(PINFOLD_LOG_DEBUG, hear, client));
	OK(pinfold_domain_open(NULL, &client->domain));
	OK(pinfold_domain_watch(client->domain, &got, NULL, 0));
	OK(strcmp(watches[got], watch));
	if (!strcmp(nic, "io_uring")) {
		OK(io_uring_queue_init(2, &client->ring, 0));
		OK(pinfold_domain_add_io_uring(client->domain, client->ring.ring_fd, 16, &client->nic));
		TRUE(client->file = tmpfile());
		return client;
	}
	OK(pinfold_domain_add_device(client->domain, nic, NULL, &client->nic));
	OK(pinfold_nic_verbs(client->domain, client->nic, &context, &pd));
	client->wire = wire_open(pd);
	wire_connect(client->wire, wire_number(client->wire));
	return client;
}

static void read_by_ring(struct client *client, const char *buffer, int index)
{
	struct io_uring_cqe *done;

	io_uring_prep_write_fixed(io_uring_get_sqe(&client->ring), fileno(client->file), buffer, LEN, 0, index);
	EQUAL(io_uring_submit(&client->ring), 1);
	OK(io_uring_wait_cqe(&client->ring, &done));
	EQUAL(done->res, LEN);
	io_uring_cqe_seen(&client->ring, done);
	EQUAL(pread(fileno(client->file), client->seen, LEN, 0), LEN);
}

int client_send(struct client *client, char *buffer)
{
	struct pinfold_lease lease;
	uint64_t before, after;

	for (size_t at = 0, seed = random(); at < LEN; at++)
		buffer[at] = (seed >> at % 3 * 8) + at;
	OK(pinfold_stat(client->domain, "hits", &before));
	OK(pinfold_acquire(client->domain, client->nic, buffer, LEN, PINFOLD_REMOTE_READ, &lease));
	if (client->wire)
		wire_read(client->wire, buffer, lease.keys.rkey, client->seen, LEN);
	else
		read_by_ring(client, buffer, lease.keys.lkey);
	pinfold_release(&lease);
	OK(memcmp(client->seen, buffer, LEN));
	OK(pinfold_stat(client->domain, "hits", &after));
	return after - before;
}

int client_complaints(const struct client *client)
{
	return client->complaints;
}

void client_make_a_mistake(struct client *client)
{
	uint64_t value;

	EQUAL(pinfold_stat(client->domain, "hist", &value), -ENOENT);
	TRUE(strstr(pinfold_last_error(), "the nearest is hits"));
}

void client_close(struct client *client)
{
	if (client->wire)
		wire_close(client->wire);
	OK(pinfold_domain_close(client->domain));
	OK(pinfold_log_remove(hear, client));
	if (client->file) {
		io_uring_queue_exit(&client->ring);
		fclose(client->file);
	}
	free(client);
}

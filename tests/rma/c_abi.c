/*
 * With no arguments, one process: slots, segments, the errors of steps left out, and peers over tcp.
 * With ADDRESS RANK SIZE, transfers in flight between ranks.
 */
#include <poll.h>
#include <signal.h>

#include "../c/check.h"

static int alone(void *failure, const void *mine, void *all, size_t len)
{
	memcpy(all, mine, len);
	return failure ? *(int *)failure : 0;
}

static void slots(struct pinfold_domain *domain)
{
	struct pinfold_space_info space = { .size = sizeof(space) };
	struct pinfold_slot_info info = { .size = sizeof(info) };
	struct pinfold_spaces *spaces;
	struct pinfold_keys keys;
	pinfold_slot owned, borrowed;
	char names[1000], mine[8] = "abcdefg";
	size_t len = sizeof(names);
	void *addr;

	OK(pinfold_spaces_open(domain, &spaces));
	OK(pinfold_spaces_list(spaces, names, &len));
	CHECK(!strncmp(names, "host", 4));
	REFUSED(pinfold_slot_allocate(spaces, "hots", 1, 0, &owned, NULL), EINVAL, "not a memory space");
	OK(pinfold_slot_allocate(spaces, " Host", 100, PINFOLD_REMOTE_READ, &owned, &addr));
	OK(pinfold_slot_query(owned, &info));
	CHECK(info.addr == addr && info.len == 100 && info.owned && !strcmp(info.space, "host"));
	OK(pinfold_spaces_query(spaces, "host", &space));
	CHECK(space.used == 128 && space.capacity > space.reserved);
	REFUSED(pinfold_slot_keys(owned, 0, &keys), ENODEV, "not registered with NIC 0");

	OK(pinfold_slot_register(spaces, mine, 7, PINFOLD_LOCAL_WRITE, &borrowed));
	OK(pinfold_slot_memset(borrowed, 2, '-', 3));
	CHECK(!strcmp(mine, "ab---fg"));
	REFUSED(pinfold_slot_memset(borrowed, 2, 0, SIZE_MAX), ERANGE, "out of bounds");
	REFUSED(pinfold_slot_free(borrowed), EPERM, "deregister it");
	REFUSED(pinfold_slot_deregister(owned), EPERM, "free it");
	OK(pinfold_slot_deregister(borrowed));
	OK(pinfold_spaces_trim(spaces));
	pinfold_spaces_close(spaces);
	REFUSED(pinfold_segment_destroy(owned), EINVAL, "not a segment");
	OK(pinfold_slot_free(owned));
	REFUSED(pinfold_slot_free(owned), ESTALE, "was freed");
	REFUSED(pinfold_slot_free(0), EINVAL, "no slot");
}

static void transfers(struct pinfold_team *team, char *base)
{
	struct pinfold_location start = { 0 }, end = { .offset = 8 };
	struct pinfold_block blocks[] = {
		{ .local = "XY", .len = 2, .remote = start, .operation = PINFOLD_PUT },
		{ .local = "Z", .len = 1, .remote = end },
	};
	pinfold_transfer transfer, refused;
	char back[11] = "";
	uint64_t bytes;
	int done;

	OK(pinfold_put(team, 0, start, "0123456789", 10, NULL));
	REFUSED(pinfold_put(team, 0, end, "abc", 3, NULL), ERANGE, "it has 10 bytes");
	REFUSED(pinfold_get(team, 0, start, base + 8, 3, NULL), ERANGE, "local slot or segment");
	REFUSED(pinfold_get(team, 0, start, NULL, 3, NULL), EINVAL, "not memory");
	REFUSED(pinfold_batch(team, 0, blocks, 2, NULL, 0, NULL), EINVAL, "block 1");
	CHECK(base[0] == '0');
	blocks[1].operation = PINFOLD_PUT;
	OK(pinfold_batch(team, 0, blocks, 2, NULL, 0, &transfer));
	REFUSED(pinfold_get(team, 0, start, back, 10, &refused), EAGAIN, "queue is full");
	REFUSED(pinfold_team_destroy(team), EBUSY, "1 transfers out");
	OK(pinfold_test(team, transfer, &done));
	CHECK(done);
	REFUSED(pinfold_wait(team, transfer), EINVAL, "no transfer");
	OK(pinfold_get(team, 0, start, back, 10, &transfer));
	OK(pinfold_wait(team, transfer));
	CHECK(!strcmp(back, "XY234567Z9"));
	OK(pinfold_team_stat(team, "local_bytes", &bytes));
	CHECK(bytes == 23);
	REFUSED(pinfold_team_stat(team, "bytes", &bytes), ENOENT, "zero_copy_bytes");
}

static void segments(struct pinfold_domain *domain)
{
	struct pinfold_team_options options = { .size = sizeof(options), .max_transfers = 1 };
	struct pinfold_remote_info remote = { .size = sizeof(remote) };
	struct pinfold_location start = { 0 };
	struct pinfold_memory_kind *kind;
	struct pinfold_team *team;
	pinfold_segment segment;
	int failure = -EPIPE;
	uint32_t endpoint;
	void *base;
	size_t len;

	OK(pinfold_memory_kind_create(domain, "host", &kind));
	OK(pinfold_team_create(domain, 0, 1, &options, &team));
	OK(pinfold_segment_create(kind, NULL, 10, &segment));
	REFUSED(pinfold_bind(team, 0, segment), ENXIO, "no endpoint 0");
	OK(pinfold_endpoint_create(team, NULL, 0, &endpoint));
	REFUSED(pinfold_put(team, endpoint, start, "x", 1, NULL), ENXIO, "no segment bound");
	REFUSED(pinfold_publish(team, &endpoint, 1, alone, NULL), ENXIO, "no segment bound");
	OK(pinfold_bind(team, endpoint, segment));
	REFUSED(pinfold_put(team, endpoint, start, "x", 1, NULL), ENXIO, "bound but not published");
	REFUSED(pinfold_publish(team, &endpoint, 1, NULL, NULL), EINVAL, "all_gather");
	REFUSED(pinfold_publish(team, &endpoint, 1, alone, &failure), EPIPE, "the all-gather");
	OK(pinfold_publish(team, &endpoint, 1, alone, NULL));
	OK(pinfold_segment_query(segment, &base, &len));
	OK(pinfold_remote_query(team, 0, endpoint, &remote));
	CHECK(len == 10 && remote.len == 10 && remote.addr == (uintptr_t)base);
	transfers(team, base);

	REFUSED(pinfold_slot_free(segment), EINVAL, "pinfold_segment_destroy");
	OK(pinfold_segment_destroy(segment));
	REFUSED(pinfold_put(team, endpoint, start, "x", 1, NULL), ESTALE, "was destroyed");
	REFUSED(pinfold_bind(team, endpoint, segment), ESTALE, "destroyed");
	REFUSED(pinfold_attach(team, endpoint, NULL, 5, alone, NULL, &segment), EINVAL, "`kind` is null");
	OK(pinfold_attach(team, endpoint, kind, 5, alone, NULL, &segment));
	OK(pinfold_put(team, endpoint, start, "x", 1, NULL));
	REFUSED(pinfold_domain_close(domain), EBUSY, "in use");
	OK(pinfold_team_destroy(team));
	pinfold_memory_kind_destroy(kind);
	OK(pinfold_segment_destroy(segment));
}

/* Two teams of no job, in this process. */
static void peers(struct pinfold_domain *domain)
{
	struct pinfold_team_options options = { .size = sizeof(options), .fabric = "tcp", .name = "far" };
	struct pinfold_notice notice = { .bytes = "all", .len = 3 };
	struct pinfold_block block = { .local = "abc", .len = 3, .operation = PINFOLD_PUT };
	struct pollfd ready = { .events = POLLIN };
	struct pinfold_team *near, *far;
	struct pinfold_memory_kind *kind;
	pinfold_transfer transfer, ended;
	struct pinfold_location at = { 0 };
	uint64_t words[2] = { 40 }, old;
	pinfold_segment segment;
	uint32_t endpoint, rank;
	char bytes[1000];
	size_t len = 1;

	OK(pinfold_team_create(domain, 0, 1, &options, &far));
	options.name = NULL;
	OK(pinfold_team_create(domain, 0, 1, &options, &near));
	OK(pinfold_endpoint_create(near, NULL, 0, &endpoint));
	OK(pinfold_endpoint_create(far, NULL, 0, &endpoint));
	OK(pinfold_memory_kind_create(domain, "host", &kind));
	OK(pinfold_segment_create(kind, words, sizeof(words), &segment));
	OK(pinfold_bind(far, endpoint, segment));
	REFUSED(pinfold_export(far, &endpoint, 1, bytes, &len), ENOBUFS, "do not fit");
	OK(pinfold_export(far, &endpoint, 1, bytes, &len));
	REFUSED(pinfold_peer_add(near, bytes, len - 1, &at.rank), EBADMSG, "cut short");
	OK(pinfold_peer_add(near, bytes, len, &at.rank));

	OK(pinfold_fetch_add(near, endpoint, at, 2, &old, NULL));
	CHECK(old == 40);
	REFUSED(pinfold_fetch_add(near, endpoint, at, 2, NULL, NULL), EINVAL, "`old` is null");
	OK(pinfold_team_fd(near, &ready.fd));
	REFUSED(pinfold_next_ended(near, &ended), EAGAIN, "no transfer has ended");
	OK(pinfold_compare_swap(near, endpoint, at, 42, 7, &old, &transfer));
	CHECK(poll(&ready, 1, 60000) == 1);
	OK(pinfold_next_ended(near, &ended));
	OK(pinfold_wait(near, ended));
	CHECK(ended == transfer && old == 42 && words[0] == 7);

	at.offset = 8;
	block.remote = at;
	notice.rank = at.rank;
	REFUSED(pinfold_notice_receive(far, bytes, sizeof(bytes), 0, &rank, &len), EAGAIN, "no notice");
	OK(pinfold_batch_notify(near, endpoint, &block, 1, &notice, 1, NULL));
	REFUSED(pinfold_notice_receive(far, bytes, 2, 0, &rank, &len), EMSGSIZE, "room for 2");
	OK(pinfold_notice_receive(far, bytes, sizeof(bytes), 0, &rank, &len));
	CHECK(rank == 1 && len == 3 && !memcmp(bytes, "all", 3) && !memcmp(&words[1], "abc", 3));
	OK(pinfold_put_notify(near, endpoint, at, "x", 1, NULL, 0, NULL));
	OK(pinfold_notice_receive(far, NULL, 0, 0, &rank, &len));
	CHECK(len == 0 && !memcmp(&words[1], "xbc", 3));

	OK(pinfold_peer_remove(near, at.rank));
	REFUSED(pinfold_put(near, endpoint, at, "x", 1, NULL), ESTALE, "was removed");
	OK(pinfold_segment_destroy(segment));
	OK(pinfold_team_destroy(near));
	OK(pinfold_team_destroy(far));
	pinfold_memory_kind_destroy(kind);
}

/* Debian's libfabric brings libraries that take these signals as they are loaded. */
static void signals_are_as_they_were(void)
{
	struct sigaction action;

	CHECK(!sigaction(SIGSEGV, NULL, &action) && action.sa_handler == SIG_DFL);
	CHECK(!sigaction(SIGTERM, NULL, &action) && action.sa_handler == SIG_DFL);
}

/* Only a later call can see a transfer complete, so until then its memory is in use. */
static void in_flight(struct pinfold_domain *domain, const char *root, uint32_t rank, uint32_t size)
{
	struct pinfold_location next = { .rank = (rank + 1) % size };
	struct pinfold_memory_kind *kind;
	struct pinfold_spaces *spaces;
	struct pinfold_team *team;
	struct pinfold_tcp *tcp;
	pinfold_transfer transfer;
	pinfold_segment segment;
	pinfold_slot slot;
	void *base, *addr;
	uint32_t endpoint;
	size_t len;

	OK(pinfold_domain_add_devices(domain, "rxe0,rxe1", NULL));
	OK(pinfold_tcp_join(root, rank, size, 60000, &tcp));
	OK(pinfold_team_create(domain, rank, size, NULL, &team));
	OK(pinfold_endpoint_create(team, NULL, 0, &endpoint));
	OK(pinfold_memory_kind_create(domain, "host", &kind));
	OK(pinfold_attach(team, endpoint, kind, 6, pinfold_tcp_all_gather, tcp, &segment));
	OK(pinfold_segment_query(segment, &base, &len));
	OK(pinfold_spaces_open(domain, &spaces));
	OK(pinfold_slot_allocate(spaces, "host", 4, 0, &slot, &addr));

	memcpy(addr, "-abc", 4);
	OK(pinfold_put(team, endpoint, next, (char *)addr + 1, 3, &transfer));
	REFUSED(pinfold_slot_free(slot), EBUSY, "in flight");
	OK(pinfold_wait(team, transfer));
	OK(pinfold_slot_free(slot));
	OK(pinfold_get(team, endpoint, next, (char *)base + 3, 3, &transfer));
	REFUSED(pinfold_segment_destroy(segment), EBUSY, "in flight");
	OK(pinfold_wait(team, transfer));
	OK(pinfold_tcp_all_gather(tcp, NULL, NULL, 0));
	CHECK(!memcmp(base, "abcabc", 6));

	OK(pinfold_segment_destroy(segment));
	OK(pinfold_team_destroy(team));
	pinfold_spaces_close(spaces);
	pinfold_memory_kind_destroy(kind);
	pinfold_tcp_close(tcp);
}

int main(int argc, char **argv)
{
	struct pinfold_domain *domain;

	OK(pinfold_domain_open(NULL, &domain));
	if (argc == 4) {
		in_flight(domain, argv[1], atoi(argv[2]), atoi(argv[3]));
	} else {
		slots(domain);
		segments(domain);
		peers(domain);
		signals_are_as_they_were();
	}
	OK(pinfold_domain_close(domain));
	return 0;
}

/*
 * Makes each stored format through the C ABI, on whichever library the loader finds.
 *
 *   formats descriptor      prints a region's descriptor, and reads it back
 *   formats team            prints what a team of one gives to its all-gather, a line a round
 *   formats refuse HEX      prints why a team of one fails, when it gathers this header
 *   formats handle          prints an IPC handle
 *   formats own COMMAND...  shares memory with the command, which is to be:
 *   formats open            opens the handle on its standard input, and answers in that memory
 *   formats staged ADDRESS RANK
 *                           one of two ranks, whose GPU segments no NIC can reach
 */
#include <pinfold.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../installed/check.h"

/* Whole pages of any size, at an address that is the same in each run. */
#define BASE ((char *)0x20000000)
#define PIECE ((size_t)64 << 10)
#define LEN (3 * PIECE)
#define KEY 0x1122334455667788

static void print(const void *bytes, size_t len)
{
	for (size_t at = 0; at < len; at++)
		printf("%02x", ((const unsigned char *)bytes)[at]);
	putchar('\n');
}

static pinfold_domain *open_domain(void)
{
	pinfold_domain *domain;

	EQUAL(mmap(BASE, LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0), BASE);
	OK(pinfold_domain_open(NULL, &domain));
	return domain;
}

static int reg(void *ctx, void *addr, size_t len, uint32_t access, struct pinfold_keys *keys, void **cookie)
{
	keys->rkey = (uintptr_t)addr + (uintptr_t)ctx;
	return 0;
}

static void dereg(void *ctx, void *cookie)
{
}

static void descriptor(void)
{
	struct pinfold_registrar_ops whole = { sizeof(whole), reg, dereg }, pieces = whole;
	struct pinfold_preregister_options options = { sizeof(options), .key = &(uint64_t){ KEY } };
	pinfold_domain *domain = open_domain();
	struct pinfold_remote_address remote;
	pinfold_descriptor_table *table;
	pinfold_region *region;
	char bytes[256];
	size_t len = sizeof(bytes);
	uint32_t nic;

	pieces.max_len = 2 * PIECE;
	OK(pinfold_domain_add_registrar(domain, &whole, (void *)1, &nic));
	OK(pinfold_domain_add_registrar(domain, &pieces, (void *)2, &nic));
	OK(pinfold_preregister(domain, BASE, LEN, PINFOLD_REMOTE_READ | PINFOLD_REMOTE_WRITE, &options, &region));
	OK(pinfold_region_pack(region, bytes, &len));
	print(bytes, len);

	OK(pinfold_descriptor_table_create(&table));
	OK(pinfold_descriptor_insert(table, bytes, len, NULL));
	for (nic = 0; nic < 2; nic++) {
		OK(pinfold_descriptor_resolve(table, KEY, nic, LEN - 8, 8, &remote));
		printf("nic %u: addr %#lx, rkey %#lx, reach %lu\n", nic, remote.addr, remote.rkey, remote.reach);
	}
}

static int all_gather(void *ctx, const void *mine, void *all, size_t len)
{
	print(mine, len);
	memcpy(all, mine, len);
	return 0;
}

/* Its endpoints go through every stage: unbound, unpublished, published and destroyed. */
static void team(void)
{
	pinfold_domain *domain = open_domain();
	pinfold_segment segments[2];
	pinfold_memory_kind *kind;
	uint32_t endpoints[3];
	pinfold_team *team;

	OK(pinfold_team_create(domain, 0, 1, NULL, &team));
	OK(pinfold_memory_kind_create(domain, "host", &kind));
	for (int at = 0; at < 3; at++)
		OK(pinfold_endpoint_create(team, NULL, 0, &endpoints[at]));
	for (int at = 0; at < 2; at++) {
		OK(pinfold_segment_create(kind, BASE + at * PIECE, PIECE, &segments[at]));
		OK(pinfold_bind(team, endpoints[at], segments[at]));
	}
	OK(pinfold_publish(team, &endpoints[0], 1, all_gather, NULL));
	OK(pinfold_segment_destroy(segments[0]));
	OK(pinfold_publish(team, &endpoints[1], 1, all_gather, NULL));
}

static int gather_saved(void *hex, const void *mine, void *all, size_t len)
{
	for (size_t at = 0; at < len && 2 * at < strlen(hex); at++)
		sscanf((char *)hex + 2 * at, "%2hhx", (unsigned char *)all + at);
	return 0;
}

static void refuse(char *hex)
{
	pinfold_team *team;

	OK(pinfold_team_create(open_domain(), 0, 1, NULL, &team));
	TRUE(pinfold_publish(team, NULL, 0, gather_saved, hex));
	puts(pinfold_last_error());
}

static char *share(struct pinfold_ipc_handle *handle)
{
	char *base;

	OK(pinfold_hmem_init(PINFOLD_KIND_SYSTEM));
	OK(pinfold_hmem_alloc(PINFOLD_KIND_SYSTEM, 0, LEN, (void **)&base));
	OK(pinfold_ipc_share(base + 500, 4, handle));
	return memcpy(base + 500, "ping", 4);
}

static void own(char **command)
{
	struct pinfold_ipc_handle handle;
	char *shared = share(&handle);
	int ends[2], status;

	OK(pipe(ends));
	EQUAL(write(ends[1], &handle, sizeof(handle)), sizeof(handle));
	if (!fork()) {
		EQUAL(dup2(ends[0], 0), 0);
		OK(execvp(command[0], command));
	}
	TRUE(wait(&status) > 0 && status == 0);
	OK(memcmp(shared, "pong", 4));
}

static void open_handle(void)
{
	struct pinfold_ipc_handle handle;
	void *shared;
	size_t len;

	EQUAL(read(0, &handle, sizeof(handle)), sizeof(handle));
	OK(pinfold_hmem_init(PINFOLD_KIND_SYSTEM));
	OK(pinfold_ipc_open(&handle, 0, &shared, &len));
	TRUE(len == 4 && !memcmp(shared, "ping", 4));
	memcpy(shared, "pong", 4);
}

/* The owner of such a segment moves the bytes, on a request that no other transfer sends. */
static void staged(const char *address, uint32_t rank)
{
	struct pinfold_remote_info info = { sizeof(info) };
	struct pinfold_location peer = { .rank = !rank, .offset = 100 };
	pinfold_domain *domain = open_domain();
	pinfold_memory_kind *kind;
	pinfold_segment segment;
	uint32_t endpoint, sender;
	pinfold_team *team;
	pinfold_tcp *tcp;
	char seen[4];
	size_t len;
	void *own;

	OK(pinfold_domain_add_devices(domain, "rxe0", NULL));
	OK(pinfold_tcp_join(address, rank, 2, 60000, &tcp));
	OK(pinfold_team_create(domain, rank, 2, NULL, &team));
	OK(pinfold_endpoint_create(team, NULL, 0, &endpoint));
	OK(pinfold_memory_kind_create(domain, "cuda", &kind));
	OK(pinfold_attach(team, endpoint, kind, PIECE, pinfold_tcp_all_gather, tcp, &segment));
	OK(pinfold_remote_query(team, peer.rank, 0, &info));
	EQUAL(info.registered, 0);

	OK(pinfold_put(team, endpoint, peer, "ping", 4, NULL));
	OK(pinfold_get(team, endpoint, peer, seen, 4, NULL));
	OK(memcmp(seen, "ping", 4));
	OK(pinfold_send(team, peer.rank, "done", 4));
	OK(pinfold_receive(team, seen, 4, 60000, &sender, &len));
	OK(pinfold_segment_query(segment, &own, &len));
	OK(pinfold_hmem_copy(seen, (char *)own + 100, 4));
	OK(memcmp(seen, "ping", 4));
	OK(pinfold_tcp_all_gather(tcp, NULL, NULL, 0));
}

int main(int argc, char **argv)
{
	struct pinfold_ipc_handle handle;

	TRUE(argc > 1);
	if (!strcmp(argv[1], "descriptor")) {
		descriptor();
	} else if (!strcmp(argv[1], "team")) {
		team();
	} else if (!strcmp(argv[1], "refuse")) {
		refuse(argv[2]);
	} else if (!strcmp(argv[1], "handle")) {
		share(&handle);
		print(&handle, sizeof(handle));
	} else if (!strcmp(argv[1], "staged")) {
		staged(argv[2], atoi(argv[3]));
	} else if (!strcmp(argv[1], "own")) {
		own(argv + 2);
	} else {
		OK(strcmp(argv[1], "open"));
		open_handle();
	}
	return 0;
}

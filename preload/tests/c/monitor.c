/*
 * Two domains of libfabric on one buffer, whose keys are proved by reading through them.
 * It prints how many reads gave wrong bytes.
 */
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "raw_mmap.h"

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
			_exit(1); \
		} \
	} while (0)
#define OK(call) CHECK((call) == 0)
/* The limit is there to end a hang, not to time anything. */
#define EVENTUALLY(condition) \
	for (int tries = 0; !(condition); tries++, usleep(10000)) \
		CHECK(tries < 6000)
#define PAGE ((size_t)getpagesize())
#define READ_LEN 64

static struct side {
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct fid_mr *landing_mr;
	fi_addr_t self;
	char *landing;
} sides[2];
static struct fid_fabric *fabric;
static struct fi_info *info;
static int wrong;

static char *map(size_t len, int kind)
{
	char *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, kind | MAP_ANONYMOUS, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memset(memory, 1, len);
}

static void remap(char *buffer, size_t len, char byte)
{
	CHECK(raw_mmap_fixed(buffer, len) == buffer);
	memset(buffer, byte, len);
}

static void open_fabric(void)
{
	struct fi_info *hints = fi_allocinfo();

	hints->caps = FI_MSG | FI_RMA;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->domain_attr->name = strdup("rxe0");
	hints->fabric_attr->prov_name = strdup("verbs;ofi_rxm");
	OK(fi_getinfo(FI_VERSION(1, 14), "10.77.0.1", NULL, FI_SOURCE, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
}

static void open_side(struct side *side)
{
	char name[FI_NAME_MAX];
	size_t len = sizeof(name);

	OK(fi_domain(fabric, info, &side->domain, NULL));
	OK(fi_av_open(side->domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &side->av, NULL));
	OK(fi_cq_open(side->domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &side->cq, NULL));
	OK(fi_endpoint(side->domain, info, &side->ep, NULL));
	OK(fi_ep_bind(side->ep, &side->av->fid, 0) || fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(side->ep) || fi_getname(&side->ep->fid, name, &len));
	CHECK(fi_av_insert(side->av, name, 1, &side->self, 0, NULL) == 1);
	side->landing = map(PAGE, MAP_PRIVATE);
	OK(fi_mr_reg(side->domain, side->landing, PAGE, FI_READ, 0, 0, 0, &side->landing_mr, NULL));
}

static void close_side(struct side *side)
{
	OK(fi_close(&side->ep->fid) || fi_close(&side->landing_mr->fid) || fi_close(&side->cq->fid));
	OK(fi_close(&side->av->fid) || fi_close(&side->domain->fid));
}

static struct fid_mr *reg(struct side *side, char *buffer, size_t len)
{
	struct fid_mr *mr;

	OK(fi_mr_reg(side->domain, buffer, len, FI_REMOTE_READ, 0, 0, 0, &mr, NULL));
	return mr;
}

/* Registers the buffer, compares what its key reaches, and gives the key. */
static uint64_t prove(struct side *side, char *buffer, size_t len)
{
	struct fid_mr *mr = reg(side, buffer, len);
	uint64_t key = fi_mr_key(mr);
	struct fi_cq_entry done;
	ssize_t status;

	memset(side->landing, 0, READ_LEN);
	while ((status = fi_read(side->ep, side->landing, READ_LEN, fi_mr_desc(side->landing_mr), side->self,
				 (uintptr_t)buffer, key, NULL)) == -FI_EAGAIN)
		fi_cq_read(side->cq, NULL, 0);
	OK(status);
	while ((status = fi_cq_read(side->cq, &done, 1)) == -FI_EAGAIN)
		usleep(100);
	CHECK(status == 1);
	wrong += !!memcmp(side->landing, buffer, READ_LEN);
	OK(fi_close(&mr->fid));
	return key;
}

static bool hits(struct side *side, char *buffer, size_t len)
{
	uint64_t first = prove(side, buffer, len);

	return prove(side, buffer, len) == first;
}

/* One domain's new entry must not make the other's old one look true. */
static void two_domains(void)
{
	char *buffer = map(4 * PAGE, MAP_PRIVATE);

	for (int round = 2; round < 8; round++) {
		EVENTUALLY(hits(&sides[0], buffer, 4 * PAGE) && hits(&sides[1], buffer, 4 * PAGE));
		remap(buffer, 4 * PAGE, round);
		for (int turn = 0; turn < 4; turn++)
			prove(&sides[(round + turn / 2) % 2], buffer, 4 * PAGE);
	}
}

static void shared_memory(void)
{
	char *buffer = map(PAGE, MAP_SHARED);

	prove(&sides[0], buffer, PAGE);
	OK(madvise(buffer, PAGE, MADV_REMOVE));
	prove(&sides[0], memset(buffer, 2, PAGE), PAGE);
}

static void a_fork(void)
{
	char *buffer = map(PAGE, MAP_PRIVATE);
	int status;

	prove(&sides[0], buffer, PAGE);
	if (!fork()) {
		remap(buffer, PAGE, 2);
		_exit(0);
	}
	CHECK(wait(&status) > 0 && status == 0);
	EVENTUALLY(hits(&sides[0], memset(buffer, 3, PAGE), PAGE));
	remap(buffer, PAGE, 4);
	prove(&sides[0], buffer, PAGE);
}

/* Far more than FI_MR_CACHE_MAX_COUNT, beside an entry that the other domain keeps throughout. */
static void many_ranges(void)
{
	const size_t count = 400;
	char *buffer = map(count * PAGE, MAP_PRIVATE);

	prove(&sides[1], buffer, PAGE);
	for (size_t page = 1; page < count; page++)
		OK(fi_close(&reg(&sides[0], buffer + page * PAGE, PAGE)->fid));
	remap(buffer, count * PAGE, 2);
	prove(&sides[0], buffer + (count - 1) * PAGE, PAGE);
	EVENTUALLY(hits(&sides[0], buffer, PAGE));
	prove(&sides[1], buffer, PAGE);
}

static size_t pinned_bytes(void)
{
	FILE *status = fopen("/proc/self/status", "r");
	size_t kib = 0;
	char line[256];

	while (fgets(line, sizeof(line), status))
		sscanf(line, "VmPin: %zu", &kib);
	fclose(status);
	return kib << 10;
}

/* libfabric deregisters what it was notified of at its next search. */
static void unmapped_memory_is_unpinned(void)
{
	const size_t len = 256 * PAGE;
	char *buffer = map(len, MAP_PRIVATE), *other = map(PAGE, MAP_PRIVATE);
	size_t with_buffer;

	prove(&sides[0], other, PAGE);
	prove(&sides[0], buffer, len);
	with_buffer = pinned_bytes();
	remap(buffer, len, 2);
	EVENTUALLY((prove(&sides[0], other, PAGE), pinned_bytes() <= with_buffer - len / 2));
}

static void run_tests(void)
{
	/* Under libfabric's own monitor, only the first test is sure to end. */
	bool is_control = getenv("MONITOR_CONTROL");

	alarm(600);
	open_fabric();
	open_side(&sides[0]);
	open_side(&sides[1]);
	two_domains();
	if (!is_control) {
		shared_memory();
		a_fork();
		many_ranges();
		unmapped_memory_is_unpinned();
	}
	close_side(&sides[0]);
	close_side(&sides[1]);
	OK(fi_close(&fabric->fid));
	printf("%d reads wrong\n", wrong);
}

#ifdef PLUG_IN
__attribute__((constructor)) static void at_load(void)
{
	run_tests();
}
#else
int main(void)
{
	run_tests();
}
#endif

/* The C ABI on the kind named by its argument, with its run-time checks of what an address is. */
#include <sys/socket.h>
#include <sys/wait.h>

#include "../c/check.h"

#define LEN (2 << 20)

static uint32_t kind, device;
static struct pinfold_request last_request;
static uint64_t last_key;

static int reg(void *ctx, const struct pinfold_request *request, struct pinfold_keys *keys, void **cookie)
{
	last_request = *request;
	keys->lkey = ++last_key;
	return 0;
}

static void dereg(void *ctx, void *cookie) {}

static char *allocate(void)
{
	void *base;

	OK(pinfold_hmem_alloc(kind, device, LEN, &base));
	return base;
}

static void own_memory(void)
{
	struct pinfold_address_info info = { .size = sizeof(info) };
	struct pinfold_hmem_device about = { .size = sizeof(about) };
	char *base = allocate(), text[8], *host = mmap(NULL, LEN, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct pinfold_ipc_handle handle;
	uint64_t offset;
	uint32_t count;
	size_t nics;
	int fd;

	OK(pinfold_hmem_device_count(kind, &count));
	OK(pinfold_hmem_device_info(kind, count - 1, &about));
	CHECK(about.capacity >= LEN && about.name[0] && !about.pci[0] == (kind == PINFOLD_KIND_SYSTEM));
	REFUSED(pinfold_hmem_device_info(kind, count, &about), ENODEV, "no device");
	REFUSED(pinfold_nearest_nics("gpu", NULL, 0, &nics), EINVAL, "not a PCI address");
	CHECK(pinfold_hmem_flush_writes(kind, device) == (kind <= PINFOLD_KIND_CUDA ? 0 : -EOPNOTSUPP));

	OK(pinfold_hmem_memset(base, '.', LEN));
	OK(pinfold_hmem_copy(base + 101, "hello", 5));
	OK(pinfold_hmem_copy(text, base + 100, 7));
	CHECK(!memcmp(text, ".hello.", 7));
	REFUSED(pinfold_hmem_copy(text, base + LEN - 4, 8), EFAULT, "run past");
	REFUSED(pinfold_hmem_copy(NULL, base, 1), EINVAL, "`to` is null");

	OK(pinfold_hmem_classify(base + 100, &info));
	CHECK(info.kind == kind && info.device == device && info.base == base && info.len == LEN);
	OK(pinfold_hmem_export(base + 100, 7, &fd, &offset));
	CHECK(pread(fd, text, 7, lseek(fd, 0, SEEK_CUR) + offset + 1) == 7 && !memcmp(text, "hello..", 7));
	close(fd);

	OK(pinfold_hmem_host_register(kind, host, LEN));
	REFUSED(pinfold_hmem_host_register(kind, host, LEN), EBUSY, "already");
	OK(pinfold_hmem_copy(host, base, LEN));
	CHECK(host[101] == 'h');
	OK(pinfold_hmem_host_unregister(kind, host));
	REFUSED(pinfold_hmem_host_unregister(kind, host), EINVAL, "registration");
	if (kind != PINFOLD_KIND_SYSTEM)
		REFUSED(pinfold_hmem_host_register(kind, base, LEN), EINVAL, "not the host's");

	REFUSED(pinfold_ipc_get(base + 1, &handle), EINVAL, "pinfold_ipc_share");
	REFUSED(pinfold_ipc_get(host, &handle), EFAULT, "host memory");
	REFUSED(pinfold_ipc_close(base), EINVAL, "no open mapping");
	REFUSED(pinfold_hmem_export(host, 1, &fd, &offset), EFAULT, "host memory");
	REFUSED(pinfold_hmem_free(base + 1), EINVAL, "not a base");
	REFUSED(pinfold_hmem_free(host), EFAULT, "host memory");
	OK(pinfold_hmem_free(base));
	REFUSED(pinfold_hmem_free(base), EFAULT, "freed");
}

static void cache(void)
{
	struct pinfold_registrar_ops ops = { .size = sizeof(ops), .reg_request = reg, .dereg = dereg };
	struct pinfold_lease lease;
	pinfold_domain *domain;
	uint32_t nic;

	OK(pinfold_domain_open(NULL, &domain));
	OK(pinfold_domain_add_registrar(domain, &ops, NULL, &nic));
	for (uint64_t round = 1; round <= 2; round++) {
		char *base = allocate();

		REFUSED(pinfold_acquire_kind(domain, nic, PINFOLD_KIND_SYSTEM, base, 9, 0, &lease), EINVAL, "hint");
		REFUSED(pinfold_acquire_kind(domain, nic, kind, base, 9, 1 << 20, &lease), EINVAL, "");
		OK(pinfold_acquire_kind(domain, nic, kind, base, 9, 0, &lease));
		CHECK(lease.keys.lkey == round && last_request.kind == kind && last_request.dmabuf_fd >= 0);
		pinfold_release(&lease);
		OK(pinfold_acquire(domain, nic, base + 1, 9, 0, &lease));
		CHECK(lease.keys.lkey == round);
		pinfold_release(&lease);
		OK(pinfold_hmem_free(base));
	}
	OK(pinfold_domain_close(domain));
}

static void owner(int link)
{
	struct pinfold_ipc_handle handles[2];
	char *base = allocate(), text[4];

	OK(pinfold_hmem_copy(base + 500, "ping", 4));
	OK(pinfold_ipc_get(base, &handles[0]));
	OK(pinfold_ipc_share(base + 500, 4, &handles[1]));
	CHECK(write(link, handles, sizeof(handles)) == sizeof(handles) && read(link, text, 1) == 1);
	OK(pinfold_hmem_copy(text, base + 500, 4));
	CHECK(!memcmp(text, "pong", 4));
}

static void peer(int link)
{
	struct pinfold_ipc_counters counters = { .size = sizeof(counters) };
	struct pinfold_ipc_handle handles[2];
	void *whole, *part;
	uint64_t offset;
	char text[8];
	size_t len;
	int fd;

	CHECK(read(link, handles, sizeof(handles)) == sizeof(handles));
	OK(pinfold_ipc_open(&handles[0], device, &whole, &len));
	CHECK(len == LEN);
	OK(pinfold_ipc_open(&handles[1], device, &part, &len));
	CHECK(len == 4 && part == (char *)whole + 500);
	REFUSED(pinfold_hmem_free(whole), EPERM, "peer");
	REFUSED(pinfold_hmem_export(whole, 1, &fd, &offset), EPERM, "peer");
	REFUSED(pinfold_ipc_get(whole, &handles[0]), EPERM, "peer");
	REFUSED(pinfold_ipc_share(part, 1, &handles[0]), EPERM, "peer");
	OK(pinfold_ipc_close(whole));
	REFUSED(pinfold_ipc_close(whole), EINVAL, "no open mapping");

	REFUSED(pinfold_hmem_copy(text, part, 5), EFAULT, "not within an open mapping");
	OK(pinfold_hmem_copy(text, part, 4));
	CHECK(!memcmp(text, "ping", 4));
	OK(pinfold_hmem_copy(part, "pong", 4));
	OK(pinfold_ipc_close(part));
	REFUSED(pinfold_hmem_memset(part, 0, 1), EFAULT, "not closed");

	OK(pinfold_ipc_set_limits(1, LEN));
	OK(pinfold_ipc_stats(&counters));
	CHECK(counters.hits == 1 && counters.misses == 1 && counters.mappings == 1);
	OK(pinfold_ipc_close_idle());
	OK(pinfold_ipc_stats(&counters));
	CHECK(counters.mappings == 0 && write(link, "", 1) == 1);
}

int main(int argc, char **argv)
{
	int link[2], enabled, status;
	pid_t child;

	OK(pinfold_hmem_parse(argv[1], &kind, &device));
	REFUSED(pinfold_hmem_init(9), EINVAL, "not a kind");
	REFUSED(pinfold_hmem_flush_writes(kind, 0), EINVAL, "pinfold_hmem_init");

	/* A GPU's driver does not survive a fork, so that comes first. */
	OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, link));
	child = fork();
	close(link[!child]);
	OK(pinfold_hmem_init(kind));
	OK(pinfold_ipc_enabled(kind, &enabled));
	if (!child) {
		if (enabled)
			owner(link[0]);
		return 0;
	}
	if (enabled)
		peer(link[1]);
	else
		fputs("skipped: this sandbox allows no IPC for the kind\n", stderr);
	CHECK(waitpid(child, &status, 0) == child && status == 0);

	own_memory();
	if (kind != PINFOLD_KIND_SYSTEM)
		cache();
	OK(pinfold_hmem_cleanup(kind));
	REFUSED(pinfold_hmem_cleanup(kind), EINVAL, "not initialised");
	return 0;
}

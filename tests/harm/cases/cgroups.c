/* The default cache keeps within a cgroup's limits. Only in the guest may a test set them. */
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "case.h"

#define LIMIT (48 * MIB)
#define PIECE (2 * MIB)

__attribute__((format(printf, 2, 3))) static void put(const char *path, const char *format, ...)
{
	int fd = open(path, O_WRONLY | O_CREAT, 0644);
	va_list values;

	va_start(values, format);
	CHECK(fd >= 0 && vdprintf(fd, format, values) > 0);
	va_end(values);
	close(fd);
}

/* Makes a folder, and goes into it. */
static void descend(const char *kind)
{
	char name[32];

	snprintf(name, sizeof(name), "%s-%d", kind, getpid());
	OK(mkdir(name, 0755));
	OK(chdir(name));
}

static void make_job(const char *hierarchy, const char *limit_file, size_t limit)
{
	if (!in_guest())
		skip("it sets a cgroup's limit");
	OK(chdir(hierarchy));
	descend("job");
	put(limit_file, "%zu", limit);
}

/* As Slurm does, the limit is on the job, and each task has a cgroup below it. */
static void enter_task(void)
{
	descend("task");
	put("cgroup.procs", "0");
}

static void stream_within_a_quarter(struct device *device)
{
	char *pool = map(NULL, LIMIT / 2);

	for (size_t at = 0; at < LIMIT / 2; at += PIECE) {
		transfer_hits(device, pool + at, PIECE);
		AT_MOST(counter(device->domain, "pinned_bytes"), LIMIT / 4);
	}
	CHECK(transfer_hits(device, pool + LIMIT / 2 - PIECE, PIECE));
}

CASE(an_ancestors_limit_bounds_what_is_idle, "uffd module")
{
	make_job("/sys/fs/cgroup", "memory.max", LIMIT);
	put("cgroup.subtree_control", "+memory");
	enter_task();
	put("memory.max", "%zu", 4 * LIMIT);
	stream_within_a_quarter(open_device(NULL));
}

CASE(a_limit_that_is_lowered_later_does_too, "module")
{
	struct device *device;

	make_job("/sys/fs/cgroup", "memory.max", 16 * LIMIT);
	device = open_device(NULL);
	enter_task();
	put("../memory.high", "%zu", LIMIT);
	/* The limits are read again at most every 50 ms. */
	usleep(60000);
	stream_within_a_quarter(device);
}

/* The guest's memory controller is bound to version 2, so plain files stand in for version 1. */
CASE(an_ancestors_limit_in_version_1, "uffd")
{
	const char *const none = "9223372036854771712";

	if (!in_guest())
		skip("it mounts over files of /proc");
	OK(unshare(CLONE_NEWNS));
	OK(mount("memory", "/mnt", "tmpfs", 0, NULL));
	put("/mnt/memory.limit_in_bytes", "%s\n", none);
	make_job("/mnt", "memory.limit_in_bytes", LIMIT);
	enter_task();
	put("memory.limit_in_bytes", "%s\n", none);
	put("membership", "5:cpu,cpuacct:/\n4:memory:/job-%d/task-%d\n0::/\n", getpid(), getpid());
	put("mounts", "31 24 0:27 / /mnt rw,nosuid shared:9 - cgroup cgroup rw,memory\n");
	OK(mount("membership", "/proc/self/cgroup", NULL, MS_BIND, NULL));
	OK(mount("mounts", "/proc/self/mountinfo", NULL, MS_BIND, NULL));
	stream_within_a_quarter(open_device(NULL));
}

/* The kernel can reclaim a file's pages unless they are pinned. The module pins for any NIC. */
static void stream_a_file(size_t from, size_t len)
{
	pinfold_domain *domain = open_domain(NULL, 1);
	int fd = open(beside_the_program("blank"), O_RDONLY);
	char *file = mmap(NULL, len, PROT_READ, MAP_SHARED, fd, from);
	pinfold_lease lease;

	CHECK(file != MAP_FAILED);
	/* Pages that are in memory already are charged to whoever read them. */
	OK(posix_fadvise(fd, from, len, POSIX_FADV_DONTNEED));
	for (size_t at = 0; at < len; at += MIB) {
		OK(pinfold_acquire(domain, 0, file + at, MIB, 0, &lease));
		CHECK(!file[at]);
		pinfold_release(&lease);
	}
	CHECK(counted_bytes);
}

static void stream_on_each_rank(int ranks, bool own_cgroups)
{
	make_job("/sys/fs/cgroup", "memory.max", LIMIT);
	enter_task();
	for (int rank = 0; rank < ranks; rank++) {
		if (start_a_rank()) {
			OK(chdir(".."));
			if (own_cgroups)
				enter_task();
			stream_a_file(rank * LIMIT / 3, LIMIT / 3);
			stay();
		}
	}
	memset(map(NULL, LIMIT / 3), 1, LIMIT / 3);
	CHECK(!number_in("../memory.events", "oom_kill "));
}

CASE(ranks_in_one_cgroup_stream_a_file, "module")
{
	stream_on_each_rank(5, false);
}

CASE(ranks_in_sibling_cgroups_stream_a_file, "module")
{
	stream_on_each_rank(5, true);
}

/* A pin on any part of a transparent huge page keeps all of it. */
CASE(buffers_on_huge_pages_are_shrunk_to_their_headers, "uffd module none")
{
	struct device *device;
	char *heap;

	make_job("/sys/fs/cgroup", "memory.max", LIMIT);
	device = open_device(NULL);
	enter_task();
	heap = (char *)(((uintptr_t)map(NULL, 2 * LIMIT + PIECE) + PIECE) & -PIECE);
	OK(madvise(heap, 2 * LIMIT, MADV_HUGEPAGE));
	for (char *buffer = heap; buffer < heap + 2 * LIMIT; buffer += PIECE) {
		transfer_hits(device, buffer, PAGE);
		OK(madvise(buffer + PAGE, PIECE - PAGE, MADV_DONTNEED));
	}
	memset(map(NULL, LIMIT / 2), 1, LIMIT / 2);
}

static struct device *fill_the_rdma_cgroup(void)
{
	struct device *device;
	char *pool;

	make_job("/sys/fs/cgroup", "memory.max", 16 * LIMIT);
	put("rdma.max", "rxe0 hca_object=40");
	enter_task();
	device = open_device(NULL);
	pool = map(NULL, 200 * PAGE);
	for (int i = 0; i < 100; i++)
		transfer_hits(device, pool + 2 * i * PAGE, PAGE);
	return device;
}

CASE(acquires_go_on_at_the_rdma_cgroups_limit, "uffd module")
{
	fill_the_rdma_cgroup();
}

CASE(the_program_can_still_make_verbs_objects, "uffd module none")
{
	struct ibv_context *context = fill_the_rdma_cgroup()->pair->context;

	for (int i = 0; i < 8; i++)
		CHECK(ibv_create_cq(context, 2, NULL, NULL, 0));
}

/* dma-bufs. Soft-RoCE has none, so these run on the doubles of libibverbs and of the CUDA driver. */
#include <dlfcn.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "rig.h"

#define FIND(library, name, ...) ((int (*)(__VA_ARGS__))dlsym(library, name))

static void write_into(struct rig *rig, struct ibv_mr *source, int fd, uint64_t offset, uint64_t iova)
{
	struct ibv_mr *target = ibv_reg_dmabuf_mr(rig->pd, offset, LEN, iova, fd, REMOTE);

	CHECK(target && write_through(rig, source, iova, target->rkey, LEN) && !ibv_dereg_mr(target));
}

static void by_offset(void)
{
	unsigned long (*count)(const char *) = dlsym(RTLD_DEFAULT, "verbs_double_count");
	struct rig rig = rig_open();
	struct ibv_mr *source = ibv_reg_mr(rig.pd, map(LEN), LEN, LOCAL);
	int fd = memfd_create("dma-buf", 0);
	static char landed[LEN];

	CHECK(source && count && !ftruncate(fd, 2 * LEN));
	for (int round = 0; round < 6; round++) {
		write_into(&rig, source, fd, LEN, round < 5 ? LEN : MIB);
		CHECK(pread(fd, landed, LEN, LEN) == LEN && !memcmp(landed, source->addr, LEN));
	}
	/* Closing it must free it, with no further verb. */
	close(fd);
	for (alarm(60); count("live_mrs") > 1;)
		usleep(1000);
	CHECK(!ibv_dereg_mr(source));
	rig_close(&rig);
}

/* As UCX does: each registration has an export of its own. Halfway, the buffer is replaced. */
static void by_gpu_address(void)
{
	void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context;
	struct rig rig = rig_open();
	struct ibv_mr *source = ibv_reg_mr(rig.pd, map(LEN), LEN, LOCAL);
	static char landed[LEN];
	uint64_t buffer;
	int fd;

	CHECK(source && cuda && !FIND(cuda, "cuInit", int)(0));
	CHECK(!FIND(cuda, "cuDevicePrimaryCtxRetain", void **, int)(&context, 0));
	CHECK(!FIND(cuda, "cuCtxPushCurrent_v2", void *)(context));
	for (int lap = 0; lap < 2; lap++) {
		CHECK(!FIND(cuda, "cuMemAlloc_v2", uint64_t *, size_t)(&buffer, LEN));
		for (int round = 0; round < 5; round++) {
			CHECK(!FIND(cuda, "cuMemGetHandleForAddressRange", int *, uint64_t, size_t, int, uint64_t)(
				&fd, buffer, LEN, 1, 0));
			write_into(&rig, source, fd, 0, buffer);
			close(fd);
			CHECK(!FIND(cuda, "cuMemcpy", void *, uint64_t, size_t)(landed, buffer, LEN));
			CHECK(!memcmp(landed, source->addr, LEN));
		}
		CHECK(!FIND(cuda, "cuMemFree_v2", uint64_t)(buffer));
	}
	CHECK(!ibv_dereg_mr(source));
	rig_close(&rig);
}

const struct test dmabuf_tests[] = { { "dmabuf", by_offset }, { "gpu-dmabuf", by_gpu_address }, {} };

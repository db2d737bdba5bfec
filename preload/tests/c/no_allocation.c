/* Once its buffers are cached, a program's registrations call no allocator. */
#include <malloc.h>

#include "rig.h"

static _Thread_local unsigned long allocations;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

void *malloc(size_t len)
{
	return allocations++, __libc_malloc(len);
}

void *calloc(size_t count, size_t len)
{
	return allocations++, __libc_calloc(count, len);
}

void *realloc(void *old, size_t len)
{
	return allocations++, __libc_realloc(old, len);
}

int posix_memalign(void **memory, size_t alignment, size_t len)
{
	return allocations++, (*memory = __libc_memalign(alignment, len)) ? 0 : ENOMEM;
}

int main(void)
{
	struct rig rig = rig_open();
	char *memory = map(2 * LEN);
	struct ibv_mr *mrs[100];

	for (int lap = 0; lap < 20; lap++) {
		allocations = 0;
		for (int i = 0; i < 100; i++)
			CHECK(mrs[i] = ibv_reg_mr(rig.pd, memory + i % 2 * LEN, LEN, REMOTE));
		for (int i = 0; i < 100; i++)
			CHECK(!ibv_dereg_mr(mrs[i]));
		/* The first lap shows that the counter sees the preload's calls. */
		CHECK(lap == 0 ? allocations > 0 : lap == 1 || allocations == 0);
	}
	rig_close(&rig);
}

/* glibc's allocator, behind `may_allocate`. */
#include "case.h"

void *__libc_malloc(size_t len);
void *__libc_calloc(size_t count, size_t len);
void *__libc_realloc(void *old, size_t len);
void *__libc_memalign(size_t alignment, size_t len);

bool (*_Atomic may_allocate)(size_t len);

static bool refused(size_t len)
{
	bool (*ask)(size_t) = may_allocate;

	if (!ask || ask(len))
		return false;
	errno = ENOMEM;
	return true;
}

void *malloc(size_t len)
{
	return refused(len) ? NULL : __libc_malloc(len);
}

void *calloc(size_t count, size_t len)
{
	return refused(count * len) ? NULL : __libc_calloc(count, len);
}

void *realloc(void *old, size_t len)
{
	return refused(len) ? NULL : __libc_realloc(old, len);
}

int posix_memalign(void **memory, size_t alignment, size_t len)
{
	*memory = refused(len) ? NULL : __libc_memalign(alignment, len);
	return *memory ? 0 : ENOMEM;
}

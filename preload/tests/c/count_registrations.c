/* Preloaded under a stack's own cache, prints at exit how many MRs that has made. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

static _Atomic unsigned long registrations;

/* libibverbs' ibv_reg_mr calls this by its name too. */
void *ibv_reg_mr_iova2(void *pd, void *addr, size_t len, uint64_t iova, unsigned int access)
{
	__typeof__(ibv_reg_mr_iova2) *real = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), __func__);
	void *mr = real(pd, addr, len, iova, access);

	registrations += !!mr;
	return mr;
}

__attribute__((destructor)) static void report(void)
{
	fprintf(stderr, "counted: registrations=%lu\n", registrations);
}

/* A shared library of two empty calls, shaped like pinfold's: no cache can be cheaper. */
#include <pinfold.h>

int floor_acquire(pinfold_domain *domain, uint32_t nic, const void *addr, size_t len,
		  uint32_t access, struct pinfold_lease *lease)
{
	(void)domain, (void)nic, (void)addr, (void)len, (void)access, (void)lease;
	return 0;
}

void floor_release(struct pinfold_lease *lease)
{
	(void)lease;
}

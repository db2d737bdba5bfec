/* Takes the place of munmap for the whole process, pinfold included, as an MPI's hooks do. */
#include <sys/syscall.h>

#include "check.h"

static pinfold_domain *_Atomic listener;

void report_unmaps_to(pinfold_domain *domain)
{
	listener = domain;
}

int munmap(void *addr, size_t len)
{
	pinfold_domain *domain = listener;

	if (domain)
		OK(pinfold_invalidate_deferred(domain, addr, len));
	return syscall(SYS_munmap, addr, len);
}

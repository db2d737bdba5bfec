/* Opens a domain through the installed header and library. */
#include <pinfold.h>

int main(void)
{
	pinfold_domain *domain;

	return pinfold_domain_open(NULL, &domain) || pinfold_domain_close(domain);
}

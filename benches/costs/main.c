/* usage: costs [calls] [bulk] [uncached] [host]    prints those tables of docs/costs.md */
#include "costs.h"

char *add_regions(pinfold_domain *domain, long count)
{
	char *pool = map(NULL, 2 * count * PAGE);

	for (long i = 0; i < count; i++)
		use(domain, 0, pool + 2 * i * PAGE, PAGE);
	return pool;
}

pinfold_lease *hold(pinfold_domain *domain, long count)
{
	pinfold_lease *leases = calloc(count, sizeof(*leases));
	char *page = map(reserve(PAGE), PAGE);

	for (long i = 0; i < count; i++)
		OK(pinfold_acquire(domain, 0, page, PAGE, 0, &leases[i]));
	return leases;
}

void release_all(pinfold_lease *leases, long count)
{
	while (count--)
		pinfold_release(&leases[count]);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		int (*measure)(void);
	} tables[] = {
		{ "calls", measure_calls },
		{ "bulk", measure_bulk },
		{ "uncached", measure_uncached },
		{ "host", measure_host },
	};
	int over = 0;

	setlinebuf(stdout);
	for (int i = 1; i < argc; i++) {
		size_t table = 0;

		while (strcmp(argv[i], tables[table].name))
			CHECK(++table < COUNT(tables));
		over += tables[table].measure();
		puts("");
	}
	printf("%d figures are past their bound, and marked with !\n", over);
	return over != 0;
}

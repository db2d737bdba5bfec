/* A range that would have merged with no cache can be given to mremap. */
#include "case.h"

static void write_and_use(char *buffer, size_t len)
{
	*buffer = 1;
	use(open_domain(NULL, 1), 0, buffer, len);
}

/* mremap takes one mapping. With no cache, each of these ranges has merged into one. */
static void must_grow(char *start, size_t len)
{
	CHECK(mremap(start, len, 2 * len, MREMAP_MAYMOVE) != MAP_FAILED);
}

CASE(mremap_after_mprotect_and_back, "uffd none")
{
	char *pool = map(reserve(8 * PAGE), 8 * PAGE);

	*pool = 1;
	OK(mprotect(pool + 4 * PAGE, PAGE, PROT_READ));
	write_and_use(pool, PAGE);
	OK(mprotect(pool + 4 * PAGE, PAGE, READ_WRITE));
	must_grow(pool, 8 * PAGE);
}

CASE(mremap_after_a_hole_is_refilled, "uffd none")
{
	char *pool = map(reserve(8 * PAGE), 8 * PAGE);

	write_and_use(pool, 8 * PAGE);
	*map(pool + 4 * PAGE, PAGE) = 1;
	must_grow(pool, 8 * PAGE);
}

CASE(mremap_of_a_mapping_that_was_extended, "uffd none")
{
	char *pool = map(reserve(8 * PAGE), 4 * PAGE);

	write_and_use(pool, 4 * PAGE);
	*map(pool + 4 * PAGE, 4 * PAGE) = 1;
	must_grow(pool, 8 * PAGE);
}

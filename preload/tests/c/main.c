/* Runs the test that $VERBS_TEST names: from main, or as a plug-in from its constructor. */
#include <string.h>

#include "rig.h"

static void run_test(void)
{
	const struct test *lists[] = { cache_tests, verbs_tests, process_tests, dmabuf_tests, NULL };
	const char *name = getenv("VERBS_TEST");

	CHECK(name);
	for (const struct test **list = lists; *list; list++)
		for (const struct test *test = *list; test->name; test++)
			if (!strcmp(test->name, name))
				return test->run();
	CHECK(!"a known test");
}

#ifdef PLUG_IN
__attribute__((constructor)) static void at_load(void)
{
	run_test();
}
#else
int main(void)
{
	run_test();
}
#endif

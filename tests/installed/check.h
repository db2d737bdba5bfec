/* Checks that end the program, and say where. Valid as C and as C++. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

static inline void check_equal(long got, long wanted, const char *text, const char *file, int line)
{
	if (got == wanted)
		return;
	fprintf(stderr, "%s:%d: %s is %ld, not %ld\n", file, line, text, got, wanted);
	exit(1);
}

#define EQUAL(got, wanted) check_equal((long)(got), (long)(wanted), #got, __FILE__, __LINE__)
#define OK(result) EQUAL(result, 0)
#define TRUE(condition) EQUAL(!!(condition), 1)

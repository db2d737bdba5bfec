/* A library whose constructor, which holds the loader's lock, waits at a socket until it is let go. */
#include <stdlib.h>
#include <unistd.h>

__attribute__((constructor)) static void wait_in_constructor(void)
{
	int fd = atoi(getenv("TEST_CONSTRUCTOR_FD"));
	char byte = 0;

	if (write(fd, &byte, 1) != 1 || read(fd, &byte, 1) != 1)
		abort();
}

/* Makes each allocation and user copy of a whole session fail in turn. Needs fault injection. */
#include "device.h"

#define FAIL_NTH "/proc/thread-self/fail-nth"

static int session(struct nic *nic, char *buffer, size_t len)
{
	/* Far from zero, so that the tables need inner nodes. */
	uint32_t region = 100000;
	int fd = open("/dev/pinfold", O_RDWR), err;

	if (fd < 0)
		return -errno;
	err = add_nic(fd, nic) ?: add_nic(fd, nic) ?:
	      pin(fd, region, buffer, len, WRITE) ?: pin(fd, 0, buffer, PAGE, 0) ?:
	      make_mr(fd, region, nic, buffer, len, WRITABLE) ?:
	      check(fd, region, buffer, len, 0) ?: unpin(fd, 0);
	close(fd);
	return err;
}

/* In a fresh process, whose first notifier allocates too. Exits with 2 if nothing was left to fail. */
static void fail_once(struct nic *nic, int nth)
{
	size_t len = 4 * MIB;
	char *buffer = map_transparent_huge(len), text[16];
	int control = open(FAIL_NTH, O_RDWR), err;

	TRUE(pwrite(control, text, sprintf(text, "%d", nth), 0) > 0);
	err = session(nic, buffer, len);
	/* Reading the count can itself be what fails. */
	bool unspent = pread(control, text, sizeof(text), 0) <= 0 || text[0] != '0';

	while (pwrite(control, "0", 1, 0) != 1)
		;
	if (unspent)
		OK(err);
	else if (err && err != -EFAULT)
		EQUAL(err, -ENOMEM);
	EQUAL(USAGE.contexts, 0);
	EQUAL(read_number("/proc/self/status", "VmPin:"), 0);
	_exit(unspent ? 2 : err ? 3 : 0);
}

NAMED_TEST(every_allocation_may_fail)
{
	struct nic nic = open_nic("rxe0");
	int nth = 0, refused = 0, status;

	do {
		pid_t child = (nth++, fork());

		if (!child)
			fail_once(&nic, nth);
		status = wait_for(child);
		TRUE(WIFEXITED(status) && WEXITSTATUS(status) != 1);
		refused += WEXITSTATUS(status) == 3;
	} while (WEXITSTATUS(status) != 2);
	printf("%d failures injected, %d of them seen by the caller\n", nth - 1, refused);
	TRUE(refused >= 20);
	OK(ibv_dealloc_pd(nic.pd));
}

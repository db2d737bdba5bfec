/* Calls held in mid-air: a userfaultfd that nobody answers stops them on a page fault. */
#include <linux/userfaultfd.h>
#include <sys/syscall.h>

#include "device.h"

static struct rig rig;
static char *slow;
static int faults;

/* Read-only, since on Linux 6.1 a long-term pin for writing fails rather than wait for the fault. */
static void *pin_slowly(void *unused)
{
	(void)unused;
	return (void *)(long)pin(rig.fd, 1, slow, 2 * PAGE, 0);
}

static void *register_slowly(void *unused)
{
	struct nic nic = rig.nic;

	(void)unused;
	return (void *)(long)make_mr(rig.fd, 1, &nic, slow, 2 * PAGE, READABLE);
}

/* Returns once the call, on region 1, is past its first page and stuck on its second. */
static pthread_t stall(void *(*slow_call)(void *))
{
	struct uffd_msg fault;
	pthread_t thread;

	rig = make_rig("rxe0");
	slow = map_filled(2 * PAGE, 'a');
	if (slow_call == register_slowly)
		OK(pin_slowly(NULL));
	faults = syscall(SYS_userfaultfd, O_CLOEXEC);
	OK(ioctl(faults, UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API }));
	OK(ioctl(faults, UFFDIO_REGISTER, &(struct uffdio_register){
		.range = { (uintptr_t)slow, 2 * PAGE }, .mode = UFFDIO_REGISTER_MODE_MISSING }));
	OK(madvise(slow + PAGE, PAGE, MADV_DONTNEED));
	OK(pthread_create(&thread, NULL, slow_call, NULL));
	EQUAL(read(faults, &fault, sizeof(fault)), sizeof(fault));
	return thread;
}

static long resume(pthread_t thread)
{
	void *result;

	OK(close(faults) || pthread_join(thread, &result));
	return (long)result;
}

static void use_other_regions(void)
{
	OK(check(rig.fd, 0, rig.buffer, rig.len, 0) || unpin(rig.fd, 0) || ack(rig.fd));
	OK(pin(rig.fd, 2, rig.buffer, rig.len, WRITE));
	OK(make_mr(rig.fd, 2, &rig.nic, rig.buffer, rig.len, WRITABLE));
	OK(unpin(rig.fd, 2));
}

TEST(a_slow_pin_holds_up_no_other_region)
{
	pthread_t thread = stall(pin_slowly);

	use_other_regions();
	EQUAL(pin(rig.fd, 1, rig.buffer, PAGE, 0), -EEXIST);
	EQUAL(unpin(rig.fd, 1), -ENOENT);
	/* The page that it has passed goes, yet the region must come out clean. */
	OK(madvise(slow, PAGE, MADV_DONTNEED));
	OK(resume(thread));
	EQUAL(map_status(rig.fd)[1], 0);
	OK(check(rig.fd, 1, slow, 2 * PAGE, NO_FAULT));
}

TEST(a_slow_registration_holds_up_no_other_region)
{
	pthread_t thread = stall(register_slowly);

	use_other_regions();
	OK(check(rig.fd, 1, slow, PAGE, NO_FAULT));
	EQUAL(resume(thread), -ESTALE);
}

static void *unpin_slow_region(void *unused)
{
	OK(unpin(rig.fd, 1));
	return unused;
}

TEST(sigkill_in_mid_call_releases_everything)
{
	void *(*slow_calls[])(void *) = { pin_slowly, register_slowly };

	for (size_t i = 0; i < COUNT(slow_calls); i++) {
		pid_t victim = fork();
		pthread_t waiter;

		if (!victim) {
			stall(slow_calls[i]);
			if (slow_calls[i] == register_slowly) {
				OK(pthread_create(&waiter, NULL, unpin_slow_region, NULL));
				EVENTUALLY(check(rig.fd, 1, slow, 1, NO_FAULT) == -ENOENT);
			}
			kill(getpid(), SIGKILL);
		}
		EQUAL(wait_for(victim), SIGKILL);
		EVENTUALLY(usage_of(victim).contexts == 0);
	}
}

/* Everything is let go, whichever of file, process, PD, verbs context and device goes first. */
#include <sys/syscall.h>

#include "device.h"

TEST(closing_the_file_releases_everything)
{
	struct rig rig = make_rig("rxe0");

	OK(close(rig.fd));
	EQUAL(USAGE.contexts, 0);
	TRUE(!rkey_reads(&rig.nic, rig.buffer, 1, 'a'));
	OK(ibv_dealloc_pd(rig.nic.pd));
}

TEST(the_pd_is_held_until_the_context_is_emptied)
{
	struct rig rig = make_rig("rxe0");

	EQUAL(ibv_dealloc_pd(rig.nic.pd), EBUSY);
	TRUE(rkey_reads(&rig.nic, rig.buffer, rig.len, 'a'));
	OK(munmap(rig.buffer, PAGE) || empty(rig.fd));
	EQUAL(map_status(rig.fd)[0], 0);
	EQUAL(USAGE.regions, 0);
	OK(ibv_dealloc_pd(rig.nic.pd));
	OK(pin(rig.fd, 0, rig.buffer + PAGE, PAGE, 0));
	EQUAL(make_mr(rig.fd, 0, &rig.nic, rig.buffer + PAGE, 1, 0), -ENOENT);
}

static void opener_leaves_a_child(bool by_exec)
{
	int hold[2];
	pid_t opener;

	OK(pipe(hold));
	opener = fork();
	if (!opener) {
		make_rig("rxe0");
		close(hold[1]);
		if (!fork())
			_exit(read(hold[0], hold, 1));
		if (by_exec)
			execl("/bin/true", "true", NULL);
		_exit(by_exec);
	}
	OK(waitid(P_PID, opener, &(siginfo_t){ 0 }, WEXITED | WNOWAIT));
	EVENTUALLY(usage_of(opener).regions == 0);
	EQUAL(usage_of(opener).mrs, 0);
	EQUAL(usage_of(opener).contexts, 1);
	close(hold[1]);
	EVENTUALLY(usage_of(opener).contexts == 0);
	OK(wait_for(opener));
}

TEST(exit_releases_everything_though_a_child_keeps_the_file)
{
	opener_leaves_a_child(false);
}

TEST(exec_releases_everything_though_a_child_keeps_the_file)
{
	opener_leaves_a_child(true);
}

TEST(the_module_stays_while_it_is_open_or_mapped)
{
	int fd = open_device();

	EQUAL(syscall(SYS_delete_module, "pinfold", O_NONBLOCK), -1);
	EQUAL(errno, EWOULDBLOCK);
	const volatile uint32_t *status = map_status(fd);

	close(fd);
	EQUAL(syscall(SYS_delete_module, "pinfold", O_NONBLOCK), -1);
	EQUAL(status[0], 0);
}

/* Here the module has the last hold on the uverbs file, which deleting the link waits for. */
TEST(the_verbs_context_may_be_closed_first_and_then_the_link_deleted)
{
	struct rig rig = make_rig("rxe2");

	OK(ibv_close_device(rig.nic.context));
	OK(make_mr(rig.fd, 0, &rig.nic, rig.buffer, 1, 0));
	OK(system("rdma link delete rxe2"));
	EQUAL(USAGE.mrs, 0);
	EQUAL(make_mr(rig.fd, 0, &rig.nic, rig.buffer, 1, 0), -ENODEV);
	OK(unpin(rig.fd, 0));
}

TEST(a_deleted_link_takes_only_its_own_keys)
{
	struct rig rig = make_rig("rxe0");
	struct nic doomed = open_nic("rxe3");
	FILE *deletion;

	OK(add_nic(rig.fd, &doomed) || make_mr(rig.fd, 0, &doomed, rig.buffer, rig.len, WRITABLE));
	deletion = popen("rdma link delete rxe3", "r");
	EVENTUALLY(USAGE.mrs == 1);
	EQUAL(make_mr(rig.fd, 0, &doomed, rig.buffer, 1, 0), -ENODEV);
	EQUAL(add_nic(rig.fd, &doomed), -ENODEV);
	OK(ibv_close_device(doomed.context));
	OK(pclose(deletion));
	EQUAL(map_status(rig.fd)[0], 0);
	TRUE(rkey_reads(&rig.nic, rig.buffer, rig.len, 'a'));
}

/* Nobody reaches another process's memory or protection domain. */
#include <sys/socket.h>

#include "device.h"

static void expect_refusal(int fd)
{
	uint32_t cmd[16] = { sizeof(cmd) };

	for (int nr = PINFOLD_NR_INFO; nr <= PINFOLD_NR_CLOSE; nr++)
		EQUAL(call(fd, _IO(PINFOLD_IOC_TYPE, nr), cmd), -EPERM);
	EQUAL(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0), MAP_FAILED);
	EQUAL(errno, EPERM);
	EQUAL(events(fd), POLLERR);
}

TEST(a_child_cannot_use_the_file_but_can_open_its_own)
{
	struct rig rig = make_rig("rxe0");

	IN_CHILD({
		expect_refusal(rig.fd);
		close(rig.fd);
		rig = make_rig("rxe0");
		TRUE(rkey_writes(&rig.nic, rig.buffer, rig.len, 'c'));
	});
	TRUE(rkey_reads(&rig.nic, rig.buffer, rig.len, 'a'));
}

TEST(a_file_passed_on_is_refused_while_its_opener_lives_and_after)
{
	char byte = 0, control[CMSG_SPACE(sizeof(int))] __attribute__((aligned(8))) = { 0 };
	struct msghdr message = {
		.msg_iov = &(struct iovec){ &byte, 1 }, .msg_iovlen = 1,
		.msg_control = control, .msg_controllen = sizeof(control),
	};
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);
	int pair[2], fd;
	pid_t opener;

	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	opener = fork();
	if (!opener) {
		fd = make_rig("rxe0").fd;
		*header = (struct cmsghdr){ CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS };
		memcpy(CMSG_DATA(header), &fd, sizeof(fd));
		EQUAL(sendmsg(pair[1], &message, 0), 1);
		pause();
	}
	close(pair[1]);
	EQUAL(recvmsg(pair[0], &message, 0), 1);
	memcpy(&fd, CMSG_DATA(header), sizeof(fd));
	expect_refusal(fd);
	EQUAL(usage_of(opener).mrs, 1);
	OK(kill(opener, SIGKILL));
	EQUAL(wait_for(opener), SIGKILL);
	expect_refusal(fd);
	EVENTUALLY(usage_of(opener).regions == 0);
}

TEST(another_users_pd_is_refused)
{
	struct nic theirs = open_nic("rxe0");

	IN_CHILD({
		close(theirs.uverbs_fd);
		become_user(MIB);
		struct nic mine = open_nic("rxe0");
		int fd = open_device();

		/* The handles are equal, so only the file tells the two apart. */
		EQUAL(mine.pd_handle, theirs.pd_handle);
		OK(add_nic(fd, &mine));
		for (uint32_t own = mine.pdn; mine.pdn-- > 0 && own - mine.pdn < 1000;)
			EQUAL(add_nic(fd, &mine), -EACCES);
	});
	OK(ibv_dealloc_pd(theirs.pd));
}

TEST(a_pd_must_be_named_rightly)
{
	struct nic right = open_nic("rxe0"), sibling = right, elsewhere = open_nic("rxe1"), wrong;
	int fd = open_device();
	int not_uverbs[] = {
		-1, 9999, fd, STDOUT_FILENO, memfd_of(0), open("/dev/null", O_RDWR), right.context->async_fd,
		open("/dev/infiniband/uverbs0", O_PATH),
	};

	for (size_t i = 0; i < COUNT(not_uverbs); i++) {
		wrong = right, wrong.uverbs_fd = not_uverbs[i];
		EQUAL(add_nic(fd, &wrong), -EBADF);
	}
	allocate_pd(&sibling);
	wrong = right, wrong.pd_handle = sibling.pd_handle;
	EQUAL(add_nic(fd, &wrong), -EACCES);
	wrong = right, wrong.uverbs_fd = elsewhere.uverbs_fd;
	EQUAL(add_nic(fd, &wrong), -EACCES);
	wrong = right, wrong.device_index = elsewhere.device_index;
	EQUAL(add_nic(fd, &wrong), -EACCES);
	wrong = right, wrong.device_index = UINT32_MAX;
	EQUAL(add_nic(fd, &wrong), -ENODEV);
	OK(ibv_dealloc_pd(sibling.pd));
	EQUAL(add_nic(fd, &sibling), -EACCES);
	OK(add_nic(fd, &right));
}

TEST(only_root_sees_what_processes_hold)
{
	become_user(MIB);
	struct rig rig = make_rig("rxe0");

	EQUAL(open("/proc/pinfold", O_RDONLY), -1);
	EQUAL(errno, EACCES);
	open_device();
	OK(memcmp(&(struct usage[]){ USAGE }, &(struct usage){ 65534, 2, 1, rig.len, 1 }, sizeof(USAGE)));
}

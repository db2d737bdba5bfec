/* Bad sizes, flags, pointers, ranges and handles. */
#include "device.h"

static const struct {
	unsigned long request;
	uint32_t size;
	int must_be_known[2];	/* offsets of flags and reserved fields */
} calls[] = {
	{ PINFOLD_IOC_INFO, 16, { 0 } },    { PINFOLD_IOC_PIN, 32, { 4, 12 } },
	{ PINFOLD_IOC_UNPIN, 8, { 0 } },    { PINFOLD_IOC_CHECK, 32, { 4, 12 } },
	{ PINFOLD_IOC_ADD_NIC, 24, { 0 } }, { PINFOLD_IOC_REGISTER, 40, { 4 } },
	{ PINFOLD_IOC_ACK, 8, { 4 } },      { PINFOLD_IOC_CLOSE, 8, { 4 } },
};

TEST(info_describes_the_module)
{
	struct pinfold_ioc_info info = { .size = sizeof(info) };

	become_user(0);
	OK(call(open_device(), PINFOLD_IOC_INFO, &info));
	EQUAL(info.out_abi, PINFOLD_ABI_VERSION);
	EQUAL(info.out_features, PINFOLD_FEATURE_REGISTER);
	EQUAL(info.out_status_words, STATUS_WORDS);
}

TEST(unknown_ioctls_are_refused)
{
	uint32_t cmd[16] = { sizeof(cmd) };
	int fd = open_device();

	EQUAL(call(fd, PINFOLD_IOC_INFO - 1, cmd), -ENOTTY);
	EQUAL(call(fd, PINFOLD_IOC_INFO - 1, cmd), -ENOTTY);
	EQUAL(call(fd, _IOWR(PINFOLD_IOC_TYPE, PINFOLD_NR_INFO, cmd), cmd), -ENOTTY);
}

TEST(structs_may_grow_but_not_shrink)
{
	int fd = open_device();

	for (size_t i = 0; i < COUNT(calls); i++) {
		uint32_t bad_sizes[] = { 0, 4, calls[i].size - 1 }, cmd[16] = { calls[i].size };
		int at_own_size = call(fd, calls[i].request, cmd);

		cmd[0] = sizeof(cmd);
		EQUAL(call(fd, calls[i].request, cmd), at_own_size);
		cmd[15] = 1;
		EQUAL(call(fd, calls[i].request, cmd), -E2BIG);
		cmd[0] = UINT32_MAX;
		EQUAL(call(fd, calls[i].request, cmd), -E2BIG);
		for (size_t j = 0; j < COUNT(bad_sizes); j++) {
			cmd[0] = bad_sizes[j];
			EQUAL(call(fd, calls[i].request, cmd), -EINVAL);
		}
	}
}

TEST(unknown_flags_and_reserved_fields_are_refused)
{
	int fd = open_device();

	for (size_t i = 0; i < COUNT(calls); i++)
		for (size_t j = 0; j < 2 && calls[i].must_be_known[j]; j++)
			for (int bit = 4; bit < 32; bit++) {
				uint32_t cmd[16] = { calls[i].size };

				cmd[calls[i].must_be_known[j] / 4] = 1u << bit;
				if (1u << bit != PINFOLD_MR_RELAXED_ORDERING)
					EQUAL(call(fd, calls[i].request, cmd), -EOPNOTSUPP);
			}
}

TEST(bad_pointers_are_refused)
{
	char *pages = map_filled(2 * PAGE, 0);
	uint32_t *cut_short = (uint32_t *)(pages + PAGE) - 1;
	int fd = open_device();

	OK(mprotect(pages + PAGE, PAGE, PROT_NONE));
	for (size_t i = 0; i < COUNT(calls); i++) {
		*cut_short = calls[i].size;
		EQUAL(call(fd, calls[i].request, NULL), -EFAULT);
		EQUAL(call(fd, calls[i].request, (void *)-4096L), -EFAULT);
		EQUAL(call(fd, calls[i].request, cut_short), -EFAULT);
	}
}

TEST(no_mr_is_made_if_its_keys_cannot_be_returned)
{
	struct rig rig = make_rig("rxe0");
	struct pinfold_ioc_register *cmd = (void *)map_filled(PAGE, 0);

	*cmd = (struct pinfold_ioc_register){
		sizeof(*cmd), READABLE, 0, rig.nic.number, (uintptr_t)rig.buffer, 1, 0, 0,
	};
	OK(mprotect(cmd, PAGE, PROT_READ));
	EQUAL(call(rig.fd, PINFOLD_IOC_REGISTER, cmd), -EFAULT);
	EQUAL(USAGE.mrs, 1);
}

TEST(bad_ranges_pin_nothing)
{
	char *buffer = map_filled(8 * MIB, 0);
	int fd = open_device();

	EQUAL(pin(fd, 0, buffer, 0, 0), -EINVAL);
	EQUAL(pin(fd, 0, buffer + 1, PAGE, 0), -EINVAL);
	EQUAL(pin(fd, 0, buffer, PAGE + 1, 0), -EINVAL);
	EQUAL(pin(fd, 0, buffer, -PAGE, 0), -EINVAL);
	EQUAL(pin(fd, STATUS_WORDS, buffer, PAGE, 0), -EINVAL);
	EQUAL(pin(fd, 0, NULL, PAGE, 0), -EFAULT);
	EQUAL(pin(fd, 0, (void *)(-2 * PAGE), PAGE, 0), -EFAULT);
	EQUAL(pin(fd, 0, (void *)((uintptr_t)buffer | 1UL << 58), PAGE, 0), -EFAULT);
	EQUAL(pin(fd, 0, (void *)PAGE, 1UL << 46, 0), -EFAULT);
	EQUAL(pin(fd, 0, (void *)map_status(fd), PAGE, 0), -EFAULT);

	OK(mprotect(buffer + 3 * MIB, PAGE, PROT_READ));
	EQUAL(pin(fd, 0, buffer, 4 * MIB, WRITE), -EFAULT);
	OK(mprotect(buffer + PAGE, PAGE, PROT_NONE));
	EQUAL(pin(fd, 0, buffer, 2 * PAGE, 0), -EFAULT);
	OK(munmap(buffer + PAGE, PAGE));
	EQUAL(pin(fd, 0, buffer, 3 * PAGE, 0), -EFAULT);
	EQUAL(pin(fd, 0, buffer, 8 * MIB, 0), -EFAULT);
	EQUAL(pin(fd, 0, mmap(NULL, 2 * PAGE, RW, MAP_SHARED, memfd_of(PAGE), 0), 2 * PAGE, 0), -EFAULT);

	EQUAL(USAGE.regions, 0);
	EQUAL(USAGE.bytes, 0);
	OK(pin(fd, 0, buffer, PAGE, 0));
	OK(pin(fd, STATUS_WORDS - 1, buffer, PAGE, 0));
}

TEST(bad_handles_and_bounds_are_refused)
{
	struct rig rig = make_rig("rxe0");
	struct { char *addr; size_t len; } outside[] = {
		{ rig.buffer, 0 }, { rig.buffer - 1, 2 }, { rig.buffer + 1, rig.len },
		{ rig.buffer + rig.len, 1 }, { rig.buffer + 8, -4 }, { (char *)-1, 2 },
	};

	EQUAL(pin(rig.fd, 0, rig.buffer, PAGE, 0), -EEXIST);
	for (uint32_t region = 1; region; region <<= 1) {
		EQUAL(unpin(rig.fd, region), -ENOENT);
		EQUAL(check(rig.fd, region, rig.buffer, 1, 0), -ENOENT);
		EQUAL(make_mr(rig.fd, region, &rig.nic, rig.buffer, 1, 0), -ENOENT);
	}
	for (size_t i = 0; i < COUNT(outside); i++) {
		EQUAL(check(rig.fd, 0, outside[i].addr, outside[i].len, 0), -EINVAL);
		EQUAL(make_mr(rig.fd, 0, &rig.nic, outside[i].addr, outside[i].len, 0), -EINVAL);
	}
	EQUAL(make_mr(rig.fd, 0, &rig.nic, rig.buffer, 1, PINFOLD_MR_REMOTE_WRITE), -EINVAL);
	EQUAL(make_mr(rig.fd, 0, &rig.nic, rig.buffer, 1, PINFOLD_MR_REMOTE_ATOMIC), -EINVAL);
	rig.nic.number++;
	EQUAL(make_mr(rig.fd, 0, &rig.nic, rig.buffer, 1, 0), -ENOENT);
	OK(unpin(rig.fd, 0));
	EQUAL(unpin(rig.fd, 0), -ENOENT);
}

static int map_error(int fd, size_t len, int protection, int flags, off_t offset)
{
	return mmap(NULL, len, protection, flags, fd, offset) == MAP_FAILED ? errno : 0;
}

TEST(the_status_table_cannot_be_written)
{
	int fd = open_device(), memory = open("/proc/self/mem", O_RDWR);
	size_t len = STATUS_WORDS * sizeof(uint32_t);
	void *table = (void *)map_status(fd);

	EQUAL(map_error(fd, PAGE, RW, MAP_SHARED, 0), EACCES);
	EQUAL(map_error(fd, PAGE, RW, MAP_PRIVATE, 0), EACCES);
	EQUAL(map_error(fd, PAGE, PROT_READ, MAP_PRIVATE, 0), EINVAL);
	EQUAL(map_error(fd, PAGE, PROT_READ, MAP_SHARED, PAGE), EINVAL);
	EQUAL(map_error(fd, len + PAGE, PROT_READ, MAP_SHARED, 0), EINVAL);
	EQUAL(mprotect(table, PAGE, RW), -1);
	EQUAL(mremap(table, len, 2 * len, MREMAP_MAYMOVE), MAP_FAILED);
	TRUE(memory >= 0);
	EQUAL(pwrite(memory, "x", 1, (uintptr_t)table), -1);
	EQUAL(((volatile uint32_t *)table)[STATUS_WORDS - 1], 0);
}

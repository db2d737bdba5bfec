/* The module's ioctls as functions, which return 0 or a negative errno. */
#pragma once

#include <linux/pinfold.h>
#include <poll.h>
#include <sys/ioctl.h>

#include "harness.h"
#include "nic.h"

#define WRITE PINFOLD_PIN_WRITE
#define WATCH_ONLY PINFOLD_PIN_WATCH_ONLY
#define NO_FAULT PINFOLD_CHECK_NO_FAULT
#define PROTECTED PINFOLD_STATUS_PROTECTED
#define CHANGED PINFOLD_STATUS_CHANGED
#define DEAD PINFOLD_STATUS_DEAD
#define REPLACED PINFOLD_STATUS_REPLACED
#define READABLE PINFOLD_MR_REMOTE_READ
#define WRITABLE (READABLE | PINFOLD_MR_LOCAL_WRITE | PINFOLD_MR_REMOTE_WRITE)
#define STATUS_WORDS (1u << 22)

static inline int call(int fd, unsigned long request, void *cmd)
{
	return ioctl(fd, request, cmd) ? -errno : 0;
}

static inline int open_device(void)
{
	int fd = open("/dev/pinfold", O_RDWR | O_CLOEXEC);

	TRUE(fd >= 0);
	return fd;
}

static inline const volatile uint32_t *map_status(int fd)
{
	void *table = mmap(NULL, STATUS_WORDS * sizeof(uint32_t), PROT_READ, MAP_SHARED, fd, 0);

	TRUE(table != MAP_FAILED);
	return table;
}

static inline int events(int fd)
{
	struct pollfd entry = { .fd = fd, .events = POLLIN };

	TRUE(poll(&entry, 1, 0) >= 0);
	return entry.revents;
}

static inline int pin(int fd, uint32_t region, const void *addr, size_t len, uint32_t flags)
{
	struct pinfold_ioc_pin cmd = { sizeof(cmd), flags, region, 0, (uintptr_t)addr, len };

	return call(fd, PINFOLD_IOC_PIN, &cmd);
}

static inline int unpin(int fd, uint32_t region)
{
	struct pinfold_ioc_unpin cmd = { sizeof(cmd), region };

	return call(fd, PINFOLD_IOC_UNPIN, &cmd);
}

static inline int check(int fd, uint32_t region, const void *addr, size_t len, uint32_t flags)
{
	struct pinfold_ioc_check cmd = { sizeof(cmd), flags, region, 0, (uintptr_t)addr, len };

	return call(fd, PINFOLD_IOC_CHECK, &cmd);
}

static inline int ack(int fd)
{
	return call(fd, PINFOLD_IOC_ACK, &(struct pinfold_ioc_ack){ .size = 8 });
}

static inline int empty(int fd)
{
	return call(fd, PINFOLD_IOC_CLOSE, &(struct pinfold_ioc_close){ .size = 8 });
}

/* Sets nic->number. */
static inline int add_nic(int fd, struct nic *nic)
{
	struct pinfold_ioc_add_nic cmd = {
		sizeof(cmd), nic->uverbs_fd, nic->pd_handle, nic->pdn, nic->device_index, 0,
	};
	int err = call(fd, PINFOLD_IOC_ADD_NIC, &cmd);

	if (!err)
		nic->number = cmd.out_nic;
	return err;
}

/* Sets nic->keys. */
static inline int make_mr(int fd, uint32_t region, struct nic *nic, const void *addr, size_t len,
			  uint32_t access)
{
	struct pinfold_ioc_register cmd = {
		sizeof(cmd), access, region, nic->number, (uintptr_t)addr, len, 0, 0,
	};
	int err = call(fd, PINFOLD_IOC_REGISTER, &cmd);

	if (!err)
		nic->keys = (struct keys){ cmd.out_lkey, cmd.out_rkey };
	return err;
}

/* A context whose region 0 is a buffer full of 'a', with a writable MR on one NIC. */
struct rig {
	int fd;
	char *buffer;
	size_t len;
	struct nic nic;
};

static inline struct rig make_rig(const char *device)
{
	struct rig rig = { open_device(), map_filled(4 * PAGE, 'a'), 4 * PAGE, open_nic(device) };

	OK(add_nic(rig.fd, &rig.nic));
	OK(pin(rig.fd, 0, rig.buffer, rig.len, WRITE));
	OK(make_mr(rig.fd, 0, &rig.nic, rig.buffer, rig.len, WRITABLE));
	return rig;
}

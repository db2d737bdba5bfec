// SPDX-License-Identifier: GPL-2.0 OR MIT
/* A NIC: one of the caller's protection domains, held until it, the context or the device goes. */
#include <linux/cdev.h>
#include <linux/file.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <rdma/ib_marshall.h>
#include <rdma/ib_verbs.h>
#include <rdma/uverbs_types.h>

#include "compat.h"
#include "internal.h"

#define MAX_NICS 4096

bool pinfold_kernel_registration = true;
module_param_named(kernel_registration, pinfold_kernel_registration, bool, 0644);
MODULE_PARM_DESC(kernel_registration, "Make MRs in the kernel where the driver allows (default Y)");

static DEFINE_MUTEX(devices_lock);
static DEFINE_XARRAY(devices);		/* struct ib_device, by its index */
static LIST_HEAD(attached_nics);

/* ib_reg_user_mr() passes no udata, and some drivers (irdma) dereference it. */
static bool registers_without_udata(const struct ib_device *device)
{
	switch (device->ops.driver_id) {
	case RDMA_DRIVER_BNXT_RE:
	case RDMA_DRIVER_EFA:
	case RDMA_DRIVER_HFI1:
	case RDMA_DRIVER_MLX5:
	case RDMA_DRIVER_RXE:
	case RDMA_DRIVER_SIW:
		return device->ops.reg_user_mr;
	default:
		return false;
	}
}

/* The file operations of uverbs are private, so know them by their module and device. */
static bool is_uverbs_file(struct file *file)
{
	struct inode *inode = file_inode(file);
	struct cdev *cdev = S_ISCHR(inode->i_mode) ? inode->i_cdev : NULL;

	if (!cdev || cdev->ops != file->f_op || !cdev->kobj.parent)
		return false;
	if (IS_MODULE(CONFIG_INFINIBAND_USER_ACCESS) &&
	    (!cdev->owner || !within_module((unsigned long)ib_copy_ah_attr_to_user, cdev->owner)))
		return false;
	return str_has_prefix(kobject_name(cdev->kobj.parent), "uverbs");
}

/*
 * Takes the read lock that uverbs takes on a PD in use, so that destroying it
 * fails with EBUSY. The lock must be dropped before the file is.
 */
static struct ib_pd *hold_pd(struct file *file, const struct pinfold_ioc_add_nic *cmd)
{
	struct ib_device *device = xa_load(&devices, cmd->device_index);
	struct rdma_restrack_entry *entry;
	struct ib_uobject *uobject;
	struct ib_pd *pd;

	lockdep_assert_held(&devices_lock);
	if (!device)
		return ERR_PTR(-ENODEV);
	/* This finds anyone's PD, and only keeps its memory from being freed. */
	entry = rdma_restrack_get_byid(device, RDMA_RESTRACK_PD, cmd->pdn);
	if (IS_ERR(entry))
		return ERR_PTR(-EACCES);
	pd = container_of(entry, struct ib_pd, res);
	uobject = pd->uobject;

	if (!uobject || uobject->ufile != file->private_data || uobject->id != cmd->pd_handle)
		pd = ERR_PTR(-EACCES);
	else if (!registers_without_udata(device))
		pd = ERR_PTR(-EOPNOTSUPP);
	else if (!atomic_add_unless(&uobject->usecnt, 1, -1))
		pd = ERR_PTR(-EACCES);	/* half made, or being destroyed */
	else
		kref_get(&uobject->ref);
	rdma_restrack_put(entry);
	return pd;
}

static void release_pd(struct ib_pd *pd)
{
	struct ib_uobject *uobject = pd->uobject;

	/* Our last use of the PD comes before anyone can destroy it. */
	smp_mb__before_atomic();
	atomic_dec(&uobject->usecnt);
	uverbs_uobject_put(uobject);
}

static void free_nic(struct kref *ref)
{
	kfree(container_of(ref, struct pinfold_nic, ref));
}

void pinfold_nic_put(struct pinfold_nic *nic)
{
	kref_put(&nic->ref, free_nic);
}

struct pinfold_nic *pinfold_nic_get(struct pinfold_context *ctx, u32 number)
{
	struct pinfold_nic *nic;

	xa_lock(&ctx->nics);
	nic = xa_load(&ctx->nics, number);
	if (nic)
		kref_get(&nic->ref);
	xa_unlock(&ctx->nics);
	return nic;
}

static int attach(struct pinfold_nic *nic, const struct pinfold_ioc_add_nic *cmd)
{
	struct file *file = fget(cmd->uverbs_fd);
	struct ib_pd *pd = ERR_PTR(-EBADF);

	if (!file)
		return -EBADF;
	mutex_lock(&devices_lock);
	if (is_uverbs_file(file))
		pd = hold_pd(file, cmd);
	if (!IS_ERR(pd)) {
		nic->pd = pd;
		nic->uverbs_file = file;
		list_add(&nic->link, &attached_nics);
	}
	mutex_unlock(&devices_lock);
	if (IS_ERR(pd))
		fput(file);
	return PTR_ERR_OR_ZERO(pd);
}

static void detach(struct pinfold_nic *nic)
{
	down_write(&nic->lock);
	if (nic->pd) {
		pinfold_mrs_revoke(nic);
		mutex_lock(&devices_lock);
		release_pd(nic->pd);
		nic->pd = NULL;
		list_del(&nic->link);
		mutex_unlock(&devices_lock);
		fput(nic->uverbs_file);
	}
	up_write(&nic->lock);
}

int pinfold_nic_add(struct pinfold_context *ctx, struct pinfold_ioc_add_nic *cmd)
{
	struct pinfold_nic *nic;
	int err;

	if (!READ_ONCE(pinfold_kernel_registration))
		return -EOPNOTSUPP;
	nic = kzalloc(sizeof(*nic), GFP_KERNEL_ACCOUNT);
	if (!nic)
		return -ENOMEM;
	kref_init(&nic->ref);
	init_rwsem(&nic->lock);
	spin_lock_init(&nic->mrs_lock);
	INIT_LIST_HEAD(&nic->mrs);

	err = attach(nic, cmd) ?:
	      xa_alloc(&ctx->nics, &cmd->out_nic, nic, XA_LIMIT(0, MAX_NICS - 1),
		       GFP_KERNEL_ACCOUNT);
	if (err) {
		detach(nic);
		pinfold_nic_put(nic);
	}
	return err == -EBUSY ? -EDQUOT : err;
}

int pinfold_nic_remove(struct pinfold_context *ctx, u32 number)
{
	struct pinfold_nic *nic = xa_erase(&ctx->nics, number);

	if (!nic)
		return -ENOENT;
	detach(nic);
	pinfold_nic_put(nic);
	return 0;
}

static int device_added(struct ib_device *device)
{
	return xa_insert(&devices, device->index, device, GFP_KERNEL);
}

struct removal {
	struct work_struct work;
	struct ib_device *device;
};

static void detach_device(struct work_struct *work)
{
	struct ib_device *device = container_of(work, struct removal, work)->device;
	struct pinfold_nic *nic;

	xa_erase(&devices, device->index);
again:
	mutex_lock(&devices_lock);
	list_for_each_entry(nic, &attached_nics, link) {
		if (nic->pd->device != device)
			continue;
		kref_get(&nic->ref);
		mutex_unlock(&devices_lock);
		detach(nic);
		pinfold_nic_put(nic);
		goto again;
	}
	mutex_unlock(&devices_lock);
}

/*
 * This task goes on to wait until the device's uverbs files are released, and
 * its own fput() would take effect only after that. So a worker drops them.
 */
static void device_removed(struct ib_device *device, void *unused)
{
	struct removal removal = { .device = device };

	INIT_WORK_ONSTACK(&removal.work, detach_device);
	queue_work(system_dfl_wq, &removal.work);
	flush_work(&removal.work);
	destroy_work_on_stack(&removal.work);
}

/*
 * We must let go of a device before ib_uverbs does. Clients are removed latest
 * first, and the symbol in is_uverbs_file() makes ib_uverbs load before us.
 */
static struct ib_client client = {
	.name = "pinfold",
	.add = device_added,
	.remove = device_removed,
	.no_kverbs_req = true,
};

int pinfold_nics_init(void)
{
	return ib_register_client(&client);
}

void pinfold_nics_exit(void)
{
	ib_unregister_client(&client);
}

/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/* Every difference between the supported kernels. */
#ifndef PINFOLD_COMPAT_H
#define PINFOLD_COMPAT_H

#include <linux/mm.h>
#include <linux/version.h>
#include <linux/workqueue.h>

/* Before 6.2, a read-only long-term pin left copy-on-write unbroken. */
#define PINFOLD_READ_PIN_UNSHARES (LINUX_VERSION_CODE >= KERNEL_VERSION(6, 2, 0))

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 3, 0)
static inline void vm_flags_mod(struct vm_area_struct *vma, vm_flags_t set, vm_flags_t clear)
{
	vma->vm_flags = (vma->vm_flags | set) & ~clear;
}
#endif

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 18, 0)
#define system_dfl_wq system_unbound_wq
#endif

#endif

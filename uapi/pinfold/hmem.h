/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Generated from src/capi by tools/header. */
/*
 * Device memory: allocating, copying, and sharing between processes.
 * See pinfold.h for the conventions.
 */

#ifndef PINFOLD_HMEM_H
#define PINFOLD_HMEM_H

#include <stddef.h>
#include <stdint.h>

#include "cache.h"

#ifdef __cplusplus
extern "C" {
#endif

/** The built-in kinds of memory. Those added from Rust are numbered from 64. */
typedef enum pinfold_kind {
    /** Host memory. */
    PINFOLD_KIND_SYSTEM = 0,
    /** NVIDIA device memory. */
    PINFOLD_KIND_CUDA = 1,
    /** Level Zero device memory. */
    PINFOLD_KIND_ZE = 2,
    /** AMD device memory. */
    PINFOLD_KIND_HIP = 3,
} pinfold_kind;

/** What lies between a device and a NIC. Nearer is less. */
typedef enum pinfold_distance {
    /** Only PCIe switches. */
    PINFOLD_DISTANCE_SWITCH = 10,
    /** One host bridge. */
    PINFOLD_DISTANCE_HOST_BRIDGE = 20,
    /** Two host bridges of one NUMA node. */
    PINFOLD_DISTANCE_NUMA_NODE = 30,
    /** The link between NUMA nodes. */
    PINFOLD_DISTANCE_MACHINE = 40,
    /** The NIC is not on the PCI bus. */
    PINFOLD_DISTANCE_UNKNOWN = 100,
} pinfold_distance;

/** One device's name, place and memory. */
typedef struct pinfold_hmem_device {
    /** sizeof this struct. */
    size_t size;
    /** Bytes of memory in all. */
    uint64_t capacity;
    /** Bytes that no process uses, or UINT64_MAX if the driver does not tell. */
    uint64_t available;
    /** Its PCI address, or the empty string. */
    char pci[32];
    /** The product's name. */
    char name[256];
} pinfold_hmem_device;

/** An RDMA NIC, and how far it is from a device. */
typedef struct pinfold_near_nic {
    /** Its verbs name. */
    char name[64];
    /** A `PINFOLD_DISTANCE_*`. */
    uint32_t distance;
    /** The edges of the PCI tree between the two. */
    uint32_t hops;
} pinfold_near_nic;

/**
 * Loads and initialises a kind's driver, or gives -ENODEV if it is not available. Calls nest.
 * Calls that name a kind need it; those that take only addresses, and the cache, do not.
 */
int pinfold_hmem_init(uint32_t kind);

/**
 * Undoes one `pinfold_hmem_init`. Allocations, registrations and mappings stay valid, and the
 * driver is let go after the last of them.
 */
int pinfold_hmem_cleanup(uint32_t kind);

/** Reads a device's name as people type it, such as "cuda:1" or "hip". It loads nothing. */
int pinfold_hmem_parse(const char *name, uint32_t *kind, uint32_t *device);

/** Counts a kind's devices. System memory has one. */
int pinfold_hmem_device_count(uint32_t kind, uint32_t *count);

/** Describes a device. */
int pinfold_hmem_device_info(uint32_t kind, uint32_t device, struct pinfold_hmem_device *info);

/**
 * Lists the RDMA NICs, nearest first, for the device at a PCI address. It writes at most `room`
 * of them, and sets `count` to how many the machine has.
 */
int pinfold_nearest_nics(const char *pci,
                         struct pinfold_near_nic *nics,
                         size_t room,
                         size_t *count);

/**
 * Makes the writes that a NIC has completed visible to a device's running kernels: the GPUDirect
 * write flush. -EOPNOTSUPP means that the driver has none; read a written byte back by RDMA.
 */
int pinfold_hmem_flush_writes(uint32_t kind, uint32_t device);

/** What is special about some memory. */
typedef enum pinfold_memory_flags {
    /** The driver moves it between host and device, so it cannot be pinned. */
    PINFOLD_MEMORY_MANAGED = 1,
    /** Host memory that a device's driver allocated or was told of. */
    PINFOLD_MEMORY_HOST_PINNED = 2,
    /** Opened from a peer's IPC handle. */
    PINFOLD_MEMORY_PEER = 4,
    /** It may be one chunk of a virtual range that goes on in the next allocation. */
    PINFOLD_MEMORY_CHUNK = 8,
} pinfold_memory_flags;

/** What an address points at. */
typedef struct pinfold_address_info {
    /** sizeof this struct. */
    size_t size;
    /** The start of its allocation, or null if no driver tells. */
    void *base;
    /** The allocation's length, or 0. */
    size_t len;
    /** A `PINFOLD_KIND_*`. */
    uint32_t kind;
    /** The device of that kind. */
    uint32_t device;
    /** A mask of `PINFOLD_MEMORY_*`. */
    uint64_t flags;
} pinfold_address_info;

/** Allocates on a device. System memory from here can be shared and exported. */
int pinfold_hmem_alloc(uint32_t kind, uint32_t device, size_t len, void **base);

/**
 * Frees what `pinfold_hmem_alloc` gave; null does nothing. A peer's mapping gives -EPERM, host or
 * freed memory -EFAULT, and an interior pointer or another allocator's memory -EINVAL.
 */
int pinfold_hmem_free(void *base);

/**
 * Says what an address points at, and gives the base and size of its allocation. It initialises
 * no driver, and takes an address that none knows for host memory.
 */
int pinfold_hmem_classify(const void *addr, struct pinfold_address_info *info);

/**
 * Copies between any two of host memory, device memory and a peer's mapping, and waits until the
 * bytes have arrived. They must not overlap. A range past its allocation gives -EFAULT.
 */
int pinfold_hmem_copy(void *to, const void *from, size_t len);

/** Sets every byte of any memory, and waits until it is done. */
int pinfold_hmem_memset(void *to, int byte, size_t len);

/**
 * Tells a kind's driver of host memory, so that copies with it are direct. Keep it mapped until
 * `pinfold_hmem_host_unregister`.
 */
int pinfold_hmem_host_register(uint32_t kind, void *addr, size_t len);

/** Undoes `pinfold_hmem_host_register`, given the same address. */
int pinfold_hmem_host_unregister(uint32_t kind, void *addr);

/**
 * Exports a range of the caller's own allocation as a dma-buf, and gives the offset of `addr` in
 * it. The caller closes `fd`. A peer's mapping gives -EPERM.
 */
int pinfold_hmem_export(const void *addr, size_t len, int *fd, uint64_t *offset);

/**
 * As `pinfold_acquire`, when the caller knows the kind of memory. A miss asks that kind's driver
 * first, and gives -EINVAL if the hint is wrong.
 */
int pinfold_acquire_kind(struct pinfold_domain *domain,
                         uint32_t nic,
                         uint32_t kind,
                         const void *addr,
                         size_t len,
                         uint32_t access,
                         struct pinfold_lease *lease);

/**
 * Names a range of one allocation to other processes on this machine. It has this one size for
 * every kind, holds no pointer, and needs no closing.
 */
typedef struct pinfold_ipc_handle {
    /** The library's. */
    uint8_t bytes[216];
} pinfold_ipc_handle;

/** The counters of the process's cache of opened IPC handles. */
typedef struct pinfold_ipc_counters {
    /** sizeof this struct. */
    size_t size;
    /** Opens that found the allocation mapped. */
    uint64_t hits;
    /** Opens that asked the driver. */
    uint64_t misses;
    /** Allocations now mapped, in use or idle. */
    uint64_t mappings;
} pinfold_ipc_counters;

/** Sets `enabled` to 1 if a kind's memory can be shared with other processes here, else to 0. */
int pinfold_ipc_enabled(uint32_t kind, int *enabled);

/**
 * Makes a handle for a whole allocation. An interior pointer gives -EINVAL, a peer's mapping
 * -EPERM, and host memory that is not from `pinfold_hmem_alloc` -EFAULT.
 */
int pinfold_ipc_get(const void *base, struct pinfold_ipc_handle *handle);

/**
 * Makes a handle that carries the offset and length of any range of one allocation. The peer's
 * process is given access to the whole allocation.
 */
int pinfold_ipc_share(const void *addr, size_t len, struct pinfold_ipc_handle *handle);

/**
 * Maps the range that a peer shared, for one of this process's devices of the handle's kind.
 * Mappings are cached, and a later allocation at the same address is never taken for an earlier.
 */
int pinfold_ipc_open(const struct pinfold_ipc_handle *handle,
                     uint32_t device,
                     void **addr,
                     size_t *len);

/** Undoes one `pinfold_ipc_open`, given the address that it gave. */
int pinfold_ipc_close(void *addr);

/**
 * Bounds the peers' allocations that stay mapped after their last close: by default 256, and
 * 16 GiB. Zero turns the cache off.
 */
int pinfold_ipc_set_limits(size_t max_idle, uint64_t max_idle_bytes);

/** Unmaps every cached mapping that is not open, so that what its owner freed can return. */
int pinfold_ipc_close_idle(void);

/** Reads the counters of the cache of opened IPC handles. */
int pinfold_ipc_stats(struct pinfold_ipc_counters *counters);

#ifdef __cplusplus
}
#endif

#endif /* PINFOLD_HMEM_H */

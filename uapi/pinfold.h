/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * pinfold: a memory-registration cache for RDMA.
 *
 * Calls give 0 or a negative errno, and write their outputs only on success;
 * pinfold_last_error() has the cause and the remedy. They are thread-safe, but
 * not for signal handlers. The caller owns every pointer that it passes, and the
 * library keeps none after a call, unless that call says otherwise.
 *
 * A struct that starts with `size` can grow: zero it, then set that to its sizeof.
 */

#ifndef PINFOLD_H
#define PINFOLD_H

/* Generated from src/capi by tools/header. */

#include <stddef.h>
#include <stdint.h>

struct ibv_pd;
struct ibv_context;

/**
 * This header's release.
 */
#define PINFOLD_VERSION_MAJOR 0

#define PINFOLD_VERSION_MINOR 1

#define PINFOLD_VERSION_PATCH 0

/**
 * This header's release as one number, which `#if` can compare: 1.2.3 is 1002003.
 */
#define PINFOLD_VERSION (((PINFOLD_VERSION_MAJOR * 1000000) + (PINFOLD_VERSION_MINOR * 1000)) + PINFOLD_VERSION_PATCH)

/**
 * Take the watch from `PINFOLD_WATCH`, else as `PINFOLD_WATCH_AUTO`.
 */
#define PINFOLD_WATCH_DEFAULT 0

/**
 * The first that works of module, uffd and none.
 */
#define PINFOLD_WATCH_AUTO 1

/**
 * The kernel module.
 */
#define PINFOLD_WATCH_MODULE 2

/**
 * userfaultfd.
 */
#define PINFOLD_WATCH_UFFD 3

/**
 * The caller reports every change with `pinfold_invalidate`.
 */
#define PINFOLD_WATCH_MANUAL 4

/**
 * Nothing is watched, so only pre-registered and device memory is cached.
 */
#define PINFOLD_WATCH_NONE 5

/**
 * A failure that no call could report.
 */
#define PINFOLD_LOG_ERROR 1

/**
 * Something that the user should put right, such as an unknown `PINFOLD_*` variable.
 */
#define PINFOLD_LOG_WARN 2

/**
 * A slower way was taken, and why.
 */
#define PINFOLD_LOG_INFO 3

/**
 * Detail, including the text of every error that a call gives.
 */
#define PINFOLD_LOG_DEBUG 4

/**
 * Registrations ask for PCIe relaxed ordering. Only a completion then shows that data has arrived.
 */
#define PINFOLD_NIC_RELAXED_ORDERING 1

/**
 * The NIC has remote atomics.
 */
#define PINFOLD_NIC_ATOMICS 2

/**
 * The NIC can register a dma-buf.
 */
#define PINFOLD_NIC_DMABUF 4

/**
 * The module makes the NIC's MRs, rather than `ibv_reg_mr`.
 */
#define PINFOLD_NIC_KERNEL_REGISTRATION 8

/**
 * Neither of the two below, such as EFA's.
 */
#define PINFOLD_LINK_OTHER 0

/**
 * InfiniBand or Omni-Path.
 */
#define PINFOLD_LINK_INFINIBAND 1

/**
 * RoCE or iWARP.
 */
#define PINFOLD_LINK_ETHERNET 2

/**
 * Fail with -EOPNOTSUPP, naming what the NIC lacks.
 */
#define PINFOLD_ODP_REQUIRE 0

/**
 * Take an ordinary lease from the pinning cache if the NIC cannot.
 */
#define PINFOLD_ODP_PREFER 1

/**
 * The keys cover exactly the bytes asked for, until they are released.
 */
#define PINFOLD_ODP_RANGE 0

/**
 * They cover every address of the process, until the domain is closed. Remote rights give -EACCES.
 */
#define PINFOLD_ODP_WHOLE_ADDRESS_SPACE 1

/**
 * The same with remote rights allowed: a peer with the key reaches ALL of the process's memory.
 */
#define PINFOLD_ODP_EXPOSE_WHOLE_ADDRESS_SPACE 2

/**
 * Reliable connections (RC).
 */
#define PINFOLD_TRANSPORT_RELIABLE 0

/**
 * Unreliable connections (UC).
 */
#define PINFOLD_TRANSPORT_UNRELIABLE 1

/**
 * Unreliable datagrams (UD).
 */
#define PINFOLD_TRANSPORT_DATAGRAM 2

/**
 * Extended reliable connections (XRC).
 */
#define PINFOLD_TRANSPORT_EXTENDED_RELIABLE 3

/**
 * Sends.
 */
#define PINFOLD_ODP_SEND 1

/**
 * Receives.
 */
#define PINFOLD_ODP_RECEIVE 2

/**
 * RDMA writes.
 */
#define PINFOLD_ODP_WRITE 4

/**
 * RDMA reads.
 */
#define PINFOLD_ODP_READ 8

/**
 * Remote atomics.
 */
#define PINFOLD_ODP_ATOMIC 16

/**
 * Receives from a shared receive queue.
 */
#define PINFOLD_ODP_SHARED_RECEIVE 32

/**
 * Map the pages for the NIC to write, and not only to read.
 */
#define PINFOLD_PREFETCH_WRITE 1

/**
 * Return only when they are mapped.
 */
#define PINFOLD_PREFETCH_WAIT 2

/**
 * Copy from `local` to `remote`.
 */
#define PINFOLD_PUT 1

/**
 * Copy from `remote` to `local`.
 */
#define PINFOLD_GET 2

/**
 * The built-in kinds of memory. Those added from Rust are numbered from 64.
 */
typedef enum pinfold_kind {
    /**
     * Host memory.
     */
    PINFOLD_KIND_SYSTEM = 0,
    /**
     * NVIDIA device memory.
     */
    PINFOLD_KIND_CUDA = 1,
    /**
     * Level Zero device memory.
     */
    PINFOLD_KIND_ZE = 2,
    /**
     * AMD device memory.
     */
    PINFOLD_KIND_HIP = 3,
} pinfold_kind;

/**
 * What is special about some memory.
 */
typedef enum pinfold_memory_flags {
    /**
     * The driver moves it between host and device, so it cannot be pinned.
     */
    PINFOLD_MEMORY_MANAGED = 1,
    /**
     * Host memory that a device's driver allocated or was told of.
     */
    PINFOLD_MEMORY_HOST_PINNED = 2,
    /**
     * Opened from a peer's IPC handle.
     */
    PINFOLD_MEMORY_PEER = 4,
    /**
     * It may be one chunk of a virtual range that goes on in the next allocation.
     */
    PINFOLD_MEMORY_CHUNK = 8,
} pinfold_memory_flags;

/**
 * What lies between a device and a NIC. Nearer is less.
 */
typedef enum pinfold_distance {
    /**
     * Only PCIe switches.
     */
    PINFOLD_DISTANCE_SWITCH = 10,
    /**
     * One host bridge.
     */
    PINFOLD_DISTANCE_HOST_BRIDGE = 20,
    /**
     * Two host bridges of one NUMA node.
     */
    PINFOLD_DISTANCE_NUMA_NODE = 30,
    /**
     * The link between NUMA nodes.
     */
    PINFOLD_DISTANCE_MACHINE = 40,
    /**
     * The NIC is not on the PCI bus.
     */
    PINFOLD_DISTANCE_UNKNOWN = 100,
} pinfold_distance;

/**
 * What a NIC may do with memory, beside reading it locally.
 */
typedef enum pinfold_access {
    /**
     * The NIC may write it: a receive, or the target of a read.
     */
    PINFOLD_LOCAL_WRITE = 1,
    /**
     * Peers may write it. Implies `PINFOLD_LOCAL_WRITE`.
     */
    PINFOLD_REMOTE_WRITE = 2,
    /**
     * Peers may read it.
     */
    PINFOLD_REMOTE_READ = 4,
    /**
     * Peers may run atomics on it. Implies `PINFOLD_LOCAL_WRITE`.
     */
    PINFOLD_REMOTE_ATOMIC = 8,
} pinfold_access;

/**
 * The descriptors of one peer, by key. Ranks may all use the same key, so keep one per peer.
 */
typedef struct pinfold_descriptor_table pinfold_descriptor_table;

/**
 * A cache of registrations, and the NICs that they are made with.
 */
typedef struct pinfold_domain pinfold_domain;

/**
 * The memory of one device or host space, from which segments are made.
 */
typedef struct pinfold_memory_kind pinfold_memory_kind;

/**
 * Keys that page on demand, or under `PINFOLD_ODP_PREFER` an ordinary lease in their place.
 */
typedef struct pinfold_odp_lease pinfold_odp_lease;

/**
 * A range that stays registered, and hits under every watch, until it is released.
 */
typedef struct pinfold_region pinfold_region;

/**
 * An allocator of registered memory. Spaces are named as in "host", "numa:1", "huge:2M" and "cuda:0".
 */
typedef struct pinfold_spaces pinfold_spaces;

/**
 * An all-gather over TCP, through rank 0. It neither authenticates nor encrypts.
 */
typedef struct pinfold_tcp pinfold_tcp;

/**
 * One rank's part in a group of processes.
 */
typedef struct pinfold_team pinfold_team;

/**
 * A domain's settings. A field left zero comes from its `PINFOLD_*` variable, else a default.
 */
typedef struct pinfold_config {
    /**
     * sizeof this struct.
     */
    size_t size;
    /**
     * Idle regions are evicted past this many bytes. `UINT64_MAX` is no limit.
     */
    uint64_t max_bytes;
    /**
     * Idle regions are evicted past this many. `UINT64_MAX` is no limit.
     */
    uint64_t max_regions;
    /**
     * Any settings as text, such as "max_bytes=64M, uffd_probe=off". They are applied last.
     */
    const char *settings;
    /**
     * A `PINFOLD_WATCH_*`.
     */
    uint32_t watch;
    /**
     * Zero.
     */
    uint32_t reserved;
} pinfold_config;

/**
 * One NIC's keys. They address memory by its virtual address, and a dma-buf by offset.
 */
typedef struct pinfold_keys {
    /**
     * For this process's own work requests. For an io_uring, the fixed buffer's index.
     */
    uint64_t lkey;
    /**
     * For peers.
     */
    uint64_t rkey;
} pinfold_keys;

/**
 * Keys that work until released, whatever happens to the mapping or the cache.
 * The caller owns the storage, and may move it, also to another thread.
 */
typedef struct pinfold_lease {
    /**
     * For the NIC that it was acquired on.
     */
    struct pinfold_keys keys;
    /**
     * The library's.
     */
    void *opaque[2];
} pinfold_lease;

/**
 * What a lease's keys are good for. All is zero for an empty range.
 */
typedef struct pinfold_lease_info {
    /**
     * sizeof this struct, set by the caller.
     */
    size_t size;
    /**
     * The first byte that they cover, at or before the one asked for.
     */
    void *addr;
    /**
     * How many bytes they cover.
     */
    size_t len;
    /**
     * The registrar's cookie: for a verbs NIC its `struct ibv_mr *`, or NULL if the module made
     * the MR. The library owns it.
     */
    void *cookie;
    /**
     * The NIC that it was acquired on.
     */
    uint32_t nic;
    /**
     * Their rights.
     */
    uint32_t access;
} pinfold_lease_info;

/**
 * A range to register, with all that is known of it.
 */
typedef struct pinfold_request {
    /**
     * sizeof this struct in the library.
     */
    size_t size;
    /**
     * The address by which the keys must reach the first byte.
     */
    void *addr;
    /**
     * Its length, never zero.
     */
    size_t len;
    /**
     * Where the first byte lies in the dma-buf.
     */
    uint64_t dmabuf_offset;
    /**
     * The dma-buf behind the memory, or -1. The library owns it, and may close it after the call.
     */
    int dmabuf_fd;
    /**
     * The rights to grant.
     */
    uint32_t access;
    /**
     * The kind of memory: a `PINFOLD_KIND_*`.
     */
    uint32_t kind;
} pinfold_request;

/**
 * How to register with a NIC of the caller's own. The callbacks may allocate and free, and run on
 * any thread, several at once. They give 0 or a negative errno; on -ENOMEM, -ENOSPC or -EAGAIN the
 * domain evicts and asks again. They must refuse memory that they cannot pin.
 */
typedef struct pinfold_registrar_ops {
    /**
     * sizeof this struct, so that it can grow.
     */
    size_t size;
    /**
     * Registers a range, and gives its keys and a cookie.
     */
    int (*reg)(void *ctx,
               void *addr,
               size_t len,
               uint32_t access,
               struct pinfold_keys *keys,
               void **cookie);
    /**
     * Undoes a registration.
     */
    void (*dereg)(void *ctx, void *cookie);
    /**
     * Optional, and then called in place of `reg`: it is also told the memory's kind and dma-buf.
     */
    int (*reg_request)(void *ctx,
                       const struct pinfold_request *request,
                       struct pinfold_keys *keys,
                       void **cookie);
    /**
     * The longest range that one registration can cover, or 0 for no limit.
     */
    size_t max_len;
} pinfold_registrar_ops;

/**
 * A key that is about to stop working.
 */
typedef struct pinfold_dead_key {
    /**
     * sizeof this struct in the library.
     */
    size_t size;
    /**
     * The keys.
     */
    struct pinfold_keys keys;
    /**
     * The registrar's handle for them.
     */
    void *cookie;
    /**
     * The first byte that they covered.
     */
    void *addr;
    /**
     * How many bytes they covered.
     */
    size_t len;
    /**
     * Their NIC.
     */
    uint32_t nic;
} pinfold_dead_key;

/**
 * Takes one message, which has no final newline and lasts for the call.
 */
typedef void (*pinfold_log_callback)(void *ctx, uint32_t level, const char *message);

/**
 * How a verbs NIC registers memory.
 */
typedef struct pinfold_nic_options {
    /**
     * sizeof this struct.
     */
    size_t size;
    /**
     * 0 or `PINFOLD_NIC_RELAXED_ORDERING`.
     */
    uint32_t flags;
    /**
     * Zero.
     */
    uint32_t reserved;
} pinfold_nic_options;

/**
 * A verbs NIC's place in the machine, its limits and its capabilities.
 */
typedef struct pinfold_nic_info {
    /**
     * sizeof this struct, set by the caller.
     */
    size_t size;
    /**
     * The device's name, such as "mlx5_0".
     */
    char name[64];
    /**
     * Its firmware version.
     */
    char firmware[64];
    /**
     * Such as "0000:3b:00.0". Empty for a software NIC.
     */
    char pci_address[20];
    /**
     * Its NUMA node, or -1 if that is not known.
     */
    int32_t numa_node;
    /**
     * Its node GUID, in the host's byte order.
     */
    uint64_t guid;
    /**
     * The longest range that one registration can cover.
     */
    uint64_t max_registration_size;
    /**
     * How many registrations it can hold, for all processes together.
     */
    uint32_t max_registrations;
    /**
     * How many queue pairs it can hold, for all processes together.
     */
    uint32_t max_queue_pairs;
    /**
     * How many ports it has.
     */
    uint32_t ports;
    /**
     * `PINFOLD_NIC_*`.
     */
    uint32_t flags;
} pinfold_nic_info;

/**
 * One port of a NIC.
 */
typedef struct pinfold_port_info {
    /**
     * sizeof this struct, set by the caller.
     */
    size_t size;
    /**
     * 1 if it can carry traffic, else 0.
     */
    uint32_t active;
    /**
     * A `PINFOLD_LINK_*`.
     */
    uint32_t link;
    /**
     * Its InfiniBand LID, or 0.
     */
    uint32_t lid;
    /**
     * The longest packet payload, in bytes.
     */
    uint32_t mtu;
    /**
     * The longest message, in bytes.
     */
    uint32_t max_message;
    /**
     * Its nominal rate, or 0 if that is not known.
     */
    uint32_t megabits_per_second;
} pinfold_port_info;

/**
 * How to pre-register.
 */
typedef struct pinfold_preregister_options {
    /**
     * sizeof this struct.
     */
    size_t size;
    /**
     * The NICs to register with, in parallel.
     */
    const uint32_t *nics;
    /**
     * How many. 0 means all.
     */
    size_t nic_count;
    /**
     * The region's key for all NICs, unused in this domain (else -EEXIST). NULL picks one.
     */
    const uint64_t *key;
    /**
     * Optional. Called after each registration, one call at a time and on any thread, with bytes
     * summed over the NICs.
     */
    void (*progress)(void *ctx, uint64_t done, uint64_t total);
    /**
     * Passed to `progress`.
     */
    void *ctx;
} pinfold_preregister_options;

/**
 * A peer's region.
 */
typedef struct pinfold_descriptor_info {
    /**
     * sizeof this struct, set by the caller.
     */
    size_t size;
    /**
     * Its address in the peer.
     */
    uint64_t addr;
    /**
     * Its length in bytes.
     */
    uint64_t len;
    /**
     * Bit N is set if it has keys for the peer's NIC N.
     */
    uint64_t nics;
    /**
     * The rights of its keys.
     */
    uint32_t access;
    /**
     * Zero.
     */
    uint32_t reserved;
} pinfold_descriptor_info;

/**
 * What a work request needs to reach a peer's bytes.
 */
typedef struct pinfold_remote_address {
    /**
     * The remote address.
     */
    uint64_t addr;
    /**
     * The remote key, for the NIC that was asked for and no other.
     */
    uint64_t rkey;
    /**
     * How many bytes from `addr` on this key reaches: at least as many as were asked for.
     */
    uint64_t reach;
} pinfold_remote_address;

/**
 * What a NIC can page on demand.
 */
typedef struct pinfold_odp_capabilities {
    /**
     * sizeof this struct, set by the caller.
     */
    size_t size;
    /**
     * 1 if it can register a range on demand, else 0.
     */
    uint32_t ranges;
    /**
     * 1 if it can register the whole address space at once, else 0.
     */
    uint32_t whole_address_space;
    /**
     * The operations that may use such memory, by `PINFOLD_TRANSPORT_*`.
     */
    uint32_t operations[4];
} pinfold_odp_capabilities;

/**
 * How to page on demand. Zeros require it, of a range, for reliable connections.
 */
typedef struct pinfold_odp_options {
    /**
     * sizeof this struct.
     */
    size_t size;
    /**
     * `PINFOLD_ODP_REQUIRE` or `PINFOLD_ODP_PREFER`.
     */
    uint32_t policy;
    /**
     * `PINFOLD_ODP_RANGE`, or one of the two for the whole address space.
     */
    uint32_t scope;
    /**
     * The `PINFOLD_TRANSPORT_*` that will use the keys.
     */
    uint32_t transport;
    /**
     * What it will do with them, from `PINFOLD_ODP_SEND` on. If 0: the operation of each remote right,
     * and else a receive with `PINFOLD_LOCAL_WRITE`, or a send without.
     */
    uint32_t operations;
} pinfold_odp_options;

/**
 * One device's name, place and memory.
 */
typedef struct pinfold_hmem_device {
    /**
     * sizeof this struct.
     */
    size_t size;
    /**
     * Bytes of memory in all.
     */
    uint64_t capacity;
    /**
     * Bytes that no process uses, or UINT64_MAX if the driver does not tell.
     */
    uint64_t available;
    /**
     * Its PCI address, or the empty string.
     */
    char pci[32];
    /**
     * The product's name.
     */
    char name[256];
} pinfold_hmem_device;

/**
 * An RDMA NIC, and how far it is from a device.
 */
typedef struct pinfold_near_nic {
    /**
     * Its verbs name.
     */
    char name[64];
    /**
     * A `PINFOLD_DISTANCE_*`.
     */
    uint32_t distance;
    /**
     * The edges of the PCI tree between the two.
     */
    uint32_t hops;
} pinfold_near_nic;

/**
 * Names a range of one allocation to other processes on this machine. It has this one size for
 * every kind, holds no pointer, and needs no closing.
 */
typedef struct pinfold_ipc_handle {
    /**
     * The library's.
     */
    uint8_t bytes[216];
} pinfold_ipc_handle;

/**
 * The counters of the process's cache of opened IPC handles.
 */
typedef struct pinfold_ipc_counters {
    /**
     * sizeof this struct.
     */
    size_t size;
    /**
     * Opens that found the allocation mapped.
     */
    uint64_t hits;
    /**
     * Opens that asked the driver.
     */
    uint64_t misses;
    /**
     * Allocations now mapped, in use or idle.
     */
    uint64_t mappings;
} pinfold_ipc_counters;

/**
 * What an address points at.
 */
typedef struct pinfold_address_info {
    /**
     * sizeof this struct.
     */
    size_t size;
    /**
     * The start of its allocation, or null if no driver tells.
     */
    void *base;
    /**
     * The allocation's length, or 0.
     */
    size_t len;
    /**
     * A `PINFOLD_KIND_*`.
     */
    uint32_t kind;
    /**
     * The device of that kind.
     */
    uint32_t device;
    /**
     * A mask of `PINFOLD_MEMORY_*`.
     */
    uint64_t flags;
} pinfold_address_info;

/**
 * One space's size and use, in bytes.
 */
typedef struct pinfold_space_info {
    /**
     * sizeof this struct.
     */
    size_t size;
    /**
     * All that it has.
     */
    uint64_t capacity;
    /**
     * What no process uses, or `UINT64_MAX` where that is not known.
     */
    uint64_t free;
    /**
     * What this allocator's slots take.
     */
    uint64_t used;
    /**
     * What this allocator's arenas take, `used` included.
     */
    uint64_t reserved;
} pinfold_space_info;

/**
 * Some registered memory. It is never 0, and gives -ESTALE once it is gone.
 */
typedef uint64_t pinfold_slot;

/**
 * What a slot or a segment is.
 */
typedef struct pinfold_slot_info {
    /**
     * sizeof this struct.
     */
    size_t size;
    /**
     * Its first byte.
     */
    void *addr;
    /**
     * Its length in bytes.
     */
    size_t len;
    /**
     * The rights of its keys.
     */
    uint32_t access;
    /**
     * 1 if pinfold allocated its memory.
     */
    uint16_t owned;
    /**
     * 0 if the NICs cannot reach it, so that puts and gets copy it.
     */
    uint16_t registered;
    /**
     * The name of its space.
     */
    char space[64];
} pinfold_slot_info;

/**
 * Memory that peers may read and write, once it is bound and published. It is never 0, and gives
 * -ESTALE once it is destroyed.
 */
typedef uint64_t pinfold_segment;

/**
 * How to make a team. A field left zero has its default.
 */
typedef struct pinfold_team_options {
    /**
     * sizeof this struct.
     */
    size_t size;
    /**
     * The NICs to connect through.
     */
    const uint32_t *nics;
    /**
     * How many. Default: all RDMA devices whose link is up.
     */
    size_t nic_count;
    /**
     * The bytes of bounce buffers; at least 256 KiB. Default: 1 MiB.
     */
    size_t bounce_bytes;
    /**
     * How many non-blocking transfers may be out at once. Default: 16384.
     */
    size_t max_transfers;
    /**
     * The port of each NIC. Default: its first that is active.
     */
    const uint8_t *port;
    /**
     * The index in that port's GID table. Default: the one most likely to be routable.
     */
    const uint8_t *gid_index;
} pinfold_team_options;

/**
 * Fills `all` with the `len` bytes at `mine` of every rank, in order of rank, as `MPI_Allgather`
 * does. It gives 0 on success, else anything: a negative errno is passed on.
 */
typedef int (*pinfold_all_gather)(void *ctx, const void *mine, void *all, size_t len);

/**
 * A published segment, of any rank.
 */
typedef struct pinfold_remote_info {
    /**
     * sizeof this struct.
     */
    size_t size;
    /**
     * Its address in its owner.
     */
    uint64_t addr;
    /**
     * Its length in bytes.
     */
    uint64_t len;
    /**
     * 0 if its owner's NICs cannot reach it, so that the owner must call `pinfold_progress`.
     */
    uint64_t registered;
} pinfold_remote_info;

/**
 * A place in a published segment.
 */
typedef struct pinfold_location {
    /**
     * The rank that owns the segment.
     */
    uint32_t rank;
    /**
     * That rank's endpoint, to which it is bound.
     */
    uint32_t endpoint;
    /**
     * The distance from its start.
     */
    uint64_t offset;
} pinfold_location;

/**
 * One put or get of a batch.
 */
typedef struct pinfold_block {
    /**
     * Any host or device memory.
     */
    void *local;
    /**
     * How many bytes.
     */
    size_t len;
    /**
     * The far side.
     */
    struct pinfold_location remote;
    /**
     * `PINFOLD_PUT` or `PINFOLD_GET`.
     */
    uint32_t operation;
    /**
     * Zero.
     */
    uint32_t reserved;
} pinfold_block;

/**
 * A transfer that has started. It is never 0, and ends with the call that gives its outcome.
 */
typedef uint64_t pinfold_transfer;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The full text of this thread's last error: cause, errno and remedy. Empty if it had none.
 * The library owns the string, which lasts until this thread's next failing call.
 */
const char *pinfold_last_error(void);

/**
 * The `PINFOLD_VERSION` of the library that is running.
 */
uint32_t pinfold_version(void);

/**
 * The running library's release as text, such as "1.2.3". The string lasts for ever.
 */
const char *pinfold_version_string(void);

/**
 * Opens a domain with no NICs. `config` may be NULL. The caller owns `*domain` until it closes it.
 */
int pinfold_domain_open(const struct pinfold_config *config, struct pinfold_domain **domain);

/**
 * Deregisters everything and frees the domain; no callback runs after it returns.
 * Gives -EBUSY, and changes nothing, while a lease or anything else made from it is out.
 */
int pinfold_domain_close(struct pinfold_domain *domain);

/**
 * Adds the caller's protection domain as a NIC. The caller keeps `pd` until the domain is closed.
 */
int pinfold_domain_add_pd(struct pinfold_domain *domain, struct ibv_pd *pd, uint32_t *nic);

/**
 * Adds an io_uring as a NIC, and gives it a table of 1 to 16384 fixed buffers. A lease's `lkey` is
 * its buffer's index. The ring must have no such table yet, and not be `IORING_SETUP_SINGLE_ISSUER`.
 * The caller keeps `ring_fd`; the domain has its own copy.
 */
int pinfold_domain_add_io_uring(struct pinfold_domain *domain,
                                int ring_fd,
                                uint32_t buffers,
                                uint32_t *nic);

/**
 * Gives the `PINFOLD_WATCH_*` in use. Unless `why` is NULL, it gets the reasons why better watches
 * were passed over, a line each, cut to `why_len` bytes with their NUL.
 */
int pinfold_domain_watch(struct pinfold_domain *domain, uint32_t *watch, char *why, size_t why_len);

/**
 * Stops new leases from getting the keys of any region that overlaps this range, and deregisters
 * the idle ones. Under the manual watch, call it for every change to the pages behind an address.
 */
int pinfold_invalidate(struct pinfold_domain *domain, const void *addr, size_t len);

/**
 * As `pinfold_invalidate`, for a hook inside munmap or an allocator. It takes effect at once, but
 * never allocates or runs a callback: pinfold's own thread deregisters.
 */
int pinfold_invalidate_deferred(struct pinfold_domain *domain, const void *addr, size_t len);

/**
 * Drops a dma-buf from the cache, so that closing it frees it. Held leases keep working.
 */
int pinfold_invalidate_dmabuf(struct pinfold_domain *domain, int fd);

/**
 * Empties the cache. Held regions go at their last release; pre-registered ones stay.
 */
int pinfold_flush(struct pinfold_domain *domain);

/**
 * Reads a counter: hits, misses, uncached, evictions, invalidations, registrations,
 * kernel_registrations, regions, pinned_bytes, registered_bytes, leases, max_bytes, max_regions,
 * or such as "nic0.registrations". Gives -ENOENT for any other name.
 */
int pinfold_stat(struct pinfold_domain *domain, const char *name, uint64_t *value);

/**
 * Leases keys for a range of host or device memory. `access` is 0, for a NIC that only reads
 * it, or a mask of `PINFOLD_LOCAL_WRITE` and the like. An empty range gets zero keys.
 * Remote rights apply to whole pages, and stay in the cache after the release.
 */
int pinfold_acquire(struct pinfold_domain *domain,
                    uint32_t nic,
                    const void *addr,
                    size_t len,
                    uint32_t access,
                    struct pinfold_lease *lease);

/**
 * As `pinfold_acquire`, but it never registers or waits: if the keys are not in the cache now it
 * gives -EAGAIN, and leaves `pinfold_last_error` alone. A bad range or NIC is such a miss too.
 */
int pinfold_try_acquire(struct pinfold_domain *domain,
                        uint32_t nic,
                        const void *addr,
                        size_t len,
                        uint32_t access,
                        struct pinfold_lease *lease);

/**
 * As `pinfold_acquire`, for exactly these bytes. The keys bypass the cache, and die at release.
 */
int pinfold_acquire_exact(struct pinfold_domain *domain,
                          uint32_t nic,
                          const void *addr,
                          size_t len,
                          uint32_t access,
                          struct pinfold_lease *lease);

/**
 * Leases keys for bytes of a dma-buf, which they address by offset. The caller keeps `fd`. The
 * cache keeps the buffer alive until it is evicted or passed to `pinfold_invalidate_dmabuf`.
 */
int pinfold_acquire_dmabuf(struct pinfold_domain *domain,
                           uint32_t nic,
                           int fd,
                           size_t offset,
                           size_t len,
                           uint32_t access,
                           struct pinfold_lease *lease);

/**
 * Ends a lease, on any thread, and clears it: a second release does nothing, nor does NULL.
 */
void pinfold_release(struct pinfold_lease *lease);

/**
 * Gives another NIC's keys for a lease's bytes, and registers them there if need be. They work
 * until the release. Gives -ESTALE if the pages behind those bytes are known to have changed.
 */
int pinfold_lease_keys(const struct pinfold_lease *lease,
                       uint32_t other_nic,
                       struct pinfold_keys *keys);

/**
 * Describes a lease. It takes no lock.
 */
int pinfold_lease_query(const struct pinfold_lease *lease, struct pinfold_lease_info *info);

/**
 * Adds a NIC made of callbacks. `ops` is copied; the caller keeps `ctx` until the domain is closed.
 */
int pinfold_domain_add_registrar(struct pinfold_domain *domain,
                                 const struct pinfold_registrar_ops *ops,
                                 void *ctx,
                                 uint32_t *nic);

/**
 * Calls `callback` for each key just before it is deregistered, on any thread, until the domain is
 * closed. `key` lasts for the call. The callback may allocate and free, but not close the domain.
 */
int pinfold_domain_on_key_death(struct pinfold_domain *domain,
                                void (*callback)(void *ctx, const struct pinfold_dead_key *key),
                                void *ctx);

/**
 * Sends `callback` the whole process's messages, from `PINFOLD_LOG_ERROR` to `level`, beside any
 * other library's callback. It runs on any thread, several at once, and must not call pinfold.
 * The caller keeps `ctx` until it removes the callback.
 */
int pinfold_log_add(uint32_t level, pinfold_log_callback callback, void *ctx);

/**
 * Undoes one `pinfold_log_add` of this callback and `ctx`, and waits until its calls have
 * returned. Gives -ENOENT if there was none.
 */
int pinfold_log_remove(pinfold_log_callback callback, void *ctx);

/**
 * Gives the names of the machine's RDMA devices as one string, with commas between. `*len` is the
 * room in `names`, and becomes the string's length with its NUL, also when -ENOBUFS says that it
 * does not fit. With `names` NULL, only the length is given.
 */
int pinfold_rdma_devices(char *names, size_t *len);

/**
 * Opens an RDMA device by name, and adds it with a protection domain of its own. `options` may be NULL.
 */
int pinfold_domain_add_device(struct pinfold_domain *domain,
                              const char *name,
                              const struct pinfold_nic_options *options,
                              uint32_t *nic);

/**
 * Adds the devices of a list such as "mlx5_0,mlx5_2" in its order, or none if one cannot be opened.
 * With `names` NULL or "all", adds every device that can be. `options` may be NULL.
 */
int pinfold_domain_add_devices(struct pinfold_domain *domain,
                               const char *names,
                               const struct pinfold_nic_options *options);

/**
 * As `pinfold_domain_add_pd`, with options.
 */
int pinfold_domain_add_pd_with(struct pinfold_domain *domain,
                               struct ibv_pd *pd,
                               const struct pinfold_nic_options *options,
                               uint32_t *nic);

/**
 * Gives how many NICs a domain has. They are numbered from 0, in the order in which they were added.
 */
int pinfold_domain_nic_count(struct pinfold_domain *domain,
                             uint32_t *count);

/**
 * Describes a verbs NIC. Gives -EOPNOTSUPP for any other.
 */
int pinfold_nic_query(struct pinfold_domain *domain, uint32_t nic, struct pinfold_nic_info *info);

/**
 * Describes a port of a verbs NIC as it is now. Ports are numbered from 1.
 */
int pinfold_nic_query_port(struct pinfold_domain *domain,
                           uint32_t nic,
                           uint32_t port,
                           struct pinfold_port_info *info);

/**
 * Gives a verbs NIC's context and protection domain, on which to make queue pairs that use its keys.
 * The caller does not own them, and destroys what it makes on them before it closes the domain.
 */
int pinfold_nic_verbs(struct pinfold_domain *domain,
                      uint32_t nic,
                      struct ibv_context **context,
                      struct ibv_pd **pd);

/**
 * Registers a range now, with every NIC asked for or with none; `options` may be NULL. It is never
 * evicted. The caller owns `*region`, and leaves the memory mapped and unchanged until releasing it.
 */
int pinfold_preregister(struct pinfold_domain *domain,
                        const void *addr,
                        size_t len,
                        uint32_t access,
                        const struct pinfold_preregister_options *options,
                        struct pinfold_region **region);

/**
 * Gives a region's key for all NICs.
 */
int pinfold_region_key(const struct pinfold_region *region, uint64_t *key);

/**
 * Ends a pre-registration, and frees `region`. Leases within it keep working. NULL does nothing.
 */
void pinfold_region_release(struct pinfold_region *region);

/**
 * Packs the descriptor by which peers reach a region through any of its NICs. `*len` is the room in
 * `bytes`, and becomes the descriptor's length, also when -ENOBUFS says that it does not fit. With
 * `bytes` NULL, only the length is given.
 */
int pinfold_region_pack(const struct pinfold_region *region, void *bytes, size_t *len);

/**
 * Makes an empty table. The caller owns `*table` until it destroys it.
 */
int pinfold_descriptor_table_create(struct pinfold_descriptor_table **table);

/**
 * Frees a table. NULL does nothing.
 */
void pinfold_descriptor_table_destroy(struct pinfold_descriptor_table *table);

/**
 * Unpacks a peer's descriptor into a table, and gives its key unless `key` is NULL. Gives -EBADMSG for
 * foreign, cut or damaged bytes, -EPROTONOSUPPORT for a later version, and -EEXIST if another region
 * has that key.
 */
int pinfold_descriptor_insert(struct pinfold_descriptor_table *table,
                              const void *bytes,
                              size_t len,
                              uint64_t *key);

/**
 * Forgets a peer's region. Gives -ENOENT for an unknown key.
 */
int pinfold_descriptor_remove(struct pinfold_descriptor_table *table, uint64_t key);

/**
 * Describes a peer's region. Gives -ENOENT for an unknown key.
 */
int pinfold_descriptor_query(const struct pinfold_descriptor_table *table,
                             uint64_t key,
                             struct pinfold_descriptor_info *info);

/**
 * Finds `len` bytes at `offset` in the peer's region `key`, through the peer's NIC number `nic`. Gives
 * -ENOENT for an unknown key, -ENODEV for a NIC that it lacks, -ERANGE out of bounds, and -EMSGSIZE if
 * no one rkey reaches all the bytes: then ask for one byte, and cut the transfer at `reach`.
 */
int pinfold_descriptor_resolve(const struct pinfold_descriptor_table *table,
                               uint64_t key,
                               uint32_t nic,
                               uint64_t offset,
                               uint64_t len,
                               struct pinfold_remote_address *remote);

/**
 * Gives what a NIC can page on demand. It is asked once. A NIC that is not a verbs one can do nothing.
 */
int pinfold_odp_query(struct pinfold_domain *domain,
                      uint32_t nic,
                      struct pinfold_odp_capabilities *capabilities);

/**
 * Leases keys that pin nothing, and follow the mapping when it changes. `options` may be NULL. For the
 * whole address space, `addr` and `len` name the bytes to pin if the NIC cannot, and may be NULL and 0.
 * The caller owns `*lease` until it releases it.
 */
int pinfold_odp_acquire(struct pinfold_domain *domain,
                        uint32_t nic,
                        const void *addr,
                        size_t len,
                        uint32_t access,
                        const struct pinfold_odp_options *options,
                        struct pinfold_odp_lease **lease);

/**
 * Gives the keys. Unless `pinned` is NULL, it gets 1 if they came from the pinning cache after all:
 * they then reach the pages that were mapped when they were leased.
 */
int pinfold_odp_keys(const struct pinfold_odp_lease *lease,
                     struct pinfold_keys *keys,
                     uint32_t *pinned);

/**
 * Has the NIC map pages of a lease ahead of their use. `flags` are `PINFOLD_PREFETCH_*`. Gives
 * -EOPNOTSUPP if the NIC cannot; the keys work all the same.
 */
int pinfold_odp_prefetch(const struct pinfold_odp_lease *lease,
                         const void *addr,
                         size_t len,
                         uint32_t flags);

/**
 * Ends a lease, and frees it. NULL does nothing.
 */
void pinfold_odp_release(struct pinfold_odp_lease *lease);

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

/**
 * Reads a device's name as people type it, such as "cuda:1" or "hip". It loads nothing.
 */
int pinfold_hmem_parse(const char *name, uint32_t *kind, uint32_t *device);

/**
 * Counts a kind's devices. System memory has one.
 */
int pinfold_hmem_device_count(uint32_t kind, uint32_t *count);

/**
 * Describes a device.
 */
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

/**
 * Sets `enabled` to 1 if a kind's memory can be shared with other processes here, else to 0.
 */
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

/**
 * Undoes one `pinfold_ipc_open`, given the address that it gave.
 */
int pinfold_ipc_close(void *addr);

/**
 * Bounds the peers' allocations that stay mapped after their last close: by default 256, and
 * 16 GiB. Zero turns the cache off.
 */
int pinfold_ipc_set_limits(size_t max_idle, uint64_t max_idle_bytes);

/**
 * Unmaps every cached mapping that is not open, so that what its owner freed can return.
 */
int pinfold_ipc_close_idle(void);

/**
 * Reads the counters of the cache of opened IPC handles.
 */
int pinfold_ipc_stats(struct pinfold_ipc_counters *counters);

/**
 * Allocates on a device. System memory from here can be shared and exported.
 */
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

/**
 * Sets every byte of any memory, and waits until it is done.
 */
int pinfold_hmem_memset(void *to, int byte, size_t len);

/**
 * Tells a kind's driver of host memory, so that copies with it are direct. Keep it mapped until
 * `pinfold_hmem_host_unregister`.
 */
int pinfold_hmem_host_register(uint32_t kind, void *addr, size_t len);

/**
 * Undoes `pinfold_hmem_host_register`, given the same address.
 */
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
 * Makes an allocator, which the caller owns until it closes it. Add the domain's NICs first.
 */
int pinfold_spaces_open(struct pinfold_domain *domain, struct pinfold_spaces **spaces);

/**
 * Frees an allocator. Its slots go on working, and its arenas go with the last. NULL does nothing.
 */
void pinfold_spaces_close(struct pinfold_spaces *spaces);

/**
 * Writes the names of the machine's spaces as one string, with commas between. `names` and `len`
 * are as for `pinfold_rdma_devices`. It initialises the GPU drivers that are installed.
 */
int pinfold_spaces_list(struct pinfold_spaces *spaces, char *names, size_t *len);

/**
 * Gives a space's capacity and use.
 */
int pinfold_spaces_query(struct pinfold_spaces *spaces,
                         const char *space,
                         struct pinfold_space_info *info);

/**
 * Gives back the empty arenas that were kept for the next allocation.
 */
int pinfold_spaces_trim(struct pinfold_spaces *spaces);

/**
 * Allocates a slot, whose contents are not defined. Unless `addr` is NULL, it gets the first byte.
 * `PINFOLD_LOCAL_WRITE` is always added. Slots of one space with the same rights share a key.
 */
int pinfold_slot_allocate(struct pinfold_spaces *spaces,
                          const char *space,
                          size_t len,
                          uint32_t access,
                          pinfold_slot *slot,
                          void **addr);

/**
 * Registers the caller's host or device memory, which must stay mapped and not be replaced until
 * it is deregistered. Remote rights reach these bytes and no others, and end with the slot.
 */
int pinfold_slot_register(struct pinfold_spaces *spaces,
                          const void *addr,
                          size_t len,
                          uint32_t access,
                          pinfold_slot *slot);

/**
 * Describes a slot or a segment.
 */
int pinfold_slot_query(pinfold_slot slot, struct pinfold_slot_info *info);

/**
 * Gives a NIC's keys for a slot or a segment. They work while it lives.
 */
int pinfold_slot_keys(pinfold_slot slot, uint32_t nic, struct pinfold_keys *keys);

/**
 * Sets `len` bytes at `offset` in a slot or a segment, on the host or a device.
 */
int pinfold_slot_memset(pinfold_slot slot, size_t offset, int byte, size_t len);

/**
 * Frees an allocated slot. Gives -EPERM for a registered one, and -EBUSY while a transfer uses it.
 */
int pinfold_slot_free(pinfold_slot slot);

/**
 * Ends a registered slot. Gives -EPERM for an allocated one, and -EBUSY while a transfer uses it.
 */
int pinfold_slot_deregister(pinfold_slot slot);

/**
 * Makes a kind for a space such as "host" or "cuda:0". The caller owns it until it destroys it.
 */
int pinfold_memory_kind_create(struct pinfold_domain *domain,
                               const char *space,
                               struct pinfold_memory_kind **kind);

/**
 * Frees a kind. Its segments go on working. NULL does nothing.
 */
void pinfold_memory_kind_destroy(struct pinfold_memory_kind *kind);

/**
 * Creates a segment of any length: at `addr`, or with NULL in new memory. The caller's memory must
 * be of this kind, and stay mapped and not be replaced until the segment is destroyed.
 * Peers cannot reach it before `pinfold_bind` and `pinfold_publish`.
 */
int pinfold_segment_create(struct pinfold_memory_kind *kind,
                           void *addr,
                           size_t len,
                           pinfold_segment *segment);

/**
 * Gives a segment's address and length. `pinfold_slot_query` tells more.
 */
int pinfold_segment_query(pinfold_segment segment, void **addr, size_t *len);

/**
 * Ends a segment's keys, unbinds it, and frees its memory if pinfold allocated that. Gives -EBUSY
 * while a transfer of this process uses it. Peers are not told until the next publish.
 */
int pinfold_segment_destroy(pinfold_segment segment);

/**
 * Makes rank `rank` of `size`, on the NICs that the domain has now; `options` may be NULL. The call
 * is local: the first publish connects each NIC to that of the same number on every other rank.
 */
int pinfold_team_create(struct pinfold_domain *domain,
                        uint32_t rank,
                        uint32_t size,
                        const struct pinfold_team_options *options,
                        struct pinfold_team **team);

/**
 * Disconnects, and frees a team and its endpoints. Gives -EBUSY while a transfer is still to be
 * waited for. The call is local, so first make sure that peers are done with this rank.
 */
int pinfold_team_destroy(struct pinfold_team *team);

/**
 * Makes an endpoint on some of the team's NICs; with `nic_count` 0, on all. They count from 0.
 */
int pinfold_endpoint_create(struct pinfold_team *team,
                            const uint32_t *nics,
                            size_t nic_count,
                            uint32_t *endpoint);

/**
 * Advances transfers, takes in datagrams, and serves peers that use this rank's unregistered
 * segments. It does not wait.
 */
int pinfold_progress(struct pinfold_team *team);

/**
 * Reads a counter: zero_copy_bytes, bounced_bytes, local_bytes, served_bytes, read_backs,
 * failed_transfers, datagrams_sent, datagrams_received, or such as "nic0.zero_copy_bytes".
 * Gives -ENOENT for any other name.
 */
int pinfold_team_stat(struct pinfold_team *team, const char *name, uint64_t *value);

/**
 * Binds a segment to an endpoint, until it is destroyed. Gives -EEXIST if another is bound there.
 * Peers cannot reach it before `pinfold_publish`.
 */
int pinfold_bind(struct pinfold_team *team, uint32_t endpoint, pinfold_segment segment);

/**
 * Makes the segments bound to these endpoints known to every rank. It is collective: each rank
 * calls it, with any number of its own, none included. If it fails on one rank, it fails on all.
 * Peers also learn which segments were destroyed, and connections that failed are made anew.
 */
int pinfold_publish(struct pinfold_team *team,
                    const uint32_t *endpoints,
                    size_t endpoint_count,
                    pinfold_all_gather all_gather,
                    void *ctx);

/**
 * Allocates a segment, binds it and publishes it. It is collective, and counts as a publish.
 */
int pinfold_attach(struct pinfold_team *team,
                   uint32_t endpoint,
                   struct pinfold_memory_kind *kind,
                   size_t len,
                   pinfold_all_gather all_gather,
                   void *ctx,
                   pinfold_segment *segment);

/**
 * Describes the segment that a rank has published on an endpoint, or names the missing step.
 */
int pinfold_remote_query(struct pinfold_team *team,
                         uint32_t rank,
                         uint32_t endpoint,
                         struct pinfold_remote_info *info);

/**
 * Moves any number of blocks, in no set order, through the named NICs; with `nic_count` 0, through
 * all that the two endpoints share. If one block is refused, none has moved.
 *
 * With `transfer` NULL it waits until puts are visible at their targets, and gets are here.
 * Otherwise the blocks' memory must stay until `pinfold_test` or `pinfold_wait` has given the
 * outcome, and -EAGAIN says that too many transfers are out.
 */
int pinfold_batch(struct pinfold_team *team,
                  uint32_t endpoint,
                  const struct pinfold_block *blocks,
                  size_t block_count,
                  const uint32_t *nics,
                  size_t nic_count,
                  pinfold_transfer *transfer);

/**
 * Copies any host or device memory to a published segment. `transfer` is as for `pinfold_batch`.
 */
int pinfold_put(struct pinfold_team *team,
                uint32_t endpoint,
                struct pinfold_location to,
                const void *from,
                size_t len,
                pinfold_transfer *transfer);

/**
 * Copies from a published segment to any host or device memory. `transfer` is as for `pinfold_batch`.
 */
int pinfold_get(struct pinfold_team *team,
                uint32_t endpoint,
                struct pinfold_location from,
                void *to,
                size_t len,
                pinfold_transfer *transfer);

/**
 * Makes progress, and sets `*done` to 1 if a transfer has completed, else to 0. If it has failed,
 * the call gives its error. Either outcome ends it.
 */
int pinfold_test(struct pinfold_team *team, pinfold_transfer transfer, int *done);

/**
 * Waits for a transfer, and gives its outcome. After an error any part of the bytes may have moved.
 */
int pinfold_wait(struct pinfold_team *team, pinfold_transfer transfer);

/**
 * Gives the longest datagram that every rank can take.
 */
int pinfold_max_datagram(struct pinfold_team *team, size_t *len);

/**
 * Sends host memory as a datagram, which may be lost or overtaken. -EAGAIN is a full queue.
 */
int pinfold_send(struct pinfold_team *team, uint32_t rank, const void *bytes, size_t len);

/**
 * Waits up to `timeout_ms` for a datagram, and gives its sender and its length, or else -EAGAIN.
 * One that is longer than `room` gives -EMSGSIZE, and stays for the next call.
 */
int pinfold_receive(struct pinfold_team *team,
                    void *bytes,
                    size_t room,
                    uint64_t timeout_ms,
                    uint32_t *rank,
                    size_t *len);

/**
 * Meets the other ranks. Rank 0 listens on `address`, such as "10.0.0.1:7471", until all have
 * connected. `timeout_ms` limits this call, and each all-gather. The caller owns `*tcp`.
 */
int pinfold_tcp_join(const char *address,
                     uint32_t rank,
                     uint32_t size,
                     uint64_t timeout_ms,
                     struct pinfold_tcp **tcp);

/**
 * A `pinfold_all_gather`, whose context is a `struct pinfold_tcp *`. With `len` 0 it is a barrier.
 */
int pinfold_tcp_all_gather(void *tcp, const void *mine, void *all, size_t len);

/**
 * Hangs up, and frees `tcp`. NULL does nothing.
 */
void pinfold_tcp_close(struct pinfold_tcp *tcp);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINFOLD_H */

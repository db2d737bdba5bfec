/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Generated from src/capi by tools/header. */
/*
 * RDMA devices by name, NICs that the caller drives, and the death of keys.
 * See pinfold.h for the conventions.
 */

#ifndef PINFOLD_NICS_H
#define PINFOLD_NICS_H

#include <stddef.h>
#include <stdint.h>

#include "cache.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ibv_context;
struct ibv_pd;

/**
 * Registrations ask for PCIe relaxed ordering. Only a completion then shows that data has arrived.
 */
#define PINFOLD_NIC_RELAXED_ORDERING 1

/** The NIC has remote atomics. */
#define PINFOLD_NIC_ATOMICS 2

/** The NIC can register a dma-buf. */
#define PINFOLD_NIC_DMABUF 4

/** The module makes the NIC's MRs, rather than `ibv_reg_mr`. */
#define PINFOLD_NIC_KERNEL_REGISTRATION 8

/** Neither of the two below, such as EFA's. */
#define PINFOLD_LINK_OTHER 0

/** InfiniBand or Omni-Path. */
#define PINFOLD_LINK_INFINIBAND 1

/** RoCE or iWARP. */
#define PINFOLD_LINK_ETHERNET 2

/** How a verbs NIC registers memory. */
typedef struct pinfold_nic_options {
    /** sizeof this struct. */
    size_t size;
    /** 0 or `PINFOLD_NIC_RELAXED_ORDERING`. */
    uint32_t flags;
    /** Zero. */
    uint32_t reserved;
} pinfold_nic_options;

/** A verbs NIC's place in the machine, its limits and its capabilities. */
typedef struct pinfold_nic_info {
    /** sizeof this struct, set by the caller. */
    size_t size;
    /** The device's name, such as "mlx5_0". */
    char name[64];
    /** Its firmware version. */
    char firmware[64];
    /** Such as "0000:3b:00.0". Empty for a software NIC. */
    char pci_address[20];
    /** Its NUMA node, or -1 if that is not known. */
    int32_t numa_node;
    /** Its node GUID, in the host's byte order. */
    uint64_t guid;
    /** The longest range that one registration can cover. */
    uint64_t max_registration_size;
    /** How many registrations it can hold, for all processes together. */
    uint32_t max_registrations;
    /** How many queue pairs it can hold, for all processes together. */
    uint32_t max_queue_pairs;
    /** How many ports it has. */
    uint32_t ports;
    /** `PINFOLD_NIC_*`. */
    uint32_t flags;
} pinfold_nic_info;

/** One port of a NIC. */
typedef struct pinfold_port_info {
    /** sizeof this struct, set by the caller. */
    size_t size;
    /** 1 if it can carry traffic, else 0. */
    uint32_t active;
    /** A `PINFOLD_LINK_*`. */
    uint32_t link;
    /** Its InfiniBand LID, or 0. */
    uint32_t lid;
    /** The longest packet payload, in bytes. */
    uint32_t mtu;
    /** The longest message, in bytes. */
    uint32_t max_message;
    /** Its nominal rate, or 0 if that is not known. */
    uint32_t megabits_per_second;
} pinfold_port_info;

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

/** As `pinfold_domain_add_pd`, with options. */
int pinfold_domain_add_pd_with(struct pinfold_domain *domain,
                               struct ibv_pd *pd,
                               const struct pinfold_nic_options *options,
                               uint32_t *nic);

/**
 * Gives a NIC back, or fails with -EBUSY while a lease, a region or a team has its keys. Nothing of
 * pinfold's is then left on it, so `ibv_dealloc_pd` succeeds. A later NIC may get its number.
 */
int pinfold_domain_remove_nic(struct pinfold_domain *domain, uint32_t nic);

/** Gives how many NICs a domain has. Each got the lowest number that was free, from 0. */
int pinfold_domain_nic_count(struct pinfold_domain *domain, uint32_t *count);

/** Describes a verbs NIC. Gives -EOPNOTSUPP for any other. */
int pinfold_nic_query(struct pinfold_domain *domain, uint32_t nic, struct pinfold_nic_info *info);

/** Describes a port of a verbs NIC as it is now. Ports are numbered from 1. */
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

/** A range to register, with all that is known of it. */
typedef struct pinfold_request {
    /** sizeof this struct in the library. */
    size_t size;
    /** The address by which the keys must reach the first byte. */
    void *addr;
    /** Its length, never zero. */
    size_t len;
    /** Where the first byte lies in the dma-buf. */
    uint64_t dmabuf_offset;
    /**
     * The dma-buf behind the memory, or -1. The library owns it, and may close it after the call.
     */
    int dmabuf_fd;
    /** The rights to grant. */
    uint32_t access;
    /** The kind of memory: a `PINFOLD_KIND_*`. */
    uint32_t kind;
} pinfold_request;

/**
 * How to register with a NIC of the caller's own. The callbacks may allocate and free, and run on
 * any thread, several at once. They give 0 or a negative errno; on -ENOMEM, -ENOSPC or -EAGAIN the
 * domain evicts and asks again. They must refuse memory that they cannot pin.
 */
typedef struct pinfold_registrar_ops {
    /** sizeof this struct, so that it can grow. */
    size_t size;
    /** Registers a range, and gives its keys and a cookie. */
    int (*reg)(void *ctx,
               void *addr,
               size_t len,
               uint32_t access,
               struct pinfold_keys *keys,
               void **cookie);
    /** Undoes a registration. */
    void (*dereg)(void *ctx, void *cookie);
    /**
     * Optional, and then called in place of `reg`: it is also told the memory's kind and dma-buf.
     */
    int (*reg_request)(void *ctx,
                       const struct pinfold_request *request,
                       struct pinfold_keys *keys,
                       void **cookie);
    /** The longest range that one registration can cover, or 0 for no limit. */
    size_t max_len;
} pinfold_registrar_ops;

/**
 * Adds a NIC made of callbacks. `ops` is copied; the caller keeps `ctx` until the domain is closed.
 */
int pinfold_domain_add_registrar(struct pinfold_domain *domain,
                                 const struct pinfold_registrar_ops *ops,
                                 void *ctx,
                                 uint32_t *nic);

/** A key that is about to stop working. */
typedef struct pinfold_dead_key {
    /** sizeof this struct in the library. */
    size_t size;
    /** The keys. */
    struct pinfold_keys keys;
    /** The registrar's handle for them. */
    void *cookie;
    /** The first byte that they covered. */
    void *addr;
    /** How many bytes they covered. */
    size_t len;
    /** Their NIC. */
    uint32_t nic;
} pinfold_dead_key;

/**
 * Calls `callback` for each key just before it is deregistered, on any thread, until the domain is
 * closed. `key` lasts for the call. The callback may allocate and free, but not close the domain.
 */
int pinfold_domain_on_key_death(struct pinfold_domain *domain,
                                void (*callback)(void *ctx, const struct pinfold_dead_key *key),
                                void *ctx);

#ifdef __cplusplus
}
#endif

#endif /* PINFOLD_NICS_H */

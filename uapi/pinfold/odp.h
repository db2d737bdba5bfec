/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Generated from src/capi by tools/header. */
/* On-demand paging. See pinfold.h for the conventions. */

#ifndef PINFOLD_ODP_H
#define PINFOLD_ODP_H

#include <stddef.h>
#include <stdint.h>

#include "cache.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Keys that page on demand, or under `PINFOLD_ODP_PREFER` an ordinary lease in their place. */
typedef struct pinfold_odp_lease pinfold_odp_lease;

/** Fail with -EOPNOTSUPP, naming what the NIC lacks. */
#define PINFOLD_ODP_REQUIRE 0

/** Take an ordinary lease from the pinning cache if the NIC cannot. */
#define PINFOLD_ODP_PREFER 1

/** The keys cover exactly the bytes asked for, until they are released. */
#define PINFOLD_ODP_RANGE 0

/**
 * They cover every address of the process, until the domain is closed. Remote rights give -EACCES.
 */
#define PINFOLD_ODP_WHOLE_ADDRESS_SPACE 1

/** The same with remote rights allowed: a peer with the key reaches ALL of the process's memory. */
#define PINFOLD_ODP_EXPOSE_WHOLE_ADDRESS_SPACE 2

/** Reliable connections (RC). */
#define PINFOLD_TRANSPORT_RELIABLE 0

/** Unreliable connections (UC). */
#define PINFOLD_TRANSPORT_UNRELIABLE 1

/** Unreliable datagrams (UD). */
#define PINFOLD_TRANSPORT_DATAGRAM 2

/** Extended reliable connections (XRC). */
#define PINFOLD_TRANSPORT_EXTENDED_RELIABLE 3

/** Sends. */
#define PINFOLD_ODP_SEND 1

/** Receives. */
#define PINFOLD_ODP_RECEIVE 2

/** RDMA writes. */
#define PINFOLD_ODP_WRITE 4

/** RDMA reads. */
#define PINFOLD_ODP_READ 8

/** Remote atomics. */
#define PINFOLD_ODP_ATOMIC 16

/** Receives from a shared receive queue. */
#define PINFOLD_ODP_SHARED_RECEIVE 32

/** Map the pages for the NIC to write, and not only to read. */
#define PINFOLD_PREFETCH_WRITE 1

/** Return only when they are mapped. */
#define PINFOLD_PREFETCH_WAIT 2

/** How to page on demand. Zeros require it, of a range, for reliable connections. */
typedef struct pinfold_odp_options {
    /** sizeof this struct. */
    size_t size;
    /** `PINFOLD_ODP_REQUIRE` or `PINFOLD_ODP_PREFER`. */
    uint32_t policy;
    /** `PINFOLD_ODP_RANGE`, or one of the two for the whole address space. */
    uint32_t scope;
    /** The `PINFOLD_TRANSPORT_*` that will use the keys. */
    uint32_t transport;
    /**
     * What it will do with them, from `PINFOLD_ODP_SEND` on. If 0: the operation of each remote right,
     * and else a receive with `PINFOLD_LOCAL_WRITE`, or a send without.
     */
    uint32_t operations;
} pinfold_odp_options;

/** What a NIC can page on demand. */
typedef struct pinfold_odp_capabilities {
    /** sizeof this struct, set by the caller. */
    size_t size;
    /** 1 if it can register a range on demand, else 0. */
    uint32_t ranges;
    /** 1 if it can register the whole address space at once, else 0. */
    uint32_t whole_address_space;
    /** The operations that may use such memory, by `PINFOLD_TRANSPORT_*`. */
    uint32_t operations[4];
} pinfold_odp_capabilities;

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

/** Ends a lease, and frees it. NULL does nothing. */
void pinfold_odp_release(struct pinfold_odp_lease *lease);

#ifdef __cplusplus
}
#endif

#endif /* PINFOLD_ODP_H */

/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Generated from src/capi by tools/header. */
/* Memory spaces and their slots. See pinfold.h for the conventions. */

#ifndef PINFOLD_SPACE_H
#define PINFOLD_SPACE_H

#include <stddef.h>
#include <stdint.h>

#include "cache.h"

#ifdef __cplusplus
extern "C" {
#endif

/**
 * An allocator of registered memory. Spaces are named as in "host", "numa:1", "huge:2M" and "cuda:0".
 */
typedef struct pinfold_spaces pinfold_spaces;

/** One space's size and use, in bytes. */
typedef struct pinfold_space_info {
    /** sizeof this struct. */
    size_t size;
    /** All that it has. */
    uint64_t capacity;
    /** What no process uses, or `UINT64_MAX` where that is not known. */
    uint64_t free;
    /** What this allocator's slots take. */
    uint64_t used;
    /** What this allocator's arenas take, `used` included. */
    uint64_t reserved;
} pinfold_space_info;

/** Makes an allocator, which the caller owns until it closes it. Add the domain's NICs first. */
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

/** Gives a space's capacity and use. */
int pinfold_spaces_query(struct pinfold_spaces *spaces,
                         const char *space,
                         struct pinfold_space_info *info);

/** Gives back the empty arenas that were kept for the next allocation. */
int pinfold_spaces_trim(struct pinfold_spaces *spaces);

/** Some registered memory. It is never 0, and gives -ESTALE once it is gone. */
typedef uint64_t pinfold_slot;

/** What a slot or a segment is. */
typedef struct pinfold_slot_info {
    /** sizeof this struct. */
    size_t size;
    /** Its first byte. */
    void *addr;
    /** Its length in bytes. */
    size_t len;
    /** The rights of its keys. */
    uint32_t access;
    /** 1 if pinfold allocated its memory. */
    uint16_t owned;
    /** 0 if the NICs cannot reach it, so that puts and gets copy it. */
    uint16_t registered;
    /** The name of its space. */
    char space[64];
} pinfold_slot_info;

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

/** Describes a slot or a segment. */
int pinfold_slot_query(pinfold_slot slot, struct pinfold_slot_info *info);

/** Gives a NIC's keys for a slot or a segment. They work while it lives. */
int pinfold_slot_keys(pinfold_slot slot, uint32_t nic, struct pinfold_keys *keys);

/** Sets `len` bytes at `offset` in a slot or a segment, on the host or a device. */
int pinfold_slot_memset(pinfold_slot slot, size_t offset, int byte, size_t len);

/**
 * Frees an allocated slot. Gives -EPERM for a registered one, and -EBUSY while a transfer uses it.
 */
int pinfold_slot_free(pinfold_slot slot);

/**
 * Ends a registered slot. Gives -EPERM for an allocated one, and -EBUSY while a transfer uses it.
 */
int pinfold_slot_deregister(pinfold_slot slot);

#ifdef __cplusplus
}
#endif

#endif /* PINFOLD_SPACE_H */

/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Generated from src/capi by tools/header. */
/* Watching memory for a cache of your own. See pinfold.h for the conventions. */

#ifndef PINFOLD_WATCH_H
#define PINFOLD_WATCH_H

#include <stddef.h>
#include <stdint.h>

#include "cache.h"

#ifdef __cplusplus
extern "C" {
#endif

/** Host memory that is watched, but neither pinned nor registered. */
typedef struct pinfold_watched_range pinfold_watched_range;

/**
 * Watches the pages under these bytes, so that you can tell whether a pin of your own still
 * reaches them. Memory that the domain's watch cannot see is an error. The caller owns `*range`,
 * and releases it before closing the domain.
 *
 * Pin first and watch next, while no other thread changes the memory. Where one may, watch first,
 * pin, and start again unless the range is unchanged: a first pin can itself replace pages.
 */
int pinfold_watch_range(struct pinfold_domain *domain,
                        const void *addr,
                        size_t len,
                        struct pinfold_watched_range **range);

/**
 * Gives 1 if a pin of these pages that you hold still reaches what is mapped there, else 0. A 0 is
 * final, and may have been needless. NULL and a forked child get 0. Under the module it makes no
 * system call.
 */
int pinfold_watched_range_is_unchanged(const struct pinfold_watched_range *range);

/** Stops watching, and frees `range`. NULL does nothing. */
void pinfold_watched_range_release(struct pinfold_watched_range *range);

#ifdef __cplusplus
}
#endif

#endif /* PINFOLD_WATCH_H */

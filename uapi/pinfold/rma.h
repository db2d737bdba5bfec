/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Generated from src/capi by tools/header. */
/* Segments, teams, and put and get between processes. See pinfold.h for the conventions. */

#ifndef PINFOLD_RMA_H
#define PINFOLD_RMA_H

#include <stddef.h>
#include <stdint.h>

#include "cache.h"

#ifdef __cplusplus
extern "C" {
#endif

/** The memory of one device or host space, from which segments are made. */
typedef struct pinfold_memory_kind pinfold_memory_kind;

/**
 * Memory that peers may read and write, once it is bound and published. It is never 0, and gives
 * -ESTALE once it is destroyed.
 */
typedef uint64_t pinfold_segment;

/** Makes a kind for a space such as "host" or "cuda:0". The caller owns it until it destroys it. */
int pinfold_memory_kind_create(struct pinfold_domain *domain,
                               const char *space,
                               struct pinfold_memory_kind **kind);

/** Frees a kind. Its segments go on working. NULL does nothing. */
void pinfold_memory_kind_destroy(struct pinfold_memory_kind *kind);

/**
 * Creates a segment of any length: at `addr`, or with NULL in new memory. The caller's memory must
 * be of this kind, and stay mapped and not be replaced until the segment is destroyed.
 * Peers cannot reach it before `pinfold_bind` and `pinfold_publish` or `pinfold_export`.
 */
int pinfold_segment_create(struct pinfold_memory_kind *kind,
                           void *addr,
                           size_t len,
                           pinfold_segment *segment);

/** Gives a segment's address and length. `pinfold_slot_query` tells more. */
int pinfold_segment_query(pinfold_segment segment, void **addr, size_t *len);

/**
 * Ends a segment's keys, unbinds it, and frees its memory if pinfold allocated that. Gives -EBUSY
 * while a transfer of this process uses it. Peers' transfers with it then give -ESTALE. On libfabric
 * it waits up to a second for those that have used it to stop.
 */
int pinfold_segment_destroy(pinfold_segment segment);

/** One rank's part in a group of processes. */
typedef struct pinfold_team pinfold_team;

/** How to make a team. A field left zero has its default. */
typedef struct pinfold_team_options {
    /** sizeof this struct. */
    size_t size;
    /** The NICs to connect through. */
    const uint32_t *nics;
    /** How many. Default: all RDMA devices whose link is up. */
    size_t nic_count;
    /** The bytes of bounce buffers; at least 256 KiB. Default: 1 MiB. */
    size_t bounce_bytes;
    /** How many non-blocking transfers may be out at once. Default: 16384. */
    size_t max_transfers;
    /** The port of each NIC. Default: its first that is active. */
    const uint8_t *port;
    /** The index in that port's GID table. Default: the one most likely to be routable. */
    const uint8_t *gid_index;
    /**
     * The libfabric provider to run on, or "verbs". Its domains are added as NICs, if the domain has
     * none of them. Default: `PINFOLD_FABRIC`.
     */
    const char *fabric;
    /**
     * A name that this process keeps when it restarts. A peer that adds the new team's bytes then
     * drops the old team at once, and refuses its bytes.
     */
    const char *name;
} pinfold_team_options;

/**
 * Makes rank `rank` of `size`, on the NICs that the domain has now; `options` may be NULL. The call
 * is local: the first transfer with a peer connects a NIC to the peer's of the same number. A process
 * that belongs to no job is rank 0 of 1, and adds its peers.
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

/** Makes an endpoint on some of the team's NICs; with `nic_count` 0, on all. They count from 0. */
int pinfold_endpoint_create(struct pinfold_team *team,
                            const uint32_t *nics,
                            size_t nic_count,
                            uint32_t *endpoint);

/**
 * Advances transfers. It does not wait. A target need not call it: the team's thread serves its peers.
 */
int pinfold_progress(struct pinfold_team *team);

/**
 * Reads a counter: zero_copy_bytes, bounced_bytes, local_bytes, served_bytes, read_backs,
 * failed_transfers, datagrams_sent, datagrams_received, notices_sent, notices_received,
 * connections, or such as "nic0.zero_copy_bytes". Gives -ENOENT for any other name.
 */
int pinfold_team_stat(struct pinfold_team *team, const char *name, uint64_t *value);

/**
 * Fills `all` with the `len` bytes at `mine` of every rank, in order of rank, as `MPI_Allgather`
 * does. It gives 0 on success, else anything: a negative errno is passed on.
 */
typedef int (*pinfold_all_gather)(void *ctx, const void *mine, void *all, size_t len);

/**
 * Binds a segment to an endpoint, until it is destroyed. Gives -EEXIST if another is bound there.
 * Peers cannot reach it before `pinfold_publish`.
 */
int pinfold_bind(struct pinfold_team *team, uint32_t endpoint, pinfold_segment segment);

/**
 * Makes the segments bound to these endpoints known to every rank. It is collective: each rank
 * calls it, with any number of its own, none included. If it fails on one rank, it fails on all.
 * Only what has changed since the last is sent.
 */
int pinfold_publish(struct pinfold_team *team,
                    const uint32_t *endpoints,
                    size_t endpoint_count,
                    pinfold_all_gather all_gather,
                    void *ctx);

/** Allocates a segment, binds it and publishes it. It is collective, and counts as a publish. */
int pinfold_attach(struct pinfold_team *team,
                   uint32_t endpoint,
                   struct pinfold_memory_kind *kind,
                   size_t len,
                   pinfold_all_gather all_gather,
                   void *ctx,
                   pinfold_segment *segment);

/** A published segment, of any rank. */
typedef struct pinfold_remote_info {
    /** sizeof this struct. */
    size_t size;
    /** Its address in its owner. */
    uint64_t addr;
    /** Its length in bytes. */
    uint64_t len;
    /** 0 if its owner's NICs cannot reach it, so that the owner's team copies for its peers. */
    uint64_t registered;
} pinfold_remote_info;

/** Describes the segment that a rank has published on an endpoint, or names the missing step. */
int pinfold_remote_query(struct pinfold_team *team,
                         uint32_t rank,
                         uint32_t endpoint,
                         struct pinfold_remote_info *info);

/**
 * Publishes the segments bound to these endpoints with no collective call, and gives this team's
 * address and all its published segments as bytes, which may travel any way. Whoever has them can
 * read and write those segments.
 *
 * `*len` is the room in `bytes`, and becomes their length, also when -ENOBUFS says that they do not
 * fit. With `bytes` NULL, only the length is given.
 */
int pinfold_export(struct pinfold_team *team,
                   const uint32_t *endpoints,
                   size_t endpoint_count,
                   void *bytes,
                   size_t *len);

/**
 * Adds the peer that has exported these bytes, or updates it, and gives its rank in this team. New
 * peers get ranks from the team's size up, of which none is used twice. The call is local, and the
 * peer need not add this team.
 *
 * Gives -EINVAL for bytes of anything else, -EBADMSG for damaged ones, and -ESTALE for those of a
 * team that a later one of its name has replaced.
 */
int pinfold_peer_add(struct pinfold_team *team, const void *bytes, size_t len, uint32_t *rank);

/** Forgets a peer, and hangs up on it. Transfers with it end at once, with -ESTALE. */
int pinfold_peer_remove(struct pinfold_team *team, uint32_t rank);

/** A transfer that has started. It is never 0, and ends with the call that gives its outcome. */
typedef uint64_t pinfold_transfer;

/** Copy from `local` to `remote`. */
#define PINFOLD_PUT 1

/** Copy from `remote` to `local`. */
#define PINFOLD_GET 2

/** A place in a published segment. */
typedef struct pinfold_location {
    /** The rank that owns the segment. */
    uint32_t rank;
    /** That rank's endpoint, to which it is bound. */
    uint32_t endpoint;
    /** The distance from its start. */
    uint64_t offset;
} pinfold_location;

/** One put or get of a batch. */
typedef struct pinfold_block {
    /** Any host or device memory. */
    void *local;
    /** How many bytes. */
    size_t len;
    /** The far side. */
    struct pinfold_location remote;
    /** `PINFOLD_PUT` or `PINFOLD_GET`. */
    uint32_t operation;
    /** Zero. */
    uint32_t reserved;
} pinfold_block;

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
 * Over a socket some may still arrive, until the target removes this peer or destroys the segment.
 */
int pinfold_wait(struct pinfold_team *team, pinfold_transfer transfer);

/** The most bytes that a notice carries. */
#define PINFOLD_NOTICE_MAX 4096

/** Word for a rank that a batch has arrived. */
typedef struct pinfold_notice {
    /** Host memory, which is copied during the call. */
    const void *bytes;
    /** How many, up to `PINFOLD_NOTICE_MAX`. */
    size_t len;
    /** The rank that gets it. */
    uint32_t rank;
    /** Zero. */
    uint32_t reserved;
} pinfold_notice;

/**
 * As `pinfold_batch`, with notices that leave once every block has succeeded. There need be no
 * blocks. If the transfer succeeds, each notice arrives exactly once, and otherwise at most once.
 * While a rank has 4096 that it has not received, the transfer waits.
 */
int pinfold_batch_notify(struct pinfold_team *team,
                         uint32_t endpoint,
                         const struct pinfold_block *blocks,
                         size_t block_count,
                         const struct pinfold_notice *notices,
                         size_t notice_count,
                         pinfold_transfer *transfer);

/** As `pinfold_put`, and the segment's owner then gets a notice. */
int pinfold_put_notify(struct pinfold_team *team,
                       uint32_t endpoint,
                       struct pinfold_location to,
                       const void *from,
                       size_t len,
                       const void *notice,
                       size_t notice_len,
                       pinfold_transfer *transfer);

/**
 * Waits up to `timeout_ms` for a notice, and gives its sender and its length, or else -EAGAIN. One
 * that is longer than `room` gives -EMSGSIZE, and stays for the next call. A sender that has not
 * been added gets a rank too, which stays its own if it is added later.
 */
int pinfold_notice_receive(struct pinfold_team *team,
                           void *bytes,
                           size_t room,
                           uint64_t timeout_ms,
                           uint32_t *rank,
                           size_t *len);

/**
 * Gives a descriptor for `poll`, which the team owns. It is readable while `pinfold_notice_receive`,
 * `pinfold_receive` or `pinfold_next_ended` has something to give. Reading it is not needed, and
 * clears it until something more comes. From this call on, the team's thread drives every transfer.
 */
int pinfold_team_fd(struct pinfold_team *team,
                    int *fd);

/**
 * Gives, once each, a transfer that has ended, or else -EAGAIN. `pinfold_wait` then gives its outcome
 * without waiting.
 */
int pinfold_next_ended(struct pinfold_team *team,
                       pinfold_transfer *transfer);

/**
 * Adds `value` to an aligned 64-bit word in a segment of host memory, and sets `*old` to what the
 * word was. It is atomic with every other rank's atomics, and with those of the owner's CPU.
 * `transfer` is as for `pinfold_batch`, and `*old` must stay until the transfer has ended.
 */
int pinfold_fetch_add(struct pinfold_team *team,
                      uint32_t endpoint,
                      struct pinfold_location at,
                      uint64_t value,
                      uint64_t *old,
                      pinfold_transfer *transfer);

/** As `pinfold_fetch_add`, but the word becomes `desired` if it is `expected`. */
int pinfold_compare_swap(struct pinfold_team *team,
                         uint32_t endpoint,
                         struct pinfold_location at,
                         uint64_t expected,
                         uint64_t desired,
                         uint64_t *old,
                         pinfold_transfer *transfer);

/** Gives the longest datagram that every rank can take. */
int pinfold_max_datagram(struct pinfold_team *team, size_t *len);

/** Sends host memory as a datagram, which may be lost or overtaken. -EAGAIN is a full queue. */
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

/** An all-gather over TCP, through rank 0. It neither authenticates nor encrypts. */
typedef struct pinfold_tcp pinfold_tcp;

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

/** Hangs up, and frees `tcp`. NULL does nothing. */
void pinfold_tcp_close(struct pinfold_tcp *tcp);

/** An all-gather through `mpirun`, `srun --mpi=pmix` or another PMIx launcher. It needs no MPI. */
typedef struct pinfold_pmix pinfold_pmix;

/**
 * Connects to the launcher, and gives this process's rank and the job's size. With no launcher it
 * gives -ENOTCONN at once. Beside Open MPI 5, call `MPI_Init` first. The caller owns `*pmix`.
 */
int pinfold_pmix_join(struct pinfold_pmix **pmix, uint32_t *rank, uint32_t *size);

/** Limits each later all-gather. The default is five minutes. */
int pinfold_pmix_set_timeout(struct pinfold_pmix *pmix, uint64_t timeout_ms);

/**
 * A `pinfold_all_gather`, whose context is a `struct pinfold_pmix *`. With `len` 0 it is a barrier.
 */
int pinfold_pmix_all_gather(void *pmix, const void *mine, void *all, size_t len);

/**
 * Frees `pmix`. NULL does nothing. If a rank exits without this call, the launcher takes it to
 * have died.
 */
void pinfold_pmix_close(struct pinfold_pmix *pmix);

#ifdef __cplusplus
}
#endif

#endif /* PINFOLD_RMA_H */

//! Puts, gets and datagrams between processes.

use std::time::Duration;

use pinfold::rma::{Batch, MemoryKind, Sink};
use pinfold::space::{Space, Spaces};
use pinfold::{Access, NicOptions};

use crate::assert_fails;
use crate::gather::PATIENCE;
use crate::ranks::{NICS, Rank, assert_holds, pattern};
use crate::support::Pages;

const THRESHOLD: usize = 16 << 10;

/// Each rank puts to the next, and gets that back, around every size at which the path changes.
#[test]
fn four_ranks_move_every_size_over_two_nics() {
    let mebibytes: usize =
        std::env::var("RMA_LARGEST_MIB").map_or(64, |text| text.parse().unwrap());
    let (largest, mut me) = (mebibytes << 20, Rank::join(4, ""));
    let segment = me.attach(Space::Host, largest + 100);
    let next = me.next();
    let edges = [2, 64, 4096, THRESHOLD, 64 << 10]
        .into_iter()
        .flat_map(|edge| edge - 1..=edge + 1);
    for (round, len) in edges.chain([(2 << 20) + 4099, largest]).enumerate() {
        let (offset, skew) = (1 + round * 5, 1 + round % 7);
        segment.memset(offset - 1..=offset + len, 0xee).unwrap();
        me.barrier();
        let (before, registrations) = (me.team.stats(), me.domain.stats().registrations);
        let source = pattern(round * 4 + me.rank as usize, skew + len);
        me.endpoint
            .put(&next, offset as u64, &source[skew..])
            .unwrap();
        me.barrier();
        assert_holds(
            &segment,
            offset,
            &pattern(round * 4 + me.previous() as usize, skew + len)[skew..],
        );
        [offset - 1, offset + len]
            .into_iter()
            .for_each(|guard| assert_holds(&segment, guard, &[0xee]));

        let mut back = vec![0; skew + len + 1];
        me.endpoint
            .get(&next, offset as u64, &mut back[skew..skew + len])
            .unwrap();
        assert!(
            back[skew..skew + len] == source[skew..],
            "a get of {len} bytes differs"
        );
        assert_eq!((back[skew - 1], back[skew + len]), (0, 0));

        let (after, moved) = (me.team.stats(), 2 * len as u64);
        let paths = (
            after.bounced_bytes - before.bounced_bytes,
            after.zero_copy_bytes - before.zero_copy_bytes,
        );
        if len <= THRESHOLD {
            assert_eq!(
                (paths, me.domain.stats().registrations),
                ((moved, 0), registrations)
            );
        } else {
            assert_eq!(paths, (0, moved));
        }
        for nic in NICS.into_iter().filter(|_| len >= 64 << 10) {
            let share = after.zero_copy_bytes_on(nic) - before.zero_copy_bytes_on(nic);
            assert!(share.abs_diff(moved / 2) < 200, "{share} of {moved}");
        }
        me.barrier();
    }
    drop(segment);
    me.leave();
}

#[test]
fn a_batch_of_thousands_goes_to_several_ranks_without_registering() {
    const BLOCKS: usize = 3000;
    const STRIDE: usize = 100;
    let mut me = Rank::join(3, "watch=none");
    let segment = me.attach(Space::Host, 3 * BLOCKS * STRIDE);
    let slot = Spaces::new(&me.domain)
        .allocate(Space::Host, BLOCKS * STRIDE, Access::empty())
        .unwrap();
    let (source, registrations) = (
        pattern(me.rank as usize, slot.len()),
        me.domain.stats().registrations,
    );
    let blocks = || (0..BLOCKS).map(|n| (n as u32 % 3, n * STRIDE..n * STRIDE + 1 + n % STRIDE));
    let remotes = [0, 1, 2].map(|rank| me.team.remote(rank, 0).unwrap());
    let place = |rank: u32, offset: usize| rank as usize * BLOCKS * STRIDE + offset;
    let (mut puts, mut gets) = (Batch::new(), Batch::new());
    for (owner, bytes) in blocks() {
        let (remote, offset) = (&remotes[owner as usize], place(me.rank, bytes.start) as u64);
        puts.put(remote, offset, &source[bytes.clone()]).unwrap();
        gets.get(remote, offset, Sink::from(&slot).slice(bytes).unwrap())
            .unwrap();
    }
    me.endpoint.run(puts).unwrap();
    let getting = me.endpoint.start(gets).unwrap();
    let slot = slot.free().unwrap_err().value;
    getting.wait().unwrap();
    me.barrier();
    let sources = [0, 1, 2].map(|rank| pattern(rank, slot.len()));
    for (owner, bytes) in blocks() {
        assert_holds(&slot, bytes.start, &source[bytes.clone()]);
        for writer in (0..3).filter(|_| owner == me.rank) {
            assert_holds(
                &segment,
                place(writer, bytes.start),
                &sources[writer as usize][bytes.clone()],
            );
        }
    }
    assert_eq!(me.domain.stats().registrations, registrations);
    slot.free().unwrap();
    drop(segment);
    me.leave();
}

#[test]
fn only_shared_or_named_nics_carry_a_transfer() {
    const LEN: usize = 100_000;
    let (mut me, pages) = (
        Rank::join_with(
            2,
            "bounce_threshold=0",
            &NicOptions::default().relaxed_ordering(true),
        ),
        Pages::new(30),
    );
    pages.fill(0..30, 0xee);
    let (kind, narrow) = (
        MemoryKind::new(&me.domain, Space::Host).unwrap(),
        me.team.endpoint(&NICS[1..]).unwrap(),
    );
    // SAFETY: the pages outlive the segment, and nothing borrows them.
    let segment = unsafe { kind.at((pages.at(0) + 7) as _, LEN) }.unwrap();
    let bound = [&me.endpoint, &narrow].map(|endpoint| endpoint.bind(&segment).unwrap());
    // Rank 0 publishes nothing, and still transfers.
    me.team
        .publish(&bound[..2 * me.rank as usize], &mut me.gather)
        .unwrap();
    if me.rank == 0 {
        let [wide, thin] = [0, 1].map(|endpoint| me.team.remote(1, endpoint).unwrap());
        let put = |to, nics, len| {
            let (source, mut batch) = (pattern(len, len), Batch::new().nics(nics));
            let (mut back, before) = (vec![0; len], me.team.stats());
            batch.put(to, 0, &source)?;
            me.endpoint.run(batch)?;
            let after = me.team.stats();
            narrow.get(&wide, 0, &mut back)?;
            assert!(back == source);
            let bytes = NICS.map(|nic| {
                (after.zero_copy_bytes_on(nic) - before.zero_copy_bytes_on(nic)) as usize
            });
            Ok::<_, pinfold::Error>((bytes, after.read_backs - before.read_backs))
        };
        assert_eq!(put(&wide, &NICS[..1], 5).unwrap(), ([5, 0], 1));
        assert_eq!(put(&thin, &[], LEN - 1).unwrap(), ([0, LEN - 1], 1));
        assert_eq!(put(&wide, &[], LEN).unwrap(), ([LEN / 2; 2], 2));
        assert_fails(
            put(&thin, &NICS[..1], 5),
            libc::ENETUNREACH,
            "do not share NIC 0",
        );
        // SAFETY: it is refused before a byte is written.
        let unmapped = unsafe { Sink::from_raw(pages.at(29) as _, LEN) }.unwrap();
        assert_fails(
            me.endpoint.get(&wide, 0, unmapped),
            libc::EFAULT,
            "no access",
        );
    }
    me.barrier();
    if me.rank == 1 {
        assert_holds(&segment, 0, &pattern(LEN, LEN));
    }
    drop((segment, kind, narrow));
    me.leave();
}

#[test]
fn threads_share_a_team_and_datagrams_need_no_registration() {
    let mut me = Rank::join(2, "");
    let segment = me.attach(Space::Host, 400_000);
    let (endpoint, next) = (&me.endpoint, &me.next());
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                for len in [1, 3000, 99_999] {
                    let (source, mut back) = (pattern(thread + len, len), vec![0; len]);
                    endpoint
                        .put(next, thread as u64 * 100_000, &source)
                        .unwrap();
                    endpoint
                        .get(next, thread as u64 * 100_000, &mut back)
                        .unwrap();
                    assert!(back == source);
                }
            });
        }
    });

    let (peer, longest) = (1 - me.rank, me.team.max_datagram().unwrap());
    let (registrations, mut room) = (me.domain.stats().registrations, vec![0; longest]);
    assert_eq!(me.team.receive(&mut room, Duration::ZERO).unwrap(), None);
    assert_fails(
        me.team.send(peer, &vec![0; longest + 1]),
        libc::EMSGSIZE,
        "past the limit of 4096",
    );
    me.barrier();
    // More than there are buffers, so that each is used again.
    for len in (0..longest).step_by(41).chain([longest]) {
        me.team.send(peer, &pattern(me.rank as usize, len)).unwrap();
        if len == longest {
            assert_fails(
                me.team.receive(&mut [0; 10], PATIENCE),
                libc::EMSGSIZE,
                "room for 10",
            );
        }
        assert_eq!(
            me.team.receive(&mut room, PATIENCE).unwrap(),
            Some((peer, len))
        );
        assert!(room[..len] == pattern(peer as usize, len));
    }
    assert_eq!(me.domain.stats().registrations, registrations);
    drop(segment);
    me.leave();
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn memory_past_the_lock_limit_is_bounced_for_a_user() {
    const LEN: usize = 1 << 20;
    let mut me = Rank::join(2, "");
    let segment = me.attach(Space::Host, LEN);
    // What is left of 8 MiB does not hold this on both NICs.
    let source = pattern(me.rank as usize, LEN);
    let filler = Spaces::new(&me.domain)
        .allocate(Space::Host, LEN, Access::empty())
        .unwrap();
    me.endpoint.put(&me.next(), 0, &source).unwrap();
    me.barrier();
    assert_holds(&segment, 0, &pattern(me.previous() as usize, LEN));
    assert_eq!(me.team.stats().bounced_bytes, LEN as u64);
    let kind = MemoryKind::new(&me.domain, Space::Host).unwrap();
    assert_fails(kind.allocate(4 * LEN), libc::ENOMEM, "RLIMIT_MEMLOCK");
    drop((segment, filler, kind));
    me.leave();
}

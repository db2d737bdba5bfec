//! Peers that die, destroy their segments, or fork.

use std::os::unix::process::ExitStatusExt;
use std::sync::{Mutex, mpsc};

use pinfold::rma::{Batch, Source};
use pinfold::space::Space;
use pinfold::{Access, ErrorKind};

use crate::assert_fails;
use crate::callbacks::{calling_back, run_hook, with_hook};
use crate::fabric::Node;
use crate::gather::PATIENCE;
use crate::ranks::{NICS, Rank, assert_holds, pattern};
use crate::support::{Pages, acquire};

/// Only a machine's TCP says that a process has gone.
pub fn death() -> i32 {
    match crate::fabric::name().as_str() {
        "tcp" => libc::ESTALE,
        _ => libc::ETIMEDOUT,
    }
}

#[test]
fn a_rank_killed_in_mid_transfer_ends_only_its_own_transfers() {
    const LEN: usize = 1 << 20;
    let mut me = Rank::join(4, "peer_timeout=4s");
    let segment = me.attach(Space::Host, LEN);
    if me.rank == 3 {
        std::thread::sleep(PATIENCE);
    }
    if me.rank == 0 {
        let [victim, survivor] = [3, 1].map(|rank| me.team.remote(rank, 0).unwrap());
        let (source, leases, mut batch) = (pattern(0, LEN), me.domain.stats().leases, Batch::new());
        // Far more than the queues take, so that it cannot end before this rank waits for it.
        for _ in 0..1000 {
            // SAFETY: the transfer ends before `source` does.
            batch
                .put(
                    &victim,
                    0,
                    unsafe { Source::from_raw(source.as_ptr(), LEN) }.unwrap(),
                )
                .unwrap();
        }
        let mut transfer = me.endpoint.start(batch).unwrap();
        crate::support::eventually("the first bytes", || {
            !transfer.test().unwrap() && me.team.stats().zero_copy_bytes > 0
        });
        assert_eq!(me.domain.stats().leases, leases + 1000);
        let mut child = me.children.pop().unwrap();
        child.kill().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));

        let error = transfer.wait().unwrap_err();
        assert!(
            error.errno() == death() && error.to_string().contains("rank 3"),
            "{error}"
        );
        assert_eq!(me.domain.stats().leases, leases);
        assert_fails(
            me.endpoint.get(&victim, 0, &mut [0]),
            error.errno(),
            "lost the connection to rank 3",
        );
        assert_eq!(me.team.stats().failed_transfers, 2);
        me.endpoint.put(&survivor, 0, &source).unwrap();
    }
    // The all-gather fails too, once rank 0 gets here.
    assert!(me.gather.barrier().is_err());
    match me.rank {
        1 => assert_holds(&segment, 0, &pattern(0, LEN)),
        // This rank had nothing in flight, so its first call tells it.
        2 => assert_fails(me.endpoint.put(&me.next(), 0, b"x"), death(), "rank 3"),
        _ => me
            .children
            .iter_mut()
            .for_each(|child| assert!(child.wait().unwrap().success())),
    }
}

#[test]
fn a_destroyed_segment_takes_no_bytes_and_its_successor_does() {
    let mut me = Rank::join(2, "");
    let (kind, mut memory) = (
        pinfold::rma::MemoryKind::new(&me.domain, Space::Host).unwrap(),
        vec![0u8; 100],
    );
    // SAFETY: the memory is not borrowed until the segment is destroyed.
    let segment = unsafe { kind.at(memory.as_mut_ptr(), 100) }.unwrap();
    me.team
        .publish(&[me.endpoint.bind(&segment).unwrap()], &mut me.gather)
        .unwrap();
    let old = me.next();
    me.endpoint.put(&old, 0, &[1; 100]).unwrap();
    me.barrier();
    segment.destroy().unwrap();
    me.barrier();
    if me.rank == 0 {
        assert_fails(
            me.endpoint.put(&old, 0, &[2; 100]),
            libc::ESTALE,
            "was destroyed",
        );
    }
    me.barrier();
    assert_eq!(memory, [1; 100]);

    let segment = me.attach(Space::Host, 100);
    assert_fails(
        me.endpoint.put(&old, 0, b"x"),
        libc::ESTALE,
        "was destroyed",
    );
    me.endpoint.put(&me.next(), 0, &[3; 100]).unwrap();
    me.barrier();
    assert_holds(&segment, 0, &[3; 100]);
    drop((segment, kind));
    me.leave();
}

#[test]
fn a_put_to_an_unmapped_segment_fails() {
    let (mut me, pages) = (Rank::join(2, ""), Pages::new(1));
    let kind = pinfold::rma::MemoryKind::new(&me.domain, Space::Host).unwrap();
    // SAFETY: the pages are only used through raw pointers, and outlive the segment.
    let segment = unsafe { kind.at(pages.at(0) as _, 100) }.unwrap();
    let binding = me.endpoint.bind(&segment).unwrap();
    me.team.publish(&[binding], &mut me.gather).unwrap();
    me.endpoint.put(&me.next(), 0, &[1; 100]).unwrap();
    me.barrier();
    assert_holds(&segment, 0, &[1; 100]);
    me.barrier();
    let next = me.next();
    if me.rank == 1 {
        pages.renew(0..1, 0);
    } else {
        let put = || me.endpoint.put(&next, 0, &[2; 100]);
        crate::support::eventually("a refusal", || put().is_err());
        assert_fails(put(), libc::ESTALE, "unmapped");
    }
    me.barrier();
    // Software writes by address, and so reaches the new pages until the key has ended.
    if me.rank == 1 && !crate::fabric::name().starts_with("verbs") {
        pages.fill(0..1, 0);
    }
    assert_eq!(me.domain.stats().stale_regions, u64::from(me.rank));
    me.team.publish(&[], &mut me.gather).unwrap();
    assert_fails(me.team.remote(1, 0), libc::ESTALE, "was destroyed");
    if me.rank == 1 {
        me.endpoint.put(&next, 0, &[3; 100]).unwrap();
    }
    me.barrier();
    assert_holds(&segment, 0, &[[3, 0][me.rank as usize]; 100]);
    drop((segment, kind));
    me.leave();
}

#[test]
fn a_forked_child_leaves_the_connections_alone() {
    let mut me = Rank::join(2, "");
    let segment = me.attach(Space::Host, 100);
    let next = me.next();
    // SAFETY: the child only makes calls that look for a fork first, and then exits.
    match unsafe { libc::fork() } {
        0 => {
            let refused = me
                .endpoint
                .put(&next, 0, b"child")
                .is_err_and(|error| error.kind() == ErrorKind::Forked);
            drop((segment, me));
            // SAFETY: it takes no pointers.
            unsafe { libc::_exit(i32::from(!refused)) }
        }
        child => {
            let mut status = -1;
            // SAFETY: `status` is writable.
            let ended = unsafe { libc::waitpid(child, &mut status, 0) };
            assert_eq!((ended, status), (child, 0));
        }
    }
    me.barrier();
    me.endpoint.put(&next, 0, b"parent").unwrap();
    me.barrier();
    assert_holds(&segment, 0, b"parent");
    drop(segment);
    me.leave();
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn safe_calls_never_use_a_key_that_the_manual_watch_was_not_told_of() {
    let (mut me, pages) = (Rank::join(2, "watch=manual"), Pages::new(16));
    let (start, len) = (pages.at(0) as *mut u8, pages.all().len());
    let segment = me.attach(Space::Host, len);
    let (next, endpoint) = (me.next(), me.endpoint.clone());
    let first_byte_there = || {
        let mut byte = [0];
        endpoint.get(&next, 0, &mut byte).unwrap();
        byte[0]
    };
    // The cache gets a key for these pages, and safe code then replaces them, as `free` may.
    pages.fill(0..16, 1);
    drop(acquire(&me.domain, NICS[0], pages.all(), Access::LOCAL_WRITE).unwrap());
    drop(acquire(&me.domain, NICS[1], pages.all(), Access::LOCAL_WRITE).unwrap());
    pages.renew(0..16, 2);

    // A raw side still hits, which shows that the key is stale.
    // SAFETY: the old pages are pinned, and belong to nothing else.
    endpoint
        .put(&next, 0, unsafe { Source::from_raw(start, len) }.unwrap())
        .unwrap();
    assert_eq!(first_byte_there(), 1);

    // SAFETY: the pages are mapped, and nothing else refers to them.
    let buffer = unsafe { std::slice::from_raw_parts_mut(start, len) };
    endpoint.put(&next, 0, &*buffer).unwrap();
    assert_eq!(first_byte_there(), 2);
    buffer.fill(3);
    endpoint.get(&next, 0, &mut *buffer).unwrap();
    assert!(buffer.iter().all(|&byte| byte == 2));
    assert_eq!(me.team.stats().zero_copy_bytes, 3 * len as u64);
    me.barrier();
    drop((segment, endpoint));
    me.leave();
}

#[test]
fn the_death_of_a_transfers_key_may_call_back_in() {
    let mut me = Rank::join(2, "watch=none");
    let (segment, source) = (me.attach(Space::Host, 1 << 17), pattern(0, 1 << 16));
    me.domain.on_key_death(|_| run_hook()).unwrap();
    let (endpoint, next, rest) = (
        me.endpoint.clone(),
        me.next(),
        calling_back(&me.domain, &me.team),
    );
    let hook = move || {
        rest();
        endpoint.put(&next, 1 << 16, &pattern(1, 1 << 16)).unwrap();
    };
    with_hook(hook, || me.endpoint.put(&me.next(), 0, &source)).unwrap();
    me.barrier();
    assert_holds(&segment, 0, &[source, pattern(1, 1 << 16)].concat());
    drop(segment);
    me.leave();
}

#[test]
fn the_log_of_a_lost_connection_may_call_back_in() {
    static HOOK: Mutex<Option<Box<dyn FnOnce() + Send>>> = Mutex::new(None);
    struct Hooked;
    impl log::Log for Hooked {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            let is_ours = record.args().to_string().contains("lost the connection");
            if let Some(hook) = is_ours.then(|| HOOK.lock().unwrap().take()).flatten() {
                hook();
            }
        }
        fn flush(&self) {}
    }
    log::set_logger(&Hooked).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    let [near, lost, other] = ["peer_timeout=2s"; 3].map(Node::new);
    let [(_lost, to_lost), (segment, to_other)] = [&lost, &other].map(|node| node.offer(8));
    let [to_lost, to_other] = [to_lost, to_other].map(|bytes| near.meet(&bytes));
    let (rest, endpoint) = (
        calling_back(&near.domain, &near.team),
        near.endpoint.clone(),
    );
    let (done, has_run) = mpsc::channel();
    near.endpoint.put(&to_lost, 0, b"x").unwrap();
    // The team's own thread may be the one that runs this, and waits in it.
    *HOOK.lock().unwrap() = Some(Box::new(move || {
        rest();
        done.send(endpoint.put(&to_other, 0, b"from log")).unwrap();
    }));
    lost.team.close();
    near.endpoint.put(&to_lost, 0, b"x").unwrap_err();
    has_run.recv_timeout(PATIENCE).unwrap().unwrap();
    assert_holds(&segment, 0, b"from log");
}

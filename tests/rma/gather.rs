//! The all-gather over TCP, on the loopback interface.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use pinfold::rma::{AllGather, TcpGather, Team, TeamOptions};

use crate::assert_fails;

/// It only ends a test that has failed.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Runs each rank on a thread.
pub fn on_threads(size: u32, body: impl Fn(u32, TcpGather) + Sync) {
    let ((listener, address), body) = (listen(), &body);
    thread::scope(|scope| {
        for rank in 1..size {
            scope.spawn(move || {
                body(
                    rank,
                    TcpGather::join(address, rank, size, PATIENCE).unwrap(),
                )
            });
        }
        body(0, TcpGather::host(listener, size, PATIENCE).unwrap());
    });
}

#[test]
fn every_rank_gets_every_part_in_order() {
    on_threads(5, |rank, mut gather| {
        for len in [1, 1000, 3 << 20] {
            let mut all = vec![0xff; 5 * len];
            gather.all_gather(&vec![rank as u8; len], &mut all).unwrap();
            assert!(
                all.chunks(len)
                    .zip(0..)
                    .all(|(part, rank)| part == vec![rank; len])
            );
        }
    });
}

#[test]
fn a_rank_that_leaves_or_strays_fails_them_all() {
    on_threads(3, |rank, mut gather| {
        if rank != 2 {
            assert!(
                gather
                    .barrier()
                    .unwrap_err()
                    .to_string()
                    .contains("lost rank")
            );
            assert_fails(gather.barrier(), libc::ENOTCONN, "earlier");
        }
    });
    on_threads(2, |rank, mut gather| match rank {
        0 => assert_fails(gather.barrier(), libc::EINVAL, "different collective calls"),
        _ => assert!(gather.all_gather(&[0; 2], &mut [0; 4]).is_err()),
    });
}

#[test]
fn strangers_are_ignored_and_absent_ranks_are_named() {
    let (listener, address) = listen();
    let _silent = TcpStream::connect(address).unwrap();
    TcpStream::connect(address)
        .unwrap()
        .write_all(&[b'?'; 100])
        .unwrap();
    let _first = TcpGather::join(address, 1, 3, PATIENCE).unwrap();
    let host = TcpGather::host(listener, 3, Duration::from_secs(1));
    assert_fails(host, libc::ETIMEDOUT, "rank 2 has not joined");
}

#[test]
fn ranks_that_do_not_fit_are_refused() {
    for ranks in [[(1, 3), (1, 3)], [(1, 3), (2, 4)]] {
        let (listener, address) = listen();
        let _joined =
            ranks.map(|(rank, size)| TcpGather::join(address, rank, size, PATIENCE).unwrap());
        assert_fails(
            TcpGather::host(listener, 3, PATIENCE),
            libc::EINVAL,
            "does not fit",
        );
    }
    let (_taken, address) = listen();
    assert_fails(
        TcpGather::join(address, 0, 2, PATIENCE),
        libc::EADDRINUSE,
        "cannot listen",
    );
    assert_fails(
        TcpGather::join(address, 2, 2, PATIENCE),
        libc::EINVAL,
        "no rank 2 of 2",
    );
    assert_fails(
        TcpGather::join("127.0.0.1", 1, 2, PATIENCE),
        libc::EINVAL,
        "host:port",
    );
    let mut unanswered = TcpGather::join(address, 1, 2, Duration::from_millis(500)).unwrap();
    assert_fails(unanswered.barrier(), libc::ETIMEDOUT, "lost rank 0");
}

/// Runs `call` while signals keep arriving, and checks that it ends before they stop.
fn under_signals<R>(call: impl FnOnce() -> R) -> R {
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing.
    let caller = unsafe {
        libc::signal(libc::SIGUSR1, ignore as *const () as libc::sighandler_t);
        libc::pthread_self()
    };
    let has_ended = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            crate::support::eventually("the time-out", || {
                // SAFETY: the caller's thread outlives this scope.
                unsafe { libc::pthread_kill(caller, libc::SIGUSR1) };
                has_ended.load(SeqCst)
            })
        });
        let result = call();
        has_ended.store(true, SeqCst);
        result
    })
}

#[test]
fn signals_do_not_put_off_a_time_out() {
    const LIMIT: Duration = Duration::from_millis(300);
    let (_never_read, address) = listen();
    // The first waits to read, and the second to write.
    for len in [1, 32 << 20] {
        let mut gather = TcpGather::join(address, 1, 2, LIMIT).unwrap();
        let outcome = under_signals(|| gather.all_gather(&vec![0; len], &mut vec![0; 2 * len]));
        assert_fails(outcome, libc::ETIMEDOUT, "lost rank 0");
    }
    let hosted = under_signals(|| TcpGather::host(listen().0, 2, LIMIT));
    assert_fails(hosted, libc::ETIMEDOUT, "rank 1 has not joined");

    let team = Team::new(
        &crate::support::open("watch=none"),
        0,
        1,
        &TeamOptions::default(),
    )
    .unwrap();
    team.publish(&[], &mut crate::steps::alone).unwrap();
    assert_eq!(
        under_signals(|| team.receive(&mut [0], LIMIT)).unwrap(),
        None
    );
}

#[test]
fn a_trickle_of_bytes_does_not_put_off_a_time_out() {
    let (listener, address) = listen();
    let mut gather = TcpGather::join(address, 1, 2, Duration::from_millis(300)).unwrap();
    let (mut root, _) = listener.accept().unwrap();
    thread::scope(|scope| {
        // It ends when the other rank hangs up.
        scope.spawn(move || {
            while root.write_all(&[0]).is_ok() {
                thread::sleep(Duration::from_millis(20));
            }
        });
        let outcome = gather.all_gather(&[0; 500], &mut [0; 1000]);
        drop(gather);
        assert_fails(outcome, libc::ETIMEDOUT, "lost rank 0");
    });
}

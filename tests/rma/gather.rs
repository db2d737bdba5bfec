//! The all-gather over TCP, on the loopback interface.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{env, fs, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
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
    let (listener, address) = listen();
    let _twins = [1, 1].map(|rank| TcpGather::join(address, rank, 3, PATIENCE).unwrap());
    let host = TcpGather::host(listener, 3, PATIENCE);
    assert_fails(host, libc::EINVAL, "rank 1 of 3, which does not fit");

    let (listener, address) = listen();
    let mut misfit = TcpGather::join(address, 1, 4, PATIENCE).unwrap();
    let host = TcpGather::host(listener, 2, Duration::from_secs(1));
    assert_fails(host, libc::ETIMEDOUT, "rank 1 of 4, which does not fit");
    assert!(misfit.barrier().is_err());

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

fn hello(rank: u64, size: u64) -> Vec<u8> {
    [*b"pinfold1", rank.to_le_bytes(), size.to_le_bytes()].concat()
}

fn call_and_say(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

#[test]
fn the_bytes_are_those_of_the_release() {
    let part = [&2u64.to_le_bytes()[..], b"cd"].concat();
    let (listener, address) = listen();
    let mut released = call_and_say(address, &[hello(1, 2), part.clone()].concat());
    let mut all = [0; 4];
    let mut root = TcpGather::host(listener, 2, PATIENCE).unwrap();
    root.all_gather(b"ab", &mut all).unwrap();
    drop(root);
    let mut sent = Vec::new();
    released.read_to_end(&mut sent).unwrap();
    assert_eq!((&all, &sent[..]), (b"abcd", &b"abcd"[..]));

    let (listener, address) = listen();
    let mut guest = TcpGather::join(address, 1, 2, PATIENCE).unwrap();
    let (mut released, _) = listener.accept().unwrap();
    released.write_all(b"ABCD").unwrap();
    guest.all_gather(b"cd", &mut all).unwrap();
    drop(guest);
    let mut sent = Vec::new();
    released.read_to_end(&mut sent).unwrap();
    assert_eq!((&all, sent), (b"ABCD", [hello(1, 2), part].concat()));
}

#[test]
fn a_rank_that_has_hung_up_does_not_keep_its_place() {
    let (listener, address) = listen();
    drop(call_and_say(address, &hello(1, 3)));
    let first = TcpGather::join(address, 1, 3, PATIENCE).unwrap();
    drop(call_and_say(address, &hello(1, 3)));
    let second = TcpGather::join(address, 2, 3, PATIENCE).unwrap();
    let root = TcpGather::host(listener, 3, PATIENCE).unwrap();
    thread::scope(|scope| {
        for mut gather in [root, first, second] {
            scope.spawn(move || gather.barrier().unwrap());
        }
    });
}

/// The calling test, for a process of its own, after the words of `launcher`.
pub fn this_test(launcher: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(launcher).arg(env::current_exe().unwrap());
    let name = thread::current().name().unwrap().to_owned();
    command.args([&name, "--exact", "--include-ignored", "--nocapture"]);
    command
}

#[test]
fn thousands_of_strays_do_not_keep_the_ranks_out() {
    const SIZE: u32 = 5;
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    if let Ok(spare) = env::var("SPARE_FILES") {
        // SAFETY: the parent made the listener this process's standard input.
        let listener = unsafe { std::os::fd::FromRawFd::from_raw_fd(0) };
        let open = fs::read_dir("/proc/self/fd").unwrap().count() as u64 - 1;
        let limit = open + spare.parse::<u64>().unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, limit, limit).unwrap();
        let mut root = TcpGather::host(listener, SIZE, PATIENCE).unwrap();
        return root.all_gather(&[0], &mut [0; SIZE as usize]).unwrap();
    }
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let rank_one = hello(1, SIZE.into());
    let sayings: [&[u8]; 8] = [
        b"",
        b"",
        b"pin",
        &rank_one[..23],
        b"GET / HTTP/1.1\r\nHost: rank0\r\n\r\n",
        &hello(1, 9),
        &hello(0, SIZE.into()),
        &hello(77, SIZE.into()),
    ];
    // With no file beyond those of the ranks, and with more than strangers may have.
    for spare in [SIZE - 1, 100] {
        let (listener, address) = listen();
        let mut root = (this_test(&[]).env("SPARE_FILES", spare.to_string()))
            .stdin(std::os::fd::OwnedFd::from(listener))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let (mut strays, mut ranks) = (Vec::new(), Vec::new());
        for rank in 1..SIZE {
            let wave = sayings.iter().cycle().take(750);
            strays.extend(wave.map(|bytes| call_and_say(address, bytes)));
            let files = fs::read_dir(format!("/proc/{}/fd", root.id())).unwrap();
            assert!(files.count() < 50);
            ranks.push(TcpGather::join(address, rank, SIZE, PATIENCE).unwrap());
        }
        thread::scope(|scope| {
            for (mut gather, rank) in ranks.into_iter().zip(1..) {
                scope.spawn(move || {
                    let mut all = [9; SIZE as usize];
                    gather.all_gather(&[rank], &mut all).unwrap();
                    assert_eq!(all, [0, 1, 2, 3, 4]);
                });
            }
        });
        assert!(root.wait().unwrap().success());
    }
}

#[test]
fn a_rank_that_is_slow_to_speak_is_not_taken_for_a_stray() {
    let (listener, address) = listen();
    let mut slow = call_and_say(address, &hello(1, 2)[..10]);
    let _strays: Vec<_> = (0..100).map(|_| call_and_say(address, b"")).collect();
    thread::scope(|scope| {
        let root = scope.spawn(|| TcpGather::host(listener, 2, PATIENCE));
        thread::sleep(Duration::from_millis(50));
        slow.write_all(&hello(1, 2)[10..]).unwrap();
        root.join().unwrap().unwrap();
    });
}

#[test]
fn a_silent_name_server_does_not_put_off_a_time_out() {
    const LIMIT: Duration = Duration::from_millis(200);
    const NAME: &str = "rank0.test:7471";
    if env::var_os("IN_NAMESPACES").is_some() {
        let _silent = UdpSocket::bind("127.0.0.1:53").unwrap();
        for outcome in [
            TcpGather::join(NAME, 0, 2, LIMIT),
            TcpGather::join(String::from(NAME), 1, 2, LIMIT),
            TcpGather::join(("rank0.test", 7471), 1, 2, LIMIT),
        ] {
            assert_fails(outcome, libc::ETIMEDOUT, "cannot look up rank0.test");
        }
        return drop(TcpGather::join(("localhost", 7471), 0, 1, PATIENCE).unwrap());
    }
    let settings = tempfile::NamedTempFile::new().unwrap();
    fs::write(&settings, "nameserver 127.0.0.1\n").unwrap();
    let script = format!(
        "ip link set lo up && mount --bind {} /etc/resolv.conf && exec \"$@\"",
        settings.path().display()
    );
    let inside = ["unshare", "-rnm", "sh", "-c", &script, "sh"];
    let probe = Command::new("env").args(inside).arg("true").status();
    if !probe.unwrap().success() {
        return eprintln!("skipped: this user cannot make namespaces");
    }
    let run = this_test(&inside)
        .env("IN_NAMESPACES", "1")
        .output()
        .unwrap();
    assert!(run.status.success(), "{run:?}");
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

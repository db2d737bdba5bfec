//! Two hosts, as network namespaces joined by two cables, and what happens between them over `tcp`.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use nix::sys::resource::{Resource, setrlimit};
use pinfold::rma::{Batch, RemoteSegment, Segment, TcpGather, Transfer};

use crate::assert_fails;
use crate::fabric::Node;
use crate::gather::PATIENCE;
use crate::process::{LEN, Process, obey_if_spawned, this_test};
use crate::ranks::{assert_holds, pattern};
use crate::support::{eventually, open};

/// Runs `body` in a network namespace that has only loopback.
fn isolated(body: impl FnOnce()) {
    obey_if_spawned();
    if env::var_os("RMA_ISOLATED").is_some() {
        shell("ip link set lo up");
        return body();
    }
    let mut again = this_test(&["unshare", "--user", "--map-root-user", "--net"]);
    let output = again.env("RMA_ISOLATED", "1").output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// The other host. Cable N joins `nearN`, at 10.9.N.1, and `farN`, at 10.9.N.2.
struct Host(Process);

impl Host {
    fn new() -> Self {
        let holder = Process::spawn(&["unshare", "--net"]);
        let pid = holder.pid();
        shell(&format!(
            "far='nsenter -t {pid} -n'
            $far ip link set lo up
            for n in 0 1; do
                ip link add near$n type veth peer name far$n netns {pid}
                ip address add 10.9.$n.1/24 dev near$n
                $far ip address add 10.9.$n.2/24 dev far$n
                ip link set near$n up
                $far ip link set far$n up
            done"
        ));
        let is_up = |prefix: &str| {
            shell(&format!("{prefix} ip link"))
                .matches("state UP")
                .count()
                == 2
        };
        eventually("the cables", || {
            is_up("") && is_up(&format!("nsenter -t {pid} -n"))
        });
        Self(holder)
    }

    fn spawn(&self) -> Process {
        Process::spawn(&["nsenter", "-t", &self.0.pid().to_string(), "-n"])
    }
}

/// What this host sends on a cable is lost from now on, and nothing says so.
fn cut(cable: u8) {
    shell(&format!(
        "ip neighbour replace 10.9.{cable}.2 lladdr 02:00:00:00:00:01 dev near{cable}"
    ));
}

fn mend(cable: u8) {
    shell(&format!(
        "ip neighbour delete 10.9.{cable}.2 dev near{cable}"
    ));
}

/// Stops the target, and starts a put that cannot end while it is.
fn stall_put(
    near: &Node,
    target: &Process,
    remote: &RemoteSegment,
    seed: usize,
) -> (Transfer, Segment) {
    let source = near.kind.allocate(LEN).unwrap();
    near.endpoint.put(remote, 0, &source).unwrap();
    source.write(0, &pattern(seed, LEN)).unwrap();
    target.stop();
    let mut transfer = near.endpoint.start_put(remote, 0, &source).unwrap();
    assert!(!transfer.wait_timeout(Duration::from_millis(20)).unwrap());
    (transfer, source)
}

#[test]
fn a_target_that_is_killed_and_restarts_at_its_address_is_a_new_peer() {
    isolated(|| {
        let (host, near) = (Host::new(), Node::new("listen=near0"));
        let mut target = host.spawn();
        let old_bytes = target.offer("listen=far0:7000");
        let old = near.meet(&old_bytes);
        let (transfer, _source) = stall_put(&near, &target, &old, 1);
        drop(target);
        assert_fails(transfer.wait(), libc::ESTALE, "ended or restarted");

        let mut target = host.spawn();
        let new = near.meet(&target.offer("listen=far0:7000"));
        near.endpoint.put(&new, 0, &pattern(2, LEN)).unwrap();
        let again = near.meet(&old_bytes);
        assert_fails(
            near.endpoint.put(&again, 0, &pattern(3, LEN)),
            libc::ESTALE,
            "ended or restarted",
        );
        assert!(again.rank() != new.rank() && target.holds(2));
    });
}

#[test]
fn a_short_partition_costs_nothing_and_a_long_one_only_its_own_transfers() {
    isolated(|| {
        let (host, near, neighbour) = (
            Host::new(),
            Node::new("listen=near0 peer_timeout=3s"),
            Node::new("listen=lo"),
        );
        let (mut target, (segment, bytes)) = (host.spawn(), neighbour.offer(LEN));
        let (remote, to_neighbour) = (near.meet(&target.offer("listen=far0")), near.meet(&bytes));

        let (mut transfer, _source) = stall_put(&near, &target, &remote, 1);
        cut(0);
        target.resume();
        assert!(!transfer.wait_timeout(Duration::from_millis(100)).unwrap());
        mend(0);
        transfer.wait().unwrap();
        assert!(target.holds(1));

        let (transfer, source) = stall_put(&near, &target, &remote, 2);
        cut(0);
        target.resume();
        near.endpoint.put(&to_neighbour, 0, &source).unwrap();
        assert_holds(&segment, 0, &pattern(2, LEN));
        assert_fails(transfer.wait(), libc::ETIMEDOUT, "rank 1");
        assert_fails(
            near.endpoint.put(&remote, 0, b"x"),
            libc::ETIMEDOUT,
            "rank 1",
        );

        // The old socket still has bytes to deliver, which must not land on the new ones.
        mend(0);
        eventually("a new connection", || {
            near.endpoint.put(&remote, 0, &pattern(3, LEN)).is_ok()
        });
        eventually("the old socket's end", || {
            shell("ss -Htn state fin-wait-1").is_empty()
        });
        assert!(target.holds(3));
    });
}

#[test]
fn a_lost_cable_or_interface_leaves_the_other_working_for_old_and_new_teams() {
    isolated(|| {
        let (host, near) = (Host::new(), Node::new("listen=near0,near1 peer_timeout=2s"));
        let mut target = host.spawn();
        let bytes = target.offer("listen=far0,far1");
        let remote = near.meet(&bytes);
        let (transfer, _source) = stall_put(&near, &target, &remote, 1);
        cut(1);
        target.resume();
        transfer.wait().unwrap();
        assert!(target.holds(1));

        shell("ip link delete near1");
        near.endpoint.put(&remote, 0, &pattern(2, LEN)).unwrap();
        assert!(target.holds(2));
        let newer = Node::on(near.domain.clone(), None);
        newer
            .endpoint
            .put(&newer.meet(&bytes), 0, &pattern(3, LEN))
            .unwrap();
        assert!(target.holds(3));
        let (segment, bytes) = newer.offer(LEN);
        near.endpoint
            .put(&near.meet(&bytes), 0, &pattern(4, LEN))
            .unwrap();
        assert_holds(&segment, 0, &pattern(4, LEN));
    });
}

fn open_files() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_program_that_a_team_starts_does_not_keep_its_port() {
    isolated(|| {
        let node = Node::new("listen=lo:7000");
        node.team.export(&[]).unwrap();
        let mut heir = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        drop(node);
        let successor = Node::new("listen=lo:7000").team.export(&[]);
        heir.wait().unwrap();
        successor.unwrap();
    });
}

#[test]
fn a_target_with_no_file_to_spare_serves_its_peers_and_later_takes_new_ones() {
    isolated(|| {
        let ([near, far], mut late) = (["listen=lo"; 2].map(Node::new), Process::spawn(&[]));
        let ((segment, bytes), own) = (far.offer(LEN), near.team.export(&[]).unwrap());
        let remote = near.meet(&bytes);
        near.endpoint.put(&remote, 0, b"first").unwrap();
        late.offer("listen=lo");
        setrlimit(Resource::RLIMIT_NOFILE, 256, 256).unwrap();
        let hoard = Vec::from_iter(std::iter::from_fn(|| File::open("/").ok()));
        let mut batch = Batch::new();
        batch.notify(far.team.add_peer(&own).unwrap(), b"").unwrap();
        assert_fails(
            far.endpoint.run(batch),
            libc::EMFILE,
            "libfabric cannot open",
        );
        late.flood(&bytes);
        thread::sleep(Duration::from_millis(200));
        near.endpoint.put(&remote, 0, b"again").unwrap();
        assert_holds(&segment, 0, b"again");
        drop(hoard);
        eventually("the late peer's bytes", || {
            let mut byte = [0];
            segment.read(0, &mut byte).is_ok() && byte == [1]
        });
    });
}

fn listeners() -> Vec<SocketAddr> {
    let table = shell("ss -Hltn");
    let address = |row: &str| row.split_whitespace().nth(3).unwrap().parse().unwrap();
    table.lines().map(address).collect()
}

#[test]
fn a_team_listens_only_where_it_is_told_and_only_once_it_has_exported() {
    isolated(|| {
        let host = Host::new();
        let listens_on = |settings: &str| {
            let node = Node::on(open(&format!("fabric=TCP {settings}")), None);
            assert_eq!(listeners(), []);
            node.team.export(&[]).unwrap();
            let mut found: Vec<_> = listeners()
                .iter()
                .map(|address| address.ip().to_string())
                .collect();
            found.sort();
            found
        };
        assert_eq!(listens_on(""), ["127.0.0.1"]);
        assert_eq!(listens_on("listen=localhost"), ["127.0.0.1"]);
        assert_eq!(listens_on("listen=NEAR1"), ["10.9.1.1"]);
        assert_eq!(
            listens_on("listen=10.9.0.1:7000,[::1]"),
            ["10.9.0.1", "::1"]
        );
        for wrong in ["0.0.0.0", "eth7"] {
            let added =
                open(&format!("fabric=tcp listen={wrong}")).add_all_devices(&Default::default());
            assert_fails(added, libc::ENODEV, "near0 (10.9.0.1)");
        }
        for wrong in ["tpc", "ofi_rxm", "^shm"] {
            let added = open(&format!("fabric={wrong}")).add_all_devices(&Default::default());
            assert_fails(added, libc::ENODEV, "\"tcp\"");
        }

        let (mut elsewhere, near) = (host.spawn(), Node::new("listen=near0"));
        let remote = near.meet(&elsewhere.offer("listen=lo"));
        assert_fails(
            near.endpoint.put(&remote, 0, b"x"),
            libc::ENETUNREACH,
            "PINFOLD_LISTEN",
        );

        let listener = TcpListener::bind("10.9.1.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let other = thread::spawn(move || TcpGather::join(address, 1, 2, PATIENCE).unwrap());
        let _gathers = (
            TcpGather::host(listener, 2, PATIENCE).unwrap(),
            other.join().unwrap(),
        );
        assert_eq!(listens_on(""), ["10.9.1.1"]);
    });
}

#[test]
fn strays_at_a_teams_port_get_nothing_and_hold_up_nobody() {
    isolated(|| {
        let [near, far] = ["listen=lo"; 2].map(Node::new);
        let (segment, bytes) = far.offer(1000);
        let (port, files) = (listeners()[0], open_files());
        let strays = Vec::from_iter((0..200).map(|number| {
            let mut stray = TcpStream::connect(port).unwrap();
            stray.write_all(&pattern(number, number % 2 * 300)).unwrap();
            stray
        }));
        near.endpoint
            .put(&near.meet(&bytes), 0, &pattern(1, 1000))
            .unwrap();
        assert_holds(&segment, 0, &pattern(1, 1000));
        assert_eq!(far.team.stats().connections, 1);
        for mut talker in strays.iter().skip(1).step_by(2) {
            talker.set_read_timeout(Some(PATIENCE)).unwrap();
            let hung_up = talker.read(&mut [0]).or_else(|error| match error.kind() {
                std::io::ErrorKind::ConnectionReset => Ok(0),
                _ => Err(error),
            });
            assert_eq!(hung_up.unwrap(), 0);
        }
        // The strays' own ends, and the sockets and queues of the link's two.
        eventually("the silent ones take no file", || {
            open_files() <= files + strays.len() + 10
        });
    });
}

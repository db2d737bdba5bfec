//! Peers that come and go with no collective call.

use std::time::Duration;

use pinfold::NicOptions;
use pinfold::rma::{Batch, Team, TeamOptions};

use crate::assert_fails;
use crate::fabric::{self, Node};
use crate::gather::{PATIENCE, on_threads};
use crate::ranks::{assert_holds, pattern};
use crate::support::eventually;

#[test]
fn a_peer_is_added_updated_and_removed() {
    const LEN: usize = 300_000;
    let [near, far] = [""; 2].map(Node::new);
    let (first, early) = far.offer(LEN);
    let to_first = near.meet(&early);
    assert_eq!((to_first.rank(), near.team.stats().connections), (1, 0));
    near.endpoint.put(&to_first, 0, &pattern(1, LEN)).unwrap();
    assert_holds(&first, 0, &pattern(1, LEN));

    let (second, endpoint) = (
        far.kind.allocate(LEN).unwrap(),
        far.team.endpoint(&[]).unwrap(),
    );
    second.write(0, &pattern(2, LEN)).unwrap();
    let late = far.team.export(&[endpoint.bind(&second).unwrap()]).unwrap();
    assert_fails(near.team.remote(1, 1), libc::ENXIO, "no endpoint 1");
    // Updates may come in any order.
    assert_eq!(
        [&late, &early].map(|bytes| near.team.add_peer(bytes).unwrap()),
        [1, 1]
    );
    let (to_second, mut back) = (near.team.remote(1, 1).unwrap(), vec![0; LEN]);

    // A segment's end is no harm to the connection.
    drop(first);
    assert_fails(
        near.endpoint.put(&to_first, 0, b"x"),
        libc::ESTALE,
        "was destroyed",
    );
    near.endpoint.get(&to_second, 0, &mut back).unwrap();
    assert!(back == pattern(2, LEN));

    near.team.remove_peer(1).unwrap();
    assert_eq!(near.team.stats().connections, 0);
    assert_fails(
        near.endpoint.put(&to_second, 0, b"x"),
        libc::ESTALE,
        "was removed",
    );
    assert_fails(near.team.remote(1, 1), libc::ESTALE, "was removed");
    assert_fails(near.team.remove_peer(1), libc::ESTALE, "was removed");
    assert_fails(near.team.remove_peer(0), libc::EINVAL, "this process");
    assert_fails(near.team.remove_peer(2), libc::EINVAL, "no rank 2");

    assert_eq!(near.team.add_peer(&late).unwrap(), 2);
    near.endpoint
        .put(&near.team.remote(2, 1).unwrap(), 0, b"again")
        .unwrap();
    assert_holds(&second, 0, b"again");
    assert_fails(
        near.endpoint.put(&near.team.remote(2, 0).unwrap(), 0, b"x"),
        libc::ESTALE,
        "was destroyed",
    );
    assert_eq!(far.team.add_peer(&late).unwrap(), 0);
}

#[test]
fn hanging_up_in_the_middle_of_gets_leaves_the_team_whole() {
    const LEN: usize = 4 << 20;
    let [near, far] = [""; 2].map(Node::new);
    let ((segment, bytes), sink) = (far.offer(LEN), near.kind.allocate(LEN).unwrap());
    segment.write(0, &pattern(0, LEN)).unwrap();
    for _ in 0..10 {
        let (remote, mut batch) = (near.meet(&bytes), Batch::new());
        near.endpoint.get(&remote, 0, &sink).unwrap();
        assert_holds(&sink, 0, &pattern(0, LEN));
        sink.memset(.., 0).unwrap();
        (0..1000).for_each(|_| batch.get(&remote, 0, &sink).unwrap());
        let mut transfer = near.endpoint.start(batch).unwrap();
        assert!(!transfer.wait_timeout(Duration::from_millis(2)).unwrap());
        near.team.remove_peer(remote.rank()).unwrap();
        assert_fails(transfer.wait(), libc::ESTALE, "was removed");
    }
}

#[test]
fn an_export_tells_only_of_the_segments_that_there_are() {
    let [near, far] = [""; 2].map(Node::new);
    let (_kept, first) = far.offer(1);
    for index in 1..100 {
        let (segment, endpoint) = (
            far.kind.allocate(1).unwrap(),
            far.team.endpoint(&[]).unwrap(),
        );
        let bytes = far
            .team
            .export(&[endpoint.bind(&segment).unwrap()])
            .unwrap();
        let remote = near
            .team
            .remote(near.team.add_peer(&bytes).unwrap(), index)
            .unwrap();
        assert_eq!(
            (bytes.len(), remote.addr()),
            (first.len() + 40, segment.addr() as u64)
        );
    }
    assert_fails(near.team.remote(1, 98), libc::ESTALE, "was destroyed");
    assert_fails(near.team.remote(1, 100), libc::ENXIO, "no endpoint 100");
    assert_eq!(near.team.remote(1, 0).unwrap().size(), 1);
}

#[test]
fn a_later_team_of_the_same_name_replaces_the_earlier() {
    let named = || Node::on(fabric::open("", &NicOptions::default()), Some("decode-3"));
    let (near, old, new) = (Node::new(""), named(), named());
    let [(old_segment, old_bytes), (new_segment, new_bytes)] =
        [&old, &new].map(|node| node.offer(3));
    let to_old = near.meet(&old_bytes);
    near.endpoint.put(&to_old, 0, b"old").unwrap();
    let (mut farewell, to_near) = (
        Batch::new(),
        old.team.add_peer(&near.team.export(&[]).unwrap()),
    );
    farewell.notify(to_near.unwrap(), b"").unwrap();
    old.endpoint.run(farewell).unwrap();
    let to_new = near.meet(&new_bytes);
    assert_eq!(
        near.team.receive_notice(PATIENCE).unwrap().unwrap().rank,
        to_old.rank()
    );
    assert_ne!(to_old.rank(), to_new.rank());
    assert_fails(
        near.endpoint.put(&to_old, 0, b"bad"),
        libc::ESTALE,
        "replaced",
    );
    assert_fails(
        near.team.add_peer(&old_bytes),
        libc::ESTALE,
        "earlier start of \"decode-3\"",
    );
    near.endpoint.put(&to_new, 0, b"new").unwrap();
    assert_holds(&old_segment, 0, b"old");
    assert_holds(&new_segment, 0, b"new");
}

/// More links than a team keeps memory for, and than its first completion queue holds.
#[test]
fn connections_follow_the_peers_in_use() {
    const PEERS: usize = 12;
    let hub = Node::new("");
    let (segment, bytes) = hub.offer(1000);
    let domain = fabric::open("", &NicOptions::default());
    let spokes = [(); PEERS].map(|()| Node::on(domain.clone(), None));
    let remotes = spokes.each_ref().map(|spoke| spoke.meet(&bytes));
    assert_eq!(hub.team.stats().connections, 0);
    for (at, (spoke, remote)) in spokes.iter().zip(&remotes).enumerate() {
        for nic in spoke.endpoint.nics() {
            let (source, mut batch) = (pattern(at, 1000), Batch::new().nics(&[nic]));
            segment.memset(.., 0).unwrap();
            batch.put(remote, 0, &source).unwrap();
            spoke.endpoint.run(batch).unwrap();
            assert_holds(&segment, 0, &source);
        }
    }
    assert_eq!(
        hub.team.stats().connections,
        (PEERS * hub.endpoint.nics().count()) as u64
    );
    for spoke in &spokes {
        spoke.team.remove_peer(1).unwrap();
    }
    eventually("the hub lets go", || hub.team.stats().connections == 0);
}

#[test]
fn the_survivors_of_a_job_go_on_with_exports_and_publish_with_a_successor() {
    let join = |rank| {
        let domain = fabric::open("", &NicOptions::default());
        let team = Team::new(&domain, rank, 3, &TeamOptions::default()).unwrap();
        Node::of(domain, team)
    };
    let attach_all = |nodes: &[Node; 3]| {
        let segments = std::sync::Mutex::new([None, None, None]);
        on_threads(3, |rank, mut gather| {
            let node = &nodes[rank as usize];
            let made = node
                .team
                .endpoint(&[])
                .unwrap()
                .attach(&node.kind, 8, &mut gather);
            segments.lock().unwrap()[rank as usize] = Some(made.unwrap());
        });
        segments.into_inner().unwrap().map(Option::unwrap)
    };
    let mut nodes = [0, 1, 2].map(join);
    let first = attach_all(&nodes);
    let to_dead = nodes[0].team.remote(2, 1).unwrap();
    nodes[2].team.close();

    let (segment, bytes) = nodes[1].offer(8);
    let remote = nodes[0].meet(&bytes);
    nodes[0]
        .endpoint
        .put_and_notify(&remote, 0, b"survived", b"")
        .unwrap();
    assert_eq!(
        (
            remote.rank(),
            nodes[1]
                .team
                .receive_notice(PATIENCE)
                .unwrap()
                .unwrap()
                .rank
        ),
        (1, 0)
    );
    assert_holds(&segment, 0, b"survived");

    // The successor has heard nothing yet, so it is told everything.
    nodes[2] = join(2);
    let second = attach_all(&nodes);
    assert_fails(
        nodes[0].endpoint.put(&to_dead, 0, b"x"),
        libc::ESTALE,
        "replaced",
    );
    for (from, to, endpoint, segment) in [
        (2, 0, 1, &first[0]),
        (2, 1, 2, &second[1]),
        (0, 2, 1, &second[2]),
    ] {
        let remote = nodes[from].team.remote(to, endpoint).unwrap();
        nodes[from].endpoint.put(&remote, 0, b"restored").unwrap();
        assert_holds(segment, 0, b"restored");
    }
}

#[test]
fn a_closed_team_refuses_all_and_lets_its_domain_close() {
    let [near, far] = [""; 2].map(Node::new);
    let (segment, bytes) = far.offer(8);
    let remote = near.meet(&bytes);
    near.endpoint.put(&remote, 0, b"x").unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| near.team.receive_notice(Duration::MAX));
        near.team.close();
        assert_fails(waiter.join().unwrap(), libc::ECANCELED, "closed");
    });
    assert_fails(
        near.endpoint.put(&remote, 0, b"x"),
        libc::ECANCELED,
        "closed",
    );
    assert_fails(near.team.export(&[]), libc::ECANCELED, "closed");
    assert_fails(near.team.add_peer(&bytes), libc::ECANCELED, "closed");
    far.team.close();
    segment.destroy().unwrap();
    for Node {
        endpoint,
        team,
        kind,
        domain,
    } in [near, far]
    {
        drop((endpoint, team, kind));
        domain.close().unwrap();
    }
}

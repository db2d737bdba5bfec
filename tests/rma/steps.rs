//! Steps that are forgotten or out of order. A rank reaches its own segments with no NIC.

use pinfold::hmem::{Driver, Kind};
use pinfold::rma::{Batch, Endpoint, MemoryKind, Sink, Team, TeamOptions};
use pinfold::space::{Space, Spaces};
use pinfold::{Domain, Nic};

use crate::assert_fails;
use crate::gather::on_threads;
use crate::support::{Books, Pages, open, page};

pub fn alone(mine: &[u8], all: &mut [u8]) -> pinfold::Result<()> {
    all.copy_from_slice(mine);
    Ok(())
}

fn join(domain: &Domain, rank: u32, size: u32) -> (Team, Endpoint, MemoryKind) {
    let mut options = TeamOptions::default();
    options.max_transfers = 2;
    let team = Team::new(domain, rank, size, &options).unwrap();
    let endpoint = team.endpoint(&[]).unwrap();
    (
        team,
        endpoint,
        MemoryKind::new(domain, Space::Host).unwrap(),
    )
}

#[test]
fn peers_are_told_which_step_is_missing() {
    on_threads(3, |rank, mut gather| {
        let (team, endpoint, kind) = join(&open("watch=none fabric=tcp"), rank, 3);
        assert_fails(
            team.remote((rank + 1) % 3, 0),
            libc::ENOTCONN,
            "not published yet",
        );
        assert_fails(team.send(0, b"early"), libc::ENOTCONN, "not published yet");
        // Rank 0 forgets to bind, and rank 1 to publish.
        let segment = kind.allocate(100 + rank as usize).unwrap();
        let bound: Vec<_> = (rank > 0)
            .then(|| endpoint.bind(&segment).unwrap())
            .into_iter()
            .collect();
        team.publish(if rank == 2 { &bound } else { &[] }, &mut gather)
            .unwrap();
        assert_fails(
            team.remote(0, 0),
            libc::ENXIO,
            "rank 0 has no segment bound",
        );
        assert_fails(team.remote(1, 0), libc::ENXIO, "bound but not published");
        assert_fails(team.remote(2, 1), libc::ENXIO, "rank 2 has no endpoint 1");
        assert_fails(team.remote(3, 0), libc::EINVAL, "no rank 3");
        let last = team.remote(2, 0).unwrap();
        assert_eq!(last.size(), 102);
        // What was published stays so, until it is destroyed.
        team.publish(if rank == 1 { &bound } else { &[] }, &mut gather)
            .unwrap();
        assert_eq!(
            [1, 2].map(|rank| team.remote(rank, 0).unwrap().size()),
            [101, 102]
        );
        segment.destroy().unwrap();
        team.publish(&[], &mut gather).unwrap();
        assert_fails(team.remote(2, 0), libc::ESTALE, "was destroyed");
        let _next = endpoint.attach(&kind, 500, &mut gather).unwrap();
        assert_fails(endpoint.put(&last, 0, b"x"), libc::ESTALE, "was destroyed");
    });
}

#[test]
fn a_collective_that_fails_on_one_rank_fails_on_all() {
    on_threads(3, |rank, mut gather| {
        let (team, endpoint, kind) = join(&open("watch=none fabric=tcp"), rank, 3);
        let attached = endpoint.attach(&kind, if rank == 1 { 0 } else { 10 }, &mut gather);
        let errno = if rank == 1 {
            libc::EINVAL
        } else {
            libc::ECANCELED
        };
        assert_fails(attached, errno, "a segment cannot be empty");
        let _segment = endpoint.attach(&kind, 10, &mut gather).unwrap();
        assert_eq!(team.remote(1, 0).unwrap().size(), 10);

        let (confused, ..) = join(&open("watch=none fabric=tcp"), 2 - rank, 3);
        assert_fails(
            confused.publish(&[], &mut gather),
            libc::EINVAL,
            "put rank 2 in place 0",
        );
    });
}

#[test]
fn bounds_queues_and_busy_memory_are_checked() {
    let domain = open("watch=none");
    let (team, endpoint, kind) = join(&domain, 0, 1);
    let segment = endpoint.attach(&kind, 10, &mut alone).unwrap();
    let own = team.remote(0, 0).unwrap();
    endpoint.put(&own, 0, b"0123456789").unwrap();
    endpoint.put(&own, 10, b"").unwrap();
    assert_fails(
        endpoint.put(&own, 8, b"abc"),
        libc::ERANGE,
        "it has 10 bytes",
    );
    assert_fails(
        endpoint.get(&own, u64::MAX, &mut [0; 2]),
        libc::ERANGE,
        "out of the bounds",
    );
    assert_fails(
        endpoint.bind(&kind.allocate(1).unwrap()),
        libc::EEXIST,
        "already",
    );

    let slot = Spaces::new(&domain)
        .allocate(Space::Host, 10, Default::default())
        .unwrap();
    let first = endpoint.start_put(&own, 0, b"ab").unwrap();
    let _second = endpoint.start_put(&own, 2, b"cd").unwrap();
    assert_fails(
        endpoint.start_put(&own, 4, b"ef"),
        libc::EAGAIN,
        "queue is full",
    );
    first.wait().unwrap();
    assert!(endpoint.start_get(&own, 0, &slot).unwrap().test().unwrap());
    let mut seen = [0; 10];
    slot.read(0, &mut seen).unwrap();
    assert_eq!(&seen, b"abcd456789");

    let mut batch = Batch::new();
    batch
        .get(&own, 0, Sink::from(&segment).slice(5..).unwrap())
        .unwrap();
    batch.put(&own, 0, &slot).unwrap();
    let (slot, segment) = (slot.free().unwrap_err(), segment.destroy().unwrap_err());
    assert_eq!(
        [slot.error.errno(), segment.error.errno()],
        [libc::EBUSY; 2]
    );
    endpoint.run(batch).unwrap();
    slot.value.free().unwrap();
    segment.value.destroy().unwrap();
    assert_fails(endpoint.put(&own, 0, b"x"), libc::ESTALE, "was destroyed");
    assert_fails(domain.close(), libc::EBUSY, "in use");
}

#[test]
fn things_of_another_team_or_domain_are_refused() {
    let domain = open("watch=none");
    let ((team, endpoint, kind), (other, stranger, _)) =
        (join(&domain, 0, 1), join(&open("watch=none"), 0, 1));
    let segment = endpoint.attach(&kind, 10, &mut alone).unwrap();
    assert_fails(stranger.bind(&segment), libc::EINVAL, "another domain");
    assert_fails(
        other.publish(&[endpoint.bind(&segment).unwrap()], &mut alone),
        libc::EINVAL,
        "another team",
    );
    assert_fails(
        stranger.put(&team.remote(0, 0).unwrap(), 0, b"x"),
        libc::EINVAL,
        "another team",
    );
    assert_fails(
        team.endpoint(&[Nic::new(64)]),
        libc::EINVAL,
        "NIC 64 is not in this team",
    );
    assert_fails(
        Team::new(&domain, 0, 2, &TeamOptions::default()),
        libc::ENODEV,
        "PINFOLD_FABRIC=tcp",
    );
    assert_fails(team.export(&[]), libc::ENODEV, "PINFOLD_FABRIC=tcp");
    assert_fails(
        Team::new(&domain, 1, 1, &TeamOptions::default()),
        libc::EINVAL,
        "no rank 1 of 1",
    );
}

#[test]
fn a_segment_has_byte_bounds_and_its_keys_die_with_it() {
    let (domain, pages) = (open("watch=manual"), Pages::new(2));
    let (books, nic) = Books::default().add_to(&domain);
    let kind = MemoryKind::new(&domain, Space::Host).unwrap();
    // SAFETY: the memory outlives the segments, and nothing borrows it.
    let at = |addr: usize, len| unsafe { kind.at(addr as _, len) };
    let segment = at(pages.at(0) + 3, page()).unwrap();
    assert_eq!(
        books.lookup(segment.keys(nic).unwrap()).unwrap().0,
        pages.at(0) + 3..pages.at(1) + 3
    );
    drop((segment, kind.allocate(77).unwrap()));
    assert_eq!((books.made(), books.live()), (2, vec![]));

    assert_fails(at(pages.at(1), page() + 1), libc::EFAULT, "no access");
    let allocation = Driver::open(Kind::System)
        .unwrap()
        .allocate(0, 100)
        .unwrap();
    assert_fails(
        at(allocation.ptr().addr(), 101),
        libc::EFAULT,
        "run past their system allocation",
    );
}

#[test]
fn the_settings_are_read_as_typed() {
    let mut config = pinfold::Config::default();
    config.set("PINFOLD_BOUNCE_THRESHOLD", " 4 KiB").unwrap();
    config.set("peer-timeout", "1500MS").unwrap();
    assert_eq!(config.bounce_threshold, Some(4096));
    assert_eq!(config.peer_timeout.unwrap().as_millis(), 1500);
    assert_fails(
        config.set("peer_timeout", "5"),
        libc::EINVAL,
        "with its unit",
    );
}

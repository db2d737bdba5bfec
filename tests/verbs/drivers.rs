//! What the drivers of real NICs do, and Soft-RoCE does not.

use pinfold::rma::{MemoryKind, Source, Team, TeamOptions};
use pinfold::space::Space;
use pinfold::{Access, Config, Nic, NicOptions, PreregisterOptions};

use crate::double::{count, on_double};
use crate::ranks::{Rank, bytes_of, on_both, two_ranks, two_ranks_with};
use crate::rig::{Memory, PAGES, REMOTE, Rig, assert_refused, pattern};
use crate::support::{eventually, open};

const NIC: Nic = Nic::new(0);

/// Puts to the other rank, and finds the bytes there with no further call.
#[track_caller]
fn prove_put([near, far]: &[Rank; 2]) {
    let bytes = pattern(count("registrations"), far.segment.len());
    let target = near.team.remote(1, 0).unwrap();
    near.endpoint.put(&target, 0, &bytes).unwrap();
    assert!(bytes_of(&far.segment) == bytes);
}

#[test]
fn a_put_to_a_destroyed_segment_does_not_land_in_its_successor() {
    #[derive(Clone, Copy, Debug)]
    enum Successor {
        Segment,
        Lease,
        SegmentAfterAnUnmap,
    }
    on_double("a,mlx5=1", || {
        let (ranks, memory) = (two_ranks(1), Memory::new(PAGES));
        let [near, far] = &ranks;
        let kind = MemoryKind::new(&far.domain, Space::Host).unwrap();
        // SAFETY: the memory is only used through raw pointers, and outlives its segments.
        let segment = || unsafe { kind.at(memory.as_ptr(), PAGES) }.unwrap();
        for successor in [
            Successor::Segment,
            Successor::Lease,
            Successor::SegmentAfterAnUnmap,
        ]
        .repeat(3)
        {
            let (old, endpoint) = (segment(), far.team.endpoint(&[]).unwrap());
            let bound = [endpoint.bind(&old).unwrap()];
            on_both(|rank, mut gather| {
                ranks[rank]
                    .team
                    .publish(&bound[..rank], &mut gather)
                    .unwrap()
            });
            let target = near.team.remote(1, endpoint.index()).unwrap();
            near.endpoint.put(&target, 0, b"in time").unwrap();

            let (mut _segment, mut _lease) = (None, None);
            match successor {
                Successor::Segment => {
                    drop(old);
                    _segment = Some(segment());
                }
                Successor::Lease => {
                    drop(old);
                    _lease = Some(memory.acquire(&far.domain, NIC, REMOTE).unwrap());
                }
                Successor::SegmentAfterAnUnmap => {
                    let live = count("live_mrs");
                    memory.remap();
                    eventually("its keys end", || count("live_mrs") < live);
                    _segment = Some(segment());
                }
            }
            let bytes = memory.fill(1);
            let late = near.endpoint.put(&target, 0, b"too late");
            assert!(memory.bytes() == bytes && late.is_err(), "{successor:?}");
            assert_refused(late, libc::ESTALE, "destroyed or unmapped");
            _lease = None;
            far.domain.flush().unwrap();
        }
        assert!(count("reused_keys") > 0);

        // A key that no peer has asked for costs what any exact one does: a registration that takes
        // it, one that shows the next to be free, and the real one.
        let elsewhere = Memory::new(PAGES);
        // SAFETY: as above.
        let segment = || unsafe { kind.at(elsewhere.as_ptr(), PAGES) }.unwrap();
        let (old, endpoint) = (segment(), far.team.endpoint(&[]).unwrap());
        let bound = [endpoint.bind(&old).unwrap()];
        on_both(|rank, mut gather| {
            ranks[rank]
                .team
                .publish(&bound[..rank], &mut gather)
                .unwrap()
        });
        drop(old);
        let before = count("registrations");
        drop(segment());
        assert_eq!(count("registrations"), before + 3);
    });
}

#[test]
fn a_put_is_visible_though_it_is_acknowledged_early() {
    on_double("a,mlx5=1", || {
        prove_put(&two_ranks(100));
        prove_put(&two_ranks_with("relaxed_ordering=off", PAGES));
    });
}

#[test]
fn only_a_teams_own_keys_are_relaxed_unless_the_setting_says_more() {
    on_double("a", || {
        for (setting, of_team, of_lease) in [("auto", 7, 0), ("on", 7, 1), ("off", 0, 0)] {
            let before = count("relaxed_mrs");
            // Each rank has a mailbox, bounce buffers and a segment, and the put leases its source.
            let ranks = two_ranks_with(&format!("relaxed_ordering={setting}"), PAGES);
            prove_put(&ranks);
            assert_eq!(count("relaxed_mrs") - before, of_team, "{setting}");
            assert_eq!(ranks[0].segment.access(), REMOTE | Access::LOCAL_WRITE);
            drop(
                Memory::new(PAGES)
                    .acquire(&ranks[0].domain, NIC, REMOTE)
                    .unwrap(),
            );
            assert_eq!(
                count("relaxed_mrs") - before,
                of_team + of_lease,
                "{setting}"
            );
        }
    });
}

#[test]
fn a_put_uses_the_strict_keys_that_its_source_has() {
    on_double("a", || {
        let ([near, far], memory) = (two_ranks(PAGES), Memory::new(PAGES));
        let (bytes, options) = (memory.fill(1), PreregisterOptions::default());
        // SAFETY: the memory is only used through raw pointers, and outlives both.
        let (_region, source) = unsafe {
            (
                near.domain
                    .preregister(memory.as_ptr(), PAGES, Access::LOCAL_READ, &options)
                    .unwrap(),
                Source::from_raw(memory.as_ptr(), PAGES).unwrap(),
            )
        };
        let before = count("registrations");
        near.endpoint
            .put(&near.team.remote(1, 0).unwrap(), 0, source)
            .unwrap();
        assert!(bytes_of(&far.segment) == bytes && count("registrations") == before);
    });
}

#[test]
fn a_nic_that_has_only_relaxed_keys_gets_them() {
    on_double("a,relaxed_only=1,dmabuf=1,windows=1", || {
        let (mut rig, memory) = (Rig::manual(), Memory::new(PAGES));
        let info = rig.domain.nic_info(NIC).unwrap();
        assert!(info.dmabuf && info.relaxed_ordering && rig.domain.has_windows(NIC).unwrap());
        let lease = memory.acquire(&rig.domain, NIC, REMOTE).unwrap();
        rig.prove(0, &memory, lease.keys().rkey);

        let strict = open("relaxed_ordering=off");
        strict.add_device("a", &NicOptions::default()).unwrap();
        assert_refused(
            memory.acquire(&strict, NIC, REMOTE),
            libc::EOPNOTSUPP,
            "relaxed ordering",
        );
        assert!(strict.nic_info(NIC).unwrap().dmabuf);
        drop(
            memory
                .acquire(&strict, NIC, REMOTE | Access::RELAXED_ORDERING)
                .unwrap(),
        );
    });
}

#[test]
fn a_full_key_table_is_not_taken_for_a_failed_device() {
    on_double(
        "full,bnxt_re=1,max_mr=8 removed,bnxt_re=1,fail=5,gone=1",
        || {
            let domain = open("watch=manual max_regions=unlimited");
            let nics = domain
                .add_devices(&["full", "removed"], &NicOptions::default())
                .unwrap();
            let buffers = [(); 20].map(|()| Memory::new(1));
            for memory in &buffers {
                drop(memory.acquire(&domain, nics[0], REMOTE).unwrap());
            }
            let regions = domain.stats().regions;
            assert_refused(
                Memory::new(1).acquire(&domain, nics[1], REMOTE),
                libc::EIO,
                "use another NIC",
            );
            assert_eq!(domain.stats().regions, regions);
            let held: Result<Vec<_>, _> = buffers
                .iter()
                .map(|memory| memory.acquire(&domain, nics[0], REMOTE))
                .collect();
            assert_refused(held, libc::ENOSPC, "the limit is the NIC's own");
        },
    );
}

#[test]
fn the_cache_leaves_most_of_a_small_key_table_to_others() {
    on_double("a,bnxt_re=1,max_mr=400", || {
        let (domain, buffers) = (open("watch=manual"), [(); 130].map(|()| Memory::new(1)));
        domain.add_device("a", &NicOptions::default()).unwrap();
        for memory in &buffers {
            drop(memory.acquire(&domain, NIC, REMOTE).unwrap());
        }
        assert_eq!(count("live_mrs"), 100);
    });
}

#[test]
fn roce_takes_the_class_that_its_port_was_given() {
    on_double("a", || {
        let sysfs = tempfile::tempdir().unwrap();
        let folder = sysfs.path().join("class/infiniband/a/tc/1");
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("traffic_class"), "Global tclass=162\n").unwrap();
        // SAFETY: no other thread is at work in this process yet.
        unsafe { std::env::set_var("SYSFS_PATH", sysfs.path()) };
        prove_put(&two_ranks(100));
        assert_eq!(count("traffic_class"), 162);
    });
}

#[test]
fn roce_takes_its_lossless_class_and_the_settings() {
    on_double("a", || {
        for (settings, expected) in [
            ("", [106, 0]),
            ("traffic_class=AUTO service_level=3 pkey=0x12", [106, 3]),
            ("traffic_class=0xa0 service_level=15", [160, 15]),
        ] {
            prove_put(&two_ranks_with(settings, 100));
            assert_eq!(["traffic_class", "service_level"].map(count), expected);
            assert_eq!(
                ["route_traffic_class", "route_service_level"].map(count),
                expected
            );
        }
        for (name, value, words) in [
            ("traffic_class", "256", "0 to 255"),
            ("service_level", "16", "0 to 15"),
            ("pkey", "0x8000", "0x1 to 0x7fff"),
            ("relaxed_ordering", "maybe", "auto"),
        ] {
            assert_refused(Config::default().set(name, value), libc::EINVAL, words);
        }
    });
}

#[test]
fn a_partitioned_fabric_is_used_as_a_full_member() {
    on_double("a,infiniband=1,partitioned=1", || {
        for (settings, pkey) in [("", 0x8001), ("pkey=2", 0x8002), ("pkey=0x8002", 0x8002)] {
            prove_put(&two_ranks_with(settings, 100));
            assert_eq!(["pkey", "traffic_class"].map(count), [pkey, 0]);
        }
        let domain = open("pkey=0x44");
        domain.add_device("a", &NicOptions::default()).unwrap();
        assert_refused(
            Team::new(&domain, 0, 1, &TeamOptions::default()),
            libc::ENOENT,
            "0x7fff, 0x8001, 0x8002, 0x3",
        );
    });
}

#[test]
fn a_team_leaves_out_a_nic_that_has_no_connections() {
    on_double("a,efa=1 b", || {
        let ranks = two_ranks(100);
        prove_put(&ranks);
        assert!(ranks[0].endpoint.nics().eq([Nic::new(1)]));
    });
}

#[test]
fn the_speed_of_xdr_is_read() {
    on_double("a,infiniband=1,xdr=1", || {
        let info = Rig::manual().domain.nic_info(NIC).unwrap();
        assert_eq!(info.ports[0].megabits_per_second, 800_000);
    });
}

//! Device memory in the registration cache.

use std::time::Duration;

use pinfold::hmem::{self, DevicePtr, Flags, HostPtr, Kind};
use pinfold::{Access, ErrorKind, Lease};

use crate::application::CHUNK;
use crate::harness::*;
use crate::nic::{Rig, Takes};

const DEVICE_KINDS: &[&str] = &["toy", "cuda", "ze", "hip"];

fn at<'a>(addr: usize, len: usize) -> DevicePtr<'a> {
    unsafe { DevicePtr::from_raw(addr, len) }.unwrap()
}

/// Acquires a range, and moves new bytes through its key in both directions.
#[track_caller]
fn prove(subject: &Subject, rig: &Rig, addr: usize, len: usize) -> Lease {
    let lease = rig.acquire(addr, len).unwrap();
    let region = rig.region(&lease);
    assert_eq!(region.kind, subject.kind);
    assert!(region.range.start <= addr && addr + len <= region.range.end);
    if !subject.is_real_gpu() {
        let seed = rig.domain.stats().hits + rig.domain.stats().misses;
        let [sent, received] = [0, 1].map(|side| pattern(2 * seed + side, len));
        hmem::copy(at(addr, len), &sent).unwrap();
        assert!(
            rig.read(&lease, addr, len) == sent,
            "the NIC read other memory"
        );
        rig.write(&lease, addr, &received);
        assert!(
            read(at(addr, len), len) == received,
            "the NIC wrote to other memory"
        );
    }
    lease
}

#[test]
fn interior_ranges_hit_and_stay_within_their_pages_and_allocation() {
    on_kinds(DEVICE_KINDS, |subject| {
        let (rig, len) = (Rig::new(), MIB + 100);
        let buffer = subject.driver.allocate(0, len).unwrap();
        let (base, page) = (buffer.ptr().addr(), page());
        let first = prove(subject, &rig, base + page + 7, 100);
        assert_eq!(rig.region(&first).range, base + page..base + 2 * page);
        assert_eq!(
            prove(subject, &rig, base + page + 500, 9).keys(),
            first.keys()
        );
        assert_eq!(rig.domain.stats().hits, 1);

        let tail = prove(subject, &rig, base + len - 10, 10);
        assert!(subject.is_real_gpu() || rig.region(&tail).range.end == base + len);
        if !subject.is_real_gpu() {
            refused(rig.acquire(base + len - 10, 11), libc::EFAULT, "run past");
        }
        let whole = prove(subject, &rig, base, len).keys();
        assert_eq!(
            prove(subject, &rig, base + 5 * page + 1, 3 * page).keys(),
            whole
        );
    });
}

#[test]
fn a_reused_address_gets_fresh_keys() {
    on_kinds(DEVICE_KINDS, |subject| {
        let (rig, mut seen) = (Rig::new(), Vec::new());
        for _ in 0..4 {
            let buffer = subject.driver.allocate(0, MIB).unwrap();
            let addr = buffer.ptr().addr();
            let keys = prove(subject, &rig, addr, MIB).keys();
            assert_eq!(rig.acquire(addr, MIB).unwrap().keys(), keys);
            assert!(seen.iter().all(|&(_, old)| old != keys));
            assert_eq!(rig.registered(), 1);
            seen.push((addr, keys));
        }
        assert!(
            seen.windows(2).any(|pair| pair[0].0 == pair[1].0),
            "no address was reused"
        );
    });
}

#[test]
fn a_held_lease_outlasts_the_free_but_gives_no_new_keys() {
    on_gpus(|subject, application| {
        let (rig, addr) = (Rig::new(), application.allocate(2 * MIB));
        struct Any;
        impl pinfold::Registrar for Any {
            unsafe fn register(
                &self,
                _: &pinfold::Request<'_>,
            ) -> pinfold::Result<pinfold::Registration> {
                Ok(Default::default())
            }
            unsafe fn deregister(&self, _: pinfold::Registration) {}
        }
        let other = rig.domain.add_registrar(Any).unwrap();
        let held = prove(subject, &rig, addr, MIB);
        let before = read(at(addr, MIB), MIB);
        application.free(addr);
        let again = application.allocate(2 * MIB);
        assert_eq!(held.keys_for(other).unwrap_err().kind(), ErrorKind::Stale);
        assert_ne!(prove(subject, &rig, again, MIB).keys(), held.keys());
        assert!(subject.is_real_gpu() || rig.read(&held, addr, MIB) == before);
    });
}

#[test]
fn freed_memory_returns_with_no_further_call() {
    on_gpus(|subject, application| {
        let rig = Rig::with(
            Takes {
                dmabuf: true,
                addresses: true,
            },
            Duration::from_millis(20),
        );
        let buffers = [(); 3].map(|()| application.allocate(2 * MIB));
        buffers
            .iter()
            .for_each(|&addr| drop(prove(subject, &rig, addr, 100)));
        buffers[..2].iter().for_each(|&addr| application.free(addr));
        eventually("the freed are deregistered", || rig.registered() == 1);
        eventually("their memory returns", || {
            subject
                .count("used")
                .is_none_or(|used| used == 2 * MIB as i64)
        });
    });
}

#[test]
fn any_miss_sweeps_freed_memory() {
    on_gpus(|subject, application| {
        let (rig, addr) = (Rig::new(), application.allocate(2 * MIB));
        drop(prove(subject, &rig, addr, MIB));
        application.free(addr);
        assert_ne!(
            subject.count("used"),
            Some(0),
            "the registration should hold it"
        );
        let host = [0_u8; 100];
        let lease = rig.acquire(host.as_ptr() as usize, 100).unwrap();
        assert_eq!(
            (rig.region(&lease).kind, rig.registered()),
            (Kind::System, 1)
        );
        assert_eq!(subject.count("used").unwrap_or(0), 0);
    });
}

#[test]
fn pooled_memory_is_cached_by_allocation() {
    on_gpus(|subject, application| {
        let rig = Rig::new();
        let keys = [(); 2].map(|()| {
            let addr = application.allocate_from_pool(2 * MIB);
            let keys = prove(subject, &rig, addr + 512, 1000).keys();
            assert_eq!(rig.acquire(addr + 512, 10).unwrap().keys(), keys);
            application.free(addr);
            keys
        });
        assert_ne!(keys[0], keys[1]);
        if subject.kind == Kind::Ze && !subject.is_real_gpu() {
            refused(
                at(application.allocate(64), 64).export(),
                libc::EOPNOTSUPP,
                "pools",
            );
        }
    });
}

#[test]
fn a_remapped_chunk_gets_fresh_keys() {
    on_gpus(|subject, application| {
        let (rig, base) = (Rig::new(), application.reserve(CHUNK));
        let block = application.map_chunk(base);
        let old = prove(subject, &rig, base + 100, 5000).keys();
        application.unmap_chunk(base, block);
        application.map_chunk(base);
        assert_ne!(prove(subject, &rig, base + 100, 5000).keys(), old);
        assert!(subject.kind != Kind::Cuda || application.cuda_syncs_memops(base));
    });
}

#[test]
fn a_range_of_several_chunks_is_covered_and_each_is_checked() {
    on_gpus(|subject, application| {
        let (rig, base) = (Rig::new(), application.reserve(4 * CHUNK));
        let mut blocks = [0, 1, 2].map(|index| application.map_chunk(base + index * CHUNK));
        let (addr, len) = (base + CHUNK - 100, CHUNK + 200);
        // Only CUDA makes one dma-buf of several chunks. The rest go by peer memory.
        let acquire = || match subject.kind {
            Kind::Cuda => prove(subject, &rig, addr, len),
            _ => rig.acquire(addr, len).unwrap(),
        };
        let mut keys = acquire().keys();
        for (index, block) in blocks.iter_mut().enumerate() {
            assert_eq!(acquire().keys(), keys);
            application.unmap_chunk(base + index * CHUNK, *block);
            *block = application.map_chunk(base + index * CHUNK);
            let lease = acquire();
            let region = rig.region(&lease);
            assert!(region.range.start <= addr && addr + len <= region.range.end);
            assert!(subject.kind == Kind::Cuda || region.dmabuf.is_none());
            assert!(lease.keys().lkey > keys.lkey);
            keys = lease.keys();
        }
        refused(
            rig.acquire(addr, len + CHUNK),
            libc::EFAULT,
            "map the whole",
        );
    });
}

#[test]
fn registration_falls_back_to_peer_memory_then_says_why_neither_works() {
    on_gpus(|subject, application| {
        let addr = application.allocate(2 * MIB);
        let rig = |addresses| {
            Rig::with(
                Takes {
                    dmabuf: false,
                    addresses,
                },
                Duration::from_secs(1),
            )
        };
        let by_address = rig(true);
        let region = by_address.region(&by_address.acquire(addr, MIB).unwrap());
        assert!(region.kind == subject.kind && region.dmabuf.is_none());
        assert!(subject.kind != Kind::Cuda || application.cuda_syncs_memops(addr));
        for words in ["dma-buf", "no peer memory here"] {
            refused(rig(false).acquire(addr, MIB), libc::EFAULT, words);
        }
    });
}

#[test]
fn a_driver_without_dmabuf_leaves_peer_memory() {
    on_test_drivers(&[("TEST_DRIVER_NO_DMABUF", "1")], |kind| {
        let buffer = hmem::Driver::open(kind).unwrap().allocate(0, MIB).unwrap();
        assert_eq!(
            buffer.ptr().export().unwrap_err().kind(),
            ErrorKind::Unavailable
        );
        let rig = Rig::new();
        let region = rig.region(&rig.acquire(buffer.ptr().addr(), MIB).unwrap());
        assert!(region.kind == kind && region.dmabuf.is_none());
    });
}

#[test]
fn managed_memory_is_never_pinned() {
    on_gpus(|subject, application| {
        let (rig, addr) = (Rig::new(), application.allocate_managed(MIB));
        assert_eq!(hmem::classify(addr + 1).unwrap().flags, Flags::MANAGED);
        refused(rig.acquire(addr, MIB), libc::EOPNOTSUPP, "managed memory");
        for hint in [subject.kind, Kind::System] {
            refused(
                rig.acquire_kind(hint, addr, MIB),
                libc::EOPNOTSUPP,
                "managed memory",
            );
        }
        assert_eq!(rig.registered(), 0);
        hmem::fill(at(addr, MIB), 3).unwrap();
        assert_eq!(read(at(addr, 1), 1), [3]);
    });
}

#[test]
fn hints_are_checked_and_pinned_host_memory_is_host_memory() {
    on_gpus(|subject, application| {
        let (rig, addr) = (Rig::new(), application.allocate(MIB));
        let other = if subject.kind == Kind::Cuda {
            Kind::Ze
        } else {
            Kind::Cuda
        };
        let mut pages = memmap2::MmapMut::map_anon(MIB).unwrap();
        let host = pages.as_ptr() as usize;
        for (hint, addr) in [(Kind::System, addr), (other, addr), (subject.kind, host)] {
            refused(
                rig.acquire_kind(hint, addr, 100),
                libc::EINVAL,
                "correct the hint",
            );
        }
        assert_eq!(
            rig.region(&rig.acquire_kind(subject.kind, addr, 100).unwrap())
                .kind,
            subject.kind
        );

        let _pinned =
            unsafe { subject.driver.register_host(HostPtr::from(&mut pages[..])) }.unwrap();
        assert_eq!(
            rig.region(&rig.acquire(host, MIB).unwrap()).kind,
            Kind::System
        );
    });
}

#[test]
fn exact_leases_and_preregistration_take_device_memory() {
    on_kinds(DEVICE_KINDS, |subject| {
        let (rig, buffer) = (Rig::new(), subject.driver.allocate(0, MIB).unwrap());
        let (addr, bytes) = (buffer.ptr().addr() + 70_001, pattern(1, 33));
        hmem::copy(at(addr, 33), &bytes).unwrap();
        let exact = unsafe {
            rig.domain
                .acquire_exact(rig.nic, addr as _, 33, Access::LOCAL_WRITE)
        }
        .unwrap();
        assert_eq!(rig.region(&exact).range, addr..addr + 33);
        assert!(subject.is_real_gpu() || rig.read(&exact, addr, 33) == bytes);
        drop(exact);

        let (base, options) = (buffer.ptr().addr(), pinfold::PreregisterOptions::default());
        let _held = unsafe {
            rig.domain
                .preregister(base as _, MIB, Access::LOCAL_WRITE, &options)
        }
        .unwrap();
        let misses = rig.domain.stats().misses;
        drop(prove(subject, &rig, addr, 5000));
        assert_eq!((rig.domain.stats().misses, rig.registered()), (misses, 1));
    });
}

#[test]
fn threads_that_allocate_acquire_and_free_never_get_a_stale_key() {
    on_kinds(DEVICE_KINDS, |subject| {
        let rig = Rig::with(
            Takes {
                dmabuf: true,
                addresses: true,
            },
            Duration::from_millis(1),
        );
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..50 {
                        let buffer = subject.driver.allocate(0, 5000).unwrap();
                        drop(prove(subject, &rig, buffer.ptr().addr(), 5000));
                    }
                });
            }
        });
        eventually("all are deregistered", || rig.registered() == 0);
    });
}

#[test]
fn freeing_a_neighbour_leaves_an_entry_alone() {
    on_kinds(DEVICE_KINDS, |subject| {
        let rig = Rig::new();
        let [first, second, third] = [(); 3].map(|()| subject.driver.allocate(0, 2 * MIB).unwrap());
        let keys =
            |buffer: &hmem::Allocation| prove(subject, &rig, buffer.ptr().addr(), 2 * MIB).keys();
        let before = [&first, &second, &third].map(keys);
        drop(second);
        let again = subject.driver.allocate(0, 2 * MIB).unwrap();
        assert!(!before.contains(&keys(&again)));
        assert_eq!([keys(&first), keys(&third)], [before[0], before[2]]);
    });
}

#[test]
fn device_memory_cannot_be_a_watched_range() {
    on_kinds(DEVICE_KINDS, |subject| {
        let (rig, buffer) = (Rig::new(), subject.driver.allocate(0, MIB).unwrap());
        let error = rig.domain.watch_range(buffer.ptr().addr() as _, MIB);
        let error = error.unwrap_err().to_string();
        assert!(error.contains("it is device memory"), "{error}");
    });
}

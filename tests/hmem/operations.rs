//! The operations within one process.

use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::FileExt;

use pinfold::ErrorKind;
use pinfold::hmem::{self, DevicePtr, Driver, Flags, HostPtr, Kind};

use crate::harness::*;

#[test]
fn devices_describe_themselves() {
    on_every_kind(
        |Subject {
             driver,
             application,
             ..
         }| {
            let count = driver.device_count().unwrap();
            let info = driver.device_info(count - 1).unwrap();
            assert!(info.capacity > 0 && info.free.unwrap_or(0) <= info.capacity);
            assert_eq!(info.pci.is_some(), application.is_some());
            if application.as_ref().is_some_and(|it| it.on_test_driver()) {
                assert_eq!(info.pci.as_deref(), Some("0000:1b:00.0"));
            }
            refused(driver.device_info(count), libc::ENODEV, "numbered from 0");
            note(&format!("{count} x {}", info.name));
        },
    );
}

#[test]
fn copies_and_fills_agree_with_a_model() {
    on_every_kind(|subject| {
        const LEN: usize = 300_001;
        let last = subject.driver.device_count().unwrap() - 1;
        let buffers = [0, 0, last].map(|device| subject.driver.allocate(device, LEN).unwrap());
        let mut models = [0, 1, 2].map(|seed| pattern(seed, LEN));
        for (buffer, model) in buffers.iter().zip(&models) {
            hmem::copy(buffer.ptr(), model).unwrap();
        }
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..60 {
            let (to, len) = (random.usize(..3), random.usize(..LEN / 2));
            let from = (to + random.usize(1..3)) % 3;
            let [at, origin] = [(); 2]
                .map(|()| random.usize(..LEN / 2))
                .map(|at| at..at + len);
            let target = buffers[to].ptr().slice(at.clone()).unwrap();
            let bytes = if random.bool() {
                hmem::copy(target, buffers[from].ptr().slice(origin.clone()).unwrap()).unwrap();
                models[from][origin].to_vec()
            } else {
                hmem::fill(target, len as u8).unwrap();
                vec![len as u8; len]
            };
            models[to][at].copy_from_slice(&bytes);
            assert_eq!(subject.count("unfinished").unwrap_or(0), 0);
            assert!(read(buffers[to].ptr(), LEN) == models[to]);
        }
    });
}

#[test]
fn memory_crosses_between_kinds() {
    on_every_kind(|subject| {
        let (len, others) = (
            4 * MIB + 3,
            Kind::all().filter_map(|kind| Driver::open(kind).ok()),
        );
        let (ours, bytes) = (subject.driver.allocate(0, len).unwrap(), pattern(1, len));
        hmem::copy(ours.ptr(), &bytes).unwrap();
        for other in others {
            let theirs = other.allocate(0, len).unwrap();
            hmem::copy(theirs.ptr(), ours.ptr()).unwrap();
            assert!(read(theirs.ptr(), len) == bytes, "{}", other.kind());
        }
    });
}

#[test]
fn an_address_tells_its_kind_device_and_allocation() {
    on_every_kind(|subject| {
        let last = subject.driver.device_count().unwrap() - 1;
        let buffer = subject.driver.allocate(last, 2 * MIB).unwrap();
        let base = buffer.ptr().addr();
        let found = hmem::classify(base + 12345).unwrap();
        assert_eq!((found.kind, found.device), (subject.kind, last));
        assert_eq!(found.flags - Flags::CHUNK, Flags::empty());
        assert_eq!(found.allocation, Some(base..base + 2 * MIB));

        let interior = unsafe { DevicePtr::from_raw(base + 12345, 10) }.unwrap();
        assert_eq!(interior.base().unwrap(), (buffer.base(), 12345));
        assert_eq!(interior.as_host().is_some(), subject.kind == Kind::System);
        refused(
            unsafe { DevicePtr::from_raw(base + 1, usize::MAX) },
            libc::EFAULT,
            "run past",
        );

        let host = [0_u8; 8];
        buffer.free().unwrap();
        for addr in [host.as_ptr() as usize, base, 0] {
            let found = hmem::classify(addr).unwrap();
            assert_eq!((found.kind, found.allocation), (Kind::System, None));
            refused(
                unsafe { DevicePtr::from_raw(addr, 1) },
                libc::EFAULT,
                "no device's allocation",
            );
        }
    });
}

#[test]
fn bad_arguments_are_refused() {
    on_every_kind(|Subject { driver, .. }| {
        refused(driver.allocate(0, 0), libc::EINVAL, "0 bytes");
        refused(
            driver.allocate(0, usize::MAX),
            libc::EINVAL,
            "cannot allocate",
        );
        refused(driver.allocate(0, 1 << 50), libc::ENOMEM, "allocating");
        refused(driver.allocate(999, 1), libc::ENODEV, "no device");
        let buffer = driver.allocate(0, 100).unwrap();
        let part = |range| buffer.ptr().slice(range);
        refused(part(1..101), libc::EINVAL, "not within 100 bytes");
        refused(
            buffer.ptr().slice(..=usize::MAX),
            libc::EINVAL,
            "not within",
        );
        refused(
            hmem::copy(buffer.ptr(), b"short"),
            libc::EINVAL,
            "5 bytes to 100",
        );
        refused(
            hmem::copy(part(0..50).unwrap(), part(49..99).unwrap()),
            libc::EINVAL,
            "overlap",
        );
        refused(part(100..100).unwrap().share(), libc::EINVAL, "empty");
        hmem::copy(part(100..100).unwrap(), b"").unwrap();
    });
}

#[test]
fn host_memory_is_registered_for_as_long_as_asked() {
    on_every_kind(|subject| {
        let mut pages = memmap2::MmapMut::map_anon(MIB).unwrap();
        let addr = pages.as_ptr() as usize;
        let pinned = || hmem::classify(addr + 5).unwrap().flags == Flags::HOST_PINNED;
        let registration =
            unsafe { subject.driver.register_host(HostPtr::from(&mut pages[..])) }.unwrap();
        if !(subject.is_real_gpu() && subject.kind == Kind::Ze) {
            assert_eq!(pinned(), subject.application.is_some());
        }
        let buffer = subject.driver.allocate(0, MIB).unwrap();
        hmem::fill(buffer.ptr(), 7).unwrap();
        hmem::copy(registration.ptr(), buffer.ptr()).unwrap();
        drop(registration);
        assert!(!pinned() && pages.iter().all(|&byte| byte == 7));
    });
}

#[test]
fn an_export_holds_the_bytes_of_an_interior_range() {
    on_every_kind(|subject| {
        let (buffer, bytes) = (subject.driver.allocate(0, MIB).unwrap(), pattern(2, 70_000));
        let range = buffer.ptr().slice(200_001..270_001).unwrap();
        hmem::copy(range, &bytes).unwrap();
        // Twice, since closing the first must not spoil the second.
        for _ in 0..2 {
            let dmabuf = match range.export() {
                Err(error) if subject.is_real_gpu() && error.kind() == ErrorKind::Unavailable => {
                    return note(&format!("skipped: {error}"));
                }
                result => result.unwrap(),
            };
            let mut file = File::from(dmabuf.fd);
            assert!(file.metadata().unwrap().len() >= dmabuf.offset + 70_000);
            if !subject.is_real_gpu() {
                let (start, mut seen) = (file.stream_position().unwrap(), vec![0; 70_000]);
                file.read_exact_at(&mut seen, start + dmabuf.offset)
                    .unwrap();
                assert!(seen == bytes);
            }
        }
    });
}

#[test]
fn writes_are_flushed_where_the_device_needs_it() {
    on_kinds(&["system", "cuda", "ze", "hip"], |subject| {
        let result = subject.driver.flush_writes(0);
        if matches!(subject.kind, Kind::Ze | Kind::Hip) {
            return refused(
                result,
                libc::EOPNOTSUPP,
                "read one of the written bytes back",
            );
        }
        result.unwrap();
        if subject.count("flushes").is_some() {
            subject.driver.flush_writes(1).unwrap();
            assert_eq!(subject.count("flushes"), Some(1));
        }
    });
}

#[test]
fn the_callers_context_device_and_last_error_are_left_as_found() {
    on_gpus(|Subject { driver, kind, .. }, application| {
        let last = driver.device_count().unwrap() - 1;
        for (theirs, ours) in [(None, last), (Some(last), 0)] {
            theirs
                .into_iter()
                .for_each(|device| application.select(device));
            let before = application.current();
            let buffer = driver.allocate(ours, MIB).unwrap();
            hmem::fill(buffer.ptr(), 1).unwrap();
            assert_eq!(read(buffer.ptr(), MIB)[MIB - 1], 1);
            driver.device_info(ours).unwrap();
            driver.allocate(ours, 1 << 50).unwrap_err();
            hmem::classify(&raw const before as usize).unwrap();
            drop(
                crate::nic::Rig::new()
                    .acquire(buffer.ptr().addr(), MIB)
                    .unwrap(),
            );
            drop(buffer);
            assert_eq!(application.current(), before);
        }
        if *kind == Kind::Hip {
            assert_eq!(application.status("hipGetLastError", &[]), 0);
        }
    });
}

#[test]
fn threads_share_a_driver() {
    on_every_kind(|Subject { driver, .. }| {
        std::thread::scope(|scope| {
            for seed in 0..4 {
                scope.spawn(move || {
                    for round in 0..20 {
                        let (buffer, bytes) = (
                            driver.allocate(0, 9000).unwrap(),
                            pattern(seed * 20 + round, 9000),
                        );
                        hmem::copy(buffer.ptr(), &bytes).unwrap();
                        assert!(read(buffer.ptr(), 9000) == bytes);
                    }
                });
            }
        });
    });
}

#[test]
fn racing_fills_and_copies_only_mix_the_writers_bytes() {
    let buffer = Driver::open(Kind::System).unwrap().allocate(0, MIB);
    let (buffer, twos) = (buffer.unwrap(), vec![2_u8; MIB]);
    let shared = buffer.ptr();
    hmem::fill(shared, 1).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| (0..50).for_each(|_| hmem::fill(shared, 1).unwrap()));
        scope.spawn(|| (0..50).for_each(|_| hmem::copy(shared, &twos).unwrap()));
        for _ in 0..10 {
            assert!(read(shared, MIB).iter().all(|byte| matches!(byte, 1 | 2)));
        }
    });
}

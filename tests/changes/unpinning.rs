//! Memory that is gone is unpinned, with no further call.

use std::time::Instant;

use pinfold::Access;

use crate::kit::selftest::{Device, Key};
use crate::rig::{Rig, WATCHING, device_name, map, must};
use crate::setting::{exempt_from_memlock, in_guest};
use crate::support::{Books, Pages, acquire, eventually, kernel_pinned, open, page};

/// Pages pinned on the whole machine, which counts the module's own pins too.
fn pinned_anywhere() -> i64 {
    std::fs::write("/proc/sys/vm/stat_refresh", "1").unwrap();
    let counts = std::fs::read_to_string("/proc/vmstat").unwrap();
    let count = |name| {
        counts
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap()
            .trim()
            .parse::<i64>()
    };
    count("nr_foll_pin_acquired").unwrap() - count("nr_foll_pin_released").unwrap()
}

isolated! {
    fn each_way_of_letting_go_unpins(watch in WATCHING) {
        let rig = Rig::new(watch);
        let counts = || (kernel_pinned(), in_guest().then(pinned_anywhere));
        type LetGo = fn(&Pages);
        let ways: [(&str, LetGo); 3] = [
            ("MAP_FIXED", |pages| pages.replace(0..8, libc::PROT_NONE)),
            ("MAP_FIXED over one page", |pages| pages.replace(3..4, libc::PROT_NONE)),
            ("MADV_DONTNEED", |pages| _ = must!(madvise(pages.at(0), 8 * page(), libc::MADV_DONTNEED))),
        ];
        for (way, let_go) in ways {
            let (pages, at_rest) = (Pages::new(8), counts());
            drop(rig.lease(pages.all()));
            assert_eq!(kernel_pinned(), at_rest.0 + 8 * page());
            let started = Instant::now();
            let_go(&pages);
            // An earlier process's pins may still be on their way out.
            eventually(way, || kernel_pinned() == at_rest.0 && counts().1 <= at_rest.1);
            println!("{watch}: unpinned {:.1?} after {way}", started.elapsed());
        }
    }

    fn a_hundred_thousand_unmapped_buffers_are_unpinned(watch in WATCHING) {
        const PER_RING: usize = 12_500;
        let count = if in_guest() { 2_000 } else { 100_000 };
        // Only root may pin so much, so a user's NIC keeps books instead.
        let pins = exempt_from_memlock(true);
        let domain = open(&format!("watch={watch} max_bytes=unlimited"));
        let (_, booked) = Books::default().add_to(&domain);
        let add = |_| pins.then(|| Device::add_to(&domain, device_name()).unwrap());
        let mut devices: Vec<_> = (0..count).step_by(PER_RING).map(add).collect();
        let stride = 2 * page();
        let memory = map(count * stride);
        let buffers = (memory..memory + count * stride).step_by(stride).enumerate();
        let key_of = |(index, start): (usize, usize)| {
            let nic = devices[index / PER_RING].as_ref().map_or(booked, |(_, nic)| *nic);
            acquire(&domain, nic, start..start + page(), Access::LOCAL_WRITE).unwrap().keys()
        };
        let keys: Vec<_> = buffers.clone().map(key_of).collect();
        assert_eq!(domain.stats().pinned_bytes, (count * page()) as u64);

        let started = Instant::now();
        buffers.clone().for_each(|(_, start)| _ = must!(munmap(start, stride)));
        let (unmapping, unmapped) = (started.elapsed(), Instant::now());
        // Reading the counters does none of the work.
        eventually("all is unpinned", || (domain.stats().regions, domain.stats().pinned_bytes) == (0, 0));
        let (later, kind) = (unmapped.elapsed(), if pins { "pinned" } else { "booked" });
        println!("{watch}: {count} {kind} buffers unmapped in {unmapping:.1?}, and gone {later:.1?} later");
        for (index, start) in buffers.step_by(997) {
            if let Some((device, _)) = &mut devices[index / PER_RING] {
                assert!(device.read(start, 8, keys[index], Key::Local).is_err(), "key {index} lives");
            }
        }
        domain.close().unwrap();
    }
}

//! Containers and memlock limits.

use std::fs;
use std::path::Path;

use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};
use pinfold::{Access, Config, Domain, ErrorKind, Watch};

use crate::filter;
use crate::kit::selftest::{self, Options};
use crate::rig::{Rig, WATCHING, device_name, in_child, limit_memlock, map, must};
use crate::setting::change_capabilities;
use crate::support::{Pages, acquire, kernel_pinned, open};

const MIB: usize = 1 << 20;

fn mount(source: &str, target: &Path, kind: &str, flags: libc::c_ulong) {
    let [source, target, kind] =
        [source, target.to_str().unwrap(), kind].map(|text| std::ffi::CString::new(text).unwrap());
    must!(mount(
        source.as_ptr(),
        target.as_ptr(),
        kind.as_ptr(),
        flags,
        0usize
    ));
}

/// Enters user and mount namespaces whose `/dev` has only these, and drops every capability.
fn enter_container(scratch: &Path, devices: &[&str]) {
    let (user, group) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS).unwrap();
    fs::write("/proc/self/setgroups", "deny").unwrap();
    fs::write("/proc/self/uid_map", format!("0 {user} 1")).unwrap();
    fs::write("/proc/self/gid_map", format!("0 {group} 1")).unwrap();
    mount("none", Path::new("/"), "", libc::MS_REC | libc::MS_PRIVATE);
    mount("none", scratch, "tmpfs", 0);
    for name in devices {
        let (outside, inside) = (format!("/dev/{name}"), scratch.join(name));
        match fs::metadata(&outside) {
            Ok(found) if found.is_dir() => fs::create_dir(&inside).unwrap(),
            Ok(_) => fs::write(&inside, "").unwrap(),
            Err(_) => continue,
        }
        mount(&outside, &inside, "", libc::MS_BIND);
    }
    mount(
        scratch.to_str().unwrap(),
        Path::new("/dev"),
        "",
        libc::MS_MOVE,
    );

    change_capabilities(|sets| sets.fill(0));
    filter::deny(&[libc::SYS_userfaultfd]);
    filter::deny_rdma_netlink();
}

fn in_container(devices: &[&str], work: impl FnOnce()) {
    let scratch = tempfile::tempdir().unwrap();
    in_child(|| {
        enter_container(scratch.path(), devices);
        work();
        let options = Options {
            device: device_name().map(String::from),
            only: "private: MAP_FIXED".into(),
            ..Options::default()
        };
        let report = selftest::run(&options).unwrap();
        assert!(
            report.passed() && report.summary().ends_with(" 0 skipped"),
            "{report}"
        );
    });
}

isolated! {
    fn a_default_container_gets_none_and_is_told_why() {
        in_container(&["null", "infiniband"], || {
            let rig = Rig::new("auto");
            assert_eq!(rig.domain.watch(), Watch::None);
            let [(Watch::Module, module), (Watch::Uffd, uffd)] = rig.domain.watches_passed_over() else {
                panic!("{:?}", rig.domain.watches_passed_over());
            };
            assert!(module.errno() == libc::ENOENT && module.to_string().contains("/dev/pinfold"), "{module}");
            assert!(uffd.errno() == libc::EPERM && uffd.to_string().contains("seccomp"), "{uffd}");
            for watch in [Watch::Module, Watch::Uffd] {
                let mut config = Config::default();
                config.watch = Some(watch);
                assert_eq!(Domain::open(&config).unwrap_err().kind(), ErrorKind::Unavailable);
            }
        });
    }

    fn a_container_that_is_given_the_device_caches_without_netlink(_watch in ["module"]) {
        in_container(&["null", "infiniband", "pinfold"], || {
            let rig = Rig::new("auto");
            assert_eq!(rig.domain.watch(), Watch::Module);
            assert!(!rig.domain.registers_in_kernel(rig.nic).unwrap());
        });
    }

    fn the_default_cap_leaves_room_under_the_memlock_limit(watch in WATCHING) {
        limit_memlock(8 * MIB as u64);
        let (mut rig, memory) = (Rig::new(watch), map(65 * MIB));
        for (start, byte) in (memory..memory + 64 * MIB).step_by(MIB / 2).zip(1..) {
            must!(memset(start, byte, 64));
            let lease = rig.lease(start..start + MIB / 2);
            rig.assert_sees(&lease, start..start + 64, byte);
        }
        assert!((2 * MIB..=5 * MIB).contains(&kernel_pinned()), "{} pinned", kernel_pinned());
        // This one is past the cache, and would show by the count if it had to evict.
        let (bare, before) = (Rig::new("none"), rig.domain.stats().evictions);
        drop(bare.lease(memory + 64 * MIB..memory + 65 * MIB));
        assert_eq!(rig.domain.stats().evictions, before);
    }

    fn at_the_memlock_limit_it_evicts_and_then_names_the_limit(watch in WATCHING) {
        limit_memlock(4 * MIB as u64);
        let mut rig = Rig::on(open(&format!("watch={watch} max_bytes=unlimited")));
        let buffers: Vec<_> = (0..8).map(|_| Pages::new(MIB / crate::support::page())).collect();
        for (buffer, byte) in buffers.iter().zip(1..) {
            buffer.fill(0..1, byte);
            let lease = rig.lease(buffer.all());
            rig.assert_sees(&lease, buffer.span(0..1), byte);
        }
        assert!(rig.domain.stats().evictions >= 4);

        let attempts = buffers.iter().map(|buffer| acquire(&rig.domain, rig.nic, buffer.all(), Access::LOCAL_WRITE));
        let mut held: Vec<_> = attempts.collect();
        let error = held.pop().unwrap().unwrap_err();
        assert_eq!((error.kind(), error.errno()), (ErrorKind::Limit, libc::ENOMEM));
        for words in ["RLIMIT_MEMLOCK is 4194304 bytes", "ulimit -l"] {
            assert!(error.to_string().contains(words), "{error}");
        }
        rig.assert_sees(held[0].as_ref().unwrap(), buffers[0].span(0..1), 1);
        drop(held);
        drop(rig.lease(buffers[7].all()));
    }
}

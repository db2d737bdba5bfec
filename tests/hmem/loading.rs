//! When drivers are loaded, initialised and let go; and that the test drivers are strict.

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use pinfold::ErrorKind;
use pinfold::hmem::{self, Driver, Kind};

use crate::application::Application;
use crate::harness::*;
use crate::nic::Rig;
use crate::support::cc;

fn use_host_memory() {
    let (rig, host) = (Rig::new(), vec![0_u8; MIB]);
    assert_eq!(
        rig.region(&rig.acquire(host.as_ptr() as usize, MIB).unwrap())
            .kind,
        Kind::System
    );
    assert_eq!(
        hmem::classify(host.as_ptr() as usize).unwrap().kind,
        Kind::System
    );
    for hint in [Kind::Cuda, Kind::Ze, Kind::Hip] {
        refused(
            Rig::new().acquire_kind(hint, host.as_ptr() as usize, 1),
            libc::EINVAL,
            "host memory",
        );
    }
}

fn in_a_child(work: impl FnOnce()) -> WaitStatus {
    match unsafe { fork() }.unwrap() {
        ForkResult::Parent { child } => waitpid(child, None).unwrap(),
        ForkResult::Child => {
            let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err();
            unsafe { libc::_exit(failed.into()) }
        }
    }
}

#[test]
fn no_driver_is_loaded_or_initialised_until_the_application_does_it() {
    on_test_drivers(&[], |kind| {
        let mapped = || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            maps.lines()
                .filter(|line| line.contains("test-drivers"))
                .count()
        };
        let before = mapped();
        use_host_memory();
        assert_eq!(mapped(), before);

        let linked = Application::load(kind).unwrap();
        assert!(mapped() > 0);
        use_host_memory();
        assert_eq!(linked.count("initialised"), Some(0));

        let application = Application::start(kind).unwrap();
        let contexts = application.count("contexts");
        use_host_memory();
        let (rig, addr) = (Rig::new(), application.allocate(MIB));
        assert_eq!(rig.region(&rig.acquire(addr, MIB).unwrap()).kind, kind);
        assert_eq!(application.count("contexts"), contexts);
    });
}

#[test]
fn the_vendors_own_libraries_stay_uninitialised_too() {
    on_vendors_libraries(|kind| {
        let Some(linked) = Application::load(kind) else {
            return note("skipped on the vendor's library: it is not installed");
        };
        use_host_memory();
        let mut answer = 0_u64;
        let answer = &raw mut answer as usize;
        let (status, uninitialised) = match kind {
            Kind::Cuda => (linked.status("cuDeviceGetCount", &[answer]), 3),
            Kind::Ze => (linked.status("zeDriverGet", &[answer]), 0x7800_0001),
            _ => (linked.status("hsa_system_get_info", &[0, answer]), 0x100b),
        };
        assert_eq!(status, uninitialised);
        note("the vendor's library was linked, and stayed uninitialised");
    });
}

#[test]
fn a_driver_with_no_device_is_not_available() {
    on_test_drivers(&[("TEST_DRIVER_DEVICES", "0")], |kind| {
        refused(Driver::open(kind), libc::ENODEV, "not available");
        use_host_memory();
    });
}

#[test]
fn a_library_that_lacks_calls_is_not_available() {
    on_test_drivers(&[], |kind| {
        let name = match kind {
            Kind::Cuda => "libcuda.so.1",
            Kind::Ze => "libze_loader.so.1",
            _ if std::env::var("HMEM_FOLDER").unwrap().is_empty() => "libamdhip64.so.4",
            _ => return,
        };
        let empty = cc::compile(&format!("empty/{name}"), &["-shared", "-xc", "/dev/null"]);
        let _loaded = unsafe { libloading::Library::new(&empty) }.unwrap();
        use_host_memory();
        refused(Driver::open(kind), libc::ENODEV, "upgrade");
    });
}

#[test]
fn cleanup_waits_for_the_last_user_and_can_be_followed_by_init() {
    on_test_drivers(&[], |kind| {
        for byte in 1..3 {
            let buffer = Driver::open(kind).unwrap().allocate(1, MIB).unwrap();
            let linked = Application::load(kind).unwrap();
            hmem::fill(buffer.ptr(), byte).unwrap();
            assert_eq!(read(buffer.ptr(), MIB)[9], byte);
            assert_eq!(linked.count("contexts"), Some((kind != Kind::Hip).into()));
            drop(buffer);
            assert_eq!(
                [linked.count("contexts"), linked.count("used")],
                [Some(0); 2]
            );
        }
    });
}

#[test]
fn a_forked_child_leaves_its_parents_memory_alone() {
    on_kinds(&["system", "cuda", "ze", "hip"], |subject| {
        let mut buffer = Some(subject.driver.allocate(0, MIB).unwrap());
        hmem::fill(buffer.as_ref().unwrap().ptr(), 5).unwrap();
        let status = in_a_child(|| {
            assert_eq!(
                subject.driver.allocate(0, 1).unwrap_err().kind(),
                ErrorKind::Forked
            );
            buffer.take().unwrap().free().unwrap();
            assert_eq!(
                Driver::open(subject.kind).is_ok(),
                subject.kind == Kind::System
            );
            use_host_memory();
        });
        assert!(matches!(status, WaitStatus::Exited(_, 0)), "{status:?}");
        assert_eq!(read(buffer.unwrap().ptr(), MIB)[MIB - 1], 5);
    });
}

#[test]
fn the_test_drivers_fault_on_the_cpu_and_need_a_context() {
    on_test_drivers(&[], |kind| {
        let application = Application::start(kind).unwrap();
        let addr = application.allocate(MIB);
        let status = in_a_child(|| unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            (addr as *const u8).read_volatile();
        });
        assert!(matches!(
            status,
            WaitStatus::Signaled(_, nix::sys::signal::SIGSEGV, _)
        ));
        match kind {
            Kind::Cuda => assert_eq!(application.status("cuMemFree_v2", &[addr]), 201),
            Kind::Ze => assert_ne!(application.status("zeMemFree", &[0, addr]), 0),
            _ => assert_ne!(application.status("hipFree", &[addr + 1]), 0),
        }
    });
}

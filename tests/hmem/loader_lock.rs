//! Misses beside the dynamic loader: none on host memory waits for it, and no driver is overlooked.

use std::ffi::{c_int, c_void};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pinfold::hmem::Kind;

use crate::application::Application;
use crate::harness::*;
use crate::nic::Rig;
use crate::support::cc;

/// Runs `work` while another thread holds both of the loader's locks: it is in a constructor, under
/// a callback of `dl_iterate_phdr`. If `work` waits for either, an alarm ends the process.
fn with_the_loader_locked(library: &Path, work: impl FnOnce()) {
    unsafe extern "C" fn load(_: *mut libc::dl_phdr_info, _: usize, path: *mut c_void) -> c_int {
        drop(unsafe { libloading::Library::new(*path.cast::<&Path>()) }.unwrap());
        1
    }
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    unsafe { std::env::set_var("TEST_CONSTRUCTOR_FD", theirs.as_raw_fd().to_string()) };
    std::thread::scope(|scope| {
        scope.spawn(move || unsafe {
            libc::dl_iterate_phdr(Some(load), (&raw const library).cast_mut().cast())
        });
        ours.read_exact(&mut [0]).unwrap();
        unsafe { libc::alarm(30) };
        work();
        unsafe { libc::alarm(0) };
        ours.write_all(&[0]).unwrap();
    });
}

fn kind_of_miss(rig: &Rig, addr: usize) -> Kind {
    let before = rig.domain.stats().misses;
    let lease = rig.acquire(addr, 1).unwrap();
    assert_eq!(rig.domain.stats().misses, before + 1);
    rig.region(&lease).kind
}

fn empty_library(name: &str) -> std::path::PathBuf {
    cc::compile(name, &["-shared", "-xc", "/dev/null"])
}

#[test]
fn a_host_miss_never_waits_for_the_loader() {
    on_test_drivers(&[], |kind| {
        let source = ["-shared", "-fPIC", "tests/drivers/constructor.c"];
        let library = cc::compile("constructor.so", &source);
        let (rig, mut buffers) = (Rig::new(), Vec::new());
        let mut miss = || {
            buffers.push(vec![0_u8; MIB]);
            let addr = buffers.last().unwrap()[MIB / 2..].as_ptr() as usize;
            with_the_loader_locked(&library, || {
                assert_eq!(kind_of_miss(&rig, addr), Kind::System)
            });
        };
        miss();
        let _loaded = Application::load(kind).unwrap();
        miss();
        let application = Application::start(kind).unwrap();
        let addr = application.allocate(MIB);
        miss();
        assert_eq!(kind_of_miss(&rig, addr), kind);
        miss();
    });
}

#[test]
fn a_driver_is_found_however_many_libraries_come_and_go() {
    on_test_drivers(&[], |kind| {
        let (rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
        let empty = empty_library("empty.so");
        let load = |number: usize| {
            let copy = folder.path().join(format!("{number}.so"));
            if !copy.exists() {
                std::fs::copy(&empty, &copy).unwrap();
            }
            unsafe { libloading::Library::new(&copy) }.unwrap()
        };
        let (host, done) = (vec![0_u8; 8 * MIB], AtomicBool::new(false));
        let mut pages = host.chunks(4 * page()).map(|chunk| chunk.as_ptr() as usize);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    drop([100, 101, 102].map(load));
                }
            });
            let _stop = SetOnDrop(&done);
            // More than a miss compares.
            let mut kept = Vec::new();
            for number in 0..40 {
                assert_eq!(kind_of_miss(&rig, pages.next().unwrap()), Kind::System);
                kept.push(load(number));
            }
            let application = Application::start(kind).unwrap();
            assert_eq!(kind_of_miss(&rig, pages.next().unwrap()), Kind::System);
            assert_eq!(kind_of_miss(&rig, application.allocate(MIB)), kind);
        });
    });
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn a_driver_is_found_when_it_takes_an_unloaded_librarys_place() {
    on_test_drivers(&[], |kind| {
        let (rig, host, path) = (Rig::new(), vec![0_u8; MIB], empty_library("replaced.so"));
        let first = unsafe { libloading::Library::new(&path) }.unwrap();
        assert_eq!(kind_of_miss(&rig, host.as_ptr() as usize), Kind::System);
        drop(first);
        let application = Application::start(kind).unwrap();
        let _again = unsafe { libloading::Library::new(&path) }.unwrap();
        assert_eq!(kind_of_miss(&rig, application.allocate(MIB)), kind);
    });
}

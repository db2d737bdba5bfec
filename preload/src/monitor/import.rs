//! The monitor that one copy of libfabric is given, and the calls that it gets.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::{env, ptr};

use nix::errno::Errno;

use super::libfabric::{CLASS_MEM_MONITOR, Fid, Libfabric, MemMonitor, MonitorOps};
use super::notifier::{Notifier, leak};
use super::subscriptions::{Span, Subscriptions};
use crate::call::guarded;
use crate::process::Process;

/// libfabric's default for `FI_MR_CACHE_MAX_COUNT`, which bounds each of its caches.
const DEFAULT_ENTRIES: usize = 1024;
/// How many full caches the budget allows for.
const CACHES: usize = 8;
/// Half of what a domain can watch.
const MOST_BUDGET: usize = 1 << 17;

static OPERATIONS: MonitorOps = MonitorOps {
    size: size_of::<MonitorOps>(),
    start,
    stop,
    subscribe,
    unsubscribe,
    valid,
};

/// What a process has once libfabric has started the monitor in it.
struct Started {
    process: &'static Process,
    notifier: &'static Notifier,
}

#[repr(C)]
pub(super) struct Import {
    // First, since libfabric hands its address back.
    monitor: UnsafeCell<MemMonitor>,
    libfabric: Libfabric,
    importer: &'static Process,
    started: AtomicPtr<Started>,
    has_caches: AtomicBool,
}

// SAFETY: libfabric writes the monitor only as it imports it, before any other thread has it.
unsafe impl Sync for Import {}

impl Import {
    pub(super) fn new(libfabric: Libfabric) -> Result<&'static Self, Errno> {
        let import = leak(Self {
            monitor: UnsafeCell::new(MemMonitor {
                fid: Fid {
                    class: CLASS_MEM_MONITOR,
                    context: ptr::null_mut(),
                    ops: ptr::null(),
                },
                export_ops: &OPERATIONS,
                import_ops: ptr::null(),
            }),
            libfabric,
            importer: Process::current().ok_or(Errno::ENOMEM)?,
            started: AtomicPtr::default(),
            has_caches: AtomicBool::new(false),
        })?;
        // SAFETY: it is never freed.
        match unsafe { libfabric.import(import.monitor()) } {
            0 => Ok(import),
            status => Err(Errno::from_raw(-status)),
        }
    }

    fn monitor(&self) -> *mut MemMonitor {
        ptr::from_ref(self).cast_mut().cast()
    }

    /// None in a forked child, until libfabric has no cache left and starts the monitor again.
    fn notifier(&self) -> Option<&'static Notifier> {
        // SAFETY: what is published is never freed.
        let started = unsafe { self.started.load(Acquire).as_ref() }?;
        is_current(started.process).then_some(started.notifier)
    }

    fn start(&'static self) -> Result<(), Errno> {
        self.has_caches.store(true, Relaxed);
        if self.notifier().is_some() {
            return Ok(());
        }
        let process = Process::current().ok_or(Errno::ENOMEM)?;
        let domain = process.open_cache().ok_or(Errno::EAGAIN)?.domain.clone();
        let notify = move |(addr, len): Span| {
            let monitor = self.monitor();
            // SAFETY: libfabric has imported the monitor, stays loaded, and takes any range.
            unsafe {
                ((*(*monitor).import_ops).notify)(monitor, ptr::without_provenance(addr), len)
            }
        };
        let notifier = Notifier::start(Subscriptions::new(domain, budget()), notify)?;
        let started = ptr::from_ref(leak(Started { process, notifier })?);
        self.started.store(started.cast_mut(), Release);
        Ok(())
    }

    /// Lets go of libfabric, whose destructor is about to run, and gives a line of counters.
    pub(super) fn finish(&self) -> Option<String> {
        let (major, minor) = self.libfabric.version();
        let describe = |subscriptions: &Subscriptions| {
            format!("libfabric={major}.{minor} {}", subscriptions.counters())
        };
        let line = self.notifier().and_then(|notifier| notifier.stop(describe));
        // A debug build of libfabric asserts that this was done.
        if is_current(self.importer) && !self.has_caches.load(Relaxed) {
            let fid = self.monitor().cast::<Fid>();
            // SAFETY: the import set the operations, and no cache uses the monitor.
            unsafe { ((*(*fid).ops).close)(fid) };
        }
        line
    }
}

fn is_current(process: &Process) -> bool {
    Process::existing().is_some_and(|current| ptr::eq(current, process))
}

fn budget() -> usize {
    let entries = env::var("FI_MR_CACHE_MAX_COUNT").ok();
    let entries = entries.and_then(|text| text.trim().parse().ok());
    (entries.unwrap_or(DEFAULT_ENTRIES).saturating_mul(CACHES)).clamp(CACHES, MOST_BUDGET)
}

/// Without subscriptions, or after a panic, the answer is no.
///
/// # Safety
/// `monitor` is an [`Import`].
unsafe fn ask<T: Default>(
    monitor: *mut MemMonitor,
    question: impl FnOnce(&mut Subscriptions) -> T,
) -> T {
    // SAFETY: the caller's promise.
    let notifier = unsafe { &*monitor.cast::<Import>() }.notifier();
    let answer = notifier.and_then(|notifier| guarded(|| Ok(notifier.with(question))).ok());
    answer.unwrap_or_default()
}

/// An error would fail the domains of some providers. It is enough that nothing is then cached.
unsafe extern "C" fn start(monitor: *mut MemMonitor) -> c_int {
    // SAFETY: libfabric passes what it imported.
    let _ = guarded(|| unsafe { &*monitor.cast::<Import>() }.start());
    0
}

unsafe extern "C" fn stop(monitor: *mut MemMonitor) {
    // SAFETY: libfabric passes what it imported.
    unsafe {
        ask(monitor, Subscriptions::clear);
        (*monitor.cast::<Import>()).has_caches.store(false, Relaxed);
    }
}

/// After a refusal libfabric uses the registration once, and does not cache it.
unsafe extern "C" fn subscribe(monitor: *mut MemMonitor, addr: *const c_void, len: usize) -> c_int {
    // SAFETY: libfabric passes what it imported.
    match unsafe { ask(monitor, |all| all.subscribe((addr.addr(), len))) } {
        true => 0,
        false => -libc::EOPNOTSUPP,
    }
}

unsafe extern "C" fn unsubscribe(monitor: *mut MemMonitor, addr: *const c_void, len: usize) {
    // SAFETY: libfabric passes what it imported.
    unsafe { ask(monitor, |all| all.unsubscribe((addr.addr(), len))) }
}

unsafe extern "C" fn valid(monitor: *mut MemMonitor, addr: *const c_void, len: usize) -> bool {
    // SAFETY: libfabric passes what it imported.
    unsafe { ask(monitor, |all| all.validate((addr.addr(), len))) }
}

//! Telling threads apart, and starting the library's own.
//!
//! `std::thread`, and any `thread_local!` with a destructor, take the dynamic loader's lock, which
//! is held while a library's constructor runs. So these are plain POSIX threads and keys.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{io, ptr};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::Pid;

use super::sync::lock_uncounted;

/// An even, non-zero number that no other live thread has.
///
/// In a shared library `thread_local!` costs a call to `__tls_get_addr`; this is one instruction.
#[inline(always)]
pub(crate) fn thread_pointer() -> usize {
    let pointer: usize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the TLS ABI keeps the thread pointer's own value at offset 0 from it.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: reads a register that user space may always read.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        // SAFETY: `pthread_self` has no preconditions.
        pointer = unsafe { libc::pthread_self() } as usize;
    }
    pointer
}

/// The stack of a thread that runs the caller's code.
pub(crate) const CALLBACK_STACK: usize = 2 << 20;

/// A thread that takes none of the application's signals. Dropping the handle leaves it running.
pub(crate) struct Thread(libc::pthread_t);

/// What a new thread takes from its parent's stack.
struct Start<'a, P, W> {
    name: &'a CStr,
    steps: Mutex<Option<(P, W)>>,
    started: AtomicBool,
}

impl Thread {
    /// Runs `prepare` and then `work` on a new thread, and returns after the first. So mappings that
    /// `prepare` makes cannot land in a hole that the application is about to map again.
    ///
    /// The thread calls `malloc` only if they do.
    pub(crate) fn spawn<T>(
        name: &CStr,
        stack: usize,
        prepare: impl FnOnce() -> T + Send,
        work: impl FnOnce(T) + Send + 'static,
    ) -> io::Result<Self> {
        // SAFETY: `work` borrows nothing.
        unsafe { Self::spawn_borrowing(name, stack, prepare, work) }
    }

    /// # Safety
    /// The thread is joined before what `work` borrows goes.
    unsafe fn spawn_borrowing<T, P: FnOnce() -> T + Send, W: FnOnce(T) + Send>(
        name: &CStr,
        stack: usize,
        prepare: P,
        work: W,
    ) -> io::Result<Self> {
        extern "C" fn run<T, P: FnOnce() -> T, W: FnOnce(T)>(start: *mut c_void) -> *mut c_void {
            // SAFETY: the parent keeps it until `started` is set, after which it is not used.
            let start = unsafe { &*start.cast::<Start<'_, P, W>>() };
            let _ = nix::sys::prctl::set_name(start.name);
            avoid_real_time_parent();
            let steps = lock_uncounted(&start.steps).take();
            let ready = steps.map(|(prepare, work)| (prepare(), work));
            start.started.store(true, Release);
            if let Some((prepared, work)) = ready {
                let _ = catch_unwind(AssertUnwindSafe(|| work(prepared)));
            }
            ptr::null_mut()
        }
        let start = Start {
            name,
            steps: Mutex::new(Some((prepare, work))),
            started: AtomicBool::new(false),
        };
        let no_signals = NoSignals::new();
        let (mut thread, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: the attributes are initialised before they are used, and `run` takes `start`.
        let status = unsafe {
            let argument = ptr::from_ref(&start).cast_mut().cast();
            let mut create = |attributes| {
                libc::pthread_create(thread.as_mut_ptr(), attributes, run::<T, P, W>, argument)
            };
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), stack);
            let status = match create(attributes.as_ptr()) {
                // The program's thread-locals, which live on the stack, are larger than it.
                libc::EINVAL => create(ptr::null()),
                status => status,
            };
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            status
        };
        drop(no_signals);
        if status != 0 {
            return Err(io::Error::from_raw_os_error(status));
        }
        while !start.started.load(Acquire) {
            std::thread::sleep(Duration::from_micros(10));
        }
        // SAFETY: `pthread_create` succeeded.
        Ok(Self(unsafe { thread.assume_init() }))
    }

    /// Waits for it to end, unless it is this thread.
    pub(crate) fn join(self) {
        // SAFETY: the handle has been neither joined nor detached, and on success is forgotten.
        if unsafe {
            self.0 != libc::pthread_self() && libc::pthread_join(self.0, ptr::null_mut()) == 0
        } {
            std::mem::forget(self);
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: the handle has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.0) };
    }
}

/// Lets this thread use every CPU if it is a real-time one. Its parent may never give up its own.
fn avoid_real_time_parent() {
    // SAFETY: it takes no pointers.
    if let libc::SCHED_FIFO | libc::SCHED_RR = unsafe { libc::sched_getscheduler(0) } {
        let mut all = CpuSet::new();
        let _ = (0..CpuSet::count()).try_for_each(|cpu| all.set(cpu));
        let _ = sched_setaffinity(Pid::from_raw(0), &all);
    }
}

/// While it lives, no signal handler runs on this thread.
pub(crate) struct NoSignals(Option<SigSet>);

impl NoSignals {
    pub(crate) fn new() -> Self {
        Self(SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).ok())
    }
}

impl Drop for NoSignals {
    fn drop(&mut self) {
        let _ = self.0.map(|mask| mask.thread_set_mask());
    }
}

/// Runs `there` on a new thread while `here` runs on this one. With no thread to be had, it runs after.
pub(crate) fn side_by_side<A, B: Send>(
    name: &CStr,
    here: impl FnOnce() -> A,
    there: impl Fn() -> B + Sync,
) -> (A, B) {
    let mut outcome = None;
    let work = |()| outcome = Some(catch_unwind(AssertUnwindSafe(&there)));
    // SAFETY: the thread is joined below, and nothing unwinds before that.
    let thread = unsafe { Thread::spawn_borrowing(name, CALLBACK_STACK, || (), work) };
    let own = catch_unwind(AssertUnwindSafe(here));
    thread.into_iter().for_each(Thread::join);
    let own = own.unwrap_or_else(|panic| resume_unwind(panic));
    let other = outcome.unwrap_or_else(|| Ok(there()));
    (own, other.unwrap_or_else(|panic| resume_unwind(panic)))
}

/// A pointer for each thread, which is passed to a destructor as that thread exits.
pub(crate) struct ThreadKey {
    /// The key plus one, once there is one.
    key: AtomicUsize,
    destructor: unsafe extern "C" fn(*mut c_void),
}

impl ThreadKey {
    pub(crate) const fn new(destructor: unsafe extern "C" fn(*mut c_void)) -> Self {
        Self {
            key: AtomicUsize::new(0),
            destructor,
        }
    }

    fn key(&self) -> Option<libc::pthread_key_t> {
        if self.key.load(Acquire) == 0 {
            let mut key = 0;
            // SAFETY: a key that loses the race is deleted before anyone has used it.
            unsafe {
                if libc::pthread_key_create(&mut key, Some(self.destructor)) == 0
                    && self
                        .key
                        .compare_exchange(0, key as usize + 1, AcqRel, Acquire)
                        .is_err()
                {
                    libc::pthread_key_delete(key);
                }
            }
        }
        Some(self.key.load(Acquire).checked_sub(1)? as _)
    }

    pub(crate) fn get(&self) -> *mut c_void {
        // SAFETY: the key is never deleted.
        self.key().map_or(ptr::null_mut(), |key| unsafe {
            libc::pthread_getspecific(key)
        })
    }

    /// False if the process is out of keys or memory.
    ///
    /// # Safety
    /// The destructor may be called with `value`.
    pub(crate) unsafe fn set(&self, value: *mut c_void) -> bool {
        // SAFETY: the key is never deleted.
        self.key()
            .is_some_and(|key| unsafe { libc::pthread_setspecific(key, value) } == 0)
    }
}

/// While it lives, `pthread_cancel` does not act on this thread. Unwinding through pinfold would
/// abort the process.
pub(crate) struct NoCancel(c_int);

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

impl NoCancel {
    #[inline]
    pub(crate) fn new() -> Self {
        const PTHREAD_CANCEL_DISABLE: c_int = 1;
        let mut old = 0;
        // SAFETY: it writes only `old`.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old) };
        Self(old)
    }
}

impl Drop for NoCancel {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { pthread_setcancelstate(self.0, &mut 0) };
    }
}

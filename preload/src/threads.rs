//! This library's own threads, and keeping pinfold's from outliving the program's.
//!
//! After `pthread_exit` in `main`, a process ends with its last thread. The cache is never closed,
//! so its threads would be the last for ever. From then on, one more thread waits for that moment.

use std::ffi::{CStr, c_void};
use std::io::Write;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Release};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::stat::{Mode, stat};

pub(crate) const DMABUF: &CStr = c"pinfold-dmabuf";
pub(crate) const MONITOR: &CStr = c"pinfold-monitor";
const EXIT: &CStr = c"pinfold-exit";
const OURS: [&CStr; 5] = [DMABUF, MONITOR, EXIT, c"pinfold-reaper", c"pinfold-uffd"];
/// The kernel's workers for an io_uring, which keep no process alive.
const IO_WORKER: &[u8] = b"iou-";
const TASKS: &CStr = c"/proc/self/task";
const INTERVAL: Duration = Duration::from_millis(100);

/// The thread takes none of the program's signals. `std::thread` would wait for the loader's lock.
///
/// # Safety
/// `run` may be given `argument` on another thread.
pub(crate) unsafe fn spawn(
    run: extern "C" fn(*mut c_void) -> *mut c_void,
    argument: *mut c_void,
) -> Result<(), Errno> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let mut thread = MaybeUninit::uninit();
    // SAFETY: the caller's promise, and only a thread that was started is detached.
    let status = unsafe {
        match libc::pthread_create(thread.as_mut_ptr(), ptr::null(), run, argument) {
            0 => libc::pthread_detach(thread.assume_init()),
            status => status,
        }
    };
    let _ = mask.thread_set_mask();
    (status == 0).then_some(()).ok_or(Errno::from_raw(status))
}

const MAIN_HAS_ENDED: u8 = 1;
const CACHE_IS_OPEN: u8 = 2;
static EVENTS: AtomicU8 = AtomicU8::new(0);

/// Only the main thread has a value for it. Its destructor runs at `pthread_exit`, but not at `exit`.
static MAIN_KEY: OnceLock<libc::pthread_key_t> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    extern "C" fn main_has_ended(_: *mut c_void) {
        note(MAIN_HAS_ENDED);
    }
    extern "C" fn mark_main() {
        // SAFETY: the key is live, and its value is never read.
        (MAIN_KEY.get()).map(|&key| unsafe { libc::pthread_setspecific(key, ptr::dangling()) });
    }
    extern "C" fn in_child() {
        EVENTS.store(0, Release);
        mark_main();
    }
    let mut key = 0;
    // SAFETY: this library is never unloaded, and the handler only stores words.
    unsafe {
        if libc::pthread_key_create(&mut key, Some(main_has_ended)) == 0 {
            let _ = MAIN_KEY.set(key);
            mark_main();
            libc::pthread_atfork(None, None, Some(in_child));
        }
    }
}

pub(crate) fn note_open_cache() {
    note(CACHE_IS_OPEN);
}

fn note(event: u8) {
    extern "C" fn exit_when_alone(_: *mut c_void) -> *mut c_void {
        let _ = nix::sys::prctl::set_name(EXIT);
        while !are_alone() {
            std::thread::sleep(INTERVAL);
        }
        // SAFETY: libc does the same on the last thread, and the program has no other.
        unsafe { libc::exit(0) }
    }
    if EVENTS.fetch_or(event, AcqRel) == (MAIN_HAS_ENDED | CACHE_IS_OPEN) & !event {
        // SAFETY: it does not use its argument.
        let _ = unsafe { spawn(exit_when_alone, ptr::null_mut()) };
    }
}

/// A listing can miss a thread while others come and go, so it is checked against the count.
fn are_alone() -> bool {
    let count = || Some(stat(TASKS).ok()?.st_nlink as usize - 2);
    let before = count();
    before.is_some() && count_if_none_is_the_programs() == before && count() == before
}

fn count_if_none_is_the_programs() -> Option<usize> {
    // SAFETY: the folder is open until the end, and an entry is used before the next is read.
    unsafe {
        let folder = NonNull::new(libc::opendir(TASKS.as_ptr()))?.as_ptr();
        let next_id = || {
            let entry = NonNull::new(libc::readdir(folder))?.as_ptr();
            let name = CStr::from_ptr((&raw const (*entry).d_name).cast());
            Some(name.to_str().ok().and_then(|name| name.parse().ok()))
        };
        let mut ids = std::iter::from_fn(next_id).flatten();
        let count = ids.try_fold(0, |count, id| is_ours_or_ended(id)?.then_some(count + 1));
        libc::closedir(folder);
        count
    }
}

fn is_ours_or_ended(id: u32) -> Option<bool> {
    let (mut path, mut line) = ([0; 40], [0; 64]);
    write!(&mut path[..], "/proc/self/task/{id}/stat").ok()?;
    let path = CStr::from_bytes_until_nul(&path).ok()?;
    let file = open(path, OFlag::O_CLOEXEC, Mode::empty()).ok()?;
    nix::unistd::read(file, &mut line).ok()?;
    // It starts with "ID (NAME) STATE".
    let start = line.iter().position(|&byte| byte == b'(')? + 1;
    let end = line.iter().rposition(|&byte| byte == b')')?;
    let (name, state) = (line.get(start..end)?, *line.get(end + 2)?);
    Some(
        state == b'Z' || name.starts_with(IO_WORKER) || OURS.iter().any(|it| it.to_bytes() == name),
    )
}

//! Becoming the program, which inherits just what this process did.

use std::ffi::{CString, OsString};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStringExt;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

use super::environment::Environment;

// Before `main`, Rust's runtime ignores SIGPIPE, and opens /dev/null for a closed standard stream.
static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);
static WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_RUNTIME: extern "C" fn() = note_inheritance;

extern "C" fn note_inheritance() {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: both calls only ask, and zero bytes are a valid action.
    unsafe {
        libc::sigaction(libc::SIGPIPE, ptr::null(), action.as_mut_ptr());
        SIGPIPE_WAS_IGNORED.store(action.assume_init().sa_sigaction == libc::SIG_IGN, Relaxed);
        for (was_closed, fd) in WAS_CLOSED.iter().zip(0..) {
            was_closed.store(libc::fcntl(fd, libc::F_GETFD) < 0, Relaxed);
        }
    }
}

/// Returns only on failure.
pub(super) fn replace_with(command: &[OsString], environment: &Environment) -> Errno {
    let c_string = |text: OsString| CString::new(text.into_vec()).expect("it came from C strings");
    let arguments: Vec<_> = command.iter().cloned().map(c_string).collect();
    let assignment = |(name, value)| c_string([name, value].join("=".as_ref()));
    let variables: Vec<_> = environment.whole().map(assignment).collect();
    // SAFETY: no handler is installed, and the descriptors stay open until the program starts.
    unsafe {
        if !SIGPIPE_WAS_IGNORED.load(Relaxed) {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        }
        for (_, fd) in WAS_CLOSED
            .iter()
            .zip(0..)
            .filter(|(was, _)| was.load(Relaxed))
        {
            libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        }
    }
    let Err(errno) = nix::unistd::execvpe(&arguments[0], &arguments, &variables);
    errno
}

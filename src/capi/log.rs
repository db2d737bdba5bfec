//! Log callbacks, as a logger behind the `log` facade.
//!
//! The C libraries have their own copy of the facade, so this logger takes no other's place.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::RwLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use log::{LevelFilter, Log, Metadata, Record};

use super::boundary::{Context, call, null};
use crate::callback::assert_no_lock_held;
use crate::sys::fork::PerProcess;
use crate::sys::sync::{read_lock, write_lock};
use crate::sys::text::MallocText;
use crate::{Error, ErrorKind, Result};

/// A failure that no call could report.
pub const PINFOLD_LOG_ERROR: u32 = 1;
/// Something that the user should put right, such as an unknown `PINFOLD_*` variable.
pub const PINFOLD_LOG_WARN: u32 = 2;
/// A slower way was taken, and why.
pub const PINFOLD_LOG_INFO: u32 = 3;
/// Detail, including the text of every error that a call gives.
pub const PINFOLD_LOG_DEBUG: u32 = 4;

/// Takes one message, which has no final newline and lasts for the call.
pub type pinfold_log_callback =
    Option<unsafe extern "C" fn(ctx: *mut c_void, level: u32, message: *const c_char)>;

#[derive(Clone, Copy)]
struct Listener {
    level: u32,
    callback: unsafe extern "C" fn(*mut c_void, u32, *const c_char),
    ctx: Context,
}

/// The list is replaced whole, and its lock is apart, so that a forked child inherits a sound
/// list and no held lock.
struct Listeners {
    list: AtomicPtr<Vec<Listener>>,
    lock: PerProcess<RwLock<()>>,
}

static LISTENERS: Listeners = Listeners {
    list: AtomicPtr::new(ptr::null_mut()),
    lock: PerProcess::new(),
};

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

impl Listeners {
    /// # Safety
    /// The lock is held for as long as the result is used.
    unsafe fn current(&self) -> &[Listener] {
        // SAFETY: a list is freed only under the write lock.
        unsafe { self.list.load(Acquire).as_ref() }.map_or(&[], Vec::as_slice)
    }

    fn change(&'static self, change: impl FnOnce(&mut Vec<Listener>) -> Result<()>) -> Result<()> {
        if IN_CALLBACK.get() {
            let cause = "a log callback cannot add or remove one";
            return Err(Error::new(ErrorKind::Busy, libc::EDEADLK, cause)
                .remedy("do it after the callback returns"));
        }
        let _writing = write_lock(self.lock.get());
        // SAFETY: the lock is held.
        let mut list = unsafe { self.current() }.to_vec();
        change(&mut list)?;
        if log::set_logger(self).is_err() && !ptr::addr_eq(log::logger(), self) {
            let cause = "the Rust program that pinfold is built into has a logger";
            return Err(Error::new(ErrorKind::Busy, libc::EBUSY, cause)
                .remedy("read pinfold's messages there"));
        }
        let most = list.iter().map(|listener| listener.level).max();
        let most = LevelFilter::iter().nth(most.unwrap_or(0) as usize);
        log::set_max_level(most.unwrap_or(LevelFilter::Trace));
        let old = self.list.swap(Box::into_raw(Box::new(list)), AcqRel);
        if !old.is_null() {
            // SAFETY: it came from a box, and the write lock keeps readers out.
            drop(unsafe { Box::from_raw(old) });
        }
        Ok(())
    }
}

impl Log for Listeners {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().split("::").next() == Some("pinfold") && !IN_CALLBACK.get()
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        assert_no_lock_held();
        let level = record.level() as u32;
        let Some(text) = MallocText::new(record.args()) else {
            return;
        };
        let _reading = read_lock(self.lock.get());
        IN_CALLBACK.set(true);
        // SAFETY: the lock is held.
        for listener in unsafe { self.current() } {
            if level <= listener.level {
                // SAFETY: its owner keeps it callable until removal, which waits for the lock.
                unsafe { (listener.callback)(listener.ctx.get(), level, text.as_ptr()) };
            }
        }
        IN_CALLBACK.set(false);
    }

    fn flush(&self) {}
}

/// Sends `callback` the whole process's messages, from `PINFOLD_LOG_ERROR` to `level`, beside any
/// other library's callback. It runs on any thread, several at once, and must not call pinfold.
/// The caller keeps `ctx` until it removes the callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_log_add(
    level: u32,
    callback: pinfold_log_callback,
    ctx: *mut c_void,
) -> c_int {
    call(|| {
        let callback = callback.ok_or_else(|| null("callback"))?;
        let levels = [
            PINFOLD_LOG_ERROR,
            PINFOLD_LOG_WARN,
            PINFOLD_LOG_INFO,
            PINFOLD_LOG_DEBUG,
        ];
        if !levels.contains(&level) {
            return Err(Error::invalid(format!("{level} is not a log level"))
                .remedy("use one from PINFOLD_LOG_ERROR to PINFOLD_LOG_DEBUG"));
        }
        LISTENERS.change(|list| {
            list.push(Listener {
                level,
                callback,
                ctx: Context::new(ctx),
            });
            Ok(())
        })
    })
}

/// Undoes one `pinfold_log_add` of this callback and `ctx`, and waits until its calls have
/// returned. Gives -ENOENT if there was none.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_log_remove(callback: pinfold_log_callback, ctx: *mut c_void) -> c_int {
    call(|| {
        let callback = callback.ok_or_else(|| null("callback"))?;
        LISTENERS.change(|list| {
            let found = list.iter().position(|listener| {
                ptr::fn_addr_eq(listener.callback, callback) && listener.ctx.get() == ctx
            });
            let missing = || {
                let cause = "there is no such log callback";
                Error::new(ErrorKind::InvalidInput, libc::ENOENT, cause)
                    .remedy("pass the callback and `ctx` that were added")
            };
            list.remove(found.ok_or_else(missing)?);
            Ok(())
        })
    })
}

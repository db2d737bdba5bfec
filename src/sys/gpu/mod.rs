//! The GPU vendors' libraries: finding them in the process, and calling them.

pub(crate) mod exit;
mod fork;
pub(crate) mod loaded;

pub(crate) use fork::Generation;

pub(crate) fn page_size() -> usize {
    // SAFETY: it takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

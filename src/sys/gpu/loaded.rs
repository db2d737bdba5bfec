//! Which vendors' libraries the process has loaded, found without the dynamic loader's locks.

use std::cell::Cell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libloading::os::unix::{Library, RTLD_NOW};

use super::link_map::{Snapshot, file_name, is_as_at_start_up};
use crate::sys::fork::PerProcess;
use crate::sys::sync::{locks_held, read_lock, write_lock};

/// A library that shows a GPU may be in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lib {
    Cuda,
    ZeLoader,
    /// The Level Zero loader loads it only when it is initialised.
    ZeIntelGpu,
    Hip,
    /// The runtime under HIP.
    Hsa,
}

const STEMS: [(Lib, &str); 5] = [
    (Lib::Cuda, "libcuda"),
    (Lib::ZeLoader, "libze_loader"),
    (Lib::ZeIntelGpu, "libze_intel_gpu"),
    (Lib::Hip, "libamdhip64"),
    (Lib::Hsa, "libhsa-runtime64"),
];

/// The last walk of the loader's list, and what it found.
static LAST: PerProcess<RwLock<Option<(Snapshot, Loaded)>>> = PerProcess::new();

/// A walk has found none of them, so none was loaded with the program.
static NONE_AT_START_UP: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// See [`Loaded::once_for`].
    static REMEMBERED: Cell<Option<Loaded>> = const { Cell::new(None) };
}

/// A set of libraries, with one bit for each [`Lib`].
#[derive(Clone, Copy)]
pub(crate) struct Loaded(u8);

impl Loaded {
    /// Whether a few loads show that there is none.
    #[inline]
    pub(crate) fn is_plainly_empty() -> bool {
        NONE_AT_START_UP.load(Relaxed) && is_as_at_start_up()
    }

    /// It walks the loader's list only if that has changed. `None` if it would have to walk each time.
    pub(crate) fn if_quick() -> Option<Self> {
        if let remembered @ Some(_) = REMEMBERED.get() {
            return remembered;
        }
        if let Some((snapshot, loaded)) = &*read_lock(LAST.get())
            && snapshot.is_current()?
        {
            return Some(*loaded);
        }
        Self::walk()
    }

    /// Runs look-ups of memory that exists already, with one look at the list for all of them.
    pub(crate) fn once_for<T>(look_ups: impl FnOnce() -> T) -> T {
        struct Restore(Option<Loaded>);
        impl Drop for Restore {
            fn drop(&mut self) {
                REMEMBERED.set(self.0);
            }
        }
        let now = (!Self::is_plainly_empty()).then(Self::if_quick).flatten();
        let _restore = Restore(REMEMBERED.replace(now));
        look_ups()
    }

    /// None if the list of libraries cannot be read.
    pub(crate) fn now() -> Option<Self> {
        Self::if_quick().or_else(Self::walk)
    }

    pub(crate) fn has(self, lib: Lib) -> bool {
        self.0 & (1 << lib as u8) != 0
    }

    fn walk() -> Option<Self> {
        let (snapshot, paths) = Snapshot::take()?;
        let libs = paths.iter().filter_map(|path| Lib::at(path));
        let loaded = Self(libs.fold(0, |bits, lib| bits | 1 << lib as u8));
        NONE_AT_START_UP.fetch_or(loaded.0 == 0, Relaxed);
        *write_lock(LAST.get()) = Some((snapshot, loaded));
        Some(loaded)
    }
}

impl Lib {
    /// The process's own copy, wherever it came from, such as a Python wheel. If there is one, this
    /// waits for the loader's lock.
    pub(crate) fn open_loaded(self) -> Option<Library> {
        debug_assert_eq!(
            locks_held(),
            0,
            "the loader's lock would be taken under one of ours"
        );
        if Loaded::if_quick().is_some_and(|loaded| !loaded.has(self)) {
            return None;
        }
        let (_, paths) = Snapshot::take()?;
        let path = paths.iter().find(|path| Self::at(path) == Some(self))?;
        // SAFETY: the library is loaded already, so none of its code runs.
        unsafe { Library::open(Some(OsStr::from_bytes(path)), RTLD_NOW | libc::RTLD_NOLOAD) }.ok()
    }

    /// Matches any version, and the hash that wheels put after a library's name.
    fn at(path: &[u8]) -> Option<Self> {
        let name = file_name(path);
        STEMS.into_iter().find_map(|(lib, stem)| {
            let rest = name.strip_prefix(stem.as_bytes())?;
            let rest = match rest.strip_prefix(b"-") {
                Some(hash) => &hash[hash.iter().position(|byte| !byte.is_ascii_hexdigit())?..],
                None => rest,
            };
            rest.starts_with(b".so").then_some(lib)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_are_known_by_any_of_their_file_names() {
        for (path, lib) in [
            ("/usr/lib64/libcuda.so.1", Some(Lib::Cuda)),
            ("libcuda.so", Some(Lib::Cuda)),
            ("/usr/local/cuda/lib64/libcudart.so.12", None),
            ("/opt/libcuda.so.d/libc.so.6", None),
            ("/venv/torch/lib/libamdhip64.so", Some(Lib::Hip)),
            ("/opt/rocm/lib/libamdhip64.so.7.0.70000", Some(Lib::Hip)),
            ("/x.libs/libze_loader-3f2a9c01.so.1.21", Some(Lib::ZeLoader)),
            ("libcuda-hooks.so", None),
            ("", None),
        ] {
            assert_eq!(Lib::at(path.as_bytes()), lib, "{path}");
        }
    }
}

//! Which vendors' libraries the process has loaded, found without loading any.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use libloading::os::unix::{Library, RTLD_NOW};

use super::loader_lock::without_forks;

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

/// The loader's count of libraries ever added, above a byte with one bit for each [`Lib`].
static SEEN: AtomicU64 = AtomicU64::new(0);

/// Whether any is loaded. Unless a library was loaded since the last call, it looks at only one.
pub(crate) fn any() -> bool {
    present() != 0
}

impl Lib {
    pub(crate) fn is_loaded(self) -> bool {
        present() & (1 << self as u8) != 0
    }

    /// The process's own copy, wherever it came from, such as a Python wheel.
    pub(crate) fn open_loaded(self) -> Option<Library> {
        let mut found = None;
        each_library(|_, path| {
            found = (Self::at(path) == Some(self)).then(|| PathBuf::from(OsStr::from_bytes(path)));
            found.is_none()
        });
        // SAFETY: the library is loaded already, so none of its code runs.
        unsafe { Library::open(Some(found?), RTLD_NOW | libc::RTLD_NOLOAD) }.ok()
    }

    /// Matches any version, and the hash that wheels put after a library's name.
    fn at(path: &[u8]) -> Option<Self> {
        let name = path.rsplit(|&byte| byte == b'/').next()?;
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

fn present() -> u8 {
    let seen = SEEN.load(Ordering::Relaxed);
    let mut now = 0;
    each_library(|added, path| {
        if added == seen >> 8 {
            now = seen;
            return false;
        }
        now |= added << 8 | Lib::at(path).map_or(0, |lib| 1 << lib as u8);
        true
    });
    if now != seen {
        SEEN.store(now, Ordering::Relaxed);
    }
    now as u8
}

/// Calls `visit` with the count of libraries ever added, and each path, while it returns true.
fn each_library<F: FnMut(u64, &[u8]) -> bool>(mut visit: F) {
    unsafe extern "C" fn step<F: FnMut(u64, &[u8]) -> bool>(
        info: *mut libc::dl_phdr_info,
        _size: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and the pointer given below.
        let (info, visit) = unsafe { (&*info, &mut *visit.cast::<F>()) };
        let path = match info.dlpi_name.is_null() {
            true => c"",
            // SAFETY: the name is a C string for as long as the library is loaded.
            false => unsafe { CStr::from_ptr(info.dlpi_name) },
        };
        c_int::from(!visit(info.dlpi_adds, path.to_bytes()))
    }
    // SAFETY: `step` takes the pointer for what it is, and only during the call.
    without_forks(|| unsafe { libc::dl_iterate_phdr(Some(step::<F>), (&raw mut visit).cast()) });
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

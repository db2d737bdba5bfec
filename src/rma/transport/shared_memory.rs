//! When an endpoint of libfabric's `shm` must not be closed.
//!
//! Closing one unmaps its region under the other endpoints of this process, and crashes if it knows
//! of a peer whose region had gone. Such an endpoint is leaked. It does nothing unless it is polled.

use std::path::{Path, PathBuf};
use std::sync::Once;

use crate::libfabric::Endpoint;

/// The file of an endpoint whose address is such as `fi_shm://1234:0:7`.
fn region_of(address: &[u8]) -> Option<PathBuf> {
    let (_, name) = str::from_utf8(address)
        .ok()?
        .trim_end_matches('\0')
        .rsplit_once('/')?;
    Some(Path::new("/dev/shm").join(name))
}

pub(super) fn has_region(address: &[u8]) -> bool {
    region_of(address).is_some_and(|file| file.exists())
}

pub(super) fn is_of_this_process(address: &[u8]) -> bool {
    let start = format!("/dev/shm/{}:", std::process::id());
    region_of(address).is_some_and(|file| file.to_string_lossy().starts_with(&start))
}

/// Has the files of the endpoints that are still open removed as the process exits.
pub(super) fn remove_files_at_exit() {
    extern "C" fn remove() {
        let start = format!("{}:", std::process::id());
        let files = std::fs::read_dir("/dev/shm")
            .into_iter()
            .flatten()
            .flatten();
        for file in files.filter(|file| file.file_name().to_string_lossy().starts_with(&start)) {
            let _ = std::fs::remove_file(file.path());
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handler takes no lock.
    ONCE.call_once(|| _ = unsafe { libc::atexit(remove) });
}

pub(super) fn leak(endpoint: Endpoint) {
    if let Some(file) = endpoint
        .address()
        .ok()
        .and_then(|address| region_of(&address))
    {
        let _ = std::fs::remove_file(file);
    }
    std::mem::forget(endpoint);
}

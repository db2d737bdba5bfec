//! When an endpoint of libfabric's `shm` must not be closed.
//!
//! Closing one unmaps its region under the other endpoints of this process, and crashes if it knows
//! of a peer whose region had gone. Such an endpoint is leaked. It does nothing unless it is polled.

use std::path::{Path, PathBuf};

use crate::sys::fabric::Endpoint;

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

//! The machine's RDMA devices.

use std::ffi::CStr;
use std::ptr::NonNull;

use pinfold::{Error, ErrorKind, Result};

use super::errno_of;
use super::ffi::{ibv_context, ibv_device};
use super::{Verbs, created};

struct DeviceList {
    verbs: Verbs,
    /// Absent where the kernel has no RDMA support.
    list: Option<NonNull<*mut ibv_device>>,
    len: usize,
}

impl DeviceList {
    fn new(verbs: Verbs) -> Result<Self> {
        let mut len = 0;
        // SAFETY: `len` is writable.
        let list = match created(unsafe { (verbs.ibv_get_device_list)(&mut len) }) {
            Ok(list) => Some(list),
            Err(error) if errno_of(&error) == libc::ENOSYS => None,
            Err(error) => return Err(Error::system(error, "cannot list the RDMA devices")),
        };
        let len = usize::try_from(len).unwrap_or(0);
        Ok(Self { verbs, list, len })
    }

    fn iter(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        self.list.iter().flat_map(|list| {
            // SAFETY: the list holds `len` devices until it is freed.
            (0..self.len).map(|at| unsafe {
                let device = list.add(at).read();
                (name_of(device), device)
            })
        })
    }

    /// Shorter names first, so that mlx5_2 comes before mlx5_10.
    fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.iter().map(|(name, _)| name).collect();
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if let Some(list) = self.list {
            // SAFETY: the list is ours, and open devices outlive it.
            unsafe { (self.verbs.ibv_free_device_list)(list.as_ptr()) }
        }
    }
}

/// # Safety
/// `device` is in a live list, or open.
pub(super) unsafe fn name_of(device: *const ibv_device) -> String {
    // SAFETY: the caller's promise, and libibverbs ends every name with a NUL.
    let name = unsafe { CStr::from_ptr((*device).name.as_ptr()) };
    name.to_string_lossy().into_owned()
}

/// The names of the RDMA devices, in an order that is the same on like machines.
pub(crate) fn device_names() -> Result<Vec<String>> {
    Ok(DeviceList::new(Verbs::system()?)?.names())
}

/// Opens a device by name. Case matters only where it tells two devices apart.
pub(super) fn open(verbs: Verbs, name: &str) -> Result<NonNull<ibv_context>> {
    let (list, name) = (DeviceList::new(verbs)?, name.trim());
    let found = (list.iter().find(|(known, _)| known == name)).or_else(|| {
        list.iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name))
    });
    let Some((name, device)) = found else {
        let remedy = match list.names().as_slice() {
            [] => "this machine has none; see `rdma link`, and install ibverbs-providers".into(),
            names => format!("choose from {}", names.join(", ")),
        };
        let cause = format!("there is no RDMA device named {name:?}");
        return Err(Error::new(ErrorKind::Unavailable, libc::ENODEV, cause).remedy(remedy));
    };
    // SAFETY: the device belongs to the live list.
    unsafe { open_device(verbs, device, &name) }
}

/// # Safety
/// `device` is in a live list of `verbs`, or open.
pub(super) unsafe fn open_device(
    verbs: Verbs,
    device: *mut ibv_device,
    name: &str,
) -> Result<NonNull<ibv_context>> {
    // SAFETY: the caller's promise.
    created(unsafe { (verbs.ibv_open_device)(device) }).map_err(|error| {
        Error::system(error, format!("cannot open RDMA device {name}"))
            .remedy("check that this user may read and write its file in /dev/infiniband")
    })
}

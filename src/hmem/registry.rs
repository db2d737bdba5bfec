//! The back end behind each kind.

use std::sync::OnceLock;

use super::backend::Backend;
use super::backends::{self, Custom};
use super::kind::{CustomKind, Kind, MAX_CUSTOM};
use crate::{Error, ErrorKind, Result};

/// Filled from the front, and never emptied.
static CUSTOM: [OnceLock<&'static Custom>; MAX_CUSTOM] = [const { OnceLock::new() }; MAX_CUSTOM];

impl Kind {
    /// Adds a kind for the rest of the process's life. There is room for 64.
    pub fn add(backend: impl Backend) -> Result<Self> {
        let name = backend.name();
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if name.is_empty() || !name.bytes().all(plain) {
            return Err(Error::invalid(format!("{name:?} cannot name a kind"))
                .remedy("use letters, digits, - and _"));
        }
        let taken = || {
            Error::new(
                ErrorKind::InvalidInput,
                libc::EEXIST,
                format!("there is already a kind named {name:?}"),
            )
            .remedy("add each kind once, under its own name")
        };
        if name.parse::<Self>().is_ok() {
            return Err(taken());
        }
        let backend = Box::new(backend);
        let ours: &'static Custom = Box::leak(Box::new(Custom { name, backend }));
        for (index, entry) in CUSTOM.iter().enumerate() {
            let found = *entry.get_or_init(|| ours);
            let kind = Self::Custom(CustomKind::publish(index, found.name));
            if std::ptr::eq(found, ours) {
                return Ok(kind);
            }
            // Another thread may have added the same name since the check above.
            if found.name.eq_ignore_ascii_case(name) {
                return Err(taken());
            }
        }
        let cause = format!("a process can add at most {MAX_CUSTOM} kinds of memory");
        Err(Error::new(ErrorKind::Limit, libc::ENOSPC, cause))
    }

    pub(super) fn backend(self) -> &'static dyn Backend {
        match self {
            Self::System => &backends::System,
            Self::Cuda => &backends::Cuda,
            Self::Ze => &backends::Ze,
            Self::Hip => &backends::Hip,
            Self::Custom(custom) => *CUSTOM[custom.index()].wait(),
        }
    }

    /// Whether this is a vendor's kind whose back end may yet have to call the dynamic loader to
    /// answer `is_active` and `query`.
    pub(super) fn needs_loader(self) -> bool {
        match self {
            Self::Cuda => !backends::Cuda::is_started(),
            Self::Ze => !backends::Ze::is_started(),
            Self::Hip => !backends::Hip::is_started(),
            Self::System | Self::Custom(_) => false,
        }
    }
}

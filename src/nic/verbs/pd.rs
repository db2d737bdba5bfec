//! A protection domain, with what pinfold keeps for it as a NIC.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::io;
use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock};

use super::OdpCapabilities;
use super::published::PublishedKeys;
use super::windows::Windows;
use crate::hmem::Kind;
use crate::sys::verbs::ffi::*;
use crate::sys::verbs::{Owned, RawPd, keys_of};
use crate::{Access, Error, ErrorKind, Keys, Request, Result};

/// How a verbs NIC registers memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NicOptions {
    /// Lets the NIC reorder its PCIe writes, which some platforms need for full bandwidth.
    ///
    /// A message's last byte may then land before its first, so only a completion shows that
    /// it has arrived. NICs without the feature ignore it. Off by default, which leaves it to
    /// [`Config::relaxed_ordering`](field@crate::Config::relaxed_ordering).
    pub relaxed_ordering: bool,
}

impl NicOptions {
    /// Sets [`relaxed_ordering`](field@Self::relaxed_ordering).
    #[must_use]
    pub fn relaxed_ordering(mut self, on: bool) -> Self {
        self.relaxed_ordering = on;
        self
    }
}

/// An on-demand memory region.
pub(crate) struct OdpMr(pub(super) Owned<ibv_mr>);

impl OdpMr {
    pub(crate) fn keys(&self) -> Keys {
        // SAFETY: the region is live.
        unsafe { keys_of(self.0.get()) }
    }
}

/// What a protection domain remembers of on-demand paging.
#[derive(Default)]
pub(super) struct Paging {
    pub(super) capabilities: OnceLock<Result<OdpCapabilities>>,
    /// The regions of the whole address space, by their access flags.
    pub(super) whole: Mutex<BTreeMap<u32, Arc<OdpMr>>>,
}

/// A verbs NIC.
pub(crate) struct Pd {
    relaxed_ordering: bool,
    published: PublishedKeys,
    /// These two hold verbs objects, so they are dropped before `raw`.
    pub(super) paging: Paging,
    windows: Windows,
    raw: Arc<RawPd>,
}

/// Gives the `Arc`, which queues clone to keep the protection domain alive.
impl Deref for Pd {
    type Target = Arc<RawPd>;

    fn deref(&self) -> &Arc<RawPd> {
        &self.raw
    }
}

impl Pd {
    /// Opens a device, and makes a protection domain on it.
    pub(crate) fn open(name: &str, options: &NicOptions) -> Result<Self> {
        Ok(Self::new(RawPd::open(name)?, options))
    }

    /// Uses the caller's protection domain.
    ///
    /// # Safety
    /// As for [`RawPd::borrow`].
    pub(crate) unsafe fn borrow(pd: *mut c_void, options: &NicOptions) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self::new(unsafe { RawPd::borrow(pd) }?, options))
    }

    fn new(raw: RawPd, options: &NicOptions) -> Self {
        Self {
            // A library too old to pass the flag is like a NIC that ignores it.
            relaxed_ordering: options.relaxed_ordering && raw.verbs().ibv_reg_mr_iova2.is_some(),
            published: PublishedKeys::new(&raw),
            paging: Paging::default(),
            // SAFETY: it is dropped first, and each lease that has a window keeps `self` alive.
            windows: unsafe { Windows::new(&raw) },
            raw: Arc::new(raw),
        }
    }

    /// Follows the domain's setting, ahead of any registration.
    pub(crate) fn set_relaxed_ordering(&mut self, setting: Option<bool>) {
        match setting {
            Some(true) => self.relaxed_ordering = self.verbs().ibv_reg_mr_iova2.is_some(),
            Some(false) => self.ordering().never_relax_unasked(),
            None => {}
        }
    }

    pub(crate) fn published_keys(&self) -> &PublishedKeys {
        &self.published
    }

    pub(crate) fn windows(&self) -> &Windows {
        &self.windows
    }

    /// Whether a registration with these flags lets windows be bound to it.
    pub(crate) fn allows_binding(&self, access: Access) -> bool {
        access.contains(Access::BINDABLE) && self.windows.are_offered()
    }

    /// Whether registrations ask for relaxed ordering.
    pub(crate) fn relaxed_ordering(&self) -> bool {
        self.relaxed_ordering || self.ordering().must_relax()
    }

    /// Whether a registration with these flags does.
    pub(crate) fn relaxes(&self, access: Access) -> bool {
        self.relaxed_ordering()
            || access.contains(Access::RELAXED_ORDERING) && self.verbs().ibv_reg_mr_iova2.is_some()
    }

    /// Whether a team, a window or a lease that pages on demand holds it beside `known` other handles.
    pub(crate) fn is_shared(this: &Arc<Self>, known: usize) -> bool {
        Arc::strong_count(this) > known || Arc::strong_count(&this.raw) > 1
    }

    /// Destroys what is kept on it for later leases.
    pub(crate) fn release_idle(&self) {
        self.release_whole_address_space();
        self.windows.release_idle();
    }

    pub(super) fn access_flags(&self, access: Access) -> ibv_access_flags {
        let ordering = match self.relaxes(access) {
            true => IBV_ACCESS_RELAXED_ORDERING,
            false => 0,
        };
        let binding = match self.allows_binding(access) {
            true => IBV_ACCESS_MW_BIND,
            false => 0,
        };
        (access.with_implied() & Access::all()).bits() | ordering | binding
    }

    /// Explains why `verb` refused `request`.
    pub(super) fn refusal(&self, verb: &str, request: &Request<'_>, error: &io::Error) -> Error {
        let error = self.explain_refusal(verb, request.addr, request.len, error);
        let unavailable =
            |error: Error, remedy| error.with_kind(ErrorKind::Unavailable).remedy(remedy);
        match error.errno() {
            libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS if request.dmabuf.is_some() => {
                unavailable(
                    error,
                    "this NIC's driver cannot register a dma-buf; copy through host memory",
                )
            }
            libc::EFAULT if request.kind != Kind::System => unavailable(
                error,
                "load the GPU's peer-memory module, or copy through host memory",
            ),
            _ => error,
        }
    }
}

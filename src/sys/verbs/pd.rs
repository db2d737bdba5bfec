//! A protection domain, the caller's or pinfold's own.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::{self, NonNull};

use pinfold::{Error, ErrorKind, Result};

use super::ffi::*;
use super::ordering::Ordering;
use super::{Owned, Verbs, created, devices, inline, status};

/// A protection domain, and what is known of its device.
pub(crate) struct RawPd {
    verbs: Verbs,
    pd: NonNull<ibv_pd>,
    context: *mut ibv_context,
    name: String,
    limits: ibv_device_attr,
    ordering: Ordering,
    /// Dropped in this order, and after every field above.
    owned: Option<(Owned<ibv_pd>, Owned<ibv_context>)>,
}

// SAFETY: verbs objects may be used from any thread, and from several at once.
unsafe impl Send for RawPd {}
// SAFETY: as above.
unsafe impl Sync for RawPd {}

impl RawPd {
    /// Opens a device, and makes a protection domain on it.
    pub(crate) fn open(name: &str) -> Result<Self> {
        let verbs = Verbs::system()?;
        // SAFETY: the context is new.
        unsafe { Self::on_context(verbs, devices::open(verbs, name)?, name) }
    }

    /// Opens its device once more, and makes a protection domain there.
    pub(crate) fn reopen(&self) -> Result<Self> {
        // SAFETY: an open context keeps its device, and the other context is new.
        unsafe {
            let context = devices::open_device(self.verbs, (*self.context).device, &self.name)?;
            Self::on_context(self.verbs, context, &self.name)
        }
    }

    /// Another handle, which owns nothing.
    ///
    /// # Safety
    /// The result is not used once `self` is dropped.
    pub(crate) unsafe fn alias(&self) -> Self {
        Self {
            name: self.name.clone(),
            ordering: Ordering::new(&self.verbs),
            owned: None,
            ..*self
        }
    }

    /// # Safety
    /// `verbs` opened the context, and nothing else closes it.
    unsafe fn on_context(verbs: Verbs, context: NonNull<ibv_context>, name: &str) -> Result<Self> {
        // SAFETY: both objects are ours, and `owned` keeps them as long as `Self`.
        unsafe {
            let context = Owned::new(context, verbs.ibv_close_device);
            let pd = created((verbs.ibv_alloc_pd)(context.as_ptr())).map_err(|error| {
                Error::system(error, format!("cannot make a protection domain on {name}"))
            })?;
            let pd = Owned::new(pd, verbs.ibv_dealloc_pd);
            let mut opened = Self::describe(verbs, pd.get())?;
            opened.owned = Some((pd, context));
            Ok(opened)
        }
    }

    /// Uses the caller's protection domain.
    ///
    /// # Safety
    /// `pd` is null, or a `struct ibv_pd *` that outlives the result.
    pub(crate) unsafe fn borrow(pd: *mut c_void) -> Result<Self> {
        let pd = NonNull::new(pd.cast::<ibv_pd>())
            // SAFETY: the caller's promise.
            .filter(|pd| unsafe { !pd.as_ref().context.is_null() })
            .ok_or_else(|| {
                Error::invalid("the protection domain is null or has no context")
                    .remedy("pass what ibv_alloc_pd returned")
            })?;
        // SAFETY: the caller's promise.
        unsafe { Self::describe(Verbs::serving(pd.as_ref().context)?, pd) }
    }

    /// # Safety
    /// `pd` was made by `verbs`, and outlives the result.
    unsafe fn describe(verbs: Verbs, pd: NonNull<ibv_pd>) -> Result<Self> {
        // SAFETY: a protection domain keeps its context and device alive.
        let (context, name) = unsafe {
            let context = pd.as_ref().context;
            (context, devices::name_of((*context).device))
        };
        let mut limits = ibv_device_attr::default();
        // SAFETY: the context is open.
        status(unsafe { (verbs.ibv_query_device)(context, &mut limits) })
            .map_err(|error| Error::system(error, format!("cannot query RDMA device {name}")))?;
        Ok(Self {
            verbs,
            pd,
            context,
            name,
            limits,
            ordering: Ordering::new(&verbs),
            owned: None,
        })
    }

    /// The device's name, such as `mlx5_0`.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_pd {
        self.pd.as_ptr()
    }

    pub(crate) fn context(&self) -> *mut ibv_context {
        self.context
    }

    pub(crate) fn verbs(&self) -> &Verbs {
        &self.verbs
    }

    pub(crate) fn limits(&self) -> &ibv_device_attr {
        &self.limits
    }

    pub(crate) fn device(&self) -> &ibv_device {
        // SAFETY: an open context keeps its device, which is not written after it is listed.
        unsafe { &*(*self.context).device }
    }

    pub(crate) fn ordering(&self) -> &Ordering {
        &self.ordering
    }

    /// Fails unless the device has the reliable connections of InfiniBand and RoCE.
    pub(crate) fn check_connections(&self) -> Result<()> {
        match self.device().transport_type {
            IBV_TRANSPORT_IB => Ok(()),
            IBV_TRANSPORT_IWARP => {
                Err(self.lacks_connections("is an iWARP device, whose connections need librdmacm"))
            }
            _ => Err(self.lacks_connections("has no reliable connections")),
        }
    }

    pub(super) fn lacks_connections(&self, why: &str) -> Error {
        Error::new(
            ErrorKind::Unavailable,
            libc::EOPNOTSUPP,
            format!("{} {why}", self.name),
        )
        .remedy("use an InfiniBand or RoCE device, or set PINFOLD_FABRIC to a libfabric provider, such as efa or tcp")
    }

    /// The present state of a port. They are numbered from 1.
    pub(crate) fn port(&self, number: u8) -> Result<ibv_port_attr> {
        Ok(self.port_and_speed(number)?.0)
    }

    /// Also the speed of its lanes, as one bit.
    pub(crate) fn port_and_speed(&self, number: u8) -> Result<(ibv_port_attr, u32)> {
        // SAFETY: the context is open.
        unsafe { inline::query_port(self.verbs.ibv_query_port, self.context, number) }.map_err(
            |error| {
                Error::system(
                    error,
                    format!("cannot query port {number} of {}", self.name),
                )
            },
        )
    }

    /// # Safety
    /// The queue must be dropped before `self`, and before `channel` unless that is null.
    pub(crate) unsafe fn create_cq(
        &self,
        depth: u32,
        channel: *mut ibv_comp_channel,
    ) -> io::Result<Owned<ibv_cq>> {
        let (verbs, depth) = (self.verbs(), c_int::try_from(depth).unwrap_or(c_int::MAX));
        // SAFETY: the context is open, and the new queue is ours.
        unsafe {
            let cq = (verbs.ibv_create_cq)(self.context(), depth, ptr::null_mut(), channel, 0);
            Ok(Owned::new(created(cq)?, verbs.ibv_destroy_cq))
        }
    }

    /// Makes a queue pair, and leaves in `sizes` what the device granted.
    ///
    /// # Safety
    /// Both completion queues are this device's. The pair must be dropped before them and `self`.
    pub(crate) unsafe fn create_qp(
        &self,
        transport: ibv_qp_type,
        [sends, receives]: [&Owned<ibv_cq>; 2],
        sizes: &mut ibv_qp_cap,
    ) -> io::Result<Owned<ibv_qp>> {
        let mut attr = ibv_qp_init_attr {
            send_cq: sends.as_ptr(),
            recv_cq: receives.as_ptr(),
            cap: *sizes,
            qp_type: transport,
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        let qp = created(unsafe { (self.verbs().ibv_create_qp)(self.as_ptr(), &mut attr) })?;
        *sizes = attr.cap;
        // SAFETY: the new pair is ours.
        Ok(unsafe { Owned::new(qp, self.verbs().ibv_destroy_qp) })
    }

    /// Moves a queue pair of this device to `attr.qp_state`, setting the fields in `mask`.
    pub(crate) fn modify_qp(
        &self,
        qp: &Owned<ibv_qp>,
        mut attr: ibv_qp_attr,
        mask: ibv_qp_attr_mask,
    ) -> io::Result<()> {
        let mask = (mask | IBV_QP_STATE) as c_int;
        // SAFETY: the pair is live.
        status(unsafe { (self.verbs().ibv_modify_qp)(qp.as_ptr(), &mut attr, mask) })
    }
}

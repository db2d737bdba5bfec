//! An initialised driver, and what it hands out.

use std::sync::Arc;

use super::info::{AllocationInfo, DeviceInfo, Flags};
use super::ipc::{self, IpcHandle};
use super::kind::Kind;
use super::pointer::{BasePtr, DevicePtr, HostPtr, PeerPtr, Span};
use super::users;
use crate::sys::fork::Generation;
use crate::{Error, ErrorKind, Result};

/// One kind's driver, initialised. It is cleaned up when the last `Driver`, and the last thing that
/// one handed out, is dropped; the application's own use of the driver is not disturbed.
#[derive(Clone, Debug)]
pub struct Driver(Arc<OpenDriver>);

#[derive(Debug)]
struct OpenDriver {
    kind: Kind,
    generation: Generation,
}

impl Driver {
    /// Loads and initialises a driver. An absent one is [`ErrorKind::Unavailable`].
    pub fn open(kind: Kind) -> Result<Self> {
        users::add(kind)?;
        let generation = Generation::now();
        Ok(Self(Arc::new(OpenDriver { kind, generation })))
    }

    /// The kind of memory that it drives.
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// How many devices it has.
    pub fn device_count(&self) -> Result<u32> {
        if self.is_inherited() {
            let cause = format!("this {} driver was opened before a fork", self.kind());
            return Err(Error::new(ErrorKind::Forked, libc::EPERM, cause)
                .remedy("open it again in the child"));
        }
        self.kind().backend().device_count()
    }

    /// A device's name, PCI address, capacity and free memory.
    pub fn device_info(&self, device: u32) -> Result<DeviceInfo> {
        self.check(device)?;
        self.kind().backend().device_info(device)
    }

    /// Allocates `len` bytes on a device. Their contents are not defined.
    pub fn allocate(&self, device: u32, len: usize) -> Result<Allocation> {
        self.check(device)?;
        if len == 0 || isize::try_from(len).is_err() {
            return Err(Error::invalid(format!("cannot allocate {len} bytes")));
        }
        let (kind, backend) = (self.kind(), self.kind().backend());
        let base = backend
            .allocate(device, len)
            .map_err(|error| error.context(format!("allocating {len} bytes on {kind}:{device}")))?;
        let mut allocation = Allocation {
            info: AllocationInfo::new(device, base, len, 0, Flags::empty()),
            driver: Some(self.clone()),
        };
        allocation.info.id = backend.identity(base).ok_or_else(|| {
            let cause = format!("the {kind} driver gives its allocations no identity");
            Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause).remedy("upgrade it")
        })?;
        Ok(allocation)
    }

    /// Tells the driver of host memory, so that copies with it are direct, until the result is
    /// dropped.
    ///
    /// # Safety
    /// The result must not be leaked, unless the memory is too.
    pub unsafe fn register_host<'a>(&self, memory: HostPtr<'a>) -> Result<HostRegistration<'a>> {
        self.check(0)?;
        if memory.is_empty() {
            return Err(Error::invalid("cannot register 0 bytes"));
        }
        // SAFETY: the result borrows the memory, and unregisters it when dropped.
        unsafe { self.kind().backend().register_host(memory) }?;
        let driver = self.clone();
        Ok(HostRegistration { memory, driver })
    }

    /// Makes the writes that a NIC has completed visible to a device's running kernels: the
    /// GPUDirect write flush. It is [`ErrorKind::Unavailable`] where the driver has no such call.
    pub fn flush_writes(&self, device: u32) -> Result<()> {
        self.check(device)?;
        self.kind().backend().flush_writes(device)
    }

    /// Whether this kind's memory can be shared with other processes here.
    pub fn ipc_enabled(&self) -> bool {
        self.kind().backend().ipc_handle_len().is_some()
    }

    /// Maps the range that a peer shared, for one of this process's devices.
    ///
    /// Mappings are cached: opening the same allocation again is cheap, and an allocation that
    /// reuses a freed one's address is never taken for it.
    pub fn open_ipc(&self, device: u32, handle: &IpcHandle) -> Result<PeerMapping> {
        self.check(device)?;
        if handle.kind() != self.kind() {
            let cause = format!(
                "the {} driver cannot open {} memory",
                self.kind(),
                handle.kind()
            );
            return Err(Error::invalid(cause).remedy("open the driver of the handle's kind"));
        }
        let whole = ipc::acquire(device, handle)?;
        let mut mapping = PeerMapping {
            range: whole,
            base: whole.addr,
            driver: self.clone(),
        };
        mapping.range = whole.slice(handle.range())?;
        Ok(mapping)
    }

    fn is_inherited(&self) -> bool {
        self.0.generation.is_inherited()
    }

    fn check(&self, device: u32) -> Result<()> {
        let (kind, count) = (self.kind(), self.device_count()?);
        if device < count {
            return Ok(());
        }
        let cause = format!("there is no device {kind}:{device}");
        Err(Error::new(ErrorKind::InvalidInput, libc::ENODEV, cause)
            .remedy(format!("this process sees {count}, numbered from 0")))
    }
}

impl Drop for OpenDriver {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            users::remove(self.kind);
        }
    }
}

/// Memory that a [`Driver`] allocated. Dropping it frees it, but not in a forked child.
#[derive(Debug)]
pub struct Allocation {
    info: AllocationInfo,
    /// `None` only while it is being freed.
    driver: Option<Driver>,
}

impl Allocation {
    /// Its base.
    pub fn base(&self) -> BasePtr<'_> {
        let kind = self.driver.as_ref().map_or(Kind::System, Driver::kind);
        BasePtr::new(kind, &self.info)
    }

    /// All of its bytes.
    pub fn ptr(&self) -> DevicePtr<'_> {
        self.base().ptr()
    }

    /// Frees it, and reports a failure that dropping would only log.
    pub fn free(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let Some(driver) = self.driver.take().filter(|driver| !driver.is_inherited()) else {
            return Ok(());
        };
        let kind = driver.kind();
        // SAFETY: every pointer into it borrowed `self`, and this runs once.
        unsafe { kind.backend().free(BasePtr::new(kind, &self.info)) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Err(error) = self.release() {
            log::warn!("{error}");
        }
    }
}

/// Host memory that a driver was told of. Dropping it unregisters the memory.
#[derive(Debug)]
pub struct HostRegistration<'a> {
    memory: HostPtr<'a>,
    driver: Driver,
}

impl<'a> HostRegistration<'a> {
    /// The memory.
    pub fn ptr(&self) -> HostPtr<'a> {
        self.memory
    }
}

impl Drop for HostRegistration<'_> {
    fn drop(&mut self) {
        if !self.driver.is_inherited()
            && let Err(error) = self.driver.kind().backend().unregister_host(self.memory)
        {
            log::warn!("{error}");
        }
    }
}

/// A range of a peer's memory, mapped here. It cannot be freed, exported or shared again.
///
/// Dropping it closes it. The driver's mapping may stay in a bounded cache: see
/// [`set_ipc_limits`](super::set_ipc_limits).
#[derive(Debug)]
pub struct PeerMapping {
    range: Span,
    /// Where the whole allocation is mapped.
    base: usize,
    driver: Driver,
}

impl PeerMapping {
    /// The range that the peer shared.
    pub fn ptr(&self) -> PeerPtr<'_> {
        PeerPtr::new(self.range)
    }
}

impl Drop for PeerMapping {
    fn drop(&mut self) {
        if !self.driver.is_inherited() {
            ipc::release(self.base);
        }
    }
}

//! An initialised driver, and what it hands out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::{
    AllocationInfo, BasePtr, DeviceInfo, DevicePtr, HostPtr, IpcHandle, Kind, PeerMapping, ipc,
};
use crate::sys::fork::{Generation, PerProcess};
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Result};

/// Gives `work` the count of a kind's open drivers, under a lock that orders `init` against
/// `cleanup`. Each kind has its own, so that a user's kind can be built on another.
fn with_count<T>(kind: Kind, work: impl FnOnce(&mut usize) -> T) -> T {
    static COUNTS: PerProcess<Mutex<HashMap<Kind, Arc<Mutex<usize>>>>> = PerProcess::new();
    let count = Arc::clone(COUNTS.lock().entry(kind).or_default());
    work(&mut lock(&count))
}

/// One kind's driver, initialised. It is cleaned up when the last `Driver`, and the last thing that
/// one handed out, is dropped; the application's own use of the driver is not disturbed.
#[derive(Clone, Debug)]
pub struct Driver(Arc<Open>);

#[derive(Debug)]
struct Open {
    kind: Kind,
    generation: Generation,
}

impl Driver {
    /// Loads and initialises a driver. An absent one is [`ErrorKind::Unavailable`].
    pub fn open(kind: Kind) -> Result<Self> {
        with_count(kind, |count| -> Result<()> {
            if *count == 0 {
                kind.backend().init()?;
            }
            *count += 1;
            Ok(())
        })?;
        let generation = Generation::now();
        Ok(Self(Arc::new(Open { kind, generation })))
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
            info: AllocationInfo::new(device, base, len, 0, super::Flags::empty()),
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
        ipc::open(self, device, handle)
    }

    pub(super) fn is_inherited(&self) -> bool {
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

impl Drop for Open {
    fn drop(&mut self) {
        if self.generation.is_inherited() {
            return;
        }
        with_count(self.kind, |count| {
            *count -= 1;
            if *count == 0 {
                ipc::close_idle_of(self.kind);
                self.kind.backend().cleanup();
            }
        });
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

//! The front door: NICs, leases, configuration and counters.
//!
//! To follow a request, read [`acquire`], then for a miss [`miss`], [`plan`], [`fill`] and
//! [`register`]. [`truth`] asks whether a region has gone stale, and [`reaper`] destroys those that have.

mod acquire;
pub(crate) mod board;
mod callback;
mod config;
mod discovery;
mod dmabuf;
mod explain;
mod fill;
mod grant;
mod inner;
mod lease;
mod lifetime;
mod miss;
mod nics;
mod odp;
mod plan;
mod preregister;
mod process;
mod reaper;
mod record;
mod register;
pub(crate) mod settings;
mod shortage;
mod stats;
mod summary;
mod sweep;
mod threads;
mod truth;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

pub use self::callback::DeadKey;
pub use self::config::Config;
pub use self::discovery::rdma_devices;
pub(crate) use self::explain::fault_in;
pub(crate) use self::inner::Inner;
pub use self::lease::Lease;
pub use self::nics::Nic;
pub use self::odp::{OdpLease, OdpOptions, OdpPolicy, OdpScope, Prefetch};
pub use self::preregister::{PreregisterOptions, Preregistered};
pub use self::stats::Stats;
use crate::watch::Change;
use crate::{Error, Result, Watch};

/// A cache of registrations, and the NICs that they are made with.
///
/// A domain may be used from any thread, and clones share it. Leases may outlive it.
///
/// ```
/// let domain = pinfold::Domain::open(&pinfold::Config::default())?;
/// let ring = io_uring::IoUring::new(8)?;
/// let nic = domain.add_io_uring(&ring, 64)?;
///
/// let mut buffer = vec![0u8; 1 << 16];
/// let lease = domain.acquire_slice_mut(nic, &mut buffer)?;
/// println!("fixed buffer {}", lease.keys().lkey);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Domain {
    inner: Arc<Inner>,
}

impl Domain {
    /// Opens a domain with no NICs. What `config` leaves unset comes from `PINFOLD_*` variables.
    pub fn open(config: &Config) -> Result<Self> {
        Inner::open(config).map(|inner| Self { inner })
    }

    /// Deregisters everything, or fails with `EBUSY` while a lease or a clone is out.
    ///
    /// Dropping the last clone never fails: what leases hold then goes at their release.
    pub fn close(&self) -> Result<()> {
        self.inner.close()
    }

    /// The watch in use; never [`Watch::Auto`].
    pub fn watch(&self) -> Watch {
        self.inner.watcher.watch()
    }

    /// The better watches that [`Watch::Auto`] tried first, each with why it did not work.
    pub fn watches_passed_over(&self) -> &[(Watch, Error)] {
        &self.inner.passed_over
    }

    /// Stops new leases from getting the keys of any region that overlaps this range.
    ///
    /// Under [`Watch::Manual`], call it for each change to the pages behind an address, before
    /// any thread can acquire the new ones. Idle regions are deregistered before it returns.
    pub fn invalidate(&self, addr: *const u8, len: usize) -> Result<()> {
        let inner = &*self.inner;
        inner.check_usable()?;
        let range = addr.addr()..addr.addr().checked_add(len).ok_or_else(|| {
            Error::invalid(format!(
                "cannot invalidate {len} bytes at {addr:p}: the range wraps"
            ))
            .remedy("check the length")
        })?;
        if inner.cache.is_locked_by_this_thread() {
            self.invalidate_deferred(addr, len);
        } else {
            inner.change(|cache| cache.invalidate(&range, |_| true));
        }
        Ok(())
    }

    /// As [`invalidate`](Self::invalidate), for a hook inside `munmap` or an allocator.
    ///
    /// It takes effect at once, but never allocates or calls a registrar: pinfold's own thread
    /// deregisters.
    pub fn invalidate_deferred(&self, addr: *const u8, len: usize) {
        if !self.inner.is_inherited() {
            let range = addr.addr()..addr.addr().saturating_add(len);
            self.inner.inbox.post(Change {
                range,
                uffd_only: false,
            });
        }
    }

    /// Empties the cache. Held regions go at their last release; pre-registered ones stay.
    pub fn flush(&self) -> Result<()> {
        self.inner.check_usable()?;
        self.inner.change(|cache| cache.flush(false));
        Ok(())
    }

    /// Calls `callback` for each key, just before it is deregistered.
    ///
    /// It runs on any thread, with none of pinfold's locks held, and must not close the domain.
    pub fn on_key_death(&self, callback: impl Fn(&DeadKey) + Send + Sync + 'static) -> Result<()> {
        self.inner.check_usable()?;
        self.inner.listeners.push(Box::new(callback));
        Ok(())
    }

    /// Fails in a forked child, and once it is closed.
    pub(crate) fn check_usable(&self) -> Result<()> {
        self.inner.check_usable()
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.inner.is_inherited()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.inner, &other.inner)
    }

    pub(crate) fn settings(&self) -> &config::Resolved {
        &self.inner.settings
    }

    /// The caller's settings, over the environment's.
    pub(crate) fn config(&self) -> &Config {
        &self.inner.settings.given
    }

    /// Gives up the handle as a pointer, for the C ABI.
    pub(crate) fn into_raw(self) -> *const Inner {
        Arc::as_ptr(&std::mem::ManuallyDrop::new(self).inner)
    }

    /// # Safety
    /// `inner` came from `into_raw`, and only one of the results is dropped.
    pub(crate) unsafe fn from_raw(inner: *const Inner) -> Self {
        // SAFETY: the caller's promise.
        let inner = unsafe { Arc::from_raw(inner) };
        Self { inner }
    }
}

impl Clone for Domain {
    fn clone(&self) -> Self {
        self.inner.handles.fetch_add(1, Relaxed);
        Self {
            inner: Arc::clone(&self.inner),
        }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if self.inner.is_inherited() {
            // Its files, threads and registrations are the parent's.
            std::mem::forget(Arc::clone(&self.inner));
        } else if self.inner.handles.fetch_sub(1, AcqRel) == 1 {
            self.inner.shut_down();
        }
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Domain");
        fields.field("watch", &self.watch()).finish_non_exhaustive()
    }
}

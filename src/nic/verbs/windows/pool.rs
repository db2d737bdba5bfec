//! One protection domain's windows, which leases take in turn.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::binder::Binders;
use super::trial::{self, Bounds};
use crate::sys::sync::lock;
use crate::sys::verbs::ffi::{IBV_DEVICE_MEM_WINDOW, ibv_mw};
use crate::sys::verbs::{Owned, RawPd, inline};
use crate::{Access, Error, Result};

/// A window has 128 keys: its tag has 8 bits, and both binding and unbinding take one. So it is
/// reused only when this many are idle, and a key comes back after no fewer than 4096 leases.
const ROTATION: usize = 32;
const MOST_IDLE: usize = 1024;
/// mlx5 binds no more.
const LONGEST: usize = 1 << 31;
/// After a failure, windows rest this many times as long as it took, and at least a second.
const REST_FACTOR: u32 = 100;

/// A window that is bound.
pub(crate) struct Window {
    object: Owned<ibv_mw>,
    mr: usize,
    rkey: u64,
}

impl Window {
    pub(crate) fn rkey(&self) -> u64 {
        self.rkey
    }
}

pub(crate) struct Windows {
    /// The one that has waited longest comes first.
    idle: Mutex<VecDeque<Owned<ibv_mw>>>,
    binders: Binders,
    bounds: OnceLock<Bounds>,
    resting_until: Mutex<Option<Instant>>,
    pd: Arc<RawPd>,
}

impl Windows {
    /// # Safety
    /// The result, and each window from it, is dropped before `pd`.
    pub(crate) unsafe fn new(pd: &RawPd) -> Self {
        Self {
            idle: Mutex::default(),
            binders: Binders::default(),
            bounds: OnceLock::new(),
            resting_until: Mutex::default(),
            // SAFETY: the caller's promise.
            pd: Arc::new(unsafe { pd.alias() }),
        }
    }

    /// Whether the device says that it has windows.
    pub(crate) fn are_offered(&self) -> bool {
        self.pd.limits().device_cap_flags & IBV_DEVICE_MEM_WINDOW != 0
    }

    /// None if no window of `len` bytes can be bound now. The first call tries the device.
    pub(crate) fn bounds(&self, len: usize) -> Option<Bounds> {
        let is_resting = || lock(&self.resting_until).is_some_and(|end| Instant::now() < end);
        if !self.are_offered() || len > LONGEST || is_resting() {
            return None;
        }
        self.bounds.get().copied().or_else(|| {
            // Taking a binder shows that one can be made, and keeps a crowd of threads from all trying.
            let try_device = || self.binders.with(&self.pd, |_| trial::bounds_of(&self.pd));
            let bounds = self.or_rest(try_device)?;
            Some(*self.bounds.get_or_init(|| bounds))
        })
    }

    fn or_rest<R>(&self, attempt: impl FnOnce() -> Result<R>) -> Option<R> {
        let started = Instant::now();
        let rest = |error: &Error| {
            let rest = (started.elapsed() * REST_FACTOR).max(Duration::from_secs(1));
            *lock(&self.resting_until) = Some(Instant::now() + rest);
            let name = self.pd.name();
            log::info!("for {rest:.0?}, each revocable lease on {name} will register: {error}");
        };
        attempt().inspect_err(rest).ok()
    }

    /// None if the NIC has no window to spare, or fails.
    ///
    /// # Safety
    /// `mr` is the address of an MR of this protection domain from `ibv_reg_mr`, and lasts until
    /// the window is unbound or dropped. Until then, peers may use these rights.
    pub(crate) unsafe fn bind(
        &self,
        mr: usize,
        bytes: Range<usize>,
        access: Access,
    ) -> Option<Window> {
        // A window that is reused too soon would bring an old key back to life.
        let rested = {
            let mut idle = lock(&self.idle);
            (idle.len() >= ROTATION).then(|| idle.pop_front()).flatten()
        };
        // SAFETY: the protection domain is live, and the rest is the caller's promise.
        self.or_rest(|| unsafe {
            let object = rested.map_or_else(|| inline::alloc_mw(self.pd.as_ptr()), Ok);
            let mut object =
                object.map_err(|error| Error::system(error, "cannot make a window"))?;
            let rkey = (self.binders).with(&self.pd, |binder| {
                binder.bind(&mut object, mr, bytes, access)
            })?;
            Ok(Window { object, mr, rkey })
        })
    }

    /// Ends the key of one of its windows. A window that is not kept is destroyed, which does so too.
    pub(crate) fn unbind(&self, Window { mut object, mr, .. }: Window) {
        let unbind = || {
            self.binders.with(&self.pd, |binder| {
                // SAFETY: the promise made to `bind`, and no right is given.
                unsafe { binder.bind(&mut object, mr, 0..0, Access::empty()) }
            })
        };
        let has_room = lock(&self.idle).len() < MOST_IDLE;
        if has_room && self.or_rest(unbind).is_some() {
            let mut idle = lock(&self.idle);
            if idle.try_reserve(1).is_ok() {
                idle.push_back(object);
            }
        }
    }

    /// Destroys the windows and queue pairs that are not in use. Says whether there were any.
    pub(crate) fn release_idle(&self) -> bool {
        let idle = std::mem::take(&mut *lock(&self.idle));
        self.binders.release_idle() || !idle.is_empty()
    }
}

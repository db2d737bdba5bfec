//! A lease: keys that work until it is released.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::{fmt, ptr};

use super::mr::{KeyGuard, Mr};
use super::nics::Nic;
use super::other_nics::keys_for;
use super::record::{Locked, RegionRef};
use super::revocable::Revocable;
use super::shortage::with_memory;
use super::state::{STORES, SharedStore, Store};
use super::threads::free_hazard_even_if_closed;
use super::validate::is_current;
use crate::cache::{self, Hazard, Hit, Owner};
use crate::nic::verbs::{Pd, Window};
use crate::sys::thread::NoCancel;
use crate::{Access, Error, ErrorKind, Keys, Registration, Result};

const RELEASED: usize = 0;
const EMPTY: usize = 1;
/// Added to the address of a [`Revocable`].
const REVOCABLE: usize = 1;

/// Keys that work until this is dropped, whatever happens to the mapping or the cache.
///
/// It may be sent to another thread and dropped there.
// The layout is that of `struct pinfold_lease`, and zero bytes are a released lease.
#[must_use = "the keys may stop working once the lease is dropped"]
#[repr(C)]
pub struct Lease {
    keys: Keys,
    /// The hazard, if other leases can share its region.
    cached: Option<&'static Hazard>,
    /// With `cached`, the NIC. Without: `RELEASED`, `EMPTY`, the hazard of a region of its own, or
    /// a [`Revocable`].
    word: usize,
}

impl Lease {
    #[inline(always)]
    pub(super) fn cached(nic: u32, (keys, hazard): Hit) -> Self {
        Self {
            keys,
            cached: Some(hazard),
            word: nic as usize,
        }
    }

    /// A lease on a region that goes, there and then, at its release.
    pub(super) fn uncached(hazard: &'static Hazard) -> Self {
        Self {
            keys: Keys::default(),
            cached: None,
            word: ptr::from_ref(hazard).expose_provenance(),
        }
    }

    pub(crate) fn empty() -> Self {
        Self {
            keys: Keys::default(),
            cached: None,
            word: EMPTY,
        }
    }

    /// Copies it field by field, so that an inlined hit's lease need not share its place in memory.
    #[inline(always)]
    pub(crate) fn into_registers(self) -> Self {
        let this = std::mem::ManuallyDrop::new(self);
        let keys = Keys {
            lkey: this.keys.lkey,
            rkey: this.keys.rkey,
        };
        Self {
            keys,
            cached: this.cached,
            word: this.word,
        }
    }

    pub(super) fn with_keys(mut self, keys: Keys) -> Self {
        self.keys = keys;
        self
    }

    /// For an uncached lease whose region has been published.
    pub(super) fn into_cached(mut self, nic: u32) -> Self {
        (self.cached, self.word) = (self.hazard(), nic as usize);
        self
    }

    /// Wraps this lease in a revocable one, whose remote key is the window's. With no window it is
    /// this lease's, which must then be exact if any remote right is asked for.
    pub(super) fn into_revocable(
        self,
        window: Option<(Arc<Pd>, Window)>,
        access: Access,
    ) -> Result<Self> {
        let rkey = match &window {
            Some((_, window)) => window.rkey(),
            None if access.intersects(Access::REMOTE) => self.keys.rkey,
            // Another caller may have given the region remote rights, which would outlast this.
            None => 0,
        };
        Ok(Self {
            keys: Keys { rkey, ..self.keys },
            cached: None,
            word: Revocable::create(self, window, access)? + REVOCABLE,
        })
    }

    fn revocable(&self) -> Option<&Revocable<Self>> {
        let is_revocable = self.cached.is_none() && self.word > EMPTY && self.word & REVOCABLE != 0;
        // SAFETY: the lease is one of its clones.
        is_revocable.then(|| unsafe { Revocable::at(self.word - REVOCABLE) })
    }

    fn hazard(&self) -> Option<&'static Hazard> {
        let uncached = || match self.revocable() {
            Some(revocable) => revocable.pin().hazard(),
            None if self.word <= EMPTY => None,
            // SAFETY: any other word is a hazard's address, and hazards are never unmapped.
            None => Some(unsafe { &*ptr::with_exposed_provenance(self.word) }),
        };
        self.cached.or_else(uncached)
    }

    /// None if it is empty, released or inherited.
    #[inline]
    pub(crate) fn region(&self) -> Option<RegionRef<'_>> {
        // SAFETY: the lease keeps its hazard set, and a domain lasts until no hazard is.
        unsafe { RegionRef::of(self.hazard()?) }
    }

    /// The keys for the NIC that it was acquired on. Those of an empty range are zero.
    #[inline]
    pub fn keys(&self) -> Keys {
        self.keys
    }

    /// The keys of another NIC for the same bytes, which is registered with now if need be.
    ///
    /// Fails with `ESTALE` if the pages behind these bytes are known to have changed, and with
    /// `EOPNOTSUPP` for a revocable lease.
    pub fn keys_for(&self, nic: Nic) -> Result<Keys> {
        let Some(region) = self.region() else {
            return self.check_empty().map(|()| Keys::default());
        };
        if self.nic() == Some(nic) {
            return Ok(self.keys);
        }
        if self.revocable().is_some() {
            let cause = "a revocable lease has the keys of one NIC";
            return Err(Error::new(ErrorKind::InvalidInput, libc::EOPNOTSUPP, cause)
                .remedy("acquire one on each"));
        }
        keys_for(store_of(region), region, nic.index())
    }

    /// One more lease with the same keys, which work until both are released.
    ///
    /// It registers nothing, and so reaches the same pages even if the mapping has changed.
    pub fn try_clone(&self) -> Result<Self> {
        let Some(region) = self.region() else {
            return self.check_empty().map(|()| Self::empty());
        };
        if let Some(revocable) = self.revocable() {
            revocable.add_clone();
            return Ok(Self { ..*self });
        }
        self.part(&region.leased())
    }

    /// One more lease on some of the bytes of this one, which is neither empty nor revocable.
    pub(super) fn part(&self, bytes: &Range<usize>) -> Result<Self> {
        let region = self.region().ok_or_else(|| Error::inherited("lease"))?;
        let (store, _no_cancel) = (store_of(region), NoCancel::new());
        let lease_again = |cache: &mut Locked<'_>| {
            let hazard = free_hazard_even_if_closed(store, cache)?;
            cache.lease_again(region.id(), hazard, bytes);
            let Some(nic) = self.cached.and(self.nic()) else {
                return Ok(Self::uncached(hazard));
            };
            let clone = Self::cached(nic.index(), (self.keys, hazard));
            clone.region().inspect(|region| region.set_nic(nic.index()));
            Ok(clone)
        };
        with_memory(store, || store.change(lease_again)).map(|clone| clone.with_keys(self.keys))
    }

    /// Whether its keys are known to reach the pages that are mapped at its bytes now.
    ///
    /// It is as sure as the domain's watch, and false for memory that is not watched. If it is true
    /// under [`Watch::Module`](crate::Watch::Module), it has usually made no system call.
    pub fn is_current(&self) -> bool {
        match self.region() {
            Some(region) => is_current(store_of(region), region),
            None => self.check_empty().is_ok(),
        }
    }

    /// Explains a lease that holds no region.
    pub(crate) fn check_empty(&self) -> Result<()> {
        match (self.cached, self.word) {
            (None, EMPTY) => Ok(()),
            (None, RELEASED) => {
                Err(Error::invalid("the lease has been released").remedy("acquire it again"))
            }
            _ => Err(Error::inherited("lease")),
        }
    }

    /// The NIC that it was acquired on, unless its range is empty.
    pub fn nic(&self) -> Option<Nic> {
        match (self.cached, self.revocable()) {
            (Some(_), _) => Some(Nic::new(self.word as u32)),
            (None, Some(revocable)) => revocable.pin().nic(),
            (None, None) => Some(Nic::new(self.region()?.payload().mrs.first()?.nic)),
        }
    }

    /// The bytes that [`keys`](Self::keys) cover: those asked for, and often more, unless it is
    /// exact or revocable.
    pub fn range(&self) -> Range<usize> {
        self.region().map_or(0..0, |region| match self.revocable() {
            Some(_) => region.leased(),
            None => region.range(),
        })
    }

    /// The rights of its keys: those asked for, and any that a caller asked for the same pages.
    pub fn access(&self) -> Access {
        let of_region = || Access::from_bits_retain(self.region().map_or(0, RegionRef::rights));
        self.revocable().map_or_else(of_region, Revocable::access) & Access::OF_LEASES
    }

    /// The registrar's handle for its keys: the `struct ibv_mr *` of a verbs NIC, or zero if the
    /// module made the MR.
    pub fn cookie(&self) -> usize {
        let mr = self
            .region()
            .zip(self.nic())
            .and_then(|(region, nic)| region.payload().mrs.get(nic.index()));
        mr.map_or(0, |mr| mr.registration.cookie)
    }
}

fn store_of(region: RegionRef<'_>) -> &Store {
    // SAFETY: a hazard's owner is its domain, which lasts until no hazard is set.
    unsafe { &*region.hazard().owner().cast::<Store>() }
}

impl Drop for Lease {
    #[inline(always)]
    fn drop(&mut self) {
        match self.cached {
            Some(hazard) if hazard.clear() => finish_release(hazard),
            Some(_) => {}
            None => release_uncached(self.word),
        }
    }
}

/// A store that is kept alive.
struct Found(Arc<SharedStore>);

impl Deref for Found {
    type Target = Store;

    fn deref(&self) -> &Store {
        (*self.0).as_ref()
    }
}

// Both are `extern "C"` so that they cannot unwind, which lets a release end in a jump to them.

#[cold]
extern "C" fn finish_release(hazard: &'static Hazard) {
    let _no_cancel = NoCancel::new();
    cache::finish_release(hazard, |owner| STORES.find(owner).map(Found));
}

#[cold]
extern "C" fn release_uncached(word: usize) {
    let lease = std::mem::ManuallyDrop::new(Lease {
        keys: Keys::default(),
        cached: None,
        word,
    });
    let Some(hazard) = lease.region().map(RegionRef::hazard) else {
        return;
    };
    let _no_cancel = NoCancel::new();
    if lease.revocable().is_some() {
        // SAFETY: the lease was one of its clones.
        if let Some(last) = unsafe { Revocable::remove_clone(word - REVOCABLE) } {
            announce_window(&last);
        }
    } else if let Some(owner) = STORES.find(hazard.owner()) {
        Found(owner).release_now(hazard);
    }
}

/// Tells the listeners that a window's key is about to end.
fn announce_window(revocable: &Revocable<Lease>) {
    let pin = revocable.pin();
    if let (Some(rkey), Some(region), Some(nic)) = (revocable.window_key(), pin.region(), pin.nic())
    {
        let window = Mr {
            registration: Registration::new(Keys { rkey, ..pin.keys }, 0),
            nic: nic.index(),
            in_kernel: false,
            guard: KeyGuard::Never,
        };
        store_of(region)
            .listeners()
            .announce(&window, &region.leased());
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Lease");
        fields
            .field("keys", &self.keys)
            .field("range", &self.range())
            .finish_non_exhaustive()
    }
}

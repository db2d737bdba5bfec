//! A lease: keys that work until it is released.

use std::ops::Range;
use std::{fmt, ptr};

use super::inner::inherited;
use super::record::Record;
use super::{Inner, Nic, process};
use crate::cache::{self, Slot};
use crate::{Access, Error, Keys, Result};

pub(super) type Hold<'a> = cache::Hold<'a, Record>;

const RELEASED: usize = 0;
const EMPTY: usize = 1;

/// Keys that work until this is dropped, whatever happens to the mapping or the cache.
///
/// It may be sent to another thread and dropped there.
// The layout is that of `struct pinfold_lease`, and zero bytes are a released lease.
#[must_use = "the keys may stop working once the lease is dropped"]
#[repr(C)]
pub struct Lease {
    keys: Keys,
    /// The slot, if other leases can share its region.
    shared: Option<&'static Slot>,
    /// With `shared`, the NIC. Without: `RELEASED`, `EMPTY`, or the slot of a region of its own.
    word: usize,
}

impl Lease {
    #[inline(always)]
    pub(super) fn shared(nic: u32, (keys, slot): (Keys, &'static Slot)) -> Self {
        Self {
            keys,
            shared: Some(slot),
            word: nic as usize,
        }
    }

    /// A lease on a region that goes, there and then, at its release.
    pub(super) fn private(slot: &'static Slot) -> Self {
        Self {
            keys: Keys::default(),
            shared: None,
            word: ptr::from_ref(slot).expose_provenance(),
        }
    }

    pub(super) fn empty() -> Self {
        Self {
            keys: Keys::default(),
            shared: None,
            word: EMPTY,
        }
    }

    /// Copies it field by field, so that an inlined hit's lease need not share its place in memory.
    #[inline(always)]
    pub(super) fn into_registers(self) -> Self {
        let this = std::mem::ManuallyDrop::new(self);
        let keys = Keys {
            lkey: this.keys.lkey,
            rkey: this.keys.rkey,
        };
        Self {
            keys,
            shared: this.shared,
            word: this.word,
        }
    }

    pub(super) fn with_keys(mut self, keys: Keys) -> Self {
        self.keys = keys;
        self
    }

    /// For a private lease whose region has been opened to others.
    pub(super) fn into_shared(mut self, nic: u32) -> Self {
        (self.shared, self.word) = (self.slot(), nic as usize);
        self
    }

    fn slot(&self) -> Option<&'static Slot> {
        let private = || {
            // SAFETY: a word above `EMPTY` is a slot's address, and slots are never unmapped.
            (self.word > EMPTY).then(|| unsafe { &*ptr::with_exposed_provenance(self.word) })
        };
        self.shared.or_else(private)
    }

    /// None if it is empty, released or inherited.
    #[inline]
    pub(super) fn hold(&self) -> Option<Hold<'_>> {
        // SAFETY: the lease keeps its slot marked, and a domain lasts until no slot is.
        unsafe { Hold::of(self.slot()?) }
    }

    /// The keys for the NIC that it was acquired on. Those of an empty range are zero.
    #[inline]
    pub fn keys(&self) -> Keys {
        self.keys
    }

    /// The keys of another NIC for the same bytes, which is registered with now if need be.
    ///
    /// Fails with `ESTALE` if the pages behind these bytes are known to have changed.
    pub fn keys_for(&self, nic: Nic) -> Result<Keys> {
        let Some(hold) = self.hold() else {
            return self.check_empty().map(|()| Keys::default());
        };
        if self.nic() == Some(nic) {
            return Ok(self.keys);
        }
        // SAFETY: a slot's owner is its domain, which lasts until no slot is marked.
        let inner = unsafe { &*hold.slot().owner().cast::<Inner>() };
        inner.keys_for(hold, nic.index())
    }

    /// Explains a lease that holds no region.
    pub(crate) fn check_empty(&self) -> Result<()> {
        match (self.shared, self.word) {
            (None, EMPTY) => Ok(()),
            (None, RELEASED) => {
                Err(Error::invalid("the lease has been released").remedy("acquire it again"))
            }
            _ => Err(inherited("lease")),
        }
    }

    /// The NIC that it was acquired on, unless its range is empty.
    pub fn nic(&self) -> Option<Nic> {
        match self.shared {
            Some(_) => Some(Nic::new(self.word as u32)),
            None => Some(Nic::new(self.hold()?.payload().first.get()?.nic)),
        }
    }

    /// The bytes that [`keys`](Self::keys) cover: those asked for, and often more.
    pub fn range(&self) -> Range<usize> {
        self.hold().map_or(0..0, Hold::range)
    }

    /// The rights of its keys: those asked for, and any that a caller asked for the same pages.
    pub fn access(&self) -> Access {
        Access::from_bits_truncate(self.hold().map_or(0, Hold::rights))
    }

    /// The registrar's handle for its keys: the `struct ibv_mr *` of a verbs NIC, or zero if the
    /// module made the MR.
    pub fn cookie(&self) -> usize {
        let grant = self
            .hold()
            .zip(self.nic())
            .and_then(|(hold, nic)| hold.payload().grant(nic.index()));
        grant.map_or(0, |grant| grant.registration.cookie)
    }
}

impl Drop for Lease {
    #[inline(always)]
    fn drop(&mut self) {
        match self.shared {
            Some(slot) if slot.clear() => after_shared_release(slot),
            Some(_) => {}
            None => release_private(self.word),
        }
    }
}

// Both are `extern "C"` so that they cannot unwind, which lets a release end in a jump to them.

#[cold]
extern "C" fn after_shared_release(slot: &'static Slot) {
    if slot.must_settle() {
        // With the slot clear the domain may be gone, so look for it rather than follow a pointer.
        let owner = slot.owner().cast();
        process::domains(|inner| ptr::eq(inner, owner))
            .iter()
            .for_each(|inner| inner.settle(slot));
    }
}

#[cold]
extern "C" fn release_private(word: usize) {
    let lease = std::mem::ManuallyDrop::new(Lease {
        keys: Keys::default(),
        shared: None,
        word,
    });
    let Some(slot) = lease.hold().map(Hold::slot) else {
        return;
    };
    // SAFETY: a slot's owner is its domain, which lasts until no slot is marked.
    if let Some(inner) = unsafe { &*slot.owner().cast::<Inner>() }.this.upgrade() {
        // Cleared under the lock, so that this thread is the one to deregister.
        inner.change(|cache| {
            let _ = slot.clear();
            cache.settle(slot);
            cache.trim();
        });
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

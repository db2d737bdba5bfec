//! A region's registrations: one memory region (MR) for each NIC that has needed it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};

use crate::sys::heap::try_box;
use crate::sys::sync::lock;
use crate::{Error, Registration, Result};

const NICS_PER_GROUP: usize = 8;

/// When a remote key must stay dead, even on a NIC that gives freed keys out again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyGuard {
    Never,
    IfPublished,
    Always,
}

#[derive(Clone, Copy)]
pub(crate) struct Mr {
    pub(crate) registration: Registration,
    pub(super) nic: u32,
    /// The module made it, and destroys it with the region.
    pub(super) in_kernel: bool,
    pub(super) guard: KeyGuard,
}

#[derive(Default)]
struct Group {
    mrs: [OnceLock<Mr>; NICS_PER_GROUP],
    /// Those that have been taken out, and deregistered. Another NIC may have that number now.
    removed: [AtomicBool; NICS_PER_GROUP],
    next: OnceLock<Box<Group>>,
}

/// What a region with one NIC does not pay for.
#[derive(Default)]
struct Others {
    by_nic: Group,
    /// A bit for each NIC that a thread is registering the region with.
    claimed: AtomicU64,
    /// A bit for each NIC whose keys may be with a lease that was acquired on another.
    lent: AtomicU64,
    first_was_removed: AtomicBool,
    /// MRs of single leases' bytes, where the whole region could not be registered.
    parts: Mutex<HashMap<(u32, Range<usize>), Mr>>,
}

#[derive(Default)]
pub(crate) struct Mrs {
    first: OnceLock<Mr>,
    others: OnceLock<Box<Others>>,
}

fn has(nics: &AtomicU64, nic: u32) -> bool {
    nics.load(SeqCst)
        .checked_shr(nic)
        .is_some_and(|bits| bits & 1 != 0)
}

fn get_or_make<T: Default>(cell: &OnceLock<Box<T>>) -> Result<&T> {
    if cell.get().is_none() {
        let _ = cell.set(try_box(T::default()).map_err(|_| Error::out_of_memory())?);
    }
    Ok(cell.wait())
}

impl Mrs {
    /// That of the NIC that the region was made for.
    pub(super) fn first(&self) -> Option<&Mr> {
        self.first.get()
    }

    pub(super) fn set_first(&self, mr: Mr) {
        let _ = self.first.set(mr);
    }

    /// A NIC's MR of the whole region.
    #[inline]
    pub(crate) fn get(&self, nic: u32) -> Option<&Mr> {
        self.first()
            .filter(|first| first.nic == nic && !self.was_removed(nic))
            .or_else(|| self.other(nic))
    }

    /// A NIC's group, and its place there.
    #[inline(always)]
    fn place(&self, nic: u32) -> Option<(&Group, usize)> {
        let (mut group, mut index) = (&self.others.get()?.by_nic, nic as usize);
        while index >= NICS_PER_GROUP {
            (group, index) = (group.next.get()?, index - NICS_PER_GROUP);
        }
        Some((group, index))
    }

    /// The fastest hit inlines this, and saves one more register for each that it needs.
    #[inline(always)]
    pub(super) fn other(&self, nic: u32) -> Option<&Mr> {
        let (group, index) = self.place(nic)?;
        match group.removed[index].load(SeqCst) {
            true => None,
            false => group.mrs[index].get(),
        }
    }

    /// The flag that says whether a NIC's MR was taken out.
    fn removal(&self, nic: u32) -> Option<&AtomicBool> {
        match self.first().is_some_and(|first| first.nic == nic) {
            true => Some(&self.others.get()?.first_was_removed),
            false => self.place(nic).map(|(group, index)| &group.removed[index]),
        }
    }

    pub(super) fn was_removed(&self, nic: u32) -> bool {
        self.removal(nic).is_some_and(|flag| flag.load(SeqCst))
    }

    pub(super) fn is_lent(&self, nic: u32) -> bool {
        self.others
            .get()
            .is_some_and(|others| has(&others.lent, nic))
    }

    /// Notes that a lease of another NIC has this one's keys.
    pub(super) fn lend(&self, nic: u32) {
        if let Some(others) = self.others.get()
            && !has(&others.lent, nic)
        {
            others.lent.fetch_or(1 << nic, SeqCst);
        }
    }

    /// Whether any of its MRs is this NIC's.
    pub(super) fn involve(&self, nic: u32) -> bool {
        let has_part = |others: &Others| lock(&others.parts).keys().any(|part| part.0 == nic);
        self.get(nic).is_some() || self.others.get().is_some_and(|others| has_part(others))
    }

    /// Lets [`Self::remove`] take out a region's only MR. False if there is no memory for that.
    pub(super) fn prepare_removal(&self) -> bool {
        get_or_make(&self.others).is_ok()
    }

    /// Takes out a NIC's MR of the whole region, unless the region has had no other NIC.
    pub(super) fn remove(&self, nic: u32) -> Option<Mr> {
        let mr = *self.get(nic)?;
        self.removal(nic)?.store(true, SeqCst);
        Some(mr)
    }

    /// Where another NIC's MR of the whole region goes.
    pub(super) fn cell(&self, nic: u32) -> Result<&OnceLock<Mr>> {
        let mut group = &get_or_make(&self.others)?.by_nic;
        for _ in 0..nic as usize / NICS_PER_GROUP {
            group = get_or_make(&group.next)?;
        }
        Ok(&group.mrs[nic as usize % NICS_PER_GROUP])
    }

    /// After [`Self::cell`], says that this thread will fill it. False if another has said so.
    pub(super) fn claim(&self, nic: u32) -> bool {
        self.others
            .get()
            .is_some_and(|others| others.claimed.fetch_or(1 << nic, SeqCst) >> nic & 1 == 0)
    }

    pub(super) fn unclaim(&self, nic: u32) {
        self.others
            .get()
            .inspect(|others| _ = others.claimed.fetch_and(!(1 << nic), SeqCst));
    }

    /// The MRs of the whole region.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Mr> {
        let first = self.others.get().map(|others| &others.by_nic);
        let groups = std::iter::successors(first, |group| group.next.get().map(Box::as_ref));
        self.first()
            .into_iter()
            .chain(
                groups
                    .flat_map(|group| &group.mrs)
                    .filter_map(OnceLock::get),
            )
            .filter(|mr| !self.was_removed(mr.nic))
    }

    pub(super) fn part(&self, nic: u32, part: &Range<usize>) -> Option<Mr> {
        lock(&self.others.get()?.parts)
            .get(&(nic, part.clone()))
            .copied()
    }

    /// Keeps the MR of a part, unless there is one already, which it then gives.
    pub(super) fn add_part(&self, part: &Range<usize>, mr: Mr) -> Result<Option<Mr>> {
        let mut parts = lock(&get_or_make(&self.others)?.parts);
        parts.try_reserve(1).map_err(|_| Error::out_of_memory())?;
        let earlier = parts.get(&(mr.nic, part.clone())).copied();
        parts.entry((mr.nic, part.clone())).or_insert(mr);
        Ok(earlier)
    }

    /// Each MR with the bytes that it covers. Only for a region that is being destroyed.
    pub(super) fn take_all(
        &self,
        whole: &Range<usize>,
    ) -> impl Iterator<Item = (Mr, Range<usize>)> {
        let parts = self
            .others
            .get()
            .map(|others| std::mem::take(&mut *lock(&others.parts)));
        let parts = parts
            .into_iter()
            .flatten()
            .map(|((_, part), mr)| (mr, part));
        self.iter().map(|&mr| (mr, whole.clone())).chain(parts)
    }
}

//! What a domain knows of a region beyond its address: who vouches for it, and its keys.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use super::dmabuf::Buffer;
use crate::cache::Payload;
use crate::hmem::cacheable::DeviceRange;
use crate::sys::sync::lock;
use crate::{Keys, Registration};

const NICS_PER_SHELF: usize = 8;

/// Who will say when a region stops being true.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Guard {
    Module,
    Uffd,
    /// The caller, through `invalidate`.
    Caller,
    /// The GPU's driver, when asked.
    Device,
    /// It cannot change: its keys address the buffer itself.
    DmaBuf,
    /// Nobody. It is cached only if it is pre-registered.
    Blind,
}

/// The memory behind a region, where that is not simply the host's.
#[derive(Clone)]
pub(super) enum Backing {
    Device(Arc<DeviceRange>),
    DmaBuf(Arc<Buffer>),
}

/// One NIC's registration.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    pub(super) registration: Registration,
    pub(super) nic: u32,
    /// The module made it, and destroys it with the region.
    pub(super) in_kernel: bool,
}

/// Where a region keeps the grant of one NIC.
#[derive(Default)]
pub(super) struct Place {
    pub(super) grant: OnceLock<Grant>,
    /// Held while registering, so that threads that ask at once share the result.
    pub(super) turn: Mutex<()>,
}

#[derive(Default)]
struct Shelf {
    places: [Place; NICS_PER_SHELF],
    next: OnceLock<Box<Shelf>>,
}

/// What a region of host memory with one NIC does not pay for.
#[derive(Default)]
struct Extra {
    shelf: Shelf,
    backing: Option<Backing>,
    /// Grants for single leases' bytes, where the whole region could not be registered.
    parts: Mutex<Vec<(Range<usize>, Grant)>>,
}

pub(super) struct Record {
    pub(super) guard: Guard,
    /// The grant of the NIC that it was made for.
    pub(super) first: OnceLock<Grant>,
    extra: OnceLock<Box<Extra>>,
}

impl Payload for Record {
    #[inline(always)]
    fn other_keys(&self, nic: u32) -> Option<Keys> {
        Some(self.later_grant(nic)?.registration.keys)
    }
}

impl Record {
    pub(super) fn new(guard: Guard, backing: Option<Backing>) -> Box<Self> {
        let extra = match backing {
            Some(_) => Box::new(Extra {
                backing,
                ..Extra::default()
            })
            .into(),
            None => OnceLock::new(),
        };
        Box::new(Self {
            guard,
            first: OnceLock::new(),
            extra,
        })
    }

    pub(super) fn backing(&self) -> Option<&Backing> {
        self.extra.get()?.backing.as_ref()
    }

    /// A NIC's grant for the whole region.
    #[inline]
    pub(super) fn grant(&self, nic: u32) -> Option<&Grant> {
        let first = self.first.get().filter(|first| first.nic == nic);
        first.or_else(|| self.later_grant(nic))
    }

    #[inline(always)]
    fn later_grant(&self, nic: u32) -> Option<&Grant> {
        let (mut shelf, mut place) = (&self.extra.get()?.shelf, nic as usize);
        while place >= NICS_PER_SHELF {
            (shelf, place) = (shelf.next.get()?, place - NICS_PER_SHELF);
        }
        shelf.places[place].grant.get()
    }

    fn shelves(&self) -> impl Iterator<Item = &Shelf> {
        let first = self.extra.get().map(|extra| &extra.shelf);
        std::iter::successors(first, |shelf| shelf.next.get().map(Box::as_ref))
    }

    pub(super) fn place(&self, nic: u32) -> &Place {
        let mut shelf = &self.extra.get_or_init(Box::default).shelf;
        for _ in 0..nic as usize / NICS_PER_SHELF {
            shelf = shelf.next.get_or_init(Box::default);
        }
        &shelf.places[nic as usize % NICS_PER_SHELF]
    }

    /// A NIC's grant for a part of the region that covers `bytes`.
    pub(super) fn part(&self, nic: u32, bytes: &Range<usize>) -> Option<Grant> {
        let parts = lock(&self.extra.get()?.parts);
        let covers = |part: &Range<usize>| part.start <= bytes.start && bytes.end <= part.end;
        let found = parts
            .iter()
            .find(|(part, grant)| grant.nic == nic && covers(part));
        found.map(|&(_, grant)| grant)
    }

    pub(super) fn add_part(&self, part: Range<usize>, grant: Grant) {
        lock(&self.extra.get_or_init(Box::default).parts).push((part, grant));
    }

    pub(super) fn has_several_nics(&self) -> bool {
        self.extra.get().is_some()
    }

    /// Visits each grant with the bytes that it covers. Only for a region that nobody holds.
    pub(super) fn each_grant(
        &self,
        whole: &Range<usize>,
        mut visit: impl FnMut(&Grant, &Range<usize>),
    ) {
        self.first
            .get()
            .into_iter()
            .for_each(|grant| visit(grant, whole));
        let Some(extra) = self.extra.get() else {
            return;
        };
        let places = self.shelves().flat_map(|shelf| &shelf.places);
        places
            .filter_map(|place| place.grant.get())
            .for_each(|grant| visit(grant, whole));
        lock(&extra.parts)
            .iter()
            .for_each(|(part, grant)| visit(grant, part));
    }
}

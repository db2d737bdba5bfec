//! What a domain knows of a region beyond its address: its validator, and its keys.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::time::Duration;

use super::mr::{KeyGuard, Mrs};
use super::promise::Promise;
use crate::Keys;
use crate::cache::{self, Payload};
use crate::watch::{Validator, Watched};

pub(crate) type RegionRef<'a> = cache::RegionRef<'a, Record>;
pub(crate) type Locked<'a> = cache::Locked<'a, Record>;

pub(crate) struct Record {
    pub(crate) validator: Validator,
    pub(crate) mrs: Mrs,
    pub(crate) promise: Promise,
    pub(super) key_guard: KeyGuard,
    registration_nanos: AtomicU32,
    /// If it counts against a pool of huge pages, the logarithm of their size.
    huge_page_shift: AtomicU8,
    /// Its hits are probed only for the sake of its ordering, and need not ask its watch.
    skips_probe: AtomicBool,
}

impl Payload for Record {
    #[inline(always)]
    fn other_keys(&self, nic: u32) -> Option<Keys> {
        Some(self.mrs.other(nic)?.registration.keys)
    }
}

impl Record {
    pub(super) fn new(validator: Validator, key_guard: KeyGuard) -> Self {
        Self {
            validator,
            mrs: Mrs::default(),
            promise: Promise::default(),
            key_guard,
            registration_nanos: AtomicU32::new(0),
            huge_page_shift: AtomicU8::new(0),
            skips_probe: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(super) fn skips_probe(&self) -> bool {
        self.skips_probe.load(Relaxed)
    }

    pub(super) fn set_skips_probe(&self, skips: bool) {
        self.skips_probe.store(skips, Relaxed);
    }

    /// How long its first registration took, and so how long it is worth waiting to reuse it.
    pub(super) fn registration_time(&self) -> Duration {
        Duration::from_nanos(self.registration_nanos.load(Relaxed).into())
    }

    pub(super) fn set_registration_time(&self, time: Duration) {
        self.registration_nanos
            .store(time.as_nanos().try_into().unwrap_or(u32::MAX), Relaxed);
    }

    pub(super) fn huge_page_shift(&self) -> Option<u8> {
        Some(self.huge_page_shift.load(Relaxed)).filter(|&shift| shift != 0)
    }

    pub(super) fn set_huge_page_shift(&self, shift: u8) {
        self.huge_page_shift.store(shift, Relaxed);
    }
}

#[inline]
pub(super) fn watched(region: RegionRef<'_>) -> Watched<'_> {
    Watched {
        id: region.id(),
        range: region.range(),
        validator: &region.payload().validator,
    }
}

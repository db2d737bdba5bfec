//! The names of links, and of work requests.

use std::ops::RangeInclusive;

use crate::Nic;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LinkId {
    pub(super) rank: u32,
    pub(super) nic: Nic,
}

impl LinkId {
    pub(super) fn all_of(rank: u32) -> RangeInclusive<Self> {
        let on = |index| Self {
            rank,
            nic: Nic::new(index),
        };
        on(0)..=on(u32::MAX)
    }
}

/// The fields that are packed into a work request's id.
#[derive(Clone, Copy, Default)]
pub(super) struct Tag {
    /// `None` for datagrams.
    pub(super) rank: Option<u32>,
    /// Tells a link's completions from those that its predecessor left behind.
    pub(super) serial: u32,
    /// The buffer's number, or `None` for the send queue.
    pub(super) receive: Option<usize>,
}

impl Tag {
    pub(super) fn id(self) -> u64 {
        let rank = self.rank.map_or(0, |rank| u64::from(rank) + 1);
        u64::from(self.serial) << 32
            | rank << 8
            | self.receive.map_or(0, |buffer| buffer as u64 + 1)
    }

    pub(super) fn from_id(id: u64) -> Self {
        Self {
            rank: (id as u32 >> 8).checked_sub(1),
            serial: (id >> 32) as u32,
            receive: usize::from(id as u8).checked_sub(1),
        }
    }
}

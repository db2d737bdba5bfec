//! The threads that use a cache. When one exits, the next new one takes over its record.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::per_thread::PerThread;
use super::region::RegionId;
use crate::sys::platform::Table;

struct Record {
    state: Table<PerThread>,
    /// How many of its hits eviction has taken into account.
    hits_seen: u64,
}

#[derive(Default)]
pub(super) struct Threads {
    records: Vec<Record>,
    /// The records that no thread has.
    vacant: Vec<u32>,
}

impl Threads {
    /// State for a new thread. It stays vacant until [`Self::occupy`].
    pub(super) fn vacancy(&mut self) -> io::Result<&PerThread> {
        if self.vacant.is_empty() {
            self.records.try_reserve(1)?;
            self.vacant.try_reserve(self.records.len() + 1)?;
            let (state, number) = (Table::<PerThread>::sparse(1)?, self.records.len() as u32);
            state[0].number.store(number, Relaxed);
            self.records.push(Record {
                state,
                hits_seen: 0,
            });
            self.vacant.push(number);
        }
        Ok(&self.records[self.vacant[self.vacant.len() - 1] as usize].state[0])
    }

    pub(super) fn occupy(&mut self) {
        self.vacant.pop();
    }

    pub(super) fn vacate(&mut self, state: &PerThread) {
        state.leave_block();
        self.vacant.push(state.number.load(Relaxed));
    }

    /// How many threads could be in the middle of a hit.
    pub(super) fn len(&self) -> usize {
        self.records.len() - self.vacant.len()
    }

    pub(super) fn hits(&self) -> u64 {
        self.records
            .iter()
            .map(|record| record.state[0].hits())
            .sum()
    }

    /// Visits the regions of each thread's last hits, once for each hit.
    pub(super) fn take_recent_hits(&mut self, mut visit: impl FnMut(RegionId)) {
        for Record { state, hits_seen } in &mut self.records {
            *hits_seen = state[0].hits_since(*hits_seen, &mut visit);
        }
    }
}

//! What the initiator's side and the target's both draw on.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::jobs::Jobs;
use super::pool::{Buffer, Pool};
use super::task::{Done, Task, discard, log};
use crate::rma::peer::PeerId;
use crate::rma::stats::TeamStats;
use crate::rma::transport::{Rails, Serial};

pub(super) struct Resources {
    pub(super) own_id: PeerId,
    pub(super) peer_timeout: Duration,
    /// Those that still work.
    pub(super) rails: Rails,
    pub(super) pool: Pool,
    pub(super) jobs: Jobs,
    pub(super) inbox: Inbox,
    pub(super) stats: TeamStats,
    pub(super) agenda: Agenda,
}

impl Resources {
    pub(super) fn give(&mut self, buffer: Buffer) {
        if let Some(memory) = self.pool.give(buffer) {
            self.agenda.discard(memory);
        }
    }
}

/// What is to be done next, so that no call looks at every link.
#[derive(Default)]
pub(super) struct Agenda {
    pub(super) tasks: VecDeque<Task>,
    /// Links that may be able to move.
    pub(super) stirred: BTreeSet<Serial>,
    /// When each link is next looked at.
    timers: BinaryHeap<Reverse<(Instant, Serial)>>,
    last_serial: Serial,
}

impl Agenda {
    /// Serials start anywhere, so that a letter for an earlier team at this address matches none.
    pub(super) fn new(last_serial: Serial) -> Self {
        Self {
            last_serial,
            ..Self::default()
        }
    }

    pub(super) fn next_serial(&mut self) -> Serial {
        self.last_serial = self.last_serial.wrapping_add(1).max(1);
        self.last_serial
    }

    pub(super) fn push(&mut self, task: impl FnOnce() -> Done + Send + 'static) {
        self.tasks.push_back(Box::new(task));
    }

    pub(super) fn discard(&mut self, value: impl Send + 'static) {
        self.push(|| {
            discard(value);
            Done::Nothing
        });
    }

    pub(super) fn log(&mut self, level: log::Level, text: String) {
        self.push(move || {
            log(level, &text);
            Done::Nothing
        });
    }

    pub(super) fn set_timer(&mut self, at: Instant, serial: Serial) {
        self.timers.push(Reverse((at, serial)));
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.timers.peek().map(|&Reverse((at, _))| at)
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Option<Serial> {
        self.next_timer().filter(|&at| at <= now)?;
        self.timers.pop().map(|Reverse((_, serial))| serial)
    }
}

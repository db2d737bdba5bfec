//! The events that have been read, and not yet posted.

use std::collections::TryReserveError;
use std::ops::Range;

use crate::sys::uffd::Event;

const CAPACITY: usize = 4096;

pub(super) struct Backlog {
    /// Each with its descriptor's number.
    events: Vec<(u8, Event)>,
    /// The bounds of those for which there was no room.
    overflow: Option<Range<usize>>,
}

impl Backlog {
    pub(super) fn new() -> Result<Self, TryReserveError> {
        let mut events = Vec::new();
        events.try_reserve_exact(CAPACITY)?;
        Ok(Self {
            events,
            overflow: None,
        })
    }

    /// It never allocates.
    pub(super) fn push(&mut self, number: u8, event: Event) {
        if self.events.len() < CAPACITY {
            return self.events.push((number, event));
        }
        let new = event.bounds();
        let all = self.overflow.get_or_insert(new.clone());
        *all = all.start.min(new.start)..all.end.max(new.end);
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = (u8, Event)> {
        self.events.drain(..)
    }

    pub(super) fn take_overflow(&mut self) -> Option<Range<usize>> {
        self.overflow.take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_backlog_loses_no_address() {
        let mut backlog = Backlog::new().unwrap();
        (0..CAPACITY).for_each(|at| backlog.push(0, Event::Discarded(at..at + 1)));
        let (from, to) = (7..8, 9000..9001);
        backlog.push(1, Event::Moved { from, to });
        backlog.push(0, Event::Unmapped(3..4));
        assert_eq!(backlog.drain().count(), CAPACITY);
        assert_eq!(backlog.take_overflow(), Some(3..9001));
    }
}

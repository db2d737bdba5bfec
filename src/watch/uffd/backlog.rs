//! The events that have been read, and not yet posted.

use std::collections::TryReserveError;

use crate::sys::uffd::Event;

const CAPACITY: usize = 4096;

/// Each event comes with its descriptor's number.
pub(super) struct Backlog(Vec<(u8, Event)>);

impl Backlog {
    pub(super) fn new() -> Result<Self, TryReserveError> {
        let mut events = Vec::new();
        events.try_reserve_exact(CAPACITY)?;
        Ok(Self(events))
    }

    /// It never allocates. Once it is full, its last event grows into an unmap of all that is named.
    pub(super) fn push(&mut self, number: u8, mut event: Event) {
        if self.0.len() == CAPACITY
            && let Some((_, last)) = self.0.pop()
        {
            let (one, other) = (last.bounds(), event.bounds());
            event = Event::Unmapped(one.start.min(other.start)..one.end.max(other.end));
        }
        self.0.push((number, event));
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = (u8, Event)> {
        self.0.drain(..)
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
        let events = Vec::from_iter(backlog.drain());
        assert_eq!(events.len(), CAPACITY);
        assert!(matches!(&events[CAPACITY - 1].1, Event::Unmapped(range) if *range == (7..9001)));
    }
}

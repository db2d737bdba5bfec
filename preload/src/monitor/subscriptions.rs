//! The ranges that libfabric has cached, and whether each is still the same.
//!
//! libfabric names an entry only by its range, and its domains share one monitor. So a range that
//! has changed cannot be watched afresh until no cache holds an old entry for it: the new watch
//! would vouch for that entry too. Hence the rule here: **each entry in any of libfabric's caches
//! has a subscription**, and a subscription ends only when its entries are known to be gone.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::{fmt, ptr};

use pinfold::{Domain, WatchedRange};

/// How many subscriptions one step of a sweep asks about. Each may cost a system call.
const SWEEP_STEP: usize = 128;

/// An entry's address and length.
pub(super) type Span = (usize, usize);

struct Subscription {
    /// None once it is retired: it then waits for libfabric to be notified.
    watch: Option<WatchedRange>,
    /// No fewer than the entries that libfabric has for this span.
    entries: usize,
    /// The clock at its last use.
    used: u64,
}

#[derive(Default)]
pub(super) struct Counters {
    /// Entries that libfabric was allowed to reuse.
    pub(super) reused: u64,
    /// Entries that it was not.
    pub(super) stale: u64,
    pub(super) subscribed: u64,
    pub(super) refused: u64,
    pub(super) notified: u64,
    pub(super) most_ranges: usize,
}

impl fmt::Display for Counters {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "reused={} stale={} subscribed={} refused={} notified={} most_ranges={}",
            self.reused, self.stale, self.subscribed, self.refused, self.notified, self.most_ranges
        )
    }
}

/// Only [`Self::subscribe`] allocates.
pub(super) struct Subscriptions {
    domain: Domain,
    spans: HashMap<Span, Subscription, BuildHasherDefault<DefaultHasher>>,
    /// The retired spans that libfabric has yet to be notified of.
    retired: Vec<Span>,
    /// Whether this libfabric says when it drops an entry, as it does from 2.1 on.
    unsubscribes: bool,
    /// If it does not: past this many, the least used are retired. Twice as many is the limit.
    budget: usize,
    /// Counts the calls of `subscribe`.
    clock: u64,
    /// What the sweep has yet to visit.
    unswept: Vec<Span>,
    /// The sweep retires what was last used before this.
    oldest_kept: u64,
    counters: Counters,
}

impl Subscriptions {
    pub(super) fn new(domain: Domain, budget: usize) -> Self {
        Self {
            domain,
            spans: HashMap::default(),
            retired: Vec::new(),
            unsubscribes: false,
            budget,
            clock: 0,
            unswept: Vec::new(),
            oldest_kept: 0,
            counters: Counters::default(),
        }
    }

    pub(super) fn counters(&self) -> &Counters {
        &self.counters
    }

    pub(super) fn len(&self) -> usize {
        self.spans.len()
    }

    /// Whether libfabric may cache an entry that it has just registered.
    pub(super) fn subscribe(&mut self, span: Span) -> bool {
        self.clock += 1;
        let is_accepted = match self.spans.get_mut(&span) {
            Some(known) if known.is_unchanged() => {
                (known.entries, known.used) = (known.entries + 1, self.clock);
                true
            }
            Some(_) => {
                self.retire(span);
                false
            }
            None => self.insert(span).is_some(),
        };
        if self.holds_more_than(self.budget) {
            self.start_sweep();
        }
        self.counters.subscribed += u64::from(is_accepted);
        self.counters.refused += u64::from(!is_accepted);
        is_accepted
    }

    fn insert(&mut self, span @ (addr, len): Span) -> Option<()> {
        (!self.holds_more_than(2 * self.budget - 1)).then_some(())?;
        self.spans.try_reserve(1).ok()?;
        for list in [&mut self.retired, &mut self.unswept] {
            let room = (self.spans.len() + 1).saturating_sub(list.len());
            list.try_reserve(room).ok()?;
        }
        let watch = self.domain.watch_range(ptr::without_provenance(addr), len);
        let subscription = Subscription {
            watch: Some(watch.ok()?),
            entries: 1,
            used: self.clock,
        };
        self.spans.insert(span, subscription);
        self.counters.most_ranges = self.counters.most_ranges.max(self.len());
        Some(())
    }

    /// A libfabric that unsubscribes bounds them itself.
    fn holds_more_than(&self, count: usize) -> bool {
        !self.unsubscribes && self.len() > count
    }

    /// Whether libfabric may reuse an entry. If not, it drops the entry before its next call.
    pub(super) fn validate(&mut self, span: Span) -> bool {
        if let Some(known) = self.spans.get_mut(&span)
            && known.is_unchanged()
        {
            known.used = self.clock;
            self.counters.reused += 1;
            return true;
        }
        if !self.unsubscribes {
            self.drop_entry(span);
        }
        self.counters.stale += 1;
        false
    }

    pub(super) fn unsubscribe(&mut self, span: Span) {
        // The very first may be for an entry that `validate` has counted already.
        if std::mem::replace(&mut self.unsubscribes, true) {
            self.drop_entry(span);
        }
    }

    /// A retired span's count is not kept: libfabric unsubscribes what it was refused, too.
    fn drop_entry(&mut self, span: Span) {
        if let Some(known) = self.spans.get_mut(&span)
            && known.watch.is_some()
        {
            known.entries -= 1;
            if known.entries == 0 {
                self.spans.remove(&span);
            }
        }
    }

    /// For when libfabric has no cache left.
    pub(super) fn clear(&mut self) {
        self.spans.retain(|_, known| known.watch.is_none());
    }

    fn retire(&mut self, span: Span) {
        if let Some(known) = self.spans.get_mut(&span)
            && known.watch.take().is_some()
        {
            self.retired.push(span);
        }
    }

    /// A span to notify libfabric of, and then to pass to [`Self::forget`].
    pub(super) fn next_retired(&mut self) -> Option<Span> {
        self.retired.pop()
    }

    pub(super) fn forget(&mut self, span: Span) {
        self.spans.remove(&span);
        self.counters.notified += 1;
    }

    /// Whether there is a span to notify libfabric of, or a sweep to go on with.
    pub(super) fn has_work(&self) -> bool {
        !self.retired.is_empty() || !self.unswept.is_empty()
    }

    /// Starts to look for what has changed, and so should not stay pinned, or is over the budget.
    pub(super) fn start_sweep(&mut self) {
        if self.unswept.is_empty() {
            self.unswept.extend(self.spans.keys());
            self.oldest_kept = match self.holds_more_than(self.budget) {
                true => self.clock - self.budget as u64 / 2,
                false => 0,
            };
        }
    }

    pub(super) fn sweep_step(&mut self) {
        for _ in 0..SWEEP_STEP {
            if let Some(span) = self.unswept.pop()
                && let Some(known) = self.spans.get(&span)
                && (known.used < self.oldest_kept || !known.is_unchanged())
            {
                self.retire(span);
            }
        }
    }
}

impl Subscription {
    fn is_unchanged(&self) -> bool {
        self.watch.as_ref().is_some_and(WatchedRange::is_unchanged)
    }
}

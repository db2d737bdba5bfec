//! The one question that is asked of a watch: is this region still valid?

use std::ops::Range;
use std::time::Duration;

/// Who is asking, which decides how much the answer may cost, and which bytes it is about.
///
/// No answer covers the changes that wait in the domain's queue.
#[derive(Clone)]
pub(crate) enum Check {
    /// A holder of the cache's lock: only what the watch has reported, with no system call.
    Reported,
    /// A hit on these bytes, which must not wait.
    Hit(Range<usize>),
    /// A new lease on these bytes, which may wait this long.
    Reuse(Range<usize>, Duration),
    /// The thread that has just registered the region, before others get it.
    Registered,
    /// A lease on these bytes, whatever has become of the rest of its region.
    Leased(Range<usize>),
    /// The search for memory that is gone, and should be unpinned. It faults no page in.
    Idle { preregistered: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Valid,
    Changed,
    /// The watch cannot tell at this price.
    Unknown,
}

impl Verdict {
    pub(super) fn valid_if(valid: bool) -> Self {
        if valid { Self::Valid } else { Self::Changed }
    }
}

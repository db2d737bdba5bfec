//! What the cache holds, and may hold.

/// An amount of cache: what is in use, or a limit on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub(crate) regions: u64,
    pub(crate) bytes: u64,
    /// Bytes, once for each NIC that counts them against `RLIMIT_MEMLOCK`.
    pub(crate) charged: u64,
}

impl Usage {
    pub(super) fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    pub(super) fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub(super) fn exceeds(self, limits: Self) -> bool {
        self.minus(limits) != Self::default()
    }

    fn combine(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            regions: operation(self.regions, other.regions),
            bytes: operation(self.bytes, other.bytes),
            charged: operation(self.charged, other.charged),
        }
    }
}

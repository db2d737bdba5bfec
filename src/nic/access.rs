//! The rights that a key carries.

bitflags::bitflags! {
    /// What a NIC may do with memory. Reading it locally is always allowed.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// The NIC may write it: a receive, or the target of a read.
        const LOCAL_WRITE = 1;
        /// Peers may write it. Implies `LOCAL_WRITE`.
        const REMOTE_WRITE = 2;
        /// Peers may read it.
        const REMOTE_READ = 4;
        /// Peers may run atomics on it. Implies `LOCAL_WRITE`.
        const REMOTE_ATOMIC = 8;
    }
}

impl Access {
    /// No right but reading locally, as a send needs.
    pub const LOCAL_READ: Self = Self::empty();

    /// Lets the NIC reorder its PCIe writes to this memory, as
    /// [`NicOptions::relaxed_ordering`](field@crate::NicOptions::relaxed_ordering) does for all.
    /// Such keys serve only the leases that ask for this.
    ///
    /// It is not a right, so [`all`](Self::all) lacks it, and `from_bits` does not know it.
    pub const RELAXED_ORDERING: Self = Self::from_bits_retain(32);

    /// Among a region's rights: windows may be bound to its MRs, which have no remote right.
    pub(crate) const BINDABLE: Self = Self::from_bits_retain(16);

    pub(crate) const REMOTE: Self = Self::all().difference(Self::LOCAL_WRITE);

    /// Every flag that a lease may ask for.
    pub(crate) const OF_LEASES: Self = Self::all().union(Self::RELAXED_ORDERING);

    /// Adds the rights that verbs demands beside these.
    pub(crate) fn with_implied(self) -> Self {
        if self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC) {
            self | Self::LOCAL_WRITE
        } else {
            self
        }
    }
}

//! A set of NICs.

use crate::Nic;

bitflags::bitflags! {
    /// Some of a domain's NICs, by number.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct NicSet: u64 {
        const _ = !0;
    }
}

const _: () = assert!(crate::cache::MAX_NICS <= u64::BITS as usize);

impl NicSet {
    pub(super) fn of(nics: impl IntoIterator<Item = Nic>) -> Self {
        let bit = |nic: Nic| Self::from_bits_retain(1u64.checked_shl(nic.index()).unwrap_or(0));
        nics.into_iter().map(bit).collect()
    }

    pub(super) fn has(self, nic: Nic) -> bool {
        self.intersects(Self::of([nic]))
    }

    /// Those that are also `preferred`, or all if none is.
    pub(super) fn preferring(self, preferred: Self) -> Self {
        if self.intersects(preferred) {
            self & preferred
        } else {
            self
        }
    }

    pub(super) fn len(self) -> usize {
        self.bits().count_ones() as usize
    }

    pub(super) fn nics(self) -> impl Iterator<Item = Nic> + Clone {
        let without_lowest = |&bits: &u64| Some(bits & bits.wrapping_sub(1));
        std::iter::successors(Some(self.bits()), without_lowest)
            .take_while(|&bits| bits != 0)
            .map(|bits| Nic::new(bits.trailing_zeros()))
    }

    /// For messages.
    pub(super) fn numbers(self) -> Vec<u32> {
        self.nics().map(Nic::index).collect()
    }
}

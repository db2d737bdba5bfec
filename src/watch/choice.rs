//! The watches that a caller can choose from.

use std::fmt;

/// How a domain learns that memory has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Watch {
    /// The first that works of `Module`, `Uffd` and `None`.
    Auto,
    /// The kernel module: all memory that can be pinned, and no system call on a hit.
    Module,
    /// userfaultfd: private anonymous memory, and one system call on a hit.
    Uffd,
    /// The caller reports every change through [`Domain::invalidate`](crate::Domain::invalidate).
    Manual,
    /// Nothing is watched, so only pre-registered and device memory is cached.
    None,
}

impl Watch {
    pub(crate) const ALL: [Self; 5] = [
        Self::Auto,
        Self::Module,
        Self::Uffd,
        Self::Manual,
        Self::None,
    ];

    /// Its name in `PINFOLD_WATCH`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Module => "module",
            Self::Uffd => "uffd",
            Self::Manual => "manual",
            Self::None => "none",
        }
    }
}

impl fmt::Display for Watch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

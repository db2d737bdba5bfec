//! A provider's name, and what follows from it.

use std::fmt;

/// Such as `tcp` or `verbs;ofi_rxm`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Provider(String);

impl Provider {
    /// `None` for plain verbs, which pinfold drives itself.
    pub(crate) fn named(name: &str) -> Option<Self> {
        let name = name.split_whitespace().collect::<String>().to_lowercase();
        (!matches!(name.as_str(), "" | "verbs")).then_some(Self(name))
    }

    /// The layer that moves the bytes.
    pub(super) fn core(&self) -> &str {
        self.0.split(';').next().unwrap_or_default()
    }

    /// Whether its connected endpoints are used. They are the lightest, and tell when a peer has gone.
    pub(super) fn is_connected(&self) -> bool {
        matches!(self.0.as_str(), "tcp" | "net")
    }

    pub(super) fn is_layered(&self) -> bool {
        self.0.contains(';')
    }

    /// Whether its domains are the machine's network interfaces.
    pub(crate) fn uses_sockets(&self) -> bool {
        matches!(self.core(), "tcp" | "net" | "sockets" | "udp")
    }

    pub(crate) fn uses_shared_memory(&self) -> bool {
        matches!(self.core(), "shm" | "sm2")
    }

    /// Whether the CPU moves its bytes, so that registering pins nothing.
    pub(crate) fn is_software(&self) -> bool {
        self.uses_sockets() || self.uses_shared_memory()
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

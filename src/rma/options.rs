//! How to make a team.

use crate::Nic;

/// How to make a [`Team`](super::Team).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TeamOptions {
    /// The NICs to connect through. By default, or with none, all RDMA devices whose link is up.
    pub nics: Vec<Nic>,
    /// The port of each. By default its first that is active.
    pub port: Option<u8>,
    /// The index in that port's GID table. By default the one most likely to be routable.
    pub gid_index: Option<u8>,
    /// The bytes of bounce buffers for puts and gets; at least 256 KiB. Default: 1 MiB.
    pub bounce_bytes: usize,
    /// How many non-blocking transfers may be out at once. Default: 16,384.
    pub max_transfers: usize,
    /// The libfabric provider to run on, or `verbs`. Its domains are added as NICs, if the domain has
    /// none of them. Default: [`Config::fabric`](field@crate::Config::fabric).
    pub fabric: Option<String>,
    /// A name of up to 1,024 bytes that this process keeps when it restarts. A peer that adds the new
    /// team's bytes then drops the old team at once, and refuses its bytes.
    pub name: Option<String>,
}

impl Default for TeamOptions {
    fn default() -> Self {
        Self {
            nics: Vec::new(),
            port: None,
            gid_index: None,
            bounce_bytes: 1 << 20,
            max_transfers: 1 << 14,
            fabric: None,
            name: None,
        }
    }
}

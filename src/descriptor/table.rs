//! A peer's regions, by key.

use std::collections::BTreeMap;

use super::keys::{Descriptor, RemoteAddress};
use crate::{Error, ErrorKind, Result};

/// The descriptors of one peer, by key. Ranks may all use the same key, so keep one per peer.
#[derive(Clone, Debug, Default)]
pub struct DescriptorTable(BTreeMap<u64, Descriptor>);

impl DescriptorTable {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a region.
    ///
    /// # Errors
    /// `EEXIST` if the table has another region with this key.
    pub fn insert(&mut self, descriptor: Descriptor) -> Result<()> {
        let key = descriptor.key();
        if self.get(key).is_some_and(|known| *known != descriptor) {
            let cause = format!("the peer already has a region with key {key:#x}");
            return Err(Error::new(ErrorKind::InvalidInput, libc::EEXIST, cause)
                .remedy("remove the old one first, and keep one table per peer"));
        }
        Error::unless_headroom()?;
        self.0.insert(key, descriptor);
        Ok(())
    }

    /// Forgets a region, and returns it if it was there.
    pub fn remove(&mut self, key: u64) -> Option<Descriptor> {
        self.0.remove(&key)
    }

    /// The region with this key.
    pub fn get(&self, key: u64) -> Option<&Descriptor> {
        self.0.get(&key)
    }

    /// [`Descriptor::resolve`], on the region with this key.
    ///
    /// # Errors
    /// Also `ENOENT`, for an unknown key.
    pub fn resolve(&self, key: u64, nic: u32, offset: u64, len: u64) -> Result<RemoteAddress> {
        self.get(key)
            .ok_or_else(|| Self::unknown(key))?
            .resolve(nic, offset, len)
    }

    pub(crate) fn unknown(key: u64) -> Error {
        let cause = format!("the peer has no region with key {key:#x}");
        Error::new(ErrorKind::InvalidInput, libc::ENOENT, cause)
            .remedy("insert its descriptor first")
    }
}

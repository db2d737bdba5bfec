//! A region's keys as bytes, and a peer's regions by key.

mod keys;
mod table;
#[cfg(test)]
mod tests;
mod wire;

pub use keys::{Descriptor, RemoteAddress};
pub use table::DescriptorTable;

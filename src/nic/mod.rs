//! Registering memory with one NIC.

mod access;
pub(crate) mod fabric;
mod registrar;
pub(crate) mod uring;
pub(crate) mod verbs;

pub use access::Access;
pub use registrar::{DmaBufRange, Keys, Registrar, Registration, Request};

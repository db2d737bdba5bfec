//! A verbs protection domain as a NIC.

mod devices;
mod identity;
mod objects;
mod pd;
mod register;

pub(crate) use devices::device_names;
pub(crate) use identity::KernelIdentity;
pub(crate) use objects::Owned;
pub use pd::NicOptions;
pub(crate) use pd::Pd;

//! A verbs protection domain as a NIC.

mod devices;
mod identity;
mod info;
mod objects;
mod paging;
mod pd;
mod register;

pub(crate) use devices::device_names;
pub use info::{LinkLayer, NicInfo, PortInfo};
pub(crate) use objects::Owned;
pub(crate) use paging::OdpMr;
pub use paging::{OdpCapabilities, OdpOperations, Transport};
pub use pd::NicOptions;
pub(crate) use pd::Pd;

//! A verbs protection domain as a NIC.

mod guarded_keys;
mod identity;
mod info;
mod odp_capabilities;
mod paging;
mod pd;
mod published;
mod register;
mod windows;

pub(crate) use crate::sys::verbs::device_names;
pub(crate) use guarded_keys::{Avoid, PublishedKey};
pub use info::{LinkLayer, NicInfo, PortInfo};
pub use odp_capabilities::{OdpCapabilities, OdpOperations, Transport};
pub use pd::NicOptions;
pub(crate) use pd::{OdpMr, Pd};
pub(crate) use windows::{Bounds, Window};

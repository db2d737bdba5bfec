//! A memory-registration cache for RDMA that never hands out a stale key.

// The command's code, and the probes that the tests share with it. Not part of the API.
mod cache;
mod capi;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod domain;
mod error;
pub mod hmem;
mod nic;
pub mod rma;
pub mod space;
mod sys;
mod watch;

pub use domain::{Config, DeadKey, Domain, Lease, Nic, PreregisterOptions, Preregistered, Stats};
pub use domain::{Descriptor, DescriptorTable, RemoteAddress, rdma_devices};
pub use domain::{OdpLease, OdpOptions, OdpPolicy, OdpScope, Prefetch};
pub use error::{Error, ErrorKind, Result};
pub use nic::verbs::{
    LinkLayer, NicInfo, NicOptions, OdpCapabilities, OdpOperations, PortInfo, Transport,
};
pub use nic::{Access, DmaBufRange, Keys, Registrar, Registration, Request};
pub use watch::Watch;

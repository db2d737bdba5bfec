//! A memory-registration cache for RDMA that never hands out a stale key.

// The command's code, and the probes that the tests share with it. Not part of the API.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod error;
pub mod hmem;
mod nic;
pub mod rma;
mod sys;

pub use error::{Error, ErrorKind, Result};
pub use nic::verbs::NicOptions;
pub use nic::{Access, DmaBufRange, Keys, Registrar, Registration, Request};

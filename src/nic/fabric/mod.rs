//! A domain of a libfabric provider as a NIC.

mod choose;
mod registrar;

pub(crate) use crate::libfabric::Provider;
pub(crate) use choose::{open_all, open_named};
pub(crate) use registrar::FabricNic;

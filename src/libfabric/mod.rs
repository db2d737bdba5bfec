//! libfabric, loaded on first use: its domains, endpoints and queues.

mod completions;
mod domain;
mod endpoint;
mod events;
pub(crate) mod exit;
// Written by tools/lib/fabric-bindings.
#[allow(
    dead_code,
    nonstandard_style,
    unsafe_op_in_unsafe_fn,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
#[path = "bindings.rs"]
mod ffi;
mod info;
mod library;
mod object;
mod provider;
mod socket;

pub(crate) use completions::Completions;
pub(crate) use domain::{FabricDomain, Iface, Mr, Rights};
pub(crate) use endpoint::{Endpoint, MOST_GATHERED};
pub(crate) use events::{ConnectionEvent, ConnectionRequest, Events, Listener};
pub(crate) use info::Info;
pub(crate) use provider::Provider;

//! The side that owns segments: it answers calls, and serves what a NIC cannot.

mod inbound;
mod links;
mod serve;

pub(super) use links::Target;

//! No stale key: memory changes under every watch, and leases under fire.

#[macro_use]
mod setting;

#[path = "../support/mod.rs"]
mod support;
mod table;

//! Connections through one NIC, over verbs or libfabric, behind one interface.

mod choose;
mod connected;
mod fabric;
mod interface;
mod mailbox;
mod shared_memory;
mod unconnected;
mod verbs;

pub(super) use choose::{Rails, open_rails};
pub(super) use interface::{Call, Channel, Event, RECEIVES, SEND_DEPTH, Serial, Slot};

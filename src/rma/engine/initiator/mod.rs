//! The side that starts transfers.

mod keys;
mod links;
mod outbound;
mod traffic;

pub(super) use links::Initiator;

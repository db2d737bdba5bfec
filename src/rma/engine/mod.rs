//! The connections of one team, and the progress of all that is on them.
//!
//! A link is made by the rank that first needs it, and carries only that rank's transfers. Dropping
//! it stops the NIC at once: that is how a failure frees memory without waiting for the peer.
//!
//! The locked [`EngineState`] never runs the caller's code, and never blocks. What might, it hands
//! back as a [`task`], which is run with the lock dropped.

mod frame;
mod handle;
mod inbox;
mod initiator;
mod jobs;
mod link;
mod part;
mod pool;
mod resources;
mod shared;
mod state;
mod stream;
mod target;
mod task;

pub(super) use self::handle::Engine;
pub(super) use self::jobs::Plan;
pub(super) use self::part::{LocalKey, Part, Step, Stripe};
pub(super) use self::state::EngineState;

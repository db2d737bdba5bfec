//! Moving bytes between processes.

pub(crate) mod queue;

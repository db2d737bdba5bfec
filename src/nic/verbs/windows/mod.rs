//! Memory windows: remote keys that a work request makes and ends, over an MR that stays.

mod binder;
mod pool;
mod trial;

pub(crate) use pool::{Window, Windows};
pub(crate) use trial::Bounds;

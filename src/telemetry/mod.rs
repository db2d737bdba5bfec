//! A domain's counters, and the ways in which they leave the process.

mod stat_file;
mod stats;
mod summary;

pub(crate) use self::stat_file::{REQUEST, StatFile};
pub use self::stats::Stats;
pub(crate) use self::summary::{Summary, print_at_exit};

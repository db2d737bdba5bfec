//! Sharing memory between processes on one machine.

mod cache;
mod handle;
mod table;

pub use cache::{IpcStats, close_idle_mappings, ipc_stats, set_ipc_limits};
pub(super) use cache::{acquire, close_idle_of, opened_at, release};
pub use handle::IpcHandle;

//! Sharing memory between processes on one machine.

mod handle;
mod mappings;
pub(super) mod peer_file;

pub use handle::IpcHandle;
pub use mappings::{IpcStats, PeerMapping, close_idle_mappings, ipc_stats, set_ipc_limits};
pub(super) use mappings::{close_idle_of, open, opened_at};

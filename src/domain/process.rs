//! What a process's domains share.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use super::Inner;
use crate::cache::SlotPool;
use crate::sys::fork::PerProcess;
use crate::sys::sync::lock;

#[derive(Default)]
pub(super) struct Process {
    /// Keeps each domain until it is closed and its last lease is released.
    pub(super) domains: Mutex<Vec<Arc<Inner>>>,
    pub(super) opened: AtomicU64,
    pub(super) slots: SlotPool,
}

pub(super) static PROCESS: PerProcess<Process> = PerProcess::new();

/// The process's domains that `wanted` picks.
pub(super) fn domains(wanted: impl Fn(&Inner) -> bool) -> Vec<Arc<Inner>> {
    let all = lock(&PROCESS.get().domains);
    all.iter().filter(|inner| wanted(inner)).cloned().collect()
}

//! What a `pinfold.Transfer` holds.

use std::mem::take;
use std::sync::{Arc, Mutex, OnceLock, TryLockError};
use std::thread;
use std::time::Duration;

use pinfold::rma;
use pyo3::prelude::*;

use super::duration;
use crate::calls::{drop_without_gil, exception, lock};
use crate::logs::deliver_logs;
use crate::memory::Memory;
use crate::shared::SharedDomain;

#[pyclass(module = "pinfold._native", frozen)]
pub struct Transfer {
    #[pyo3(get)]
    id: u64,
    /// Locked without the GIL, by the one thread that is waiting.
    running: Mutex<Option<(rma::Transfer, Arc<SharedDomain>)>>,
    memory: Mutex<Vec<Memory>>,
    outcome: OnceLock<pinfold::Result<()>>,
}

impl Transfer {
    pub(super) fn new(
        transfer: rma::Transfer,
        memory: Vec<Memory>,
        domain: Arc<SharedDomain>,
    ) -> Self {
        Self {
            id: transfer.id(),
            running: Mutex::new(Some((transfer, domain))),
            memory: Mutex::new(memory),
            outcome: OnceLock::new(),
        }
    }

    /// Gives the outcome to one caller, once.
    fn advance(&self, limit: Duration) -> Option<pinfold::Result<()>> {
        let running = match self.running.try_lock() {
            Ok(running) => Some(running),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        };
        let Some(mut running) = running.filter(|running| running.is_some()) else {
            // Another thread will set the outcome.
            thread::sleep(limit.min(Duration::from_millis(1)));
            return None;
        };
        let (transfer, domain) = running.as_mut()?;
        let outcome = match transfer.wait_timeout(limit) {
            Ok(false) => return None,
            outcome => outcome.map(drop),
        };
        domain.forget_unwatched();
        *running = None;
        Some(outcome)
    }
}

#[pymethods]
impl Transfer {
    /// Says whether it has ended, and if so lets go of its objects.
    fn wait(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        if self.outcome.get().is_none()
            && let Some(outcome) = py.detach(|| self.advance(duration(seconds)))
        {
            let memory = take(&mut *lock(&self.memory));
            let checked = memory.iter().try_for_each(|memory| memory.check(py));
            let _ = self.outcome.set(checked.and(outcome));
        }
        deliver_logs(py)?;
        Ok(self.outcome.get().is_some())
    }

    /// Raises the error that it has ended with, if any.
    fn check(&self) -> PyResult<()> {
        (self.outcome.get().cloned().unwrap_or(Ok(()))).map_err(exception)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // Only in a forked child can another thread have the lock.
        let running = self.running.try_lock().ok().and_then(|mut it| it.take());
        if let Some((transfer, domain)) = running {
            drop_without_gil(transfer);
            domain.forget_unwatched();
        }
    }
}

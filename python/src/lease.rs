//! `pinfold.Lease`.

use std::sync::Arc;

use pinfold::{Access, Nic};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::calls::{closed, exception, without_gil};
use crate::memory::Memory;
use crate::shared::{SharedDomain, writes};

/// One NIC's keys for an object's bytes. They work until the lease is closed or dropped.
#[pyclass(module = "pinfold")]
pub struct Lease(Option<Held>);

struct Held {
    lease: pinfold::Lease,
    memory: Memory,
    _domain: Arc<SharedDomain>,
}

impl Lease {
    pub fn new(
        shared: Arc<SharedDomain>,
        object: &Bound<'_, PyAny>,
        access: Access,
        nic: Nic,
    ) -> PyResult<Self> {
        let memory = Memory::new(object, writes(access))?;
        let (domain, span) = (&shared.domain, memory.span);
        let miss = || {
            let (addr, len) = (span.as_ptr(), span.len);
            // SAFETY: no Rust reference covers the bytes, and remote rights end with the lease.
            unsafe {
                if shared.trusts_caller {
                    domain.acquire_exact(nic, addr, len, access)
                } else if Access::LOCAL_WRITE.contains(access) {
                    domain.acquire_raw(nic, addr, len, access)
                } else {
                    domain.acquire_revocable(nic, addr, len, access)
                }
            }
        };
        // SAFETY: as above. Only a region or a slot puts remote rights in the cache.
        let lease = match unsafe { domain.try_acquire(nic, span.as_ptr(), span.len, access) } {
            Some(hit) => hit,
            None => without_gil(object.py(), miss)?,
        };
        Ok(Self(Some(Held {
            lease,
            memory,
            _domain: shared,
        })))
    }

    fn held(&self) -> PyResult<&Held> {
        self.0.as_ref().ok_or_else(|| closed("lease"))
    }
}

#[pymethods]
impl Lease {
    /// The key for this process's own work requests. On an io_uring, the fixed buffer's index.
    #[getter]
    fn lkey(&self) -> PyResult<u64> {
        Ok(self.held()?.lease.keys().lkey)
    }

    /// The key to hand to peers.
    #[getter]
    fn rkey(&self) -> PyResult<u64> {
        Ok(self.held()?.lease.keys().rkey)
    }

    /// The address of the object's first byte.
    #[getter]
    fn address(&self) -> PyResult<usize> {
        Ok(self.held()?.memory.span.addr)
    }

    /// The object's length in bytes.
    #[getter]
    fn nbytes(&self) -> PyResult<usize> {
        Ok(self.held()?.memory.span.len)
    }

    /// Releases the keys and the object. Raises StaleError if the object has left its bytes.
    fn close(this: &Bound<'_, Self>) -> PyResult<()> {
        let held = this.try_borrow_mut()?.0.take();
        held.map_or(Ok(()), |held| held.memory.check(this.py()))
            .map_err(exception)
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(
        this: &Bound<'_, Self>,
        _kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        Self::close(this)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        (self.0.iter()).try_for_each(|held| held.memory.traverse(&visit))
    }
}

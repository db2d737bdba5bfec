//! What a `pinfold.Region` holds.

use std::sync::Arc;

use pinfold::{Access, PreregisterOptions, Preregistered};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::calls::{exception, without_gil};
use crate::memory::Memory;
use crate::shared::{SharedDomain, writes};

#[pyclass(module = "pinfold._native")]
pub struct Region {
    held: Option<Held>,
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    nbytes: usize,
}

struct Held {
    region: Preregistered,
    memory: Memory,
    _domain: Arc<SharedDomain>,
}

impl Region {
    pub fn new(
        shared: Arc<SharedDomain>,
        object: &Bound<'_, PyAny>,
        access: Access,
    ) -> PyResult<Self> {
        let memory = Memory::new(object, writes(access))?;
        let span = memory.span;
        let region = without_gil(object.py(), || {
            let options = PreregisterOptions::default();
            // SAFETY: `memory` outlives the region, and no Rust reference covers it.
            unsafe { (shared.domain).preregister(span.as_ptr(), span.len, access, &options) }
        })?;
        Ok(Self {
            held: Some(Held {
                region,
                memory,
                _domain: shared,
            }),
            address: span.addr,
            nbytes: span.len,
        })
    }
}

#[pymethods]
impl Region {
    fn close(this: &Bound<'_, Self>) -> PyResult<()> {
        let Some(held) = this.try_borrow_mut()?.held.take() else {
            return Ok(());
        };
        let Held { region, memory, .. } = held;
        without_gil(this.py(), || {
            drop(region);
            Ok(())
        })?;
        memory.check(this.py()).map_err(exception)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        (self.held.iter()).try_for_each(|held| held.memory.traverse(&visit))
    }
}

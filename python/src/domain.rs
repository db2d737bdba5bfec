//! The base class of `pinfold.Domain`.

use std::sync::{Arc, Mutex};

use pinfold::{Nic, NicOptions};
use pyo3::prelude::*;

use crate::calls::{closed, exception, in_range, lock, without_gil};
use crate::lease::Lease;
use crate::region::Region;
use crate::shared::{SharedDomain, access_from};
use crate::slot::Slot;

/// A space's name, and its bytes: capacity, free, used and reserved.
type SpaceRow = (String, u64, Option<u64>, u64, u64);

#[pyclass(module = "pinfold._native", frozen, subclass)]
pub struct Domain(Mutex<Option<Arc<SharedDomain>>>);

impl Domain {
    pub fn shared(&self) -> PyResult<Arc<SharedDomain>> {
        let shared = lock(&self.0).clone();
        shared.ok_or_else(|| closed("domain"))
    }
}

#[pymethods]
impl Domain {
    #[new]
    fn new(py: Python<'_>, settings: Vec<(String, String)>) -> PyResult<Self> {
        let shared = without_gil(py, || SharedDomain::open(&settings))?;
        Ok(Self(Mutex::new(Some(Arc::new(shared)))))
    }

    /// Leases one NIC's keys for the bytes of `memory`, which stays alive and in place meanwhile.
    ///
    /// Remote rights reach just these bytes and end with the lease, unless the bytes lie in a
    /// region or a slot that has those rights.
    #[pyo3(signature = (memory, access = 0, *, nic = 0))]
    fn acquire(
        &self,
        memory: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = in_range)] access: u32,
        #[pyo3(from_py_with = in_range)] nic: u32,
    ) -> PyResult<Lease> {
        let access = access_from(access).map_err(exception)?;
        Lease::new(self.shared()?, memory, access, Nic::new(nic))
    }

    /// The watch in use, such as "module", "uffd" or "none".
    #[getter]
    fn watch(&self) -> PyResult<String> {
        Ok(self.shared()?.domain.watch().to_string())
    }

    /// The numbers of its NICs.
    #[getter]
    fn nics(&self) -> PyResult<Vec<u32>> {
        Ok(self.shared()?.domain.nics().map(Nic::index).collect())
    }

    /// Deregisters what is cached and idle.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        let shared = self.shared()?;
        without_gil(py, || shared.domain.flush())
    }

    fn _add_devices(&self, py: Python<'_>, names: Vec<String>) -> PyResult<Vec<u32>> {
        let (shared, options) = (self.shared()?, NicOptions::default());
        let nics = without_gil(py, || match names.is_empty() {
            true => shared.domain.add_all_devices(&options),
            false => shared.domain.add_devices(&names, &options),
        })?;
        Ok(nics.into_iter().map(Nic::index).collect())
    }

    fn _add_pd(
        &self,
        #[pyo3(from_py_with = in_range)] pd: usize,
        owner: Py<PyAny>,
    ) -> PyResult<u32> {
        // SAFETY: `Domain.add_pd` has read the pointer from `owner`, or its caller vouches for it.
        let nic = unsafe { self.shared()?.add_pd(pd, owner) };
        nic.map(Nic::index).map_err(exception)
    }

    fn _add_io_uring(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = in_range)] ring: i32,
        #[pyo3(from_py_with = in_range)] buffers: u32,
    ) -> PyResult<u32> {
        let shared = self.shared()?;
        without_gil(py, || shared.domain.add_io_uring(&ring, buffers)).map(Nic::index)
    }

    fn _register(
        &self,
        memory: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = in_range)] access: u32,
    ) -> PyResult<Region> {
        let access = access_from(access).map_err(exception)?;
        Region::new(self.shared()?, memory, access)
    }

    fn _allocate(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = in_range)] nbytes: usize,
        space: &str,
        #[pyo3(from_py_with = in_range)] access: u32,
    ) -> PyResult<Slot> {
        let shared = self.shared()?;
        without_gil(py, || {
            Slot::new(shared, space.parse()?, nbytes, access_from(access)?)
        })
    }

    fn _spaces(&self, py: Python<'_>) -> PyResult<Vec<SpaceRow>> {
        let shared = self.shared()?;
        let spaces = without_gil(py, || shared.spaces.list())?.into_iter();
        let rows = spaces.map(|it| {
            (
                it.space.to_string(),
                it.capacity,
                it.free,
                it.used,
                it.reserved,
            )
        });
        Ok(rows.collect())
    }

    fn _stats(&self, py: Python<'_>) -> PyResult<Vec<(&'static str, u64)>> {
        let shared = self.shared()?;
        without_gil(py, || Ok(shared.domain.stats().iter().collect()))
    }

    fn _close(&self, py: Python<'_>) -> PyResult<()> {
        let shared = lock(&self.0).take();
        without_gil(py, || {
            drop(shared);
            Ok(())
        })
    }
}

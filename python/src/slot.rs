//! `pinfold.Slot`, and the views that it exports.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use pinfold::Access;
use pinfold::hmem::Kind;
use pinfold::space::{self, Space};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::calls::{closed, lock};
use crate::dlpack::{self, Legacy, Managed, Tensor, Versioned};
use crate::shared::SharedDomain;

/// Registered bytes that pinfold has allocated. View them through the buffer protocol or DLPack.
#[pyclass(module = "pinfold", frozen)]
pub struct Slot(Mutex<Option<Arc<Allocation>>>);

/// Shared by a slot and its views.
struct Allocation {
    slot: space::Slot,
    _domain: Arc<SharedDomain>,
}

impl Slot {
    pub fn new(
        shared: Arc<SharedDomain>,
        space: Space,
        len: usize,
        access: Access,
    ) -> pinfold::Result<Self> {
        Ok(Self(Mutex::new(Some(Arc::new(Allocation {
            slot: shared.spaces.allocate(space, len, access)?,
            _domain: shared,
        })))))
    }

    fn allocation(&self) -> PyResult<Arc<Allocation>> {
        let allocation = lock(&self.0).clone();
        allocation.ok_or_else(|| closed("slot"))
    }
}

#[pymethods]
impl Slot {
    /// The address of its first byte.
    #[getter]
    fn address(&self) -> PyResult<usize> {
        Ok(self.allocation()?.slot.addr())
    }

    /// Its length in bytes.
    #[getter]
    fn nbytes(&self) -> PyResult<usize> {
        Ok(self.allocation()?.slot.len())
    }

    /// Where it lies, such as "host" or "cuda:0".
    #[getter]
    fn space(&self) -> PyResult<String> {
        Ok(self.allocation()?.slot.space().to_string())
    }

    /// Frees it, as soon as no view, lease or transfer uses it.
    fn close(&self) {
        let allocation = lock(&self.0).take();
        drop(allocation);
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(
        &self,
        _kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) {
        self.close();
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let allocation = this.get().allocation()?;
        let (slot, space) = (&allocation.slot, allocation.slot.space());
        if matches!(space, Space::Device(_)) {
            let why = format!("a slot in {space} is no host buffer: view it with from_dlpack()");
            return Err(PyBufferError::new_err(why));
        }
        let (start, len) = (slot.as_ptr().cast(), slot.len() as isize);
        // SAFETY: Python gives a view to fill, and `internal` keeps the bytes until its release.
        unsafe {
            if ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) != 0 {
                return Err(PyErr::fetch(this.py()));
            }
            (*view).internal = Arc::into_raw(allocation).cast_mut().cast();
        }
        Ok(())
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: `__getbuffer__` has put it there.
        drop(unsafe { Arc::<Allocation>::from_raw((*view).internal.cast()) });
    }

    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        let Space::Device(device) = self.allocation()?.slot.space() else {
            return Ok((dlpack::CPU, 0));
        };
        let device_type = match device.kind {
            Kind::Cuda => dlpack::CUDA,
            Kind::Hip => dlpack::ROCM,
            Kind::Ze => dlpack::ONE_API,
            _ => return Err(PyBufferError::new_err(format!("DLPack has no {device}"))),
        };
        Ok((device_type, device.index as i32))
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // pinfold leaves no work on any stream.
        drop(stream);
        let (allocation, device) = (self.allocation()?, self.__dlpack_device__()?);
        if copy == Some(true) || dl_device.is_some_and(|wanted| wanted != device) {
            return Err(PyBufferError::new_err("a slot is exported only in place"));
        }
        match max_version {
            Some((1.., _)) => capsule::<Versioned>(py, allocation, device),
            _ => capsule::<Legacy>(py, allocation, device),
        }
    }
}

/// A DLPack tensor of bytes, and what it points at.
#[repr(C)]
struct Exported<T> {
    managed: T,
    shape_and_strides: Vec<i64>,
    allocation: Arc<Allocation>,
}

fn capsule<T: Managed>(
    py: Python<'_>,
    allocation: Arc<Allocation>,
    (device_type, device_id): (i32, i32),
) -> PyResult<Bound<'_, PyAny>> {
    /// Consumers call it on any thread, with or without the GIL.
    unsafe extern "C" fn delete<T>(managed: *mut T) {
        // SAFETY: it is the first field of a box, and is deleted once.
        drop(unsafe { Box::from_raw(managed.cast::<Exported<T>>()) });
    }

    unsafe extern "C" fn delete_unless_consumed<T: Managed>(capsule: *mut ffi::PyObject) {
        // SAFETY: a consumer renames the capsule when it takes the tensor over.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, T::NAME.as_ptr()) != 0 {
                delete::<T>(ffi::PyCapsule_GetPointer(capsule, T::NAME.as_ptr()).cast());
            }
        }
    }

    let shape_and_strides = vec![allocation.slot.len() as i64, 1];
    let tensor = Tensor {
        data: allocation.slot.as_ptr().cast(),
        device_type,
        device_id,
        ndim: 1,
        type_code: dlpack::UNSIGNED,
        bits: 8,
        lanes: 1,
        shape: shape_and_strides.as_ptr(),
        strides: shape_and_strides[1..].as_ptr(),
        byte_offset: 0,
    };
    let exported = Box::into_raw(Box::new(Exported {
        managed: T::new(tensor, delete::<T>),
        shape_and_strides,
        allocation,
    }));
    // SAFETY: the name is static, and the capsule owns the box unless it could not be made.
    unsafe {
        let destructor = Some(delete_unless_consumed::<T> as _);
        let capsule = ffi::PyCapsule_New(exported.cast(), T::NAME.as_ptr(), destructor);
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete::<T>(exported.cast()))
    }
}

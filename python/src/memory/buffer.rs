//! The buffer protocol. While an export lasts, a bytearray cannot be resized, nor an mmap closed.

use std::ffi::{CStr, c_int};

use pyo3::ffi;
use pyo3::prelude::*;

use super::span::{Span, holds_objects, not_shared, strided};

/// Boxed, since an exporter may point into it.
pub(super) struct Export(Box<ffi::Py_buffer>);

// SAFETY: it is only read, and is released with the GIL.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

pub(super) fn is_exporter(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive, and the GIL held.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

impl Export {
    pub(super) fn typed(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::new(object, ffi::PyBUF_RECORDS_RO)
    }

    /// Also for items that have no format, such as bfloat16.
    pub(super) fn untyped(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::new(object, ffi::PyBUF_STRIDED_RO)
    }

    fn new(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive, and the GIL held.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *view, flags) } {
            0 => Ok(Self(view)),
            _ => Err(not_shared(object, PyErr::fetch(object.py()))),
        }
    }

    pub(super) fn addr(&self) -> usize {
        self.0.buf.expose_provenance()
    }

    pub(super) fn span(&self, object: &Bound<'_, PyAny>) -> PyResult<Span> {
        // SAFETY: the exporter has filled the view.
        if unsafe { ffi::PyBuffer_IsContiguous(&raw const *self.0, b'C' as _) } == 0 {
            return Err(strided(object));
        }
        if self.has_objects() {
            return Err(holds_objects(object));
        }
        Ok(Span {
            addr: self.addr(),
            len: self.0.len as usize,
            is_host: true,
            is_read_only: self.0.readonly != 0,
        })
    }

    fn has_objects(&self) -> bool {
        if self.0.format.is_null() {
            return false;
        }
        // SAFETY: a format is a C string that lasts as long as the export.
        let format = unsafe { CStr::from_ptr(self.0.format) }.to_bytes();
        // The names of fields stand between colons.
        let mut types = format.split(|&byte| byte == b':').step_by(2);
        types.any(|codes| codes.contains(&b'O'))
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the view was filled, and is released once.
        Python::attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.0) });
    }
}

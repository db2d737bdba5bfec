//! NumPy's arrays.
//!
//! `resize(refcheck=False)` and `__setstate__` free an array's data whoever refers to it, but only
//! if the array has the flag `OWNDATA`. So a held array goes without that flag.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use pyo3::{ffi, intern};

use super::buffer::Export;
use super::holders;
use super::imported::{imported_class, is_instance};
use super::span::{Span, holds_objects};

const OWNDATA: c_int = 4;

/// The start of `PyArrayObject_fields`, which NumPy's inline functions make part of its ABI.
#[repr(C)]
struct Fields {
    head: ffi::PyObject,
    data: *mut c_void,
    ndim: c_int,
    shape: *mut isize,
    strides: *mut isize,
    base: *mut ffi::PyObject,
    dtype: *mut ffi::PyObject,
    flags: c_int,
}

/// `numpy.ndarray`, once the program has imported it. With another layout than [`Fields`], arrays
/// are buffers like any other.
fn array_class(py: Python<'_>) -> Option<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Option<Py<PyType>>> = PyOnceLock::new();
    if CLASS.get(py).is_none() {
        let class = imported_class(intern!(py, "numpy"), "ndarray")?;
        let is_known = has_known_layout(&class).ok()?;
        let _ = CLASS.set(py, is_known.then(|| class.unbind()));
    }
    Some(CLASS.get(py)?.as_ref()?.bind(py))
}

fn has_known_layout(class: &Bound<'_, PyType>) -> PyResult<bool> {
    if class.getattr("__basicsize__")?.extract::<usize>()? < size_of::<Fields>() {
        return Ok(false);
    }
    let sample = class.call1((3,))?;
    let flags: c_int = sample.getattr("flags")?.getattr("num")?.extract()?;
    let (addr, dtype) = (Export::untyped(&sample)?.addr(), sample.getattr("dtype")?);
    // SAFETY: the object is large enough, and any bytes are valid for these fields.
    let fields = unsafe { sample.as_ptr().cast::<Fields>().read() };
    Ok((fields.data.addr(), fields.dtype, fields.flags) == (addr, dtype.as_ptr(), flags))
}

pub(super) struct Array<'a, 'py>(&'a Bound<'py, PyAny>);

impl<'a, 'py> Array<'a, 'py> {
    pub(super) fn of(object: &'a Bound<'py, PyAny>) -> Option<Self> {
        is_instance(object, array_class(object.py())?).then_some(Self(object))
    }

    fn fields(&self) -> Fields {
        // SAFETY: it is an array, and the GIL is held.
        unsafe { self.0.as_ptr().cast::<Fields>().read() }
    }

    fn set_flags(&self, flags: c_int) {
        // SAFETY: as in `fields`. It is what `PyArray_ENABLEFLAGS` and `PyArray_CLEARFLAGS` do.
        unsafe { (*self.0.as_ptr().cast::<Fields>()).flags = flags };
    }

    pub(super) fn addr(&self) -> usize {
        self.fields().data.addr()
    }

    /// What it is a view of.
    pub(super) fn base(&self) -> Option<Bound<'py, PyAny>> {
        let Fields { base, flags, .. } = self.fields();
        // SAFETY: the array has a reference to its base, if it has one.
        let base = unsafe { Bound::from_borrowed_ptr_or_opt(self.0.py(), base) };
        base.filter(|_| flags & OWNDATA == 0)
    }

    pub(super) fn span(&self) -> PyResult<Span> {
        let py = self.0.py();
        // SAFETY: an array has a reference to its dtype.
        let dtype = unsafe { Bound::from_borrowed_ptr(py, self.fields().dtype) };
        if dtype.getattr(intern!(py, "hasobject"))?.is_truthy()? {
            return Err(holds_objects(self.0));
        }
        Export::untyped(self.0)?.span(self.0)
    }
}

/// An array that is no view, and that can neither move nor free its data.
pub(super) struct HeldArray {
    array: Py<PyAny>,
    addr: usize,
    /// False for data that the array never owned.
    is_counted: bool,
}

impl HeldArray {
    pub(super) fn new(array: &Array<'_, '_>) -> Self {
        let (addr, flags) = (array.addr(), array.fields().flags);
        let is_counted = if flags & OWNDATA == 0 {
            holders::join(array.0, addr, 0).is_some()
        } else {
            array.set_flags(flags & !OWNDATA);
            holders::add(
                array.0,
                Span {
                    addr,
                    ..Span::default()
                },
            );
            true
        };
        Self {
            array: array.0.clone().unbind(),
            addr,
            is_counted,
        }
    }

    pub(super) fn object(&self) -> &Py<PyAny> {
        &self.array
    }

    pub(super) fn is_in_place(&self, py: Python<'_>) -> bool {
        Array(self.array.bind(py)).addr() == self.addr
    }
}

impl Drop for HeldArray {
    fn drop(&mut self) {
        if self.is_counted && holders::remove(&self.array, self.addr) {
            Python::attach(|py| {
                // After `__setstate__` the old data has no owner, and is never freed.
                if self.is_in_place(py) {
                    let array = Array(self.array.bind(py));
                    array.set_flags(array.fields().flags | OWNDATA);
                }
            });
        }
    }
}

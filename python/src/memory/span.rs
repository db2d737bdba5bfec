//! Where an object's bytes are, or why they cannot serve.

use pinfold::hmem::{self, Kind};
use pinfold::{Error, ErrorKind};
use pyo3::prelude::*;

use crate::calls::exception;

#[derive(Clone, Copy, Default)]
pub struct Span {
    pub addr: usize,
    pub len: usize,
    pub is_host: bool,
    pub is_read_only: bool,
}

impl Span {
    pub fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.addr)
    }

    pub(super) fn includes(self, addr: usize, len: usize) -> bool {
        self.addr <= addr && addr + len <= self.addr + self.len
    }

    /// Refuses an address that would be taken for the host's when it is not, and crash a copy.
    pub(super) fn checked(self, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if self.len == 0 {
            return Ok(self);
        }
        if self.addr == 0 {
            let remedy = "pass one that holds its own data";
            return Err(refusal(object, libc::EFAULT, "has no memory", remedy));
        }
        if !self.is_host && hmem::classify(self.addr).map_err(exception)?.kind == Kind::System {
            return Err(foreign_device(
                object,
                "a device whose driver does not know it",
            ));
        }
        Ok(self)
    }
}

pub(super) fn type_name(object: &Bound<'_, PyAny>) -> String {
    let name = object.get_type().name();
    name.map_or_else(|_| "object".into(), |name| name.to_string())
}

#[cold]
pub(super) fn refusal(object: &Bound<'_, PyAny>, errno: i32, why: &str, remedy: &str) -> PyErr {
    let cause = format!("this {} {why}", type_name(object));
    exception(Error::new(ErrorKind::BadMemory, errno, cause).remedy(remedy))
}

pub(super) fn strided(object: &Bound<'_, PyAny>) -> PyErr {
    let remedy = "pass the contiguous array that it is a view of, and name blocks of that; \
                  or copy it, with numpy.ascontiguousarray() or Tensor.contiguous()";
    refusal(object, libc::EINVAL, "is not contiguous in C order", remedy)
}

pub(super) fn read_only(object: &Bound<'_, PyAny>) -> PyErr {
    let remedy = "pass writable memory, or only read it: as the source of a put, or with \
                  Access.LOCAL_READ or Access.REMOTE_READ";
    refusal(object, libc::EACCES, "is read-only", remedy)
}

pub(super) fn holds_objects(object: &Bound<'_, PyAny>) -> PyErr {
    let why = "holds pointers to Python objects";
    refusal(object, libc::EINVAL, why, "pass numbers or bytes")
}

pub(super) fn foreign_device(object: &Bound<'_, PyAny>, device: &str) -> PyErr {
    let remedy = "move it to the host, or to a CUDA, HIP or Level Zero device";
    refusal(object, libc::EOPNOTSUPP, &format!("is on {device}"), remedy)
}

/// For an exception of the object's own, which becomes the `__cause__`.
pub(super) fn not_shared(object: &Bound<'_, PyAny>, reason: PyErr) -> PyErr {
    let py = object.py();
    if !reason.is_instance_of::<pyo3::exceptions::PyException>(py) {
        return reason;
    }
    let why = format!("does not share its memory ({reason})");
    let error = refusal(object, libc::EINVAL, &why, "pass a plain, dense array");
    error.set_cause(py, Some(reason));
    error
}

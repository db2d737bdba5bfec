//! Taking memory through `__dlpack__`.

use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyMemoryView};
use pyo3::{ffi, intern};

use super::span::{Span, foreign_device, not_shared, refusal, strided};
use crate::dlpack::{self, Legacy, Managed, Tensor, Versioned};

/// For a class that has both protocols, of which the buffer protocol serves only host memory.
pub(super) fn is_on_device(object: &Bound<'_, PyAny>) -> bool {
    let method = intern!(object.py(), "__dlpack_device__");
    // A failed look-up costs as much as the rest of a hit.
    let is_builtin = object.is_exact_instance_of::<PyByteArray>()
        || object.is_exact_instance_of::<PyBytes>()
        || object.is_exact_instance_of::<PyMemoryView>();
    !is_builtin
        && (object.call_method0(method))
            .and_then(|device| device.extract::<(i32, i32)>())
            .is_ok_and(|(device_type, _)| device_type != dlpack::CPU)
}

/// The capsule is left unconsumed, so that it frees the tensor when it is dropped.
pub(super) fn import(object: &Bound<'_, PyAny>) -> PyResult<(Span, Py<PyAny>)> {
    let capsule = ask(object).map_err(|reason| not_shared(object, reason))?;
    let refuse = |why: &str, remedy| Err(refusal(object, libc::EINVAL, why, remedy));
    // SAFETY: a capsule of either name holds such a struct, and the version is read first.
    let (tensor, flags) = unsafe {
        if let Some(managed) = contents::<Versioned>(&capsule) {
            match (*managed).major {
                1 => (&(*managed).tensor, (*managed).flags),
                major => {
                    let why = format!("speaks DLPack {major}, when asked for 1");
                    return refuse(&why, "upgrade pinfold");
                }
            }
        } else if let Some(managed) = contents::<Legacy>(&capsule) {
            (&(*managed).tensor, 0)
        } else {
            return refuse("gave no unused DLPack capsule", "mend its __dlpack__");
        }
    };
    if flags & dlpack::IS_COPIED != 0 {
        return refuse("gave a copy of its memory", "pass one that shares it");
    }
    let is_host = match tensor.device_type {
        dlpack::CPU | dlpack::CUDA_HOST | dlpack::ROCM_HOST => true,
        dlpack::CUDA | dlpack::CUDA_MANAGED | dlpack::ROCM | dlpack::ONE_API => false,
        other => {
            return Err(foreign_device(
                object,
                &format!("DLPack's device type {other}"),
            ));
        }
    };
    let span = Span {
        addr: (tensor.data.expose_provenance()).wrapping_add(tensor.byte_offset as usize),
        // SAFETY: the capsule keeps the tensor valid.
        len: unsafe { contiguous_len(tensor, flags) }.ok_or_else(|| strided(object))?,
        is_host,
        is_read_only: flags & dlpack::READ_ONLY != 0,
    };
    Ok((span.checked(object)?, capsule.unbind()))
}

fn ask<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let options = PyDict::new(object.py());
    options.set_item("max_version", (1, 0))?;
    options.set_item("copy", false)?;
    match object.call_method("__dlpack__", (), Some(&options)) {
        // Producers from before 1.0 take neither.
        Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => {
            object.call_method0("__dlpack__")
        }
        answer => answer,
    }
}

fn contents<T: Managed>(capsule: &Bound<'_, PyAny>) -> Option<*const T> {
    let (capsule, name) = (capsule.as_ptr(), T::NAME.as_ptr());
    // SAFETY: the first call takes any object.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule, name) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule, name).cast_const().cast())
    }
}

/// Its bytes, if its items follow each other in C order.
///
/// # Safety
/// `shape`, and `strides` unless it is null, point at `ndim` numbers.
unsafe fn contiguous_len(tensor: &Tensor, flags: u64) -> Option<usize> {
    let ndim = usize::try_from(tensor.ndim).ok()?;
    // SAFETY: the caller's promise.
    let read =
        |list: *const i64| (!list.is_null()).then(|| unsafe { slice::from_raw_parts(list, ndim) });
    let (shape, strides) = (read(tensor.shape).unwrap_or(&[]), read(tensor.strides));
    if shape.contains(&0) {
        return Some(0);
    }
    let mut items: i64 = 1;
    for (axis, &extent) in shape.iter().enumerate().rev() {
        if extent != 1 && strides.is_some_and(|strides| strides[axis] != items) {
            return None;
        }
        items = items.checked_mul(extent)?;
    }
    let mut bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if flags & dlpack::SUBBYTE_TYPE_PADDED != 0 {
        bits = bits.next_multiple_of(8);
    }
    Some(usize::try_from(items).ok()?.checked_mul(bits)?.div_ceil(8))
}

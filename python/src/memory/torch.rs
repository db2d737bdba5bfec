//! PyTorch's tensors. Their `__dlpack__` takes microseconds, refuses parameters, and does not keep
//! a storage that `set_` replaces.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyType};

use super::holders;
use super::imported::{imported_class, is_instance};
use super::span::{Span, foreign_device, not_shared, refusal, strided};

pub(super) fn is_tensor(object: &Bound<'_, PyAny>) -> bool {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = object.py();
    if CLASS.get(py).is_none()
        && let Some(class) = imported_class(intern!(py, "torch"), "Tensor")
    {
        let _ = CLASS.set(py, class.unbind());
    }
    CLASS
        .get(py)
        .is_some_and(|class| is_instance(object, class.bind(py)))
}

fn call<'py>(on: &Bound<'py, PyAny>, method: &Bound<'py, PyString>) -> PyResult<Bound<'py, PyAny>> {
    on.call_method0(method)
        .map_err(|reason| not_shared(on, reason))
}

/// The address of a tensor or of a storage.
pub(super) fn addr(object: &Bound<'_, PyAny>) -> PyResult<usize> {
    call(object, intern!(object.py(), "data_ptr"))?.extract()
}

fn is_host(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    if tensor
        .getattr(intern!(tensor.py(), "is_cpu"))?
        .is_truthy()?
    {
        return Ok(true);
    }
    let device: String = tensor.getattr("device")?.getattr("type")?.extract()?;
    match &*device {
        // ROCm's devices are called cuda too.
        "cuda" | "xpu" => Ok(false),
        _ => Err(foreign_device(tensor, &format!("the device {device:?}"))),
    }
}

/// A tensor's bytes, and their storage. Each call to PyTorch costs a tenth of a hit's time.
pub(super) fn hold(tensor: &Bound<'_, PyAny>) -> PyResult<(Span, HeldStorage)> {
    let (py, addr) = (tensor.py(), addr(tensor)?);
    if !call(tensor, intern!(py, "is_contiguous"))?.is_truthy()? {
        return Err(strided(tensor));
    }
    if call(tensor, intern!(py, "is_conj"))?.is_truthy()? {
        let why = "is a lazy conjugate, whose bytes are not its values";
        return Err(refusal(tensor, libc::EINVAL, why, "call resolve_conj()"));
    }
    let len: usize = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
    // `conj().imag` makes such views, which are strided unless they have one item.
    if len <= size_of::<f64>() && call(tensor, intern!(py, "is_neg"))?.is_truthy()? {
        let why = "is a lazy negation, whose bytes are not its values";
        return Err(refusal(tensor, libc::EINVAL, why, "call resolve_neg()"));
    }
    let storage = call(tensor, intern!(py, "untyped_storage"))?;
    let held = match holders::join(&storage, addr, len) {
        Some(bytes) => HeldStorage {
            storage: storage.unbind(),
            bytes,
        },
        None => HeldStorage::of(tensor)?,
    };
    // A tensor keeps its shape when its storage shrinks.
    if len > 0 && !held.bytes.includes(addr, len) {
        let why = format!(
            "has {len} bytes, and reaches past its storage of {}",
            held.bytes.len
        );
        return Err(refusal(
            tensor,
            libc::EFAULT,
            &why,
            "resize the storage first",
        ));
    }
    Ok((
        Span {
            addr,
            len,
            ..held.bytes
        },
        held,
    ))
}

/// A tensor's storage, which refuses to move as far as PyTorch allows: see `pinfold/_torch.py`.
pub(super) struct HeldStorage {
    storage: Py<PyAny>,
    bytes: Span,
}

impl HeldStorage {
    pub(super) fn of(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let storage = call(tensor, intern!(py, "untyped_storage"))?;
        let bytes = Span {
            is_host: is_host(tensor)?,
            addr: addr(&storage)?,
            len: call(&storage, intern!(py, "nbytes"))?.extract()?,
            is_read_only: false,
        };
        let is_first = holders::add(&storage, bytes.checked(tensor)?);
        let held = Self {
            storage: storage.unbind(),
            bytes,
        };
        if is_first {
            static HOLD: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            HOLD.import(py, "pinfold._torch", "hold")?
                .call1((&held.storage,))?;
        }
        Ok(held)
    }

    pub(super) fn is_in_place(&self, py: Python<'_>) -> bool {
        addr(self.storage.bind(py)).is_ok_and(|now| now == self.bytes.addr)
    }
}

impl Drop for HeldStorage {
    fn drop(&mut self) {
        if !holders::remove(&self.storage, self.bytes.addr) {
            return;
        }
        // No Python code runs here, so no other thread can become a holder half way.
        Python::attach(|py| {
            // An exception may be on its way up, past the object that is being freed.
            let pending = PyErr::take(py);
            for method in ["resize_", "_share_fd_cpu_", "_share_filename_cpu_"] {
                let _ = self.storage.bind(py).delattr(method);
            }
            if let Some(pending) = pending {
                pending.restore(py);
            }
        });
    }
}

//! The bytes of a Python object, kept alive and in place.

mod buffer;
mod capsule;
mod holders;
mod imported;
mod numpy;
mod span;
mod torch;

use pinfold::{Error, ErrorKind};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use pyo3::{PyTraverseError, PyVisit, intern};

use self::buffer::Export;
use self::numpy::{Array, HeldArray};
pub use self::span::Span;
use self::torch::HeldStorage;
use crate::exit_guard::ExitGuard;

/// Drop it with the GIL.
pub struct Memory {
    pub span: Span,
    object: Py<PyAny>,
    protocol: Protocol,
    owner: Owner,
    /// Set as it is dropped, for the destructors of the fields above.
    exit_guard: Option<ExitGuard>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.exit_guard = Some(ExitGuard::new());
    }
}

/// How the object told of its bytes.
enum Protocol {
    Array,
    Tensor,
    Buffer { _export: Export },
    DlPack { _capsule: Py<PyAny> },
}

/// What would free the bytes. For a view, that is another object.
enum Owner {
    Array(HeldArray),
    Storage(HeldStorage),
    Other {
        _object: Py<PyAny>,
        _export: Option<Export>,
    },
    /// The protocol holds it.
    Exporter,
}

impl Owner {
    fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, mut owner) = (object.py(), object.clone());
        loop {
            owner = if let Some(array) = Array::of(&owner) {
                match array.base() {
                    Some(base) => base,
                    None => return Ok(Self::Array(HeldArray::new(&array))),
                }
            } else if owner.is_instance_of::<PyMemoryView>() {
                owner.getattr(intern!(py, "obj"))?
            } else if owner.is(object) {
                return Ok(Self::Exporter);
            } else if torch::is_tensor(&owner) {
                return HeldStorage::of(&owner).map(Self::Storage);
            } else {
                // NumPy keeps no export of an mmap, which could thus be closed beneath an array.
                return Ok(Self::Other {
                    _export: Export::untyped(&owner).ok(),
                    _object: owner.unbind(),
                });
            };
        }
    }
}

impl Memory {
    /// `writes`: whether a NIC may write the bytes.
    pub fn new(object: &Bound<'_, PyAny>, writes: bool) -> PyResult<Self> {
        let _guard = ExitGuard::new();
        let (span, protocol, owner) = if let Some(array) = Array::of(object) {
            (array.span()?, Protocol::Array, Owner::of(object)?)
        } else if buffer::is_exporter(object) && !capsule::is_on_device(object) {
            let _export = Export::typed(object)?;
            let span = _export.span(object)?;
            (span, Protocol::Buffer { _export }, Owner::of(object)?)
        } else if torch::is_tensor(object) {
            let (span, storage) = torch::hold(object)?;
            (span, Protocol::Tensor, Owner::Storage(storage))
        } else if object.hasattr(intern!(object.py(), "__dlpack__"))? {
            let (span, _capsule) = capsule::import(object)?;
            (span, Protocol::DlPack { _capsule }, Owner::Exporter)
        } else {
            return Err(PyTypeError::new_err(format!(
                "a {} has no bytes to share: pass an array, a tensor, or an object with the \
                 buffer protocol or __dlpack__",
                object.get_type().name()?
            )));
        };
        if writes && span.is_read_only {
            return Err(span::read_only(object));
        }
        Ok(Self {
            span,
            object: object.clone().unbind(),
            protocol,
            owner,
            exit_guard: None,
        })
    }

    /// Fails if the object has left these bytes, in one of the ways that cannot be refused.
    pub fn check(&self, py: Python<'_>) -> pinfold::Result<()> {
        let _guard = ExitGuard::new();
        let (object, Span { addr, len, .. }) = (self.object.bind(py), self.span);
        let now = match self.protocol {
            Protocol::Array => Array::of(object).map(|array| array.addr()),
            Protocol::Tensor => torch::addr(object).ok(),
            // One that exports no more, such as a closed slot, still honours the export that is held.
            Protocol::Buffer { .. } => Some(Export::untyped(object).map_or(addr, |it| it.addr())),
            Protocol::DlPack { .. } => Some(addr),
        };
        let owner_stayed = match &self.owner {
            Owner::Array(array) => array.is_in_place(py),
            // A tensor's address follows its storage's, and an array's does not.
            Owner::Storage(_) if matches!(self.protocol, Protocol::Tensor) => true,
            Owner::Storage(storage) => storage.is_in_place(py),
            Owner::Other { .. } | Owner::Exporter => true,
        };
        if len == 0 || (owner_stayed && now == Some(addr)) {
            return Ok(());
        }
        let cause = format!(
            "the {} was resized or given other memory while pinfold held its {len} bytes at {addr:#x}",
            span::type_name(object)
        );
        Err(Error::new(ErrorKind::Stale, libc::ESTALE, cause)
            .remedy("first wait for its transfers, and close its leases, regions and segments"))
    }

    /// Shows the cycle collector only references to objects that it cannot rob of their bytes.
    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        if matches!(self.protocol, Protocol::Array | Protocol::Tensor) {
            visit.call(&self.object)?;
        }
        match &self.owner {
            Owner::Array(array) => visit.call(array.object()),
            _ => Ok(()),
        }
    }
}

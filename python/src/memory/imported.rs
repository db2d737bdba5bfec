//! Finding the classes of packages that pinfold does not depend on.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString, PyType};

/// A module's class, if the program has imported the module.
pub(super) fn imported_class<'py>(
    module: &Bound<'py, PyString>,
    name: &str,
) -> Option<Bound<'py, PyType>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let modules = MODULES.import(module.py(), "sys", "modules").ok()?;
    let module = modules.get_item(module).ok()??;
    module.getattr(name).ok()?.cast_into().ok()
}

/// Unlike `isinstance`, it asks neither `__class__` nor a metaclass.
pub(super) fn is_instance(object: &Bound<'_, PyAny>, class: &Bound<'_, PyType>) -> bool {
    // SAFETY: both are alive.
    unsafe { pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), class.as_type_ptr()) != 0 }
}

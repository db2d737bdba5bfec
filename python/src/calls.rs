//! Calling the crate: releasing the GIL, and raising its errors.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pinfold::{Error, ErrorKind};
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::exit_guard::ExitGuard;
use crate::logs::deliver_logs;

/// `pinfold._errors`. It is kept, since nothing can be imported once the interpreter is ending.
pub fn errors(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static ERRORS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let errors = ERRORS.get_or_try_init(py, || py.import("pinfold._errors").map(Bound::unbind));
    Ok(errors?.bind(py))
}

/// The exception of `pinfold._errors` for an error.
#[cold]
pub fn exception(error: Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::InvalidInput => "InvalidInputError",
        ErrorKind::BadMemory => "BadMemoryError",
        ErrorKind::Stale => "StaleError",
        ErrorKind::Limit => "LimitError",
        ErrorKind::Unavailable => "UnavailableError",
        ErrorKind::Busy => "BusyError",
        ErrorKind::Forked => "ForkedError",
        ErrorKind::Peer => "PeerError",
        _ => "Error",
    };
    // The text is "cause: ERRNO (description); remedy".
    let text = error.to_string();
    let rest = text.strip_prefix(error.cause()).unwrap_or_default();
    let remedy = rest.split_once("); ").map(|(_, remedy)| remedy);
    let _guard = ExitGuard::new();
    Python::attach(|py| {
        let arguments = (error.errno(), error.cause(), remedy);
        let made = errors(py).and_then(|errors| errors.call_method1(class, arguments));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

#[cold]
pub fn closed(what: &str) -> PyErr {
    let cause = format!("this {what} is closed");
    exception(Error::new(ErrorKind::InvalidInput, libc::EBADF, cause).remedy("make a new one"))
}

/// Reads an argument of integers. One that does not fit is wrong as any other argument is.
pub fn in_range<'py, T: FromPyObjectOwned<'py>>(value: &Bound<'py, PyAny>) -> PyResult<T> {
    value.extract().map_err(|error: T::Error| {
        let error: PyErr = error.into();
        if !error.is_instance_of::<PyOverflowError>(value.py()) {
            return error;
        }
        let cause = format!("{value} is out of range");
        let remedy = "pass a number that is neither negative nor so large";
        exception(Error::new(ErrorKind::InvalidInput, libc::ERANGE, cause).remedy(remedy))
    })
}

/// Makes a call that may take long, and then passes on what it has logged.
pub fn without_gil<T: Send>(
    py: Python<'_>,
    call: impl Send + FnOnce() -> pinfold::Result<T>,
) -> PyResult<T> {
    let result = py.detach(call);
    deliver_logs(py)?;
    result.map_err(exception)
}

/// Drops something that may wait, from a thread that has the GIL.
pub fn drop_without_gil<T: Send>(value: T) {
    Python::attach(|py| py.detach(|| drop(value)));
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

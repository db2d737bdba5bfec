//! Calling the crate: releasing the GIL, and raising its errors.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pinfold::{Error, ErrorKind};
use pyo3::prelude::*;

use crate::exit_guard::ExitGuard;
use crate::logs::deliver_logs;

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
        let errors = py.import("pinfold._errors");
        let made = errors.and_then(|errors| errors.call_method1(class, arguments));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

#[cold]
pub fn closed(what: &str) -> PyErr {
    let cause = format!("this {what} is closed");
    exception(Error::new(ErrorKind::InvalidInput, libc::EBADF, cause).remedy("make a new one"))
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

//! The crate's log records. They wait in a queue until a thread of Python's calls the package,
//! since pinfold's own threads must not wait for the GIL.

use std::mem::take;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use log::{Level, LevelFilter, Log, Metadata, Record};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::calls::lock;
use crate::exit_guard::ExitGuard;

/// Past this many waiting records only warnings and errors are kept, and past twice as many none.
const MOST_WAITING: usize = 1024;

type Queue = Mutex<Vec<(Level, String)>>;

struct Logger(AtomicPtr<Queue>);

static LOGGER: Logger = Logger(AtomicPtr::new(ptr::null_mut()));

impl Logger {
    fn queue(&self) -> Option<&'static Queue> {
        // SAFETY: queues are never freed.
        unsafe { self.0.load(Acquire).as_ref() }
    }
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let Some(queue) = self.queue() else { return };
        let (level, text) = (record.level(), record.args().to_string());
        let mut waiting = lock(queue);
        if waiting.len() < MOST_WAITING * if level <= Level::Warn { 2 } else { 1 } {
            waiting.push((level, text));
        }
    }

    fn flush(&self) {}
}

/// The logger "pinfold". It is kept, since nothing can be imported once the interpreter is ending.
pub fn python_logger(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static KEPT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let get = || (py.import("logging")?).call_method1("getLogger", ("pinfold",));
    let logger = KEPT.get_or_try_init(py, || get().map(Bound::unbind));
    Ok(logger?.bind(py))
}

/// Starts a new queue: at import, and in a forked child, where the old one may be locked for ever.
#[pyfunction]
pub fn start_logs() {
    LOGGER.0.store(Box::into_raw(Box::default()), Release);
    if log::set_logger(&LOGGER).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}

/// Gives the waiting records to the logger "pinfold".
#[pyfunction]
pub fn deliver_logs(py: Python<'_>) -> PyResult<()> {
    let waiting = LOGGER.queue().map(|queue| take(&mut *lock(queue)));
    for (level, text) in waiting.into_iter().flatten() {
        let method = match level {
            Level::Error => "error",
            Level::Warn => "warning",
            Level::Info => "info",
            Level::Debug | Level::Trace => "debug",
        };
        let _guard = ExitGuard::new();
        python_logger(py)?.call_method1(method, ("%s", text))?;
    }
    Ok(())
}

//! `pinfold._native`: what the Python package cannot do in Python.
//!
//! Two rules keep it safe. Whatever gives a NIC some memory is a field declared before that
//! [`memory::Memory`], and so ends first. And pinfold's own threads never touch the interpreter.

mod calls;
mod dlpack;
mod domain;
mod exit_guard;
mod lease;
mod logs;
mod memory;
mod region;
mod shared;
mod slot;
mod team;

// The GIL keeps `fork` from copying a held lock of this crate. A team's and a transfer's are also
// taken without it, and a child does not wait for those.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        domain::Domain,
        lease::Lease,
        logs::{deliver_logs, start_logs},
        region::Region,
        slot::Slot,
        team::{Remote, Team, Transfer},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::calls::errors(module.py())?;
        crate::logs::python_logger(module.py())?;
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }
}

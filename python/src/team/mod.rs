//! What a `pinfold.Team` holds. Every wait here is short: the package's loops repeat it, and
//! Python handles signals in between.

mod blocks;
mod operation;
mod segments;
mod transfer;

use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinfold::Nic;
use pinfold::rma::{self, Batch, Endpoint, RemoteSegment, TeamOptions};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PySet};

use self::operation::Operation;
use self::segments::Segments;
pub use self::transfer::Transfer;
use crate::calls::{closed, exception, in_range, lock, without_gil};
use crate::domain::Domain;
use crate::exit_guard::ExitGuard;
use crate::logs::deliver_logs;
use crate::shared::SharedDomain;

#[pyclass(module = "pinfold._native", frozen)]
pub struct Team {
    open: Mutex<Option<Arc<OpenTeam>>>,
    segments: Segments,
}

struct OpenTeam {
    team: rma::Team,
    /// Starts every transfer, and holds the first segment.
    endpoint: Endpoint,
    domain: Arc<SharedDomain>,
}

/// A peer's segment.
#[pyclass(module = "pinfold._native", frozen)]
pub struct Remote(RemoteSegment);

#[pymethods]
impl Remote {
    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.size()
    }
}

impl Team {
    fn open(&self) -> PyResult<Arc<OpenTeam>> {
        let open = lock(&self.open).clone();
        open.ok_or_else(|| closed("team"))
    }

    fn call<T: Send>(
        &self,
        py: Python<'_>,
        call: impl Send + FnOnce(&rma::Team) -> pinfold::Result<T>,
    ) -> PyResult<T> {
        let open = self.open()?;
        without_gil(py, move || call(&open.team))
    }
}

#[pymethods]
impl Team {
    #[new]
    fn new(
        py: Python<'_>,
        domain: &Domain,
        name: Option<String>,
        #[pyo3(from_py_with = in_range)] nics: Vec<u32>,
        #[pyo3(from_py_with = in_range)] port: Option<u8>,
        #[pyo3(from_py_with = in_range)] gid_index: Option<u8>,
    ) -> PyResult<Self> {
        let (domain, mut options) = (domain.shared()?, TeamOptions::default());
        options.nics = nics.into_iter().map(Nic::new).collect();
        (options.name, options.port, options.gid_index) = (name, port, gid_index);
        let open = without_gil(py, || {
            let team = rma::Team::new(&domain.domain, 0, 1, &options)?;
            // From now on the team's thread drives transfers, while Python does other things.
            team.poll_fd()?;
            Ok(OpenTeam {
                endpoint: team.endpoint(&[])?,
                team,
                domain,
            })
        })?;
        Ok(Self {
            open: Mutex::new(Some(Arc::new(open))),
            segments: Segments::default(),
        })
    }

    fn poll_fd(&self) -> PyResult<i32> {
        Ok(self.open()?.team.poll_fd().map_err(exception)?.as_raw_fd())
    }

    /// Gives the new segment's index and length.
    fn expose(&self, memory: &Bound<'_, PyAny>) -> PyResult<(u32, usize)> {
        self.segments.add(&*self.open()?, memory)
    }

    /// False if a transfer is using it.
    fn close_segment(&self, py: Python<'_>, index: u32) -> PyResult<bool> {
        self.segments.remove(py, index)
    }

    fn segments(&self) -> Vec<u32> {
        self.segments.indices()
    }

    fn check_segments(&self, py: Python<'_>) -> PyResult<()> {
        self.segments.check(py)
    }

    fn export<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let bytes = self.call(py, |team| self.segments.export(team))?;
        Ok(PyBytes::new(py, &bytes))
    }

    fn add_peer(&self, py: Python<'_>, exported: &[u8]) -> PyResult<u32> {
        self.call(py, |team| team.add_peer(exported))
    }

    fn remove_peer(&self, py: Python<'_>, rank: u32) -> PyResult<()> {
        self.call(py, |team| team.remove_peer(rank))
    }

    fn remote(
        &self,
        py: Python<'_>,
        rank: u32,
        #[pyo3(from_py_with = in_range)] index: u32,
    ) -> PyResult<Remote> {
        self.call(py, |team| team.remote(rank, index)).map(Remote)
    }

    /// Sets `flight.native` and `flights[id]` itself: a KeyboardInterrupt on the way back would drop
    /// the transfer, and so wait for it.
    fn start(
        &self,
        operations: Vec<Operation<'_>>,
        flight: &Bound<'_, PyAny>,
        flights: &Bound<'_, PyDict>,
    ) -> PyResult<()> {
        let (py, _guard) = (flight.py(), ExitGuard::new());
        deliver_logs(py)?;
        let (open, mut memory, mut batch) = (self.open()?, Vec::new(), Batch::new());
        for operation in operations {
            operation.add_to(&mut batch, &mut memory, &self.segments, &open.domain)?;
        }
        let started = py.detach(|| open.endpoint.start(batch));
        let started = started.inspect_err(|_| open.domain.forget_unwatched());
        let domain = Arc::clone(&open.domain);
        let started = started.map_err(exception)?;
        let id = started.id();
        flight.setattr(
            intern!(py, "native"),
            Transfer::new(started, memory, domain),
        )?;
        flights.set_item(id, flight)
    }

    /// Adds the ids of the transfers that have ended to `ids`.
    fn ended_into(&self, ids: &Bound<'_, PySet>) -> PyResult<()> {
        let Some(open) = lock(&self.open).clone() else {
            return Ok(());
        };
        // It fails only once the team is closed, when every transfer is waited for.
        let next = move || open.team.next_ended().ok().flatten();
        let ended: Vec<u64> = ids.py().detach(|| std::iter::from_fn(next).collect());
        ended.into_iter().try_for_each(|id| ids.add(id))
    }

    /// Appends the next notice's rank and bytes to `queue`, if one comes in time.
    fn receive_into(&self, queue: &Bound<'_, PyAny>, seconds: f64) -> PyResult<()> {
        let py = queue.py();
        deliver_logs(py)?;
        let (open, limit) = (self.open()?, duration(seconds));
        let notice = py.detach(move || open.team.receive_notice(limit));
        if let Some(notice) = notice.map_err(exception)? {
            let entry = (notice.rank, PyBytes::new(py, &notice.bytes));
            queue.call_method1(intern!(py, "append"), (entry,))?;
        }
        Ok(())
    }

    fn stats(&self, py: Python<'_>) -> PyResult<Vec<(&'static str, u64)>> {
        self.call(py, |team| Ok(team.stats().iter().collect()))
    }

    /// Ends every transfer at once. The segments stay until they are closed.
    fn close(&self, py: Python<'_>) {
        let open = lock(&self.open).take();
        py.detach(|| open.into_iter().for_each(|open| open.team.close()));
    }
}

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

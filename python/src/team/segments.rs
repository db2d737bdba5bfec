//! A team's own segments.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use pinfold::hmem::{self, Device};
use pinfold::rma::{Binding, MemoryKind, Segment, Team};
use pinfold::space::Space;
use pyo3::prelude::*;

use super::OpenTeam;
use crate::calls::{exception, lock};
use crate::memory::{Memory, Span};
use crate::shared::SharedDomain;

#[derive(Default)]
pub(super) struct Segments {
    /// By the index of the endpoint that each is bound to.
    exposed: Mutex<BTreeMap<u32, Exposed>>,
    /// Or an export could list a segment that another thread destroys. Locked without the GIL.
    closing_or_exporting: Mutex<()>,
    has_used_first_endpoint: AtomicBool,
}

struct Exposed {
    segment: Segment,
    binding: Binding<'static>,
    memory: Arc<Memory>,
    /// New transfers leave it alone, or they could keep it busy for ever.
    is_closing: bool,
    _domain: Arc<SharedDomain>,
}

fn space_of(span: Span) -> pinfold::Result<Space> {
    if span.is_host {
        return Ok(Space::Host);
    }
    let info = hmem::classify(span.addr)?;
    Ok(Space::from(Device {
        kind: info.kind,
        index: info.device,
    }))
}

impl Segments {
    /// Gives the new segment's index and length.
    pub(super) fn add(&self, open: &OpenTeam, object: &Bound<'_, PyAny>) -> PyResult<(u32, usize)> {
        let memory = Arc::new(Memory::new(object, true)?);
        let span = memory.span;
        let made = object.py().detach(|| {
            let kind = MemoryKind::new(&open.domain.domain, space_of(span)?)?;
            // SAFETY: `memory` outlives the segment, and no Rust reference covers it.
            let segment = unsafe { kind.at(span.as_ptr(), span.len) }?;
            let endpoint = match self.has_used_first_endpoint.swap(true, Relaxed) {
                false => open.endpoint.clone(),
                true => open.team.endpoint(&[])?,
            };
            let binding = endpoint.bind(&segment)?;
            // SAFETY: a binding holds no reference, and exporting a dead one is only an error.
            let binding = unsafe { std::mem::transmute::<Binding<'_>, Binding<'static>>(binding) };
            Ok((endpoint.index(), segment, binding))
        });
        let (index, segment, binding) = made.map_err(exception)?;
        let exposed = Exposed {
            segment,
            binding,
            memory,
            is_closing: false,
            _domain: Arc::clone(&open.domain),
        };
        lock(&self.exposed).insert(index, exposed);
        Ok((index, span.len))
    }

    /// False if a transfer is using the segment.
    pub(super) fn remove(&self, py: Python<'_>, index: u32) -> PyResult<bool> {
        let removed = py.detach(|| {
            let _turn = lock(&self.closing_or_exporting);
            let Some(mut exposed) = lock(&self.exposed).remove(&index) else {
                return ControlFlow::Break(true);
            };
            let Err(refused) = exposed.segment.destroy() else {
                return ControlFlow::Continue((exposed.memory, exposed._domain));
            };
            (exposed.segment, exposed.is_closing) = (refused.value, true);
            lock(&self.exposed).insert(index, exposed);
            ControlFlow::Break(false)
        });
        match removed {
            ControlFlow::Break(is_gone) => Ok(is_gone),
            ControlFlow::Continue((memory, _domain)) => {
                memory.check(py).map(|()| true).map_err(exception)
            }
        }
    }

    pub(super) fn indices(&self) -> Vec<u32> {
        lock(&self.exposed).keys().copied().collect()
    }

    /// Call it without the GIL.
    pub(super) fn export(&self, team: &Team) -> pinfold::Result<Vec<u8>> {
        let _turn = lock(&self.closing_or_exporting);
        let bindings: Vec<_> = (lock(&self.exposed).values())
            .filter(|it| !it.is_closing)
            .map(|it| it.binding)
            .collect();
        team.export(&bindings)
    }

    /// Fails if the object of one has left its bytes.
    pub(super) fn check(&self, py: Python<'_>) -> PyResult<()> {
        // A check may run Python code, and so needs the lock dropped.
        let all: Vec<_> = (lock(&self.exposed).values())
            .map(|it| Arc::clone(&it.memory))
            .collect();
        (all.iter().try_for_each(|memory| memory.check(py))).map_err(exception)
    }

    /// Calls `visit`, which must run no Python code, with the segment that holds these bytes.
    pub(super) fn around<T>(&self, span: Span, visit: impl FnOnce(Option<&Segment>) -> T) -> T {
        let holds = |segment: &&Segment| {
            segment.addr() <= span.addr && span.addr + span.len <= segment.addr() + segment.len()
        };
        let exposed = lock(&self.exposed);
        let open = exposed.values().filter(|it| !it.is_closing);
        visit(open.map(|it| &it.segment).find(holds))
    }
}

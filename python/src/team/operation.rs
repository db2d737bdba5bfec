//! Turning the entries of a `pinfold.Batch` into the crate's.

use std::slice;

use pinfold::Result;
use pinfold::rma::{Batch, Segment, Sink, Source};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::Remote;
use super::blocks::{Block, Selection};
use super::segments::Segments;
use crate::calls::{exception, in_range};
use crate::memory::{Memory, Span};
use crate::shared::SharedDomain;

/// A tuple whose first item names its kind.
pub enum Operation<'py> {
    Move {
        is_put: bool,
        local: Bound<'py, PyAny>,
        remote: Bound<'py, Remote>,
        selection: Selection<'py>,
    },
    Notify(u32, Bound<'py, PyBytes>),
    /// With an expected value it compares and swaps, and else it adds.
    Atomic {
        old: Bound<'py, PyAny>,
        remote: Bound<'py, Remote>,
        offset: u64,
        expected: Option<u64>,
        operand: u64,
    },
}

impl<'py> FromPyObject<'_, 'py> for Operation<'py> {
    type Error = PyErr;

    fn extract(tuple: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (kind, arguments): (Bound<'py, PyAny>, Bound<'py, PyAny>) = tuple.extract()?;
        Ok(match kind.extract()? {
            "notify" => {
                let (rank, bytes) = arguments.extract()?;
                Self::Notify(rank, bytes)
            }
            "atomic" => {
                let (old, remote, offset, expected, operand) = arguments.extract()?;
                Self::Atomic {
                    old,
                    remote,
                    offset: in_range(&offset)?,
                    expected,
                    operand,
                }
            }
            direction => {
                let (local, remote, selection) = arguments.extract()?;
                Self::Move {
                    is_put: direction == "put",
                    local,
                    remote,
                    selection,
                }
            }
        })
    }
}

impl Operation<'_> {
    /// The caller keeps `held` until the batch's transfer has ended.
    pub(super) fn add_to(
        self,
        batch: &mut Batch<'static>,
        held: &mut Vec<Memory>,
        segments: &Segments,
        domain: &SharedDomain,
    ) -> PyResult<()> {
        let mut hold = |object, writes| {
            let memory = Memory::new(object, writes)?;
            let span = memory.span;
            held.push(memory);
            PyResult::Ok(span)
        };
        let added = match &self {
            Self::Move {
                is_put,
                local,
                remote,
                selection,
            } => {
                let (span, remote) = (hold(local, !is_put)?, &remote.get().0);
                let blocks = selection.blocks(span.len, remote.size())?;
                segments.around(span, |segment| {
                    let local = Local::new(span, segment, domain);
                    let mut moving = blocks.iter().filter(|block| block.len > 0);
                    moving.try_for_each(|block| match is_put {
                        true => batch.put(remote, block.remote, local.source(block)?),
                        false => batch.get(remote, block.remote, local.sink(block)?),
                    })
                })
            }
            Self::Notify(rank, bytes) => batch.notify(*rank, bytes.as_bytes()),
            &Self::Atomic {
                ref old,
                ref remote,
                offset,
                expected,
                operand,
            } => {
                let (span, remote) = (hold(old, true)?, &remote.get().0);
                // SAFETY: the bytes are held, and writable.
                let old = unsafe { Sink::from_raw(span.as_ptr(), span.len) };
                old.and_then(|old| match expected {
                    Some(expected) => batch.compare_swap(remote, offset, expected, operand, old),
                    None => batch.fetch_add(remote, offset, operand, old),
                })
            }
        };
        added.map_err(exception)
    }
}

/// Held memory, in the form that gives its blocks their keys soonest.
enum Local<'a> {
    /// It has the keys already. The bytes start this far into it.
    Segment(&'a Segment, usize),
    /// No block need be classified.
    Host(Span),
    Any(Span),
}

impl<'a> Local<'a> {
    fn new(span: Span, segment: Option<&'a Segment>, domain: &SharedDomain) -> Self {
        match segment {
            Some(segment) => Self::Segment(segment, span.addr - segment.addr()),
            // Under such a watch, the crate registers a slice anew even if it lies in a region.
            None if span.is_host && !domain.trusts_caller => Self::Host(span),
            None => Self::Any(span),
        }
    }

    fn source(&self, &Block { local, len, .. }: &Block) -> Result<Source<'static>> {
        // SAFETY: the block lies in held memory. The slice at once becomes an address again.
        unsafe {
            match *self {
                Self::Segment(segment, at) => {
                    Source::from(segment).slice(at + local..at + local + len)
                }
                Self::Host(span) => Ok(slice::from_raw_parts(span.as_ptr().add(local), len).into()),
                Self::Any(span) => Source::from_raw(span.as_ptr().wrapping_add(local), len),
            }
        }
    }

    fn sink(&self, &Block { local, len, .. }: &Block) -> Result<Sink<'static>> {
        // SAFETY: as in `source`, and the memory was held for writing.
        unsafe {
            match *self {
                Self::Segment(segment, at) => {
                    Sink::from(segment).slice(at + local..at + local + len)
                }
                Self::Host(span) => {
                    Ok(slice::from_raw_parts_mut(span.as_ptr().add(local), len).into())
                }
                Self::Any(span) => Sink::from_raw(span.as_ptr().wrapping_add(local), len),
            }
        }
    }
}

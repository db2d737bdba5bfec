//! The blocks of a put or a get, from its index arrays.

use pinfold::{Error, ErrorKind};
use pyo3::buffer::{Element, PyUntypedBuffer};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFrozenSet, PySet};

use crate::calls::{exception, in_range};

/// The arguments of `Batch.put` and `Batch.get` that say which bytes move.
#[derive(FromPyObject)]
pub struct Selection<'py>(
    /// local_blocks
    Option<Bound<'py, PyAny>>,
    /// remote_blocks
    Option<Bound<'py, PyAny>>,
    /// block_size
    Bound<'py, PyAny>,
    /// lengths
    Option<Bound<'py, PyAny>>,
    /// offset
    Bound<'py, PyAny>,
);

/// In bytes.
pub(super) struct Block {
    pub(super) local: usize,
    pub(super) remote: u64,
    pub(super) len: usize,
}

fn invalid(cause: impl std::fmt::Display, remedy: &str) -> PyErr {
    exception(Error::invalid(cause).remedy(remedy))
}

impl Selection<'_> {
    /// The lengths are those of the two sides, within which every block must lie.
    pub(super) fn blocks(&self, local_len: usize, remote_len: u64) -> PyResult<Vec<Block>> {
        let Self(local, remote, block_size, lengths, offset) = self;
        let (block_size, offset): (Option<i64>, i64) = (in_range(block_size)?, in_range(offset)?);
        let local = integers(local.as_ref(), "local_blocks")?;
        let remote = integers(remote.as_ref(), "remote_blocks")?;
        let lengths = integers(lengths.as_ref(), "lengths")?;
        let counts = [&local, &remote, &lengths].map(|list| list.as_ref().map(Vec::len));
        let (count, size) = match (counts.into_iter().flatten().next(), block_size) {
            (None, None) => (1, local_len as i64),
            (Some(count), Some(size @ 1..)) => (count, size),
            (None, Some(_)) => {
                let remedy = "give local_blocks or remote_blocks too";
                return Err(invalid("there is a block_size, and no blocks", remedy));
            }
            (Some(_), _) => {
                let remedy = "give the bytes of one block, or 1 if the indices count bytes";
                return Err(invalid("blocks need a positive block_size", remedy));
            }
        };
        if let Some(other) = counts.into_iter().flatten().find(|&other| other != count) {
            let remedy = "give local_blocks, remote_blocks and lengths the same length";
            let cause = format!("one list has {count} blocks, and another {other}");
            return Err(invalid(cause, remedy));
        }
        let block = |at: usize| {
            let len = lengths.as_ref().map_or(size, |lengths| lengths[at]);
            let start = |indices: &Option<Vec<i64>>, offset: i64, room: u64, side: &str| {
                let index = indices.as_ref().map_or(at as i64, |indices| indices[at]);
                let start = i128::from(offset) + i128::from(index) * i128::from(size);
                if (offset | index | len) >= 0 && start + i128::from(len) <= i128::from(room) {
                    return Ok(start as u64);
                }
                let cause = format!(
                    "block {at}, with {side} index {index}, is out of bounds: {len} bytes at {start}"
                );
                let remedy =
                    format!("the {side} side has {room} bytes, and nothing may be negative");
                Err(Error::new(ErrorKind::InvalidInput, libc::ERANGE, cause).remedy(remedy))
            };
            Ok(Block {
                local: start(&local, 0, local_len as u64, "local")? as usize,
                remote: start(&remote, offset, remote_len, "remote")?,
                len: len as usize,
            })
        };
        ((0..count).map(block).collect::<Result<_, _>>()).map_err(exception)
    }
}

/// The items of a one-dimensional array, tensor or sequence of integers.
fn integers(list: Option<&Bound<'_, PyAny>>, name: &str) -> PyResult<Option<Vec<i64>>> {
    let Some(list) = list else { return Ok(None) };
    let py = list.py();
    if let Ok(buffer) = PyUntypedBuffer::get(list)
        && buffer.dimensions() == 1
        // No prefix means this machine's byte order.
        && buffer.format().count_bytes() == 1
        && let Some(items) = copy::<i64>(py, &buffer).or_else(|| copy::<i32>(py, &buffer))
    {
        return Ok(Some(items));
    }
    if list.is_instance_of::<PySet>()
        || list.is_instance_of::<PyFrozenSet>()
        || list.is_instance_of::<PyDict>()
    {
        let kind = list.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "{name} is a {kind}, and blocks are paired by their order: pass a list or an array"
        )));
    }
    let plain = match list.getattr_opt(intern!(py, "tolist"))? {
        Some(tolist) => tolist.call0()?,
        None => list.clone(),
    };
    let wrong = || PyTypeError::new_err(format!("{name} must be integers, in one dimension"));
    let integer = |item: PyResult<Bound<'_, PyAny>>| match item? {
        // A mask would be taken for blocks 0 and 1.
        item if item.is_instance_of::<PyBool>() => Err(wrong()),
        item => in_range(&item).map_err(|error| match error.is_instance_of::<PyTypeError>(py) {
            true => wrong(),
            false => error,
        }),
    };
    let items = plain.try_iter().map_err(|_| wrong())?;
    items.map(integer).collect::<PyResult<_>>().map(Some)
}

fn copy<T: Element + Into<i64>>(py: Python<'_>, buffer: &PyUntypedBuffer) -> Option<Vec<i64>> {
    let items = buffer.as_typed::<T>().ok()?.to_vec(py).ok()?;
    Some(items.into_iter().map(Into::into).collect())
}

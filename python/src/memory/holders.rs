//! How many holders each owner of memory has, so that the first locks it and the last unlocks it.

use std::collections::BTreeMap;
use std::sync::Mutex;

use pyo3::prelude::*;

use super::span::Span;
use crate::calls::lock;

/// By the owner's address and that of its bytes: an owner that has moved has two entries.
static HOLDERS: Mutex<BTreeMap<(usize, usize), (Span, usize)>> = Mutex::new(BTreeMap::new());

/// Counts one more holder of an owner's bytes, and says whether it is the first.
pub(super) fn add(owner: &Bound<'_, PyAny>, bytes: Span) -> bool {
    let mut holders = lock(&HOLDERS);
    let key = (owner.as_ptr().addr(), bytes.addr);
    let (_, count) = holders.entry(key).or_insert((bytes, 0));
    *count += 1;
    *count == 1
}

/// If bytes of the owner that include these are held, counts one more holder and gives them.
pub(super) fn join(owner: &Bound<'_, PyAny>, addr: usize, len: usize) -> Option<Span> {
    let (mut holders, owner) = (lock(&HOLDERS), owner.as_ptr().addr());
    let (_, (bytes, count)) = holders.range_mut((owner, 0)..=(owner, addr)).next_back()?;
    bytes.includes(addr, len).then(|| {
        *count += 1;
        *bytes
    })
}

/// Counts one less, and says whether it was the last.
pub(super) fn remove(owner: &Py<PyAny>, addr: usize) -> bool {
    let (mut holders, key) = (lock(&HOLDERS), (owner.as_ptr().addr(), addr));
    let Some((_, count)) = holders.get_mut(&key) else {
        return false;
    };
    *count -= 1;
    *count == 0 && holders.remove(&key).is_some()
}

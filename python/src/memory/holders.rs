//! How many holders each owner of memory has, so that the first locks it and the last unlocks it.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::calls::lock;

/// The owner's address, and that of its bytes.
pub(super) type Key = (usize, usize);

static HOLDERS: Mutex<BTreeMap<Key, usize>> = Mutex::new(BTreeMap::new());

/// Counts one more, and says whether it is the first.
pub(super) fn add(key: Key) -> bool {
    let mut holders = lock(&HOLDERS);
    let count = holders.entry(key).or_default();
    *count += 1;
    *count == 1
}

/// Counts one more if there are some, and says whether there were.
pub(super) fn join(key: Key) -> bool {
    let mut holders = lock(&HOLDERS);
    holders.get_mut(&key).map(|count| *count += 1).is_some()
}

/// Counts one less, and says whether it was the last.
pub(super) fn remove(key: Key) -> bool {
    let mut holders = lock(&HOLDERS);
    let Some(count) = holders.get_mut(&key) else {
        return false;
    };
    *count -= 1;
    *count == 0 && holders.remove(&key).is_some()
}

//! Keeping a remote key that peers may still use from being given to other memory at its address.
//!
//! mlx5 gives a freed key, tag and all, to the next registration of that size. A peer that has not
//! heard of the end of a segment or an exact lease would then write into whatever took its place.

use std::collections::HashSet;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::guarded_keys::{Avoid, GuardedKeys, Key, PublishedKey};
use crate::sys::heap::check_headroom;
use crate::sys::sync::{lock, wait};
use crate::sys::verbs::ffi::{ibv_access_flags, ibv_mr};
use crate::sys::verbs::{Owned, RawPd, keys_of};
use crate::{Access, Error, Result};

const MELLANOX: u32 = 0x2c9;

/// One protection domain's.
pub(crate) struct PublishedKeys {
    /// Whether a key is guarded for a while after its release, even if no team has published it.
    guards_released: bool,
    state: Mutex<State>,
    registered: Condvar,
}

#[derive(Default)]
struct State {
    guarded: GuardedKeys,
    /// The keys that may be guarded and are still registered, and so cannot come back yet.
    live: HashSet<Key, BuildHasherDefault<DefaultHasher>>,
    /// The registrations with remote rights that are under way, by number.
    registering: Vec<(u64, Range<usize>)>,
    begun: u64,
    waiters: usize,
}

/// While this lives, no guarded key on a registration's bytes is freed.
pub(crate) struct Registering<'a> {
    keys: &'a PublishedKeys,
    number: Option<u64>,
    /// One is free already, so the MR must be made by [`PublishedKeys::register`].
    pub(crate) must_avoid: bool,
}

impl Drop for Registering<'_> {
    fn drop(&mut self) {
        let Some(own) = self.number else {
            return;
        };
        let mut state = lock(&self.keys.state);
        state.registering.retain(|&(number, _)| number != own);
        if state.waiters > 0 {
            self.keys.registered.notify_all();
        }
    }
}

impl PublishedKeys {
    pub(super) fn new(pd: &RawPd) -> Self {
        Self {
            guards_released: pd.limits().vendor_id == MELLANOX,
            state: Mutex::default(),
            registered: Condvar::new(),
        }
    }

    /// Call it while the key is still registered.
    pub(crate) fn add(&self, bytes: Range<usize>, rkey: u64) -> Arc<PublishedKey> {
        lock(&self.state).guarded.publish(Key::new(&bytes, rkey))
    }

    /// Notes a new MR that has remote rights, and is exact or may be published.
    pub(crate) fn note_live(&self, bytes: &Range<usize>, rkey: u64) {
        let live = &mut lock(&self.state).live;
        // Without the note, the key is only avoided sooner than it need be.
        if live.try_reserve(1).is_ok() {
            live.insert(Key::new(bytes, rkey));
        }
    }

    /// Call it before such an MR is destroyed. It waits for the registrations that might get its key.
    pub(crate) fn note_end(&self, bytes: &Range<usize>, rkey: u64, is_exact: bool) {
        let (key, mut state) = (Key::new(bytes, rkey), lock(&self.state));
        state.live.remove(&key);
        if !state.guarded.is_published(&key) {
            if !(is_exact && self.guards_released) || check_headroom().is_err() {
                return;
            }
            state.guarded.release(key);
        }
        let begun = state.begun;
        let is_unaware = |(number, bytes): &(u64, _)| *number <= begun && key.overlaps(bytes);
        state.waiters += 1;
        while state.registering.iter().any(is_unaware) {
            state = wait(&self.registered, state, Duration::from_secs(1));
        }
        state.waiters -= 1;
    }

    /// Whether [`Avoid::Released`] asks more of such a registration than [`Avoid::Published`].
    pub(crate) fn has_released(&self, bytes: &Range<usize>, access: Access) -> bool {
        let count = |state: &State, avoid| state.guarded.over(bytes, avoid).count();
        let state = lock(&self.state);
        access.intersects(Access::REMOTE)
            && count(&state, Avoid::Released) > count(&state, Avoid::Published)
    }

    /// Announces a registration. Nothing may be deregistered on this thread while the result lives.
    pub(crate) fn begin(
        &self,
        bytes: &Range<usize>,
        access: Access,
        avoid: Avoid,
    ) -> Result<Registering<'_>> {
        let (mut number, mut must_avoid) = (None, false);
        if access.intersects(Access::REMOTE) {
            let state = &mut *lock(&self.state);
            (state.registering.try_reserve(1)).map_err(|_| Error::out_of_memory())?;
            state.begun += 1;
            state.registering.push((state.begun, bytes.clone()));
            number = Some(state.begun);
            must_avoid = (state.guarded.over(bytes, avoid)).any(|key| !state.live.contains(key));
        }
        Ok(Registering {
            keys: self,
            number,
            must_avoid,
        })
    }

    /// Has `register` make an MR of `bytes` whose key is none of these.
    ///
    /// # Safety
    /// `register` gives a new MR of `pd` each time, with the flags that it is passed.
    pub(super) unsafe fn register(
        &self,
        pd: &RawPd,
        bytes: &Range<usize>,
        flags: ibv_access_flags,
        avoid: Avoid,
        register: impl Fn(ibv_access_flags) -> Result<NonNull<ibv_mr>>,
    ) -> Result<NonNull<ibv_mr>> {
        let registering = self.begin(bytes, Access::from_bits_retain(flags), avoid)?;
        if !registering.must_avoid {
            return register(flags);
        }
        // An MR with no remote right shows which key comes next, and lets no late write in. It is
        // kept for as long as its key must not be taken.
        let (mut set_aside, mut is_trial) = (Vec::new(), true);
        loop {
            set_aside
                .try_reserve(1)
                .map_err(|_| Error::out_of_memory())?;
            let mr = register(if is_trial {
                flags & !Access::REMOTE.bits()
            } else {
                flags
            })?;
            // SAFETY: the MR is new, and ours.
            let rkey = unsafe { keys_of(mr) }.rkey;
            let is_guarded =
                (lock(&self.state).guarded.over(bytes, avoid)).any(|key| key.rkey == rkey);
            if !is_guarded && !is_trial {
                return Ok(mr);
            }
            // SAFETY: as above.
            let mr = unsafe { Owned::new(mr, pd.verbs().ibv_dereg_mr) };
            set_aside.extend(is_guarded.then_some(mr));
            is_trial = is_guarded;
        }
    }
}

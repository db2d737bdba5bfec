//! Evicting when a NIC or the kernel runs out of keys or locked memory.

use std::ptr;

use super::inner::RECHECK;
use super::{Inner, process};
use crate::cache::Usage;
use crate::callback::in_callback;
use crate::sys::memlock;
use crate::{Error, Result};

/// Each round evicts twice as many regions, so the last ones evict all.
const EVICTION_ROUNDS: u32 = 40;

fn is_shortage(error: &Error) -> bool {
    matches!(
        error.errno(),
        libc::ENOMEM | libc::ENOSPC | libc::EAGAIN | libc::EDQUOT
    )
}

impl Inner {
    /// Runs `attempt`, which locks `len` bytes, and evicts for as long as that can help it.
    pub(super) fn with_room<R>(
        &self,
        len: usize,
        mut attempt: impl FnMut() -> Result<R>,
    ) -> Result<R> {
        let mut round = 0;
        loop {
            let error = match attempt() {
                Err(error) if is_shortage(&error) => error,
                done => return done,
            };
            let memlock = (error.errno() == libc::ENOMEM && len > 0)
                .then(memlock::limit)
                .flatten();
            let hopeless = memlock.is_some_and(|limit| len as u64 > limit);
            let amount = Usage {
                regions: 1 << round,
                ..Usage::default()
            };
            round += 1;
            if hopeless || round == EVICTION_ROUNDS || !self.free_some(amount, memlock.is_some()) {
                return Err(self.explain_shortage(error, memlock));
            }
        }
    }

    /// Says whether another attempt could do better. The first needs no reason: other threads
    /// may have deregistered since the failure.
    fn free_some(&self, amount: Usage, in_any_domain: bool) -> bool {
        self.reap();
        if self.change(|cache| cache.evict(amount)) || amount.regions == 1 {
            return true;
        }
        let cache = self.cache.lock();
        if cache.dying() > 0 && !in_callback() {
            drop(cache.wait(RECHECK));
            return true;
        }
        drop(cache);
        // The limit is the process's, so other domains' idle regions are in the way too.
        let others = process::domains(|other| in_any_domain && !ptr::eq(other, self));
        others
            .iter()
            .any(|other| other.change(|cache| cache.evict(amount)))
    }
}

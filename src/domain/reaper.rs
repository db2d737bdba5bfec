//! The domain's own thread, which unpins what has been unmapped or freed while nobody calls.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Inner;
use super::board::{ASK, Board};
use super::inner::Locked;
use crate::cache::{Phase, RegionId};
use crate::sys::module::{CHANGED, DEAD, Module};
use crate::sys::page::whole_pages;

/// The pause after each round, in which events gather so that they share a heavy fence.
const REST: Duration = Duration::from_millis(10);

impl Inner {
    pub(super) fn reap_until_closed(&self, mut board: Option<Board>) {
        let mut swept = Instant::now();
        let interval = self.settings.sweep_interval;
        while !self.closed.load(SeqCst) {
            let sources = [
                Some(self.inbox.bell()),
                self.watcher.module().map(AsFd::as_fd),
            ];
            let mut sources: Vec<_> = sources
                .into_iter()
                .flatten()
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
                .collect();
            let timeout = match self.devices.is_empty() {
                true => PollTimeout::NONE,
                false => interval
                    .saturating_sub(swept.elapsed())
                    .try_into()
                    .unwrap_or(PollTimeout::MAX),
            };
            let _ = poll(&mut sources, timeout);
            let asked = self.inbox.answer().contains(&ASK);
            self.reap();
            if let (true, Some(board)) = (asked, &mut board) {
                board.post(self);
            }
            if swept.elapsed() >= interval {
                swept = Instant::now();
                self.sweep_devices(usize::MAX);
            }
            if !self.closed.load(SeqCst) {
                thread::park_timeout(REST);
            }
        }
    }

    /// Destroys the idle regions that are known to have changed.
    pub(super) fn reap(&self) {
        match self.watcher.module() {
            Some(module) => self.reap_module(module),
            None => self.unlock(self.lock()),
        }
    }

    fn reap_module(&self, module: &Module) {
        let _ = module.acknowledge();
        let bound = self.cache.lock().id_bound();
        let flagged = (0..bound)
            .zip(module.status())
            .filter(|(_, word)| word.load(Relaxed) & (CHANGED | DEAD) != 0);
        let flagged: Vec<_> = flagged.map(|(id, _)| id).collect();
        let mut suspects = Vec::new();
        self.change(|cache| {
            for id in flagged {
                match self.status_if_cached(cache, id) {
                    word if word & DEAD != 0 => cache.retire_changed(id),
                    // A page that is merely absent fails the check, and must not end a promise.
                    word if word & CHANGED != 0 && !cache.is_promised(id) => {
                        suspects.push((id, cache.range(id)))
                    }
                    _ => {}
                }
            }
        });
        // If a number is reused meanwhile, the worst is that a suspect region is retired.
        suspects.retain(|(id, range)| module.check(*id, &whole_pages(range), false).is_err());
        self.change(|cache| {
            for (id, _) in suspects {
                if self.status_if_cached(cache, id) != 0 && !cache.is_promised(id) {
                    cache.retire_changed(id);
                }
            }
        });
    }

    fn status_if_cached(&self, cache: &Locked<'_>, id: RegionId) -> u32 {
        let record = cache
            .payload(id)
            .filter(|_| cache.phase(id) != Phase::Retired);
        record.map_or(0, |record| self.status(id, record))
    }
}

//! Waiting for one completion. A team polls, or sleeps on a channel.

use std::time::{Duration, Instant};

use pinfold::{Error, ErrorKind, Result};

use super::{Completion, CompletionQueue};

impl CompletionQueue {
    /// Waits for the next completion, and checks it.
    pub(crate) fn wait(&self, limit: Duration) -> Result<Completion> {
        self.wait_unless(limit, || Ok(()))
    }

    /// As [`wait`](Self::wait), but asks `interrupt` ten times a second whether to give up.
    pub(crate) fn wait_unless(
        &self,
        limit: Duration,
        mut interrupt: impl FnMut() -> Result<()>,
    ) -> Result<Completion> {
        /// After this many empty polls, leave the core to a software NIC or a peer that shares it.
        const SPINS: u32 = 64;
        const NAP: Duration = Duration::from_millis(1);
        const INTERVAL: Duration = Duration::from_millis(100);
        let (mut started, mut next_question) = (None, INTERVAL);
        loop {
            for _ in 0..SPINS {
                if let [completion] = self.poll(&mut [Completion::default()])? {
                    return self.check(completion).map(|()| *completion);
                }
            }
            let waited = started.get_or_insert_with(Instant::now).elapsed();
            if waited > limit {
                let cause = format!("nothing completed on {} in {limit:?}", self.pd.name());
                return Err(Error::new(ErrorKind::Peer, libc::ETIMEDOUT, cause)
                    .remedy("check that the peer is running, and that this NIC can reach it"));
            }
            if waited > next_question {
                interrupt()?;
                next_question = waited + INTERVAL;
            }
            // Sleeping lengthens a long wait by a few percent, and frees the core for what it awaits.
            match waited < NAP {
                true => std::thread::yield_now(),
                false => std::thread::sleep(NAP.min(waited / 32)),
            }
        }
    }
}

//! Cutting a range into pieces that its NICs can take, and registering them side by side.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use super::Preregistered;
use crate::cache::Wanted;
use crate::domain::explain::check_length;
use crate::domain::fill::Filling;
use crate::domain::lease::Hold;
use crate::domain::plan::{Ask, Purpose};
use crate::domain::{Inner, Nic};
use crate::sys::page::{page_size, whole_pages};
use crate::sys::sync::lock;
use crate::{Error, ErrorKind, Result};

impl Inner {
    /// Cuts a range at page bounds into pieces that every one of these NICs can register.
    fn cut(&self, whole: &Ask, nics: &[Nic]) -> Result<Vec<Ask>> {
        let mut longest = usize::MAX;
        for nic in nics {
            longest = longest.min(self.nics.get(nic.index())?.max_len);
        }
        check_length(page_size(), longest)?;
        let (bytes, step) = (whole.bytes(), longest - longest % page_size());
        let starts = whole_pages(&bytes)
            .step_by(step)
            .filter(|_| !bytes.is_empty());
        let piece = |start: usize| {
            let (addr, end) = (
                start.max(bytes.start),
                start.saturating_add(step).min(bytes.end),
            );
            Ask::new(
                Wanted {
                    addr,
                    len: end - addr,
                    ..whole.wanted
                },
                whole.purpose,
            )
        };
        Ok(starts.map(piece).collect())
    }

    pub(super) fn fill_pieces(
        &self,
        region: &mut Preregistered,
        whole: &mut Ask,
        progress: Option<&(dyn Fn(u64, u64) + Sync)>,
    ) -> Result<()> {
        let mut asks = self.cut(whole, &region.nics)?;
        let total = whole.wanted.len as u64 * region.nics.len() as u64;
        let done = Mutex::new(0);
        let advance = |bytes: usize| {
            let mut done = lock(&done);
            // A piece that is registered again must not take it past the total.
            *done = total.min(*done + bytes as u64);
            progress.inspect(|progress| progress(*done, total));
        };
        while !asks.is_empty() {
            let fillings: Result<Vec<_>> =
                asks.iter_mut().map(|ask| self.begin_piece(ask)).collect();
            whole.is_host_memory = asks[0].is_host_memory;
            let fillings = fillings?;
            let holds: Vec<_> = fillings.iter().map(Filling::hold).collect();
            self.register_in_parallel(&holds, &region.nics, &advance)?;
            let mut finished = fillings
                .into_iter()
                .map(|filling| self.finish(filling, Purpose::Preregister));
            asks.retain(|_| {
                finished
                    .next()
                    .flatten()
                    .map(|lease| region.pieces.push(lease))
                    .is_none()
            });
            if asks.iter().any(Ask::is_hopeless) {
                return Err(Error::new(
                    ErrorKind::Stale,
                    libc::ESTALE,
                    "the memory keeps changing",
                )
                .remedy("leave it alone meanwhile"));
            }
        }
        region.pieces.sort_by_key(|lease| lease.range().start);
        Ok(())
    }

    fn begin_piece(&self, ask: &mut Ask) -> Result<Filling<'_>> {
        loop {
            let plan = self.plan(ask)?;
            if let Some(filling) = self.begin(self.lock(), plan, ask)? {
                return Ok(filling);
            }
        }
    }

    /// Registers every piece with every NIC, on a thread for each NIC. The first is the caller's.
    fn register_in_parallel(
        &self,
        holds: &[Hold<'_>],
        nics: &[Nic],
        advance: &(dyn Fn(usize) + Sync),
    ) -> Result<()> {
        let failed = AtomicBool::new(false);
        let register_all = |nic: Nic| {
            for &hold in holds.iter().take_while(|_| !failed.load(Relaxed)) {
                let grant = self.register(hold, nic.index(), &hold.range());
                let grant = grant
                    .inspect_err(|_| failed.store(true, Relaxed))
                    .map_err(|error| error.context(nic))?;
                match nic == nics[0] {
                    true => self.set_first_grant(hold, grant),
                    false => self.add_grant(hold, grant),
                }
                advance(hold.leased().len());
            }
            Ok(())
        };
        thread::scope(|scope| {
            let start = |&nic: &Nic| {
                thread::Builder::new()
                    .spawn_scoped(scope, move || register_all(nic))
                    .map_err(|_| nic)
            };
            let others: Vec<_> = nics[1..].iter().map(start).collect();
            others
                .into_iter()
                .fold(register_all(nics[0]), |outcome, other| {
                    outcome.and(match other {
                        Ok(thread) => thread
                            .join()
                            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                        // With no thread to be had, it is only slower.
                        Err(nic) => register_all(nic),
                    })
                })
        })
    }
}

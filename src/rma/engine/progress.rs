//! Taking completions, noticing silence, and posting what was waiting for either.

use std::time::{Duration, Instant};

use super::Engine;
use super::link::{Link, LinkId, Sent, Tag};
use crate::rma::queue::Completion;
use crate::{Error, ErrorKind, Nic};

/// How often links are checked for silence.
const CLOCK_TICK: Duration = Duration::from_millis(10);
/// Bounds one call's work while peers keep sending.
const POLLS: usize = 64;

impl Engine {
    /// Says whether anything happened.
    pub(in crate::rma) fn progress(&mut self) -> bool {
        let (mut moved, mut drained) = (false, true);
        for nic in self.nics().nics() {
            let (any, all) = self.poll(nic);
            (moved, drained) = (moved | any, drained & all);
        }
        // An answer that has come, but has not been polled, is not silence.
        if drained && !self.links.is_empty() {
            self.end_silent_links();
        }
        if std::mem::take(&mut self.stirred) {
            self.serve();
            let mut backlog = std::mem::take(&mut self.backlog);
            backlog.retain(|&job| !self.issue(job));
            self.backlog = backlog;
        }
        self.ring();
        moved
    }

    /// Says whether there were any completions, and whether it took them all.
    fn poll(&mut self, nic: Nic) -> (bool, bool) {
        let mut room = [Completion::default(); 16];
        for round in 0..POLLS {
            match self.rails[&nic].completions.poll(&mut room) {
                Ok([]) => return (round > 0, true),
                Ok(completions) => completions
                    .iter()
                    .for_each(|completion| self.complete(nic, completion)),
                Err(error) => {
                    (0..self.failures.len() as u32).for_each(|rank| self.fail(rank, error.clone()));
                    return (false, true);
                }
            }
        }
        (true, false)
    }

    fn complete(&mut self, nic: Nic, completion: &Completion) {
        self.stirred = true;
        let outcome = self.rails[&nic].completions.check(completion);
        let tag = Tag::from_id(completion.id());
        let Some(rank) = tag.rank else {
            return self.complete_datagram(nic, tag.receive, outcome.map(|()| completion));
        };
        let id = LinkId { rank, nic };
        let Some(link) = self
            .links
            .get_mut(&id)
            .filter(|link| link.tag.serial == tag.serial)
        else {
            return;
        };
        let handled = match (outcome, tag.receive) {
            // The request that broke the link has the better explanation.
            (Err(_), Some(_)) if !link.sent.is_empty() => Ok(()),
            (Err(error), _) if error.errno() == libc::EACCES => Err(Error::new(
                ErrorKind::Peer,
                libc::ESTALE,
                "it refused a key, so it has destroyed a segment or is exiting",
            )
            .remedy("publish again, which reconnects and shows what is left")),
            (Err(error), _) => Err(error),
            (Ok(()), Some(buffer)) => self.receive(id, buffer, completion),
            (Ok(()), None) => {
                match link.sent.pop() {
                    Some(Sent::Chunk(chunk)) => self.end_chunk(nic, chunk, Ok(())),
                    Some(Sent::Service(service)) => self.end_service(id, service),
                    Some(Sent::Message) | None => {}
                }
                Ok(())
            }
        };
        if let Err(error) = handled {
            self.lose(rank, error);
        }
    }

    fn lose(&mut self, rank: u32, error: Error) {
        let error = error.context(format_args!("lost the connection to rank {rank}"));
        log::info!("{error}");
        self.fail(rank, error);
    }

    fn end_silent_links(&mut self) {
        let (now, timeout) = (Instant::now(), self.timeout);
        if now < self.next_tick {
            return;
        }
        self.next_tick = now + CLOCK_TICK;
        let silent = |(id, link): (&LinkId, &Link)| {
            let remedy = match () {
                () if link.sent.waited(now) > timeout => {
                    "check that it is running, or raise PINFOLD_PEER_TIMEOUT"
                }
                () if link.unanswered.waited(now) > timeout => {
                    "its segment is not registered, so it must call progress within PINFOLD_PEER_TIMEOUT"
                }
                () => return None,
            };
            let cause = format!("it has not answered on {} in {timeout:?}", id.nic);
            Some((
                id.rank,
                Error::new(ErrorKind::Peer, libc::ETIMEDOUT, cause).remedy(remedy),
            ))
        };
        for (rank, error) in self.links.iter().filter_map(silent).collect::<Vec<_>>() {
            self.lose(rank, error);
        }
    }

    /// Posts what has gathered, with one doorbell for many requests.
    pub(super) fn ring(&mut self) {
        while let Some(id) = self.unrung.pop() {
            if let Some(Err(error)) = self.links.get_mut(&id).map(Link::ring) {
                self.lose(id.rank, error);
            }
        }
    }
}

//! The engine's locked state, which passes events and finished tasks to the two sides.

use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::initiator::Initiator;
use super::jobs::Plan;
use super::part::{Part, Step};
use super::resources::Resources;
use super::target::Target;
use super::task::{Done, Task};
use crate::rma::errors::{closed, peer_is_gone};
use crate::rma::nic_set::NicSet;
use crate::rma::peer::{Origin, Peer, PeerId, Sender};
use crate::rma::segment::WeakSegment;
use crate::rma::stats::TeamStats;
use crate::rma::transport::{Event, Rails, Serial};
use crate::{Error, ErrorKind, Nic, Result};

/// Bounds one call's work while peers keep sending.
const POLLS: usize = 16;
/// How soon a channel that had no room is offered its requests again.
const STALL_PAUSE: Duration = Duration::from_millis(1);
/// Keeps a very short time-out from making the timers spin.
const SHORTEST_TICK: Duration = Duration::from_millis(1);

// Links are dropped before the jobs and the pool whose memory they use.
pub(in crate::rma) struct EngineState {
    initiator: Initiator,
    target: Target,
    resources: Resources,
    /// Links whose channels could not take all their requests.
    stalled: BTreeSet<Serial>,
    /// Links whose peers wait for something that a completion here will let go.
    owing: BTreeSet<Serial>,
    is_closed: bool,
}

/// What the team's calls ask of it.
impl EngineState {
    pub(super) fn new(resources: Resources) -> Self {
        Self {
            initiator: Initiator::default(),
            target: Target::default(),
            resources,
            stalled: BTreeSet::new(),
            owing: BTreeSet::new(),
            is_closed: false,
        }
    }

    pub(in crate::rma) fn check_open(&self) -> Result<()> {
        (!self.is_closed).then_some(()).ok_or_else(closed)
    }

    /// Those that still work.
    pub(in crate::rma) fn rails(&self) -> Rails {
        self.resources.rails.clone()
    }

    pub(super) fn nics(&self) -> NicSet {
        NicSet::of(self.resources.rails.keys().copied())
    }

    pub(in crate::rma) fn stats(&self) -> TeamStats {
        let mut stats = self.resources.stats.clone();
        stats.connections = (self.initiator.len() + self.target.len()) as u64;
        stats
    }

    /// Gives the id of a job that will be launched.
    pub(in crate::rma) fn admit(&mut self, is_blocking: bool) -> Result<u64> {
        self.check_open()
            .and_then(|()| self.resources.jobs.admit(is_blocking))
    }

    /// `copied` is how the blocks that stay in this rank went.
    pub(in crate::rma) fn launch(&mut self, id: u64, plan: Plan, copied: Result<u64>) {
        self.resources.stats.local_bytes += copied.as_ref().unwrap_or(&0);
        self.resources.jobs.launch(id, plan, copied.map(drop));
    }

    /// A job's outcome, once only, if it has ended.
    pub(in crate::rma) fn collect(&mut self, id: u64) -> Option<Result<()>> {
        let outcome = self.resources.jobs.collect(id)?;
        self.resources.stats.failed_transfers += u64::from(outcome.is_err());
        Some(outcome)
    }

    pub(in crate::rma) fn next_ended(&mut self) -> Option<u64> {
        self.resources.jobs.next_ended()
    }

    pub(in crate::rma) fn send_datagram(&mut self, peer: &Arc<Peer>, bytes: &[u8]) -> Result<()> {
        self.check_open()?;
        if peer.id() != self.resources.own_id {
            return self
                .initiator
                .send_datagram(peer, bytes, &mut self.resources);
        }
        let Resources { inbox, stats, .. } = &mut self.resources;
        stats.datagrams_sent += 1;
        stats.datagrams_received += u64::from(inbox.push_datagram(as_sender(peer), bytes.to_vec()));
        Ok(())
    }

    pub(in crate::rma) fn take_datagram(
        &mut self,
        room: &mut [u8],
    ) -> Option<Result<(Origin, usize)>> {
        self.check_open()
            .err()
            .map(Err)
            .or_else(|| self.resources.inbox.take_datagram(room))
    }

    pub(in crate::rma) fn take_notice(&mut self, room: usize) -> Option<Result<(Origin, Vec<u8>)>> {
        let Some((notice, receipt)) = self.resources.inbox.take_notice(room) else {
            return self.check_open().err().map(Err);
        };
        if let Some(receipt) = receipt {
            self.target.acknowledge(receipt, &mut self.resources);
        }
        Some(notice)
    }

    /// Closes the links to and from a peer that has lost its rank.
    pub(in crate::rma) fn hang_up_on(&mut self, (peer, rank): (PeerId, u32)) {
        self.resources.inbox.settle_origin(peer, rank);
        let links = [
            self.initiator.serials_of(peer),
            self.target.serials_of(peer),
        ];
        self.close_links(links.concat(), &peer_is_gone(rank));
    }

    pub(super) fn expose(&mut self, segment: &Arc<WeakSegment>) {
        self.target.expose(segment);
    }

    pub(super) fn withdraw(&mut self, segment: u64) {
        self.target.withdraw(segment, &mut self.resources);
    }

    pub(super) fn has_users(&self, segment: u64) -> bool {
        self.target.users_of(segment).next().is_some()
    }

    pub(super) fn hang_up_on_users(&mut self, segment: u64) {
        for serial in Vec::from_iter(self.target.users_of(segment)) {
            self.target.close(serial, &mut self.resources);
        }
    }

    /// Refuses new work, and ends every transfer. Links with only frames to send stay.
    pub(super) fn begin_to_close(&mut self) {
        (self.is_closed, self.resources.jobs.has_news) = (true, true);
        let busy = self
            .initiator
            .all()
            .filter(|&(_, _, has_parts, _)| has_parts);
        self.close_links(busy.map(|(serial, ..)| serial).collect(), &closed());
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.initiator.all().all(|(.., is_flushed)| is_flushed)
            && self.target.all().all(|(.., is_flushed)| is_flushed)
    }

    pub(super) fn close(&mut self) {
        for nic in self.nics().nics() {
            self.close_rail(nic, &closed());
        }
    }
}

/// Its progress.
impl EngineState {
    /// The next task. With none left, parts are placed, and the links get on with theirs.
    pub(super) fn next_task(&mut self) -> Option<Task> {
        loop {
            let Resources { agenda, jobs, .. } = &mut self.resources;
            if let Some(part) = jobs.unplaced.pop_front() {
                self.place(part);
            } else if let Some(serial) = agenda.stirred.pop_first() {
                self.advance(serial);
            } else {
                return agenda.tasks.pop_front();
            }
        }
    }

    fn place(&mut self, part: Part) {
        let Resources {
            jobs,
            inbox,
            stats,
            own_id,
            ..
        } = &mut self.resources;
        if self.is_closed {
            return jobs.end_hold(part.job, Err(closed()));
        }
        if part.peer.id() != *own_id {
            return self.initiator.place(part, &mut self.resources);
        }
        for step in part.steps {
            if let Step::Notice(bytes) = step {
                inbox.push_notice(as_sender(&part.peer), bytes, None);
                stats.notices_sent += 1;
                stats.notices_received += 1;
            }
        }
        jobs.end_hold(part.job, Ok(()));
    }

    fn advance(&mut self, serial: Serial) {
        let advanced = match self.side_of(serial) {
            Some(Side::Initiator) => self.initiator.advance(serial, &mut self.resources),
            Some(Side::Target) => self.target.advance(serial, &mut self.resources),
            None => Ok((true, false)),
        };
        let (is_posted, is_owing) = advanced.unwrap_or_else(|error| {
            self.fail(serial, error);
            (true, false)
        });
        for (set, belongs) in [(&mut self.stalled, !is_posted), (&mut self.owing, is_owing)] {
            match belongs {
                true => set.insert(serial),
                false => set.remove(&serial),
            };
        }
    }

    pub(super) fn end_task(&mut self, done: Done) {
        let resources = &mut self.resources;
        let serial = match done {
            Done::Nothing => return,
            Done::Opened(serial, wire) => {
                let installed = wire.and_then(|wire| match self.side_of(serial) {
                    Some(Side::Initiator) => {
                        self.initiator.install(serial, wire, &mut self.resources)
                    }
                    Some(Side::Target) => self.target.install(serial, wire, &mut self.resources),
                    None => {
                        self.resources.agenda.discard(wire);
                        Ok(())
                    }
                });
                return installed.unwrap_or_else(|error| self.fail(serial, error));
            }
            Done::CopiedIn(serial, chunk, copied) => {
                self.initiator
                    .end_copy(serial, chunk, true, copied, resources);
                serial
            }
            Done::CopiedOut(serial, chunk, copied) => {
                self.initiator
                    .end_copy(serial, chunk, false, copied, resources);
                serial
            }
            Done::Served(serial, service, reply) => {
                self.target.end_use(serial, service, reply, resources);
                serial
            }
        };
        self.resources.agenda.stirred.insert(serial);
    }

    /// Takes events, and notices silent peers. Says whether there were any events.
    pub(super) fn poll(&mut self) -> bool {
        let (mut events, mut moved, mut is_drained) = (Vec::new(), false, true);
        for nic in self.nics().nics() {
            let mut polled = Ok(false);
            for _ in 0..POLLS {
                // SAFETY: channels that have been greeted are dropped only under the engine's lock.
                polled = unsafe { self.resources.rails[&nic].poll(&mut events) };
                if !matches!(polled, Ok(false)) {
                    break;
                }
            }
            moved |= !events.is_empty() || matches!(polled, Ok(false));
            events.drain(..).for_each(|event| self.handle(nic, event));
            is_drained &= polled.unwrap_or_else(|error| {
                self.lose_rail(nic, error);
                true
            });
        }
        self.resources.agenda.stirred.extend(&self.stalled);
        // An answer that has come, but has not been polled, is not silence.
        if is_drained {
            self.tick();
        }
        moved
    }

    fn handle(&mut self, nic: Nic, event: Event) {
        let (serial, handled) = match event {
            Event::Warning(text) => {
                return self.resources.agenda.log(log::Level::Warn, text.into());
            }
            Event::Call(_) if self.is_closed => return,
            Event::Call(call) => return self.target.answer(nic, call, &mut self.resources),
            Event::Connected(serial, answer) => match self.side_of(serial) {
                Some(Side::Initiator) => (serial, self.initiator.take_answer(serial, &answer)),
                Some(Side::Target) | None => return,
            },
            Event::Closed(serial, error) => (serial, Err(error)),
            Event::Done(serial, _, Err(error)) => (serial, Err(error.with_kind(ErrorKind::Peer))),
            Event::Done(serial, slot, Ok(len)) => (
                serial,
                match self.side_of(serial) {
                    Some(Side::Initiator) => {
                        self.initiator
                            .complete(serial, slot, len, &mut self.resources)
                    }
                    Some(Side::Target) => {
                        self.target.complete(serial, slot, len, &mut self.resources)
                    }
                    None => return,
                },
            ),
        };
        self.resources.agenda.stirred.insert(serial);
        handled.unwrap_or_else(|error| self.fail(serial, error));
    }

    fn tick(&mut self) {
        let now = Instant::now();
        while let Some(serial) = self.resources.agenda.take_due(now) {
            let pause = match self.side_of(serial) {
                Some(Side::Initiator) => self.initiator.tick(serial, now, &mut self.resources),
                Some(Side::Target) => self.target.tick(serial, now, self.resources.peer_timeout),
                None => continue,
            };
            self.resources.agenda.stirred.insert(serial);
            match pause {
                Ok(pause) => self
                    .resources
                    .agenda
                    .set_timer(now + pause.max(SHORTEST_TICK), serial),
                Err(error) => self.fail(serial, error),
            }
        }
    }

    fn side_of(&self, serial: Serial) -> Option<Side> {
        (self.initiator.has(serial).then_some(Side::Initiator))
            .or_else(|| self.target.has(serial).then_some(Side::Target))
    }

    fn fail(&mut self, serial: Serial, error: Error) {
        match self.side_of(serial) {
            Some(Side::Initiator) => self.initiator.fail(serial, error, &mut self.resources),
            Some(Side::Target) => self.target.close(serial, &mut self.resources),
            None => {}
        }
    }

    fn close_links(&mut self, serials: Vec<Serial>, error: &Error) {
        for serial in serials {
            match self.side_of(serial) {
                Some(Side::Initiator) => self.initiator.close(serial, error, &mut self.resources),
                Some(Side::Target) => self.target.close(serial, &mut self.resources),
                None => {}
            }
        }
    }

    fn lose_rail(&mut self, nic: Nic, error: Error) {
        let error = error.context(format_args!("lost {nic}"));
        self.resources
            .agenda
            .log(log::Level::Warn, error.to_string());
        self.close_rail(nic, &error);
    }

    fn close_rail(&mut self, nic: Nic, error: &Error) {
        let rail = self.resources.rails.remove(&nic);
        let outbound = self.initiator.all().map(|(serial, nic, ..)| (serial, nic));
        let links = outbound.chain(self.target.all().map(|(serial, nic, _)| (serial, nic)));
        let on_it = links
            .filter(|&(_, other)| other == nic)
            .map(|(serial, _)| serial);
        self.close_links(on_it.collect(), error);
        self.resources.agenda.discard(rail);
    }
}

/// What sleepers ask of it.
impl EngineState {
    /// Whether something has happened, since the last call, that a waiter may be waiting for.
    pub(super) fn take_news(&mut self) -> bool {
        let Resources { jobs, inbox, .. } = &mut self.resources;
        let flags = [
            &mut jobs.has_news,
            &mut inbox.has_news,
            &mut self.target.has_news,
        ];
        flags.map(std::mem::take).contains(&true) || self.is_closed
    }

    /// Whether a notice, a datagram or the end of a transfer is waiting for the caller.
    pub(super) fn has_unread(&self) -> bool {
        !self.resources.inbox.is_empty() || self.resources.jobs.any_has_ended()
    }

    pub(super) fn is_a_target(&self) -> bool {
        self.target.len() > 0
    }

    /// Whether a completion lets something go that a peer is waiting for.
    pub(super) fn owes_peers(&self) -> bool {
        !self.owing.is_empty() || self.resources.jobs.any_has_notices()
    }

    /// When it must next be polled, whatever happens.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let retry = (!self.stalled.is_empty()).then(|| Instant::now() + STALL_PAUSE);
        retry
            .into_iter()
            .chain(self.resources.agenda.next_timer())
            .min()
    }

    /// As [`Rail::prepare_to_sleep`](crate::rma::transport::Rail::prepare_to_sleep), for all.
    pub(super) fn prepare_to_sleep(&mut self, hears_all: bool, fds: &mut Vec<RawFd>) -> Duration {
        let longest = self.nics().nics().map(|nic| {
            let prepared = self.resources.rails[&nic].prepare_to_sleep(hears_all, fds);
            prepared.unwrap_or_else(|error| {
                self.lose_rail(nic, error);
                Duration::ZERO
            })
        });
        longest.min().unwrap_or(Duration::MAX)
    }
}

enum Side {
    Initiator,
    Target,
}

fn as_sender(own: &Peer) -> Sender {
    Sender {
        id: own.id(),
        rank: Some(own.rank()),
    }
}

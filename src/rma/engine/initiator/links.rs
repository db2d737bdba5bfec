//! The links that this rank has made. Each is made on first use, and a part whose link fails
//! starts again on another where that is safe.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::outbound::Outbound;
use crate::rma::engine::frame::{Frame, Hello};
use crate::rma::engine::link::Link;
use crate::rma::engine::part::Part;
use crate::rma::engine::resources::Resources;
use crate::rma::engine::task::{Chunk, Wire};
use crate::rma::errors::no_shared_nic;
use crate::rma::nic_set::NicSet;
use crate::rma::peer::{Peer, PeerId, Sender};
use crate::rma::transport::{Serial, Slot};
use crate::{Error, ErrorKind, Nic, Result};

/// For this long after a NIC has failed to reach a peer, it is not tried again.
const REDIAL_AFTER: Duration = Duration::from_secs(1);
/// How often a part starts again after a reset, which also finds out why there was one. A process
/// that is dying may still take the first call.
const REDIALS: u8 = 2;
/// The pause before a call is repeated is as long as it has waited, within these.
const CALL_PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(500)];
/// Past this many bytes that have not left for a peer, datagrams for it are refused.
const DATAGRAM_BACKLOG: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Initiator {
    links: HashMap<Serial, Outbound>,
    serials: BTreeMap<(PeerId, Nic), Serial>,
}

impl Initiator {
    pub(crate) fn has(&self, serial: Serial) -> bool {
        self.links.contains_key(&serial)
    }

    pub(crate) fn len(&self) -> usize {
        self.links.len()
    }

    fn at(&mut self, serial: Serial) -> &mut Outbound {
        self.links.get_mut(&serial).expect("the caller has checked")
    }

    pub(crate) fn serials_of(&self, peer: PeerId) -> Vec<Serial> {
        let all = (peer, Nic::new(0))..=(peer, Nic::new(u32::MAX));
        self.serials.range(all).map(|(_, &serial)| serial).collect()
    }

    /// Each link's serial and NIC, whether it has parts, and whether all its frames have left.
    pub(crate) fn all(&self) -> impl Iterator<Item = (Serial, Nic, bool, bool)> {
        self.links.values().map(|outbound| {
            let link = &outbound.traffic.link;
            (
                link.serial,
                link.nic,
                outbound.has_parts(),
                link.is_flushed(),
            )
        })
    }

    /// The link to a peer through a NIC, which is made if there is none.
    fn link_to(
        &mut self,
        peer: &Arc<Peer>,
        nic: Nic,
        resources: &mut Resources,
    ) -> Result<&mut Outbound> {
        peer.check_present()?;
        let serial = match self.serials.get(&(peer.id(), nic)) {
            Some(&serial) => serial,
            None => self.dial(peer, nic, resources)?,
        };
        resources.agenda.stirred.insert(serial);
        Ok(self.at(serial))
    }

    fn dial(&mut self, peer: &Arc<Peer>, nic: Nic, resources: &mut Resources) -> Result<Serial> {
        let timeout = resources.peer_timeout;
        let patience = match peer.failure(nic) {
            Some((at, error)) if at.elapsed() < REDIAL_AFTER => return Err(error),
            Some(_) => (timeout / 8).max(REDIAL_AFTER).min(timeout),
            None => timeout,
        };
        let route = resources.rails.get(&nic).cloned().zip(peer.address(nic));
        let (rail, address) = route.ok_or_else(|| no_shared_nic(peer.rank()))?;
        let serial = resources.agenda.next_serial();
        let sender = Sender {
            id: resources.own_id,
            rank: peer.own_rank_there(),
        };
        let (hello, address) = (
            Hello {
                target: peer.id(),
                sender,
                serial,
            }
            .to_bytes(),
            address.to_vec(),
        );
        let open = move |has_memory: Result<()>| {
            has_memory.and_then(|()| rail.dial(serial, &address, &hello))
        };
        self.links.insert(
            serial,
            Outbound::new(Link::new(serial, nic, resources, open), peer, patience),
        );
        self.serials.insert((peer.id(), nic), serial);
        Ok(serial)
    }

    /// Gives a part to its link, or to that of a spare NIC if its own is down.
    pub(crate) fn place(&mut self, mut part: Part, resources: &mut Resources) {
        let (peer, down) = (Arc::clone(&part.peer), down_for(&part.peer, resources));
        if down.has(part.nic) {
            part.change_nic(down);
        }
        // One that answers is used again.
        for nic in peer.down().nics().filter(|&nic| nic != part.nic) {
            let _ = self.link_to(&peer, nic, resources);
        }
        match self.link_to(&peer, part.nic, resources) {
            Ok(outbound) => outbound.add(part),
            Err(error) => resources.jobs.end_hold(part.job, Err(error)),
        }
    }

    pub(crate) fn send_datagram(
        &mut self,
        peer: &Arc<Peer>,
        bytes: &[u8],
        resources: &mut Resources,
    ) -> Result<()> {
        let shared = peer.nics() & NicSet::of(resources.rails.keys().copied());
        let nic = shared
            .preferring(!peer.down())
            .nics()
            .next()
            .ok_or_else(|| no_shared_nic(peer.rank()))?;
        // One for a peer that cannot be reached is lost.
        let Ok(Outbound { traffic, .. }) = self.link_to(peer, nic, resources) else {
            return Ok(());
        };
        if traffic.link.unsent() > DATAGRAM_BACKLOG {
            let cause = format!("the datagram queue for rank {} is full", peer.rank());
            return Err(Error::new(ErrorKind::Busy, libc::EAGAIN, cause).remedy("send it again"));
        }
        traffic.link.send(&Frame::Datagram(bytes.to_vec()));
        resources.stats.datagrams_sent += 1;
        Ok(())
    }

    pub(crate) fn install(
        &mut self,
        serial: Serial,
        wire: Wire,
        resources: &mut Resources,
    ) -> Result<()> {
        resources
            .agenda
            .set_timer(Instant::now() + CALL_PAUSES[0], serial);
        self.at(serial).traffic.link.install(wire)
    }

    pub(crate) fn take_answer(&mut self, serial: Serial, answer: &[u8]) -> Result<()> {
        let Outbound { traffic, peer, .. } = self.at(serial);
        traffic.link.make_ready(Some(answer))?;
        peer.mark_up(NicSet::of([traffic.link.nic]));
        Ok(())
    }

    pub(crate) fn complete(
        &mut self,
        serial: Serial,
        slot: Slot,
        len: usize,
        resources: &mut Resources,
    ) -> Result<()> {
        let outbound = self.at(serial);
        match slot {
            Slot::Send(number) => {
                let chunk = outbound.traffic.link.end_request(number);
                let ended =
                    chunk.and_then(|chunk| outbound.traffic.end_chunk(chunk, Ok(()), resources));
                outbound.count(ended, resources);
                Ok(())
            }
            Slot::Receive(number) => (outbound.traffic.link.end_receive(number, len)?.into_iter())
                .try_for_each(|frame| outbound.take_frame(frame, resources)),
        }
    }

    /// Follows a task that has copied a chunk into its buffer, or out of it.
    pub(crate) fn end_copy(
        &mut self,
        serial: Serial,
        chunk: Chunk,
        is_in: bool,
        copied: Result<()>,
        resources: &mut Resources,
    ) {
        let job = chunk.job;
        if let Some(outbound) = self.links.get_mut(&serial) {
            let ended = match is_in {
                true => outbound.traffic.end_copy_in(chunk, copied, resources),
                false => outbound.traffic.end_chunk(chunk, copied, resources),
            };
            outbound.count(ended, resources);
        } else if let Some(buffer) = chunk.buffer {
            resources.give(buffer);
        }
        resources.jobs.end_hold(job, Ok(()));
    }

    /// Issues and posts what there is room for. Says whether the channel took it all, and whether
    /// the peer is owed something.
    pub(crate) fn advance(
        &mut self,
        serial: Serial,
        resources: &mut Resources,
    ) -> Result<(bool, bool)> {
        let outbound = self.at(serial);
        outbound.advance(resources);
        Ok((outbound.traffic.link.post()?, outbound.owes_peer()))
    }

    /// Repeats a call, or looks for silence. Gives the time until it should be called again.
    pub(crate) fn tick(
        &mut self,
        serial: Serial,
        now: Instant,
        resources: &mut Resources,
    ) -> Result<Duration> {
        let (
            timeout,
            Outbound {
                traffic,
                peer,
                patience,
                ..
            },
        ) = (resources.peer_timeout, self.at(serial));
        if traffic.awaits_reply() {
            traffic.link.ping_after(timeout / 8, now);
        }
        let (link, peer) = (&mut traffic.link, Arc::clone(peer));
        let (silence, limit) = (
            link.silence(now),
            if link.is_ready() { timeout } else { *patience },
        );
        if silence > limit {
            let cause = format!("it has not answered on {} in {limit:?}", link.nic);
            return Err(Error::new(ErrorKind::Peer, libc::ETIMEDOUT, cause).remedy(
                "check that it is running and can be reached, or raise PINFOLD_PEER_TIMEOUT",
            ));
        }
        let mut pause = timeout / 8;
        if !link.is_ready() {
            link.greet()?;
            pause = pause.min(silence.clamp(CALL_PAUSES[0], CALL_PAUSES[1]));
        }
        // By the time that this link fails, it is then known whether the peer has, or only the NIC.
        if silence > timeout / 2 {
            for nic in (peer.nics() - down_for(&peer, resources)).nics() {
                if let Ok(other) = self.link_to(&peer, nic, resources) {
                    other.traffic.link.ping_after(Duration::ZERO, now);
                }
            }
        }
        Ok(pause)
    }

    pub(crate) fn fail(&mut self, serial: Serial, error: Error, resources: &mut Resources) {
        let peer = Arc::clone(&self.at(serial).peer);
        let error = error.context(format_args!("lost the connection to rank {}", peer.rank()));
        resources.agenda.log(log::Level::Info, error.to_string());
        self.close(serial, &error, resources);
        if error.errno() == libc::ETIMEDOUT {
            for other in self.serials_of(peer.id()) {
                if self.at(other).traffic.link.silence(Instant::now()) > resources.peer_timeout / 4
                {
                    self.close(other, &error, resources);
                }
            }
        }
    }

    pub(crate) fn close(&mut self, serial: Serial, error: &Error, resources: &mut Resources) {
        let outbound = self.links.remove(&serial).expect("the caller has checked");
        let (link, peer) = (&outbound.traffic.link, Arc::clone(&outbound.peer));
        let is_down = match error.errno() {
            libc::ETIMEDOUT => true,
            libc::ECONNRESET => false,
            _ => !link.is_ready(),
        };
        self.serials.remove(&(peer.id(), link.nic));
        if is_down {
            peer.mark_down(link.nic, error);
        }
        let down = down_for(&peer, resources);
        for mut part in outbound.close(resources) {
            let progress = std::mem::take(&mut part.progress);
            (part.abandoned, part.failures) = (Some(serial), part.failures + 1);
            let may_redial = !is_down && part.failures <= REDIALS;
            let may_repeat = progress.error.is_none() && !progress.is_unrepeatable;
            if may_repeat && (may_redial || part.change_nic(down)) {
                resources.jobs.unplaced.push_back(part);
                continue;
            }
            let error = progress
                .error
                .unwrap_or_else(|| match progress.is_unrepeatable {
                    true => error
                        .clone()
                        .context("an atomic or a notice may or may not have taken effect"),
                    false => error.clone(),
                });
            resources.jobs.end_hold(part.job, Err(error));
        }
    }
}

/// The NICs that cannot reach a peer now.
fn down_for(peer: &Peer, resources: &Resources) -> NicSet {
    !peer.working(NicSet::of(resources.rails.keys().copied()))
}

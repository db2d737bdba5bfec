//! The links that peers have made, and which of them have keys to each segment.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::inbound::{Exposed, Inbound, abandon};
use super::serve::destroyed;
use crate::rma::engine::frame::{Frame, Hello};
use crate::rma::engine::inbox::Receipt;
use crate::rma::engine::link::Link;
use crate::rma::engine::resources::Resources;
use crate::rma::engine::task::{Done, Service, ServiceKind, Wire};
use crate::rma::errors::garbled;
use crate::rma::peer::PeerId;
use crate::rma::segment::WeakSegment;
use crate::rma::transport::{Call, Serial, Slot};
use crate::{Error, ErrorKind, Nic, Result};

#[derive(Default)]
pub(crate) struct Target {
    links: HashMap<Serial, Inbound>,
    serials: BTreeMap<(PeerId, Nic), Serial>,
    exposed: Exposed,
    /// Each segment with each link whose peer has its keys.
    users: BTreeSet<(u64, Serial)>,
    /// A link has let go of a segment that was withdrawn.
    pub(crate) has_news: bool,
}

impl Target {
    pub(crate) fn has(&self, serial: Serial) -> bool {
        self.links.contains_key(&serial)
    }

    pub(crate) fn len(&self) -> usize {
        self.links.len()
    }

    fn at(&mut self, serial: Serial) -> (&mut Inbound, &Exposed) {
        (
            self.links.get_mut(&serial).expect("the caller has checked"),
            &self.exposed,
        )
    }

    pub(crate) fn serials_of(&self, peer: PeerId) -> Vec<Serial> {
        let all = (peer, Nic::new(0))..=(peer, Nic::new(u32::MAX));
        self.serials.range(all).map(|(_, &serial)| serial).collect()
    }

    /// Each link's serial and NIC, and whether all its frames have left.
    pub(crate) fn all(&self) -> impl Iterator<Item = (Serial, Nic, bool)> {
        (self.links.values()).map(|Inbound { link, .. }| (link.serial, link.nic, link.is_flushed()))
    }

    pub(crate) fn expose(&mut self, segment: &Arc<WeakSegment>) {
        self.exposed.insert(segment.id(), Arc::clone(segment));
    }

    /// Refuses new users of a segment, and asks the others to let go.
    pub(crate) fn withdraw(&mut self, segment: u64, resources: &mut Resources) {
        self.exposed.remove(&segment);
        for serial in Vec::from_iter(self.users_of(segment)) {
            self.at(serial).0.link.send(&Frame::Revoke { segment });
            resources.agenda.stirred.insert(serial);
        }
    }

    pub(crate) fn users_of(&self, segment: u64) -> impl Iterator<Item = Serial> {
        self.users
            .range((segment, 0)..=(segment, Serial::MAX))
            .map(|&(_, serial)| serial)
    }

    pub(crate) fn answer(&mut self, nic: Nic, mut call: Box<dyn Call>, resources: &mut Resources) {
        let hello = match Hello::from_bytes(call.hello()) {
            Ok(hello) if hello.target == resources.own_id => hello,
            Ok(_) => {
                return resources.agenda.push(move || {
                    call.refuse(libc::ESTALE);
                    Done::Nothing
                });
            }
            Err(_) => return,
        };
        if let Some(&serial) = self.serials.get(&(hello.sender.id, nic)) {
            let (known, _) = self.at(serial);
            match hello.serial.wrapping_sub(known.hello.serial) as i32 {
                ..0 => return,
                0 => return drop(known.link.greet()),
                1.. => self.close(serial, resources),
            }
        }
        let serial = resources.agenda.next_serial();
        let open = move |has_memory: Result<()>| {
            let channel = has_memory.and_then(|()| call.accept(serial));
            channel.inspect_err(|error| {
                log::warn!("cannot take a peer's connection: {error}");
                call.refuse(error.errno());
            })
        };
        self.links.insert(
            serial,
            Inbound::new(Link::new(serial, nic, resources, open), hello),
        );
        self.serials.insert((hello.sender.id, nic), serial);
    }

    pub(crate) fn install(
        &mut self,
        serial: Serial,
        wire: Wire,
        resources: &mut Resources,
    ) -> Result<()> {
        // This wakes the thread, which may have a new queue to listen to.
        resources.agenda.set_timer(Instant::now(), serial);
        let link = &mut self.at(serial).0.link;
        link.install(wire).and_then(|()| link.make_ready(None))
    }

    pub(crate) fn complete(
        &mut self,
        serial: Serial,
        slot: Slot,
        len: usize,
        resources: &mut Resources,
    ) -> Result<()> {
        let (inbound, exposed) = self.at(serial);
        match slot {
            Slot::Send(number) => {
                if let Some(service) = inbound.link.end_request(number) {
                    inbound.end_exchange(service, exposed, resources);
                }
                Ok(())
            }
            Slot::Receive(number) => (inbound.link.end_receive(number, len)?.into_iter())
                .try_for_each(|frame| self.take_frame(serial, frame, resources)),
        }
    }

    fn take_frame(
        &mut self,
        serial: Serial,
        frame: Frame,
        resources: &mut Resources,
    ) -> Result<()> {
        let (inbound, _) = self.at(serial);
        let sender = inbound.hello.sender;
        match frame {
            Frame::Datagram(bytes) => {
                resources.stats.datagrams_received +=
                    u64::from(resources.inbox.push_datagram(sender, bytes));
            }
            Frame::Notice { id, bytes } => {
                resources.stats.notices_received += 1;
                if resources
                    .inbox
                    .push_notice(sender, bytes, Some((serial, id)))
                {
                    inbound.reply(id, Ok(Vec::new()));
                }
            }
            Frame::Request {
                id,
                segment,
                request,
            } => inbound.push_request(id, segment, request),
            Frame::Released { segment } => {
                inbound.given.remove(&segment);
                self.has_news |= self.users.remove(&(segment, serial));
            }
            Frame::Abandoned(theirs) => {
                let mut others = self
                    .serials_of(sender.id)
                    .into_iter()
                    .filter(|&other| other != serial);
                if let Some(other) = others.find(|other| self.links[other].hello.serial == theirs) {
                    self.close(other, resources);
                }
            }
            _ => return Err(garbled()),
        }
        Ok(())
    }

    pub(crate) fn acknowledge(&mut self, (serial, id): Receipt, resources: &mut Resources) {
        if let Some(inbound) = self.links.get_mut(&serial) {
            inbound.reply(id, Ok(Vec::new()));
            resources.agenda.stirred.insert(serial);
        }
    }

    /// Follows the task that has used a request's segment.
    pub(crate) fn end_use(
        &mut self,
        serial: Serial,
        service: Service,
        mut reply: Result<Vec<u8>>,
        resources: &mut Resources,
    ) {
        let Some(inbound) = self.links.get_mut(&serial) else {
            return abandon(service, resources);
        };
        if let (ServiceKind::Keys(_), Ok(_)) = (&service.kind, &reply) {
            match self.exposed.contains_key(&service.segment) {
                true => drop(self.users.insert((service.segment, serial))),
                false => reply = Err(destroyed()),
            }
        }
        inbound.end_use(service, reply, resources);
    }

    /// Serves and posts what there is room for. Says whether the channel took it all, and whether
    /// the peer is owed something.
    pub(crate) fn advance(
        &mut self,
        serial: Serial,
        resources: &mut Resources,
    ) -> Result<(bool, bool)> {
        let (inbound, exposed) = self.at(serial);
        inbound.advance(exposed, resources);
        Ok((inbound.link.post()?, inbound.owes_peer()))
    }

    /// Finds out whether a quiet peer lives, since a NIC does not tell when one has died. Gives the
    /// time until it should be called again.
    pub(crate) fn tick(
        &mut self,
        serial: Serial,
        now: Instant,
        timeout: Duration,
    ) -> Result<Duration> {
        let link = &mut self.at(serial).0.link;
        link.ping_after(timeout, now);
        match link.silence(now) > timeout {
            true => Err(Error::new(
                ErrorKind::Peer,
                libc::ETIMEDOUT,
                "it has fallen silent",
            )),
            false => Ok(timeout / 2),
        }
    }

    pub(crate) fn close(&mut self, serial: Serial, resources: &mut Resources) {
        let Inbound {
            link, hello, given, ..
        } = self.links.remove(&serial).expect("the caller has checked");
        self.serials.remove(&(hello.sender.id, link.nic));
        for service in link.close(resources) {
            abandon(service, resources);
        }
        for &segment in given.keys() {
            self.has_news |= self.users.remove(&(segment, serial));
        }
    }
}

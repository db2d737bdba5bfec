//! libfabric's connected endpoints, as `tcp` has them: one listener, and a socket for each channel.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::fabric::{FabricQueue, Scope};
use super::interface::{Call, Channel, Event, Queue, Rail, Serial};
use crate::nic::fabric::FabricNic;
use crate::rma::gather::meeting_address;
use crate::sys::fabric::{
    Completions, ConnectionEvent, ConnectionRequest, Endpoint, Events, Info, Listener,
};
use crate::sys::sync::lock;
use crate::{ErrorKind, Result};

/// For a provider that has no descriptor to sleep on.
const POLL_INTERVAL: Duration = Duration::from_micros(100);

struct Queues {
    /// With the address that it gives to peers.
    listener: Mutex<Option<(Listener, Vec<u8>)>>,
    events: Arc<Events>,
    completions: Arc<Completions>,
    nic: Arc<FabricNic>,
}

impl Queues {
    /// `call` is the peer's address and the hello, for the end that calls.
    fn channel(
        &self,
        serial: Serial,
        info: &Info,
        call: Option<[Vec<u8>; 2]>,
    ) -> Result<Box<dyn Channel>> {
        let endpoint = Endpoint::connected(&self.completions, &self.events, info, serial)?;
        Ok(Box::new(ConnectedChannel {
            queue: FabricQueue::new(endpoint, info),
            call,
            has_greeted: false,
        }))
    }

    fn poll_completions(&self, events: &mut Vec<Event>) -> Result<bool> {
        self.completions.poll(|id, outcome| match outcome {
            // Its connection has ended, and the event that follows says why.
            Err(error) if error.errno() == libc::ECANCELED => {}
            outcome => events.push(Event::done(id, outcome)),
        })
    }
}

pub(super) struct ConnectedRail(Arc<Queues>);

impl ConnectedRail {
    pub(super) fn open(nic: Arc<FabricNic>) -> Result<Arc<dyn Rail>> {
        Ok(Arc::new(Self(Arc::new(Queues {
            listener: Mutex::default(),
            events: Events::new(nic.domain())?,
            completions: Completions::new(nic.domain())?,
            nic,
        }))))
    }

    fn event_of(&self, event: ConnectionEvent) -> Event {
        match event {
            ConnectionEvent::Request(request) => Event::Call(Box::new(Request {
                request: Some(request),
                queues: Arc::clone(&self.0),
            })),
            ConnectionEvent::Connected(serial) => Event::Connected(serial, Vec::new()),
            ConnectionEvent::Ended(serial, error, reason) => match reason.first_chunk() {
                Some(&errno) => Event::refused(serial, i32::from_le_bytes(errno)),
                // Its machine says that nothing listens there any more.
                None if error.errno() == libc::ECONNREFUSED => Event::refused(serial, libc::ESTALE),
                None => Event::Closed(serial, error.with_kind(ErrorKind::Peer)),
            },
        }
    }
}

impl Rail for ConnectedRail {
    fn listen(&self) -> Result<Vec<u8>> {
        let Queues {
            listener,
            events,
            nic,
            ..
        } = &*self.0;
        let mut listener = lock(listener);
        if let Some((_, address)) = &*listener {
            return Ok(address.clone());
        }
        let info = nic.domain().info();
        let met_at = meeting_address().filter(|_| nic.provider().uses_sockets());
        let place = (nic.place())
            .or(met_at.map(|ip| SocketAddr::new(ip, 0)))
            .or(info.source());
        let made = match place {
            Some(place) => {
                Listener::new(events, &info.between(Some(place), None)?).map_err(|error| {
                    error
                        .context(format_args!("at {place}"))
                        .remedy("give PINFOLD_LISTEN a free port, or none")
                })
            }
            None => Listener::new(events, info),
        }?;
        let scope = match place.is_some_and(|place| place.ip().is_loopback()) {
            true => Scope::Loopback,
            false => Scope::Anywhere,
        };
        let address = scope.wrap(&made.address()?);
        *listener = Some((made, address.clone()));
        Ok(address)
    }

    fn dial(&self, serial: Serial, address: &[u8], hello: &[u8]) -> Result<Box<dyn Channel>> {
        let (address, nic) = (Scope::unwrap(address)?, &self.0.nic);
        let (info, call) = (
            nic.domain().info(),
            Some([address.to_vec(), hello.to_vec()]),
        );
        match Info::parse_address(address).filter(|_| nic.provider().uses_sockets()) {
            // The kernel's routes choose the interface.
            Some(far) => self
                .0
                .channel(serial, &info.between(None, Some(far))?, call),
            None => self.0.channel(serial, info, call),
        }
    }

    unsafe fn poll(&self, events: &mut Vec<Event>) -> Result<bool> {
        if !self.0.poll_completions(events)? {
            return Ok(false);
        }
        // SAFETY: the caller's promise.
        let Some(event) = unsafe { self.0.events.next() }? else {
            return Ok(true);
        };
        // What the peer said before it hung up comes first.
        while !self.0.poll_completions(events)? {}
        events.push(self.event_of(event));
        Ok(false)
    }

    fn prepare_to_sleep(&self, _: bool, fds: &mut Vec<RawFd>) -> Result<Duration> {
        let Queues {
            events,
            completions,
            ..
        } = &*self.0;
        let Some(both) = completions.fd().zip(events.fd()) else {
            return Ok(POLL_INTERVAL);
        };
        fds.extend(<[RawFd; 2]>::from(both));
        Ok(match events.may_sleep() && completions.may_sleep() {
            true => Duration::MAX,
            false => Duration::ZERO,
        })
    }
}

struct Request {
    /// `None` once it has been answered.
    request: Option<ConnectionRequest>,
    queues: Arc<Queues>,
}

impl Call for Request {
    fn hello(&self) -> &[u8] {
        self.request.as_ref().map_or(&[], |request| &request.data)
    }

    fn accept(&mut self, serial: Serial) -> Result<Box<dyn Channel>> {
        let request = self.request.take().expect("a call is answered once");
        // An endpoint that fails half made has closed the socket, so it is not rejected as well.
        self.queues.channel(serial, &request.info, None)
    }

    fn refuse(&mut self, errno: i32) {
        if let Some((request, (listener, _))) = self
            .request
            .take()
            .zip(lock(&self.queues.listener).as_ref())
        {
            // SAFETY: the rail has one listener, and the request is unanswered.
            unsafe { listener.reject(request, &errno.to_le_bytes()) }
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.refuse(libc::ECONNRESET);
    }
}

struct ConnectedChannel {
    queue: FabricQueue,
    call: Option<[Vec<u8>; 2]>,
    has_greeted: bool,
}

impl Channel for ConnectedChannel {
    fn greet(&mut self) -> Result<()> {
        match (std::mem::replace(&mut self.has_greeted, true), &self.call) {
            (true, _) => Ok(()),
            (false, Some([address, hello])) => self.queue.endpoint.connect(address, hello),
            (false, None) => self.queue.endpoint.accept(),
        }
    }

    fn complete(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn queue(&self) -> &dyn Queue {
        &self.queue
    }
}

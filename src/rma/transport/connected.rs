//! libfabric's connected endpoints, as `tcp` has them: one listener, and a socket for each channel.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::fabric::{FabricQueue, Scope, events_of, poll_each};
use super::interface::{Call, Channel, Event, Queue, Rail, Serial};
use crate::libfabric::{
    Completions, ConnectionEvent, ConnectionRequest, Endpoint, Events, Info, Listener,
};
use crate::nic::fabric::FabricNic;
use crate::rma::gather::meeting_address;
use crate::sys::sync::lock;
use crate::{ErrorKind, Result};

/// For a provider that has no descriptor to sleep on.
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// Enough to take in what a peer has left, and few enough that others cannot keep the call going.
const LAST_POLLS: usize = 128;
/// With no file to spare, a waiting call cannot be taken and keeps the listener readable. That is
/// looked for once in this many sleeps, and the listener is then only polled, at this interval.
const SLEEPS_BETWEEN_CHECKS: u32 = 64;
const INTERVAL_WITH_NO_FILES: Duration = Duration::from_millis(20);

#[derive(Default)]
struct FileShortage {
    sleeps: AtomicU32,
    is_present: AtomicBool,
    is_unreported: AtomicBool,
}

impl FileShortage {
    fn check(&self) -> bool {
        let was_present = self.is_present.load(Relaxed);
        let is_due = was_present
            || self
                .sleeps
                .fetch_add(1, Relaxed)
                .is_multiple_of(SLEEPS_BETWEEN_CHECKS);
        let is_present = is_due && EventFd::from_flags(EfdFlags::EFD_CLOEXEC).is_err();
        self.is_present.store(is_present, Relaxed);
        self.is_unreported
            .fetch_or(is_present && !was_present, Relaxed);
        is_present
    }
}

struct Queues {
    shortage: FileShortage,
    /// With the address that it gives to peers.
    listener: Mutex<Option<(Listener, Vec<u8>)>>,
    events: Arc<Events>,
    /// One that all channels share, or else that of each live channel.
    completions: Mutex<Vec<Arc<Completions>>>,
    shares_completions: bool,
    nic: Arc<FabricNic>,
}

impl Queues {
    fn completions_for_a_channel(&self) -> Result<Arc<Completions>> {
        match self.shares_completions {
            true => Ok(Arc::clone(&lock(&self.completions)[0])),
            false => Completions::new(self.nic.domain()),
        }
    }

    /// `call` is the peer's address and the hello, for the end that calls.
    fn channel(
        self: &Arc<Self>,
        serial: Serial,
        completions: Arc<Completions>,
        info: &Info,
        call: Option<[Vec<u8>; 2]>,
    ) -> Result<Box<dyn Channel>> {
        let endpoint = Endpoint::connected(&completions, &self.events, info, serial)?;
        lock(&self.completions).extend((!self.shares_completions).then_some(completions));
        Ok(Box::new(ConnectedChannel {
            queues: Arc::clone(self),
            queue: FabricQueue::new(endpoint, info),
            call,
            has_greeted: false,
        }))
    }

    fn poll_completions(&self, events: &mut Vec<Event>) -> Result<bool> {
        let take = |id, outcome: Result<usize>| match outcome {
            // Its connection has ended, and the event that follows says why.
            Err(error) if error.errno() == libc::ECANCELED => {}
            outcome => events.extend(events_of(id, outcome)),
        };
        poll_each(&lock(&self.completions), take)
    }
}

pub(super) struct ConnectedRail(Arc<Queues>);

impl ConnectedRail {
    pub(super) fn open(nic: Arc<FabricNic>) -> Result<Arc<dyn Rail>> {
        let shares_completions = Completions::can_be_shared(nic.domain());
        let shared = shares_completions
            .then(|| Completions::new(nic.domain()))
            .transpose()?;
        Ok(Arc::new(Self(Arc::new(Queues {
            shortage: FileShortage::default(),
            listener: Mutex::default(),
            events: Events::new(nic.domain())?,
            completions: Mutex::new(Vec::from_iter(shared)),
            shares_completions,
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
        let completions = self.0.completions_for_a_channel()?;
        match Info::parse_address(address).filter(|_| nic.provider().uses_sockets()) {
            // The kernel's routes choose the interface.
            Some(far) => self
                .0
                .channel(serial, completions, &info.between(None, Some(far))?, call),
            None => self.0.channel(serial, completions, info, call),
        }
    }

    unsafe fn poll(&self, events: &mut Vec<Event>) -> Result<bool> {
        if self.0.shortage.is_unreported.swap(false, Relaxed) {
            events.push(Event::Warning(
                "no peer can connect, since no file can be opened; raise `ulimit -n`",
            ));
        }
        if !self.0.poll_completions(events)? {
            return Ok(false);
        }
        // SAFETY: the caller's promise.
        let Some(event) = unsafe { self.0.events.next() }? else {
            return Ok(true);
        };
        // What the peer said before it hung up comes first.
        for _ in 0..LAST_POLLS {
            if self.0.poll_completions(events)? {
                break;
            }
        }
        events.push(self.event_of(event));
        Ok(false)
    }

    fn prepare_to_sleep(&self, _: bool, fds: &mut Vec<RawFd>) -> Result<Duration> {
        let mut sleep_on = |fd: Option<RawFd>, may_sleep| {
            fds.extend(fd);
            match may_sleep {
                true if fd.is_some() => Duration::MAX,
                true => POLL_INTERVAL,
                false => Duration::ZERO,
            }
        };
        let of_events = match self.0.shortage.check() {
            true => INTERVAL_WITH_NO_FILES,
            false => sleep_on(self.0.events.fd(), self.0.events.may_sleep()),
        };
        let completions = lock(&self.0.completions);
        let each = completions
            .iter()
            .map(|queue| sleep_on(queue.fd(), queue.may_sleep()));
        Ok(each.fold(of_events, Duration::min))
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
        let completions = self.queues.completions_for_a_channel()?;
        let request = self.request.take().expect("a call is answered once");
        // An endpoint that fails half made has closed the socket, so it is not rejected as well.
        self.queues
            .channel(serial, completions, &request.info, None)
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
    queues: Arc<Queues>,
}

impl Drop for ConnectedChannel {
    fn drop(&mut self) {
        let own = self.queue.endpoint.completions();
        if !self.queues.shares_completions {
            lock(&self.queues.completions).retain(|queue| !Arc::ptr_eq(queue, own));
        }
    }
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

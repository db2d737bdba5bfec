//! Datagrams, through the bounce buffers. Immediate data carries the sender's rank.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::pool::{Buffer, Partition, Pool};
use super::rail::Rail;
use super::tag::Tag;
use super::task::{Resources, Task};
use crate::rma::errors::never_published;
use crate::rma::queue::{
    Address, AddressHandle, Completion, Operation, QueueOptions, UdQueue, Work,
};
use crate::{Error, ErrorKind, Nic, Result};

const DEPTH: usize = 64;
/// The largest MTU, behind a header, in whole cache lines.
const BUFFER_LEN: usize = (UdQueue::HEADER + 4096).next_multiple_of(64);
pub(super) const RECEIVE_BYTES: usize = DEPTH * BUFFER_LEN;
pub(super) const COMPLETIONS: u32 = 2 * DEPTH as u32;
/// How many datagrams are kept for the caller. Later ones are lost.
const INBOX: usize = 4096;

struct Socket {
    queue: UdQueue,
    receives: Buffer,
    sent: VecDeque<(Buffer, Arc<AddressHandle>)>,
}

struct Route {
    nic: Nic,
    address: Address,
    handle: Arc<AddressHandle>,
}

pub(in crate::rma) struct Datagrams {
    sockets: BTreeMap<Nic, Socket>,
    /// By rank.
    routes: Vec<Option<Route>>,
    inbox: VecDeque<(u32, Vec<u8>)>,
    /// `None` before the first publish.
    longest: Option<usize>,
}

impl Socket {
    fn post_receive(&self, nic: Nic, buffer: usize, pool: &Pool) -> Result<()> {
        let local = pool.local(nic, self.receives.part(buffer * BUFFER_LEN, BUFFER_LEN));
        let id = Tag {
            receive: Some(buffer),
            ..Tag::default()
        }
        .id();
        // SAFETY: the pool's memory is dropped after the queue pair.
        unsafe { self.queue.post_receive(id, local) }
    }
}

impl Datagrams {
    pub(super) fn new(rails: &BTreeMap<Nic, Rail>, size: u32, pool: &mut Pool) -> Result<Self> {
        let options = QueueOptions {
            send_depth: DEPTH as u32,
            receive_depth: DEPTH as u32,
            ..QueueOptions::default()
        };
        let open = |(&nic, rail): (&Nic, &Rail)| {
            let socket = Socket {
                queue: UdQueue::new(&rail.port, &rail.completions, &rail.completions, &options)?,
                receives: pool
                    .take(Partition::Receiving, RECEIVE_BYTES)
                    .expect("the pool has room for every rail"),
                sent: VecDeque::new(),
            };
            (0..socket.queue.receive_depth() as usize)
                .try_for_each(|buffer| socket.post_receive(nic, buffer, pool))?;
            Ok((nic, socket))
        };
        Ok(Self {
            sockets: rails.iter().map(open).collect::<Result<_>>()?,
            routes: (0..size).map(|_| None).collect(),
            inbox: VecDeque::new(),
            longest: None,
        })
    }

    pub(in crate::rma) fn addresses(&self) -> Vec<Address> {
        self.sockets
            .values()
            .map(|socket| socket.queue.address())
            .collect()
    }

    pub(in crate::rma) fn route(&mut self, rank: u32, to: Option<(Nic, &Address)>) -> Result<()> {
        let Datagrams {
            sockets, routes, ..
        } = self;
        let route = &mut routes[rank as usize];
        if route.as_ref().map(|route| (route.nic, &route.address)) != to {
            let open = |(nic, &address): (Nic, &Address)| {
                let handle = sockets[&nic].queue.route_to(&address).map(Arc::new);
                handle.map(|handle| Route {
                    nic,
                    address,
                    handle,
                })
            };
            *route = to.map(open).transpose()?;
        }
        Ok(())
    }

    pub(in crate::rma) fn set_max_len(&mut self, longest: usize) {
        self.longest = Some(longest);
    }

    pub(in crate::rma) fn max_len(&self) -> Result<usize> {
        self.longest.ok_or_else(never_published)
    }

    pub(super) fn send(&mut self, from: u32, to: u32, bytes: &[u8], pool: &mut Pool) -> Result<()> {
        let longest = self.max_len()?;
        let Route { nic, handle, .. } = self.routes[to as usize].as_ref().ok_or_else(|| {
            Error::new(
                ErrorKind::Unavailable,
                libc::ENETUNREACH,
                format!("no NIC is shared with rank {to}"),
            )
            .remedy("add RDMA devices to the domain before making the team")
        })?;
        if bytes.len() > longest {
            let cause = format!(
                "a datagram of {} bytes is past the limit of {longest}",
                bytes.len()
            );
            return Err(Error::new(ErrorKind::Limit, libc::EMSGSIZE, cause)
                .remedy("split it, or use a put"));
        }
        let socket = self
            .sockets
            .get_mut(nic)
            .expect("a route is made on a socket");
        let has_room = socket.sent.len() < socket.queue.send_depth() as usize;
        let buffer = has_room
            .then(|| pool.take(Partition::Sending, bytes.len()))
            .flatten()
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::Busy,
                    libc::EAGAIN,
                    "the datagram queue or the bounce buffers are full",
                )
                .remedy("send it again")
            })?;
        buffer.write(0, bytes);
        let send = Work::new(
            Tag::default().id(),
            Operation::Send,
            pool.local(*nic, buffer.bytes()),
        );
        // SAFETY: the buffer and the route are kept until it completes.
        match unsafe {
            socket.queue.post(
                handle,
                &[Work {
                    immediate: Some(from),
                    ..send
                }],
            )
        } {
            Err(refused) if refused.posted == 0 => {
                pool.give(buffer);
                Err(refused.error)
            }
            posted => {
                socket.sent.push_back((buffer, Arc::clone(handle)));
                Ok(posted?)
            }
        }
    }

    pub(super) fn complete(
        &mut self,
        nic: Nic,
        receive: Option<usize>,
        outcome: Result<&Completion>,
        Resources {
            pool, tasks, stats, ..
        }: &mut Resources,
    ) {
        let Datagrams {
            sockets,
            routes,
            inbox,
            ..
        } = self;
        let socket = sockets.get_mut(&nic).expect("each rail has a socket");
        let handled = match receive {
            None => {
                socket
                    .sent
                    .pop_front()
                    .into_iter()
                    .for_each(|(buffer, _)| pool.give(buffer));
                outcome.map(|_| stats.datagrams_sent += 1)
            }
            Some(buffer) => outcome.and_then(|completion| {
                let is_sender = |&rank: &u32| (rank as usize) < routes.len();
                if let Some(rank) = completion
                    .immediate()
                    .filter(is_sender)
                    .filter(|_| inbox.len() < INBOX)
                {
                    let len = completion.received().saturating_sub(UdQueue::HEADER);
                    inbox.push_back((
                        rank,
                        socket
                            .receives
                            .read(buffer * BUFFER_LEN + UdQueue::HEADER, len),
                    ));
                    stats.datagrams_received += 1;
                }
                socket.post_receive(nic, buffer, pool)
            }),
        };
        if let Err(error) = handled {
            tasks.push_back(Task::Log(
                log::Level::Warn,
                format!("a datagram was lost: {error}"),
            ));
        }
    }

    pub(in crate::rma) fn take(&mut self, room: &mut [u8]) -> Option<Result<(u32, usize)>> {
        if let Err(error) = self.max_len() {
            return Some(Err(error));
        }
        let (rank, bytes) = self.inbox.front()?;
        let (rank, len) = (*rank, bytes.len());
        let Some(room) = room.get_mut(..len) else {
            let cause = format!(
                "the next datagram has {len} bytes, and there is room for {}",
                room.len()
            );
            return Some(Err(
                Error::new(ErrorKind::Limit, libc::EMSGSIZE, cause).remedy("receive it into more")
            ));
        };
        room.copy_from_slice(bytes);
        self.inbox.pop_front();
        Some(Ok((rank, len)))
    }
}

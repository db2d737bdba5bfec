//! Verbs: a UD queue pair is the mailbox, and RC queue pairs are the connections.

use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::interface::{Queue, RECEIVES, SEND_DEPTH};
use super::mailbox::{DEPTH, Network};
use crate::Result;
use crate::rma::queue::{
    Address, AddressHandle, Completion, CompletionChannel, CompletionQueue, Local, Operation, Port,
    PortChoice, QueueOptions, RcQueue, UdQueue, Work,
};
use crate::sys::sync::lock;
use crate::sys::verbs::RawPd;

/// The entries of a completion queue that one pair takes. A pair that has gone may have left as
/// many again behind.
const ENTRIES_OF_A_PAIR: usize = 2 * (SEND_DEPTH + RECEIVES);
const FEWEST_PAIRS: usize = 8;

/// A completion queue that overflows is lost, and not every NIC can resize one. So another is made,
/// twice as long, when the pairs have filled those that there are.
struct Group {
    queue: Arc<CompletionQueue>,
    most_pairs: usize,
    /// If it has been asked for an event: whether for any completion.
    armed: Option<bool>,
}

impl Group {
    fn has_room(&self) -> bool {
        // A pair holds its queue twice.
        Arc::strong_count(&self.queue) / 2 < self.most_pairs
    }
}

pub(super) struct Verbs {
    mailbox: UdQueue,
    groups: Mutex<Vec<Group>>,
    channel: Arc<CompletionChannel>,
    port: Port,
    timeout: Duration,
}

fn new_group(channel: &Arc<CompletionChannel>, pd: &RawPd, pairs: usize) -> Result<Group> {
    let most_pairs = pairs
        .min(pd.limits().max_cqe as usize / ENTRIES_OF_A_PAIR)
        .max(1);
    Ok(Group {
        queue: CompletionQueue::on_channel(channel, (most_pairs * ENTRIES_OF_A_PAIR) as u32)?,
        most_pairs,
        armed: None,
    })
}

impl Verbs {
    pub(super) fn new(pd: &Arc<RawPd>, choice: PortChoice, timeout: Duration) -> Result<Self> {
        let (port, channel) = (Port::pick(pd, choice)?, CompletionChannel::new(pd)?);
        let first = new_group(&channel, pd, FEWEST_PAIRS)?;
        let options = QueueOptions {
            send_depth: DEPTH as u32,
            receive_depth: DEPTH as u32,
            ..QueueOptions::default()
        };
        Ok(Self {
            mailbox: UdQueue::new(&port, &first.queue, &first.queue, &options)?,
            groups: Mutex::new(vec![first]),
            channel,
            port,
            timeout,
        })
    }

    /// Two handles, as a pair holds, so that its place is taken.
    fn queue_with_room(&self) -> Result<[Arc<CompletionQueue>; 2]> {
        let mut groups = lock(&self.groups);
        if !groups.iter().any(Group::has_room) {
            let pairs = FEWEST_PAIRS << groups.len().min(8);
            groups.push(new_group(&self.channel, self.port.pd(), pairs)?);
        }
        let group = groups
            .iter()
            .find(|group| group.has_room())
            .expect("one was just made");
        Ok([(); 2].map(|()| Arc::clone(&group.queue)))
    }
}

impl Network for Verbs {
    type Route = AddressHandle;
    type End = RcQueue;
    const HEADER: usize = UdQueue::HEADER;

    fn address(&self) -> Result<Vec<u8>> {
        Ok(self.mailbox.address().to_bytes().to_vec())
    }

    fn route_to(&self, mailbox: &[u8]) -> Result<AddressHandle> {
        self.mailbox.route_to(&Address::from_bytes(mailbox)?)
    }

    unsafe fn send(&self, route: &AddressHandle, mut work: Work) -> Result<bool> {
        work.solicited = true;
        // SAFETY: the caller's promise.
        unsafe { self.mailbox.post(route, &[work]) }?;
        Ok(true)
    }

    unsafe fn post_receive(&self, id: u64, local: Local) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.mailbox.post_receive(id, local) }
    }

    fn open(&self) -> Result<(RcQueue, Vec<u8>)> {
        let options = QueueOptions {
            send_depth: SEND_DEPTH as u32,
            receive_depth: RECEIVES as u32,
            // The NIC rounds down, by up to half. The engine's own clock keeps the limit.
            timeout: self.timeout.saturating_mul(2),
            ..QueueOptions::default()
        };
        let [sends, receives] = self.queue_with_room()?;
        let end = RcQueue::new(&self.port, &sends, &receives, &options)?;
        let address = end.address().to_bytes().to_vec();
        Ok((end, address))
    }

    fn join(end: &mut RcQueue, other: &[u8]) -> Result<()> {
        end.connect(&Address::from_bytes(other)?)
    }

    fn queue(end: &RcQueue) -> &dyn Queue {
        end
    }

    fn poll(&self, mut take: impl FnMut(u64, Result<usize>)) -> Result<bool> {
        let (mut room, mut is_drained) = ([Completion::default(); 32], true);
        for Group { queue, .. } in lock(&self.groups).iter() {
            let capacity = room.len();
            let completions = queue.poll(&mut room)?;
            is_drained &= completions.len() < capacity;
            for completion in completions {
                take(
                    completion.id(),
                    queue.check(completion).map(|()| completion.received()),
                );
            }
        }
        Ok(is_drained)
    }

    fn prepare_to_sleep(&self, hears_all: bool, fds: &mut Vec<RawFd>) -> Result<Duration> {
        let (has_woken, mut longest) = (self.channel.take_events()?, Duration::MAX);
        for group in lock(&self.groups).iter_mut() {
            if has_woken || group.armed < Some(hears_all) {
                group.queue.request_event(!hears_all)?;
                // What completed before the request makes no event.
                (group.armed, longest) = (Some(hears_all), Duration::ZERO);
            }
        }
        fds.push(self.channel.fd());
        Ok(longest)
    }
}

impl Queue for RcQueue {
    unsafe fn post(&self, batch: &mut [Work]) -> Result<usize> {
        for work in batch.iter_mut() {
            work.inline &= work.local.len <= self.max_inline();
            work.solicited = matches!(work.operation, Operation::Send);
        }
        // SAFETY: the caller's promise.
        unsafe { RcQueue::post(self, batch) }?;
        Ok(batch.len())
    }

    unsafe fn post_receive(&self, id: u64, local: Local) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { (**self).post_receive(id, local) }
    }

    fn max_message(&self) -> usize {
        (**self).max_message()
    }

    fn needs_read_back(&self) -> bool {
        true
    }
}

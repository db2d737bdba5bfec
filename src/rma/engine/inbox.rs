//! Notices and datagrams that have arrived, and that the caller has not taken.

use std::collections::VecDeque;

use crate::rma::peer::{Origin, PeerId, Sender};
use crate::rma::transport::Serial;
use crate::{Error, ErrorKind, Result};

/// Past this many, a datagram is lost, and a notice is not acknowledged until there is room.
const ROOM: usize = 4096;

type Arrival = (Origin, Vec<u8>);

/// The link and the request that a notice came by.
pub(super) type Receipt = (Serial, u64);

#[derive(Default)]
pub(super) struct Inbox {
    notices: VecDeque<Arrival>,
    /// Of the notices past the first [`ROOM`].
    withheld: VecDeque<Option<Receipt>>,
    datagrams: VecDeque<Arrival>,
    pub(super) has_news: bool,
}

impl Inbox {
    pub(super) fn is_empty(&self) -> bool {
        self.notices.is_empty() && self.datagrams.is_empty()
    }

    /// What a peer that is being forgotten has sent keeps the rank that the peer had.
    pub(super) fn settle_origin(&mut self, peer: PeerId, rank: u32) {
        for (origin, _) in self.notices.iter_mut().chain(&mut self.datagrams) {
            if matches!(origin, Origin::Peer(sender) if sender.id == peer) {
                *origin = Origin::Former(rank);
            }
        }
    }

    /// Says whether the notice may be acknowledged now.
    pub(super) fn push_notice(
        &mut self,
        sender: Sender,
        bytes: Vec<u8>,
        receipt: Option<Receipt>,
    ) -> bool {
        let has_room = self.notices.len() < ROOM;
        self.notices.push_back((Origin::Peer(sender), bytes));
        self.withheld.extend((!has_room).then_some(receipt));
        self.has_news = true;
        has_room
    }

    /// Also gives the notice that may now be acknowledged.
    pub(super) fn take_notice(
        &mut self,
        room: usize,
    ) -> Option<(Result<Arrival>, Option<Receipt>)> {
        let taken = take(&mut self.notices, "notice", room)?;
        let receipt = taken.is_ok().then(|| self.withheld.pop_front().flatten());
        Some((taken, receipt.flatten()))
    }

    /// Says whether it was kept.
    pub(super) fn push_datagram(&mut self, sender: Sender, bytes: Vec<u8>) -> bool {
        let has_room = self.datagrams.len() < ROOM;
        self.datagrams
            .extend(has_room.then_some((Origin::Peer(sender), bytes)));
        self.has_news = true;
        has_room
    }

    pub(super) fn take_datagram(&mut self, room: &mut [u8]) -> Option<Result<(Origin, usize)>> {
        Some(
            take(&mut self.datagrams, "datagram", room.len())?.map(|(sender, bytes)| {
                room[..bytes.len()].copy_from_slice(&bytes);
                (sender, bytes.len())
            }),
        )
    }
}

/// One that is longer than `room` stays.
fn take(queue: &mut VecDeque<Arrival>, what: &str, room: usize) -> Option<Result<Arrival>> {
    match queue.front()?.1.len() {
        len if len <= room => queue.pop_front().map(Ok),
        len => {
            let cause = format!("the next {what} has {len} bytes, and there is room for {room}");
            Some(Err(
                Error::new(ErrorKind::Limit, libc::EMSGSIZE, cause).remedy("receive it into more")
            ))
        }
    }
}

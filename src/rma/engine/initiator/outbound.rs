//! A link that this rank has made, and the parts that wait for it or are on it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::traffic::{Ended, Traffic};
use crate::Result;
use crate::rma::engine::frame::Frame;
use crate::rma::engine::link::Link;
use crate::rma::engine::part::{Part, Step};
use crate::rma::engine::pool::CHUNK;
use crate::rma::engine::resources::Resources;
use crate::rma::engine::task::Chunk;
use crate::rma::errors::garbled;
use crate::rma::peer::Peer;
use crate::rma::transport::Serial;

pub(super) struct Outbound {
    pub(super) traffic: Traffic,
    pub(super) peer: Arc<Peer>,
    /// How long its call may go unanswered.
    pub(super) patience: Duration,
    parts: BTreeMap<u64, Part>,
    last_part: u64,
    /// Parts with more to issue, oldest first: short ones, long ones, and notices. So none waits for
    /// all of a backlog of bulk, or for a target that is slow to take its notices.
    waiting: [VecDeque<u64>; 3],
    /// The queue that was last served first.
    turn: usize,
    /// Revoked segments, each with the number of the first request that cannot have its keys.
    revoked: VecDeque<(u64, usize)>,
    last_abandoned: Option<Serial>,
}

impl Outbound {
    pub(super) fn new(link: Link<Chunk>, peer: &Arc<Peer>, patience: Duration) -> Self {
        Self {
            traffic: Traffic::new(link),
            peer: Arc::clone(peer),
            patience,
            parts: BTreeMap::new(),
            last_part: 0,
            waiting: Default::default(),
            turn: 0,
            revoked: VecDeque::new(),
            last_abandoned: None,
        }
    }

    pub(super) fn has_parts(&self) -> bool {
        !self.parts.is_empty()
    }

    /// Whether the peer is waiting for something that only a completion here lets go.
    pub(super) fn owes_peer(&self) -> bool {
        !self.revoked.is_empty() || self.traffic.link.unsent() > 0
    }

    pub(super) fn add(&mut self, part: Part) {
        if let Some(serial) = part
            .abandoned
            .filter(|_| part.abandoned != self.last_abandoned)
        {
            self.traffic.link.send(&Frame::Abandoned(serial));
            self.last_abandoned = part.abandoned;
        }
        // All at once, so that a part with many segments waits for one round trip.
        let mut len = 0;
        for step in &part.steps {
            if let Step::Stripe(stripe) = step {
                self.traffic.ask_for_keys(stripe);
                len += stripe.local.len;
            }
        }
        self.last_part += 1;
        let queue = match len {
            1..=CHUNK => 0,
            0 => 2,
            _ => 1,
        };
        self.waiting[queue].push_back(self.last_part);
        self.parts.insert(self.last_part, part);
    }

    /// Issues what there is room for.
    pub(super) fn advance(&mut self, resources: &mut Resources) {
        while let Some(&(segment, first_safe)) = self.revoked.front()
            && self.traffic.link.numbers_out().start >= first_safe
        {
            self.traffic.link.send(&Frame::Released { segment });
            self.revoked.pop_front();
        }
        self.traffic.link.enqueue_messages();
        self.turn ^= 1;
        for queue in [self.turn, self.turn ^ 1, 2] {
            while let Some(&id) = self.waiting[queue].front()
                && self.issue(id, resources)
            {
                self.waiting[queue].pop_front();
            }
        }
    }

    /// Says whether the part has nothing more to issue.
    fn issue(&mut self, id: u64, resources: &mut Resources) -> bool {
        // One that has failed may have ended before its turn.
        let Some(part) = self.parts.get_mut(&id) else {
            return true;
        };
        while !part.is_issued() {
            match self.traffic.issue(id, part, resources) {
                Ok(true) => {}
                Ok(false) => return false,
                Err(error) => part.progress.error = Some(error),
            }
        }
        self.end_if_over(id, resources);
        true
    }

    fn end_if_over(&mut self, id: u64, resources: &mut Resources) {
        let part = &self.parts[&id];
        if part.is_issued()
            && part.progress.outstanding == 0
            && let Some(part) = self.parts.remove(&id)
        {
            resources
                .jobs
                .end_hold(part.job, part.progress.error.map_or(Ok(()), Err));
        }
    }

    pub(super) fn count(&mut self, ended: Ended, resources: &mut Resources) {
        if let Some((id, outcome)) = ended {
            let progress = &mut self
                .parts
                .get_mut(&id)
                .expect("a part outlives its requests")
                .progress;
            progress.outstanding -= 1;
            progress.error = progress.error.take().or(outcome.err());
            self.end_if_over(id, resources);
        }
    }

    pub(super) fn take_frame(&mut self, frame: Frame, resources: &mut Resources) -> Result<()> {
        match frame {
            Frame::Reply { id, errno, bytes } => {
                let ended = self.traffic.take_reply(id, errno, &bytes, resources)?;
                self.count(ended, resources);
            }
            Frame::Revoke { segment } => {
                self.traffic.keys.remove(segment);
                self.revoked
                    .push_back((segment, self.traffic.link.numbers_out().end));
            }
            _ => return Err(garbled()),
        }
        Ok(())
    }

    /// Stops the NIC, and gives the parts that had not ended, oldest first.
    pub(super) fn close(self, resources: &mut Resources) -> impl Iterator<Item = Part> + use<> {
        self.traffic.close(resources);
        self.parts.into_values()
    }
}

//! A part is the share of one transfer that goes to one peer through one NIC.

use std::ops::Range;
use std::sync::Arc;

use crate::rma::batch::Action;
use crate::rma::nic_set::NicSet;
use crate::rma::peer::Peer;
use crate::rma::queue::{Local, Remote};
use crate::rma::remote::RemoteSegment;
use crate::rma::transport::Serial;
use crate::space::Bytes;
use crate::{Error, Nic};

/// One NIC's key for some of this process's bytes.
#[derive(Clone)]
pub(in crate::rma) struct LocalKey {
    pub(in crate::rma) nic: Nic,
    pub(in crate::rma) range: Range<usize>,
    pub(in crate::rma) lkey: u64,
}

/// A block, or one NIC's share of it.
pub(in crate::rma) struct Stripe {
    pub(in crate::rma) local: Bytes,
    /// Through a NIC that has none, the bytes are bounced.
    pub(in crate::rma) keys: Vec<LocalKey>,
    pub(in crate::rma) segment: RemoteSegment,
    pub(in crate::rma) offset: u64,
    pub(in crate::rma) action: Action,
}

impl Stripe {
    /// As much of `bytes` as one key of the NIC reaches.
    pub(super) fn keyed(&self, nic: Nic, Bytes { addr, len, .. }: Bytes) -> Option<Local> {
        let key = (self.keys.iter()).find(|key| key.nic == nic && key.range.contains(&addr))?;
        Some(Local {
            addr,
            len: len.min(key.range.end - addr),
            lkey: key.lkey,
        })
    }
}

pub(in crate::rma) enum Step {
    Stripe(Stripe),
    Notice(Vec<u8>),
}

/// How far a part has come on its present link.
#[derive(Default)]
pub(super) struct Progress {
    /// The step that is being issued, and how many of its bytes have been.
    pub(super) step: usize,
    pub(super) bytes: usize,
    /// A byte to read, once the writes have all been issued.
    pub(super) read_back: Option<(RemoteSegment, Remote)>,
    /// Requests and copies that have begun and not ended.
    pub(super) outstanding: usize,
    pub(super) error: Option<Error>,
    /// An atomic or a notice has left, which must not take effect twice.
    pub(super) is_unrepeatable: bool,
}

pub(in crate::rma) struct Part {
    pub(super) job: u64,
    pub(super) peer: Arc<Peer>,
    pub(super) nic: Nic,
    /// The NICs that it may yet move to.
    pub(super) spare: NicSet,
    pub(super) steps: Vec<Step>,
    pub(super) progress: Progress,
    /// The link that failed under it, if one has.
    pub(super) abandoned: Option<Serial>,
    /// How many links of its present NIC have failed under it.
    pub(super) failures: u8,
}

impl Part {
    pub(in crate::rma) fn new(peer: &Arc<Peer>, nic: Nic) -> Self {
        Self {
            job: 0,
            peer: Arc::clone(peer),
            nic,
            spare: NicSet::all() - NicSet::of([nic]),
            steps: Vec::new(),
            progress: Progress::default(),
            abandoned: None,
            failures: 0,
        }
    }

    /// `usable` are the NICs that could carry the step.
    pub(in crate::rma) fn push(&mut self, step: Step, usable: NicSet) {
        self.steps.push(step);
        self.spare &= usable;
    }

    /// Moves to a spare NIC that is not `down`, if there is one.
    pub(super) fn change_nic(&mut self, down: NicSet) -> bool {
        let Some(nic) = (self.spare - down).nics().next() else {
            return false;
        };
        (self.nic, self.spare) = (nic, self.spare - NicSet::of([nic]));
        self.failures = 0;
        true
    }

    pub(super) fn is_issued(&self) -> bool {
        let Progress {
            step,
            read_back,
            error,
            ..
        } = &self.progress;
        error.is_some() || *step == self.steps.len() && read_back.is_none()
    }
}

//! Who a peer is, where it listens, and which NICs have failed to reach it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use super::nic_set::NicSet;
use crate::sys::sync::lock;
use crate::{Error, Nic, Result};

/// Tells one team of one process from every other. It cannot be guessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PeerId(pub(super) [u64; 2]);

impl PeerId {
    pub(super) fn random() -> Result<Self> {
        let mut words = [0; 2];
        // SAFETY: it fills `words`, and up to 256 bytes come whole or not at all.
        match unsafe { libc::getrandom(words.as_mut_ptr().cast(), size_of_val(&words), 0) } {
            ..0 => Err(Error::system(
                std::io::Error::last_os_error(),
                "cannot get random bytes",
            )),
            _ => Ok(Self(words)),
        }
    }
}

/// Who has made a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sender {
    pub(super) id: PeerId,
    /// Its rank, if the two have met in a publish, which the target may not have left yet.
    pub(super) rank: Option<u32>,
}

/// Who has sent a notice or a datagram.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Peer(Sender),
    /// The rank of one that has since been removed or replaced.
    Former(u32),
}

/// What stays the same for as long as a team lives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    pub(super) id: PeerId,
    /// Of two with one name, the one that was born later has replaced the other.
    pub(super) name: Option<String>,
    /// In nanoseconds since 1970.
    pub(super) born: u64,
    pub(super) addresses: Vec<(Nic, Vec<u8>)>,
}

#[derive(Debug)]
pub(super) struct Peer {
    identity: Identity,
    rank: u32,
    own_rank_there: Option<u32>,
    /// Why it is no longer a peer.
    gone: OnceLock<Error>,
    /// The NICs in `failures`.
    down: AtomicU64,
    failures: Mutex<Vec<(Nic, Instant, Error)>>,
}

impl Peer {
    pub(super) fn new(identity: Identity, rank: u32, own_rank_there: Option<u32>) -> Self {
        Self {
            identity,
            rank,
            own_rank_there,
            gone: OnceLock::new(),
            down: AtomicU64::new(0),
            failures: Mutex::default(),
        }
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(super) fn id(&self) -> PeerId {
        self.identity.id
    }

    pub(super) fn rank(&self) -> u32 {
        self.rank
    }

    /// This process's rank in the peer's team, if the two are of one job.
    pub(super) fn own_rank_there(&self) -> Option<u32> {
        self.own_rank_there
    }

    pub(super) fn nics(&self) -> NicSet {
        NicSet::of(self.identity.addresses.iter().map(|&(nic, _)| nic))
    }

    pub(super) fn address(&self, nic: Nic) -> Option<&[u8]> {
        let found = self
            .identity
            .addresses
            .iter()
            .find(|&&(known, _)| known == nic);
        found.map(|(_, address)| &address[..])
    }

    pub(super) fn check_present(&self) -> Result<()> {
        self.gone.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn mark_gone(&self, why: Error) {
        let _ = self.gone.set(why);
    }

    pub(super) fn down(&self) -> NicSet {
        NicSet::from_bits_retain(self.down.load(Relaxed))
    }

    /// Those of this rank's NICs that it has too, and that have not failed to reach it.
    pub(super) fn working(&self, own: NicSet) -> NicSet {
        (own & self.nics()) - self.down()
    }

    /// When and why a NIC last failed to reach it, unless it has since.
    pub(super) fn failure(&self, nic: Nic) -> Option<(Instant, Error)> {
        let failures = lock(&self.failures);
        let found = failures.iter().find(|&&(failed, ..)| failed == nic);
        found.map(|(_, at, error)| (*at, error.clone()))
    }

    pub(super) fn mark_down(&self, nic: Nic, error: &Error) {
        let mut failures = lock(&self.failures);
        failures.retain(|&(failed, ..)| failed != nic);
        failures.push((nic, Instant::now(), error.clone()));
        self.down.fetch_or(NicSet::of([nic]).bits(), Relaxed);
    }

    pub(super) fn mark_up(&self, nics: NicSet) {
        if self.down().intersects(nics) {
            let mut failures = lock(&self.failures);
            failures.retain(|&(failed, ..)| !nics.has(failed));
            self.down.fetch_and(!nics.bits(), Relaxed);
        }
    }
}

//! The peers that a team knows, each by its rank, and their endpoints.
//!
//! The ranks of its job come first. A peer that is added gets the next number, which is never used again.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, RwLock};

use super::announcement::Announcement;
use super::errors::{destroyed, garbled, never_published, no_endpoint, peer_is_gone};
use super::nic_set::NicSet;
use super::peer::{Identity, Origin, Peer, PeerId};
use super::remote::RemoteSegment;
use super::segment::WeakSegment;
use super::status::{SegmentInfo, Status};
use crate::sys::sync::{read_lock, write_lock};
use crate::{Error, ErrorKind, Result};

/// By endpoint: this rank's own segments.
pub(super) type OwnSegments = BTreeMap<u32, Arc<WeakSegment>>;

/// A peer, and the rank that it has lost.
type Former = (PeerId, u32);

struct Entry {
    peer: Arc<Peer>,
    /// That of the announcement that it shows.
    version: u64,
    count: u32,
    /// In order of number, but for those whose segments have been destroyed.
    endpoints: Vec<(u32, Status<RemoteSegment>)>,
}

#[derive(Default)]
struct Table {
    entries: HashMap<u32, Entry>,
    /// Those that have sent something, and have not been added.
    callers: HashMap<u32, PeerId>,
    ranks: HashMap<PeerId, u32>,
    /// Of those that were added.
    names: HashMap<String, u32>,
    next_rank: u32,
    has_published: bool,
}

pub(super) struct Directory {
    team: u64,
    own_rank: u32,
    size: u32,
    table: RwLock<Table>,
}

impl Directory {
    pub(super) fn new(team: u64, own_rank: u32, size: u32) -> Self {
        let table = Table {
            next_rank: size,
            ..Table::default()
        };
        Self {
            team,
            own_rank,
            size,
            table: RwLock::new(table),
        }
    }

    /// Fails until the team has published, exported or added a peer.
    pub(super) fn check_started(&self) -> Result<()> {
        let is_started = !read_lock(&self.table).entries.is_empty();
        is_started.then_some(()).ok_or_else(never_published)
    }

    fn missing(&self, table: &Table, rank: u32) -> Error {
        if rank >= table.next_rank {
            return Error::invalid(format!("there is no rank {rank}"))
                .remedy(format!("the last is {}", table.next_rank - 1));
        }
        if table.callers.contains_key(&rank) {
            let cause = format!("rank {rank} has connected to this one, but has not been added");
            return Error::new(ErrorKind::InvalidInput, libc::ENXIO, cause)
                .remedy("add the bytes that it exports");
        }
        match rank < self.size && !table.has_published {
            true => never_published(),
            false => peer_is_gone(rank),
        }
    }

    fn with_entry<T>(&self, rank: u32, read: impl FnOnce(&Entry) -> Result<T>) -> Result<T> {
        let table = read_lock(&self.table);
        read(
            table
                .entries
                .get(&rank)
                .ok_or_else(|| self.missing(&table, rank))?,
        )
    }

    pub(super) fn peer(&self, rank: u32) -> Result<Arc<Peer>> {
        self.with_entry(rank, |entry| Ok(Arc::clone(&entry.peer)))
    }

    pub(super) fn look_up(&self, rank: u32, endpoint: u32) -> Result<RemoteSegment> {
        self.with_entry(rank, |entry| {
            match entry
                .endpoints
                .binary_search_by_key(&endpoint, |&(index, _)| index)
            {
                Ok(at) => entry.endpoints[at].1.published(rank, endpoint).cloned(),
                Err(_) if endpoint < entry.count => Err(destroyed(rank, endpoint)),
                Err(_) => Err(no_endpoint(rank, endpoint)),
            }
        })
    }

    /// Gives a sender that has no rank the next.
    pub(super) fn rank_of(&self, origin: Origin) -> u32 {
        let sender = match origin {
            Origin::Peer(sender) => sender,
            Origin::Former(rank) => return rank,
        };
        let of_job = sender.rank.filter(|&rank| rank < self.size);
        of_job
            .or_else(|| read_lock(&self.table).ranks.get(&sender.id).copied())
            .unwrap_or_else(|| {
                let mut table = write_lock(&self.table);
                let rank = table.rank_for(sender.id);
                if !table.entries.contains_key(&rank) {
                    table.callers.insert(rank, sender.id);
                }
                rank
            })
    }

    /// Adds or updates the peer that has exported this. Gives its rank, and the peer that it replaces.
    pub(super) fn add(&self, announced: Announcement) -> Result<(u32, Option<Former>)> {
        let (identity, _) = announced.identity.as_ref().ok_or_else(garbled)?;
        let (mut table, name) = (write_lock(&self.table), identity.name.clone());
        let namesake = name
            .as_ref()
            .and_then(|name| table.entries.get(table.names.get(name)?));
        let replaced = match namesake
            .map(|entry| &entry.peer)
            .filter(|peer| peer.id() != identity.id)
        {
            Some(peer) if peer.identity().born > identity.born => {
                let cause = format!(
                    "these bytes are of an earlier start of {:?}",
                    name.unwrap_or_default()
                );
                return Err(Error::new(ErrorKind::Stale, libc::ESTALE, cause)
                    .remedy(format!("use the later one, which is rank {}", peer.rank())));
            }
            replaced => replaced.map(|peer| peer.rank()),
        };
        let replaced = replaced.and_then(|rank| table.remove(rank));
        let rank = table.rank_for(identity.id);
        table.callers.remove(&rank);
        // This rank's own entry is never behind what it has exported.
        if rank != self.own_rank {
            table.names.extend(name.map(|name| (name, rank)));
            self.apply(&mut table, rank, announced, &OwnSegments::new());
        }
        Ok((rank, replaced))
    }

    /// Takes in this rank's own export.
    pub(super) fn update_own(&self, announced: Announcement, own: &OwnSegments) {
        self.apply(&mut write_lock(&self.table), self.own_rank, announced, own);
    }

    /// Takes in a publish: by rank, what has changed. Gives the peers that others have replaced.
    pub(super) fn update_job(
        &self,
        all: Vec<Option<Announcement>>,
        own: &OwnSegments,
    ) -> Vec<Former> {
        let (mut table, mut replaced) = (write_lock(&self.table), Vec::new());
        for (announced, rank) in all.into_iter().zip(0..) {
            let own = if rank == self.own_rank {
                own
            } else {
                &OwnSegments::new()
            };
            match announced {
                Some(announced) => replaced.extend(self.apply(&mut table, rank, announced, own)),
                None => table
                    .entries
                    .get(&rank)
                    .iter()
                    .for_each(|entry| entry.peer.mark_up(NicSet::all())),
            }
        }
        table.has_published = true;
        replaced
    }

    pub(super) fn remove(&self, rank: u32) -> Result<Former> {
        if rank == self.own_rank {
            return Err(Error::invalid(format!("rank {rank} is this process"))
                .remedy("close the team instead"));
        }
        let mut table = write_lock(&self.table);
        table.remove(rank).ok_or_else(|| self.missing(&table, rank))
    }

    /// Gives the peer that had this rank, if it was another.
    fn apply(
        &self,
        table: &mut Table,
        rank: u32,
        announced: Announcement,
        own: &OwnSegments,
    ) -> Option<Former> {
        let is_new = |(identity, _): &&(Identity, String)| {
            table
                .entries
                .get(&rank)
                .is_none_or(|entry| entry.peer.id() != identity.id)
        };
        let mut replaced = None;
        if let Some((identity, _)) = announced.identity.as_ref().filter(is_new) {
            replaced = table.remove(rank);
            table.ranks.insert(identity.id, rank);
            let peer = Arc::new(Peer::new(
                identity.clone(),
                rank,
                (rank < self.size).then_some(self.own_rank),
            ));
            table.entries.insert(
                rank,
                Entry {
                    peer,
                    version: 0,
                    count: 0,
                    endpoints: Vec::new(),
                },
            );
        }
        // A rank that was removed during the publish stays so.
        if let Some(entry) = table.entries.get_mut(&rank) {
            entry.peer.mark_up(NicSet::all());
            if announced.version > entry.version {
                entry.update(self.team, announced, own);
            }
        }
        replaced
    }
}

impl Table {
    fn rank_for(&mut self, id: PeerId) -> u32 {
        *self.ranks.entry(id).or_insert_with(|| {
            self.next_rank += 1;
            self.next_rank - 1
        })
    }

    fn remove(&mut self, rank: u32) -> Option<Former> {
        let id = match self.entries.remove(&rank) {
            Some(Entry { peer, .. }) => {
                peer.mark_gone(peer_is_gone(rank));
                let name = peer.identity().name.as_ref();
                if let Some(name) = name.filter(|&name| self.names.get(name) == Some(&rank)) {
                    self.names.remove(name);
                }
                peer.id()
            }
            None => self.callers.remove(&rank)?,
        };
        // One that was added and then joined the job has two ranks.
        if self.ranks.get(&id) == Some(&rank) {
            self.ranks.remove(&id);
        }
        Some((id, rank))
    }
}

impl Entry {
    fn update(&mut self, team: u64, announced: Announcement, own: &OwnSegments) {
        let (mut before, mut now) = (
            BTreeMap::from_iter(self.endpoints.drain(..)),
            BTreeMap::new(),
        );
        for (index, status) in announced.endpoints {
            let known = before.remove(&index);
            let new = |info: SegmentInfo| {
                RemoteSegment::new(team, &self.peer, index, info, own.get(&index).cloned())
            };
            now.insert(
                index,
                match (known, status) {
                    (Some(Status::Published(same)), Status::Published(info))
                        if *same.info() == info =>
                    {
                        Status::Published(same)
                    }
                    (known, status) => {
                        known.into_iter().for_each(mark_destroyed);
                        status.map(new)
                    }
                },
            );
        }
        match announced.identity {
            Some(_) => before.into_values().for_each(mark_destroyed),
            None => now.append(&mut before),
        }
        now.retain(|_, status| !matches!(status, Status::Destroyed));
        self.endpoints.reserve_exact(now.len());
        self.endpoints.extend(now);
        (self.version, self.count) = (announced.version, announced.count);
    }
}

fn mark_destroyed(status: Status<RemoteSegment>) {
    status.map(|segment| segment.mark_destroyed());
}

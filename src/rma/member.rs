//! What a team's handles, endpoints and transfers share. Each part has its own lock.

use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use super::announcement::Announcement;
use super::bindings::Bindings;
use super::directory::Directory;
use super::engine::Engine;
use super::errors::no_fabric;
use super::nic_set::NicSet;
use super::options::TeamOptions;
use super::peer::{Identity, PeerId};
use super::settings::Settings;
use super::transport::open_rails;
use super::turn::Turns;
use crate::nic::fabric::Provider;
use crate::{Domain, Error, ErrorKind, Result};

const LONGEST_NAME: usize = 1024;

/// What every rank of the job was last told by this one.
pub(super) struct LastPublish {
    /// The same on ranks that have heard the same.
    pub(super) history: u32,
    pub(super) told: Announcement,
}

/// This process as one rank of a team.
pub(super) struct Member {
    /// Tells the team from the others of this process.
    pub(super) team_id: u64,
    pub(super) rank: u32,
    pub(super) size: u32,
    /// It has no addresses.
    identity: Identity,
    pub(super) fabric: String,
    /// Those that it was made with, of which some may have failed since.
    pub(super) nics: NicSet,
    pub(super) settings: Settings,
    pub(super) engine: Engine,
    pub(super) bindings: Bindings,
    pub(super) directory: Directory,
    pub(super) last_publish: Mutex<Option<LastPublish>>,
    pub(super) publishing: Turns,
    pub(super) domain: Domain,
}

impl Member {
    pub(super) fn new(
        domain: &Domain,
        rank: u32,
        size: u32,
        options: &TeamOptions,
    ) -> Result<Self> {
        static TEAMS_MADE: AtomicU64 = AtomicU64::new(0);
        if options
            .name
            .as_ref()
            .is_some_and(|name| name.len() > LONGEST_NAME)
        {
            return Err(Error::invalid("the team's name is too long")
                .remedy(format!("use up to {LONGEST_NAME} bytes")));
        }
        let named = options
            .fabric
            .as_deref()
            .filter(|name| !name.trim().is_empty());
        let provider = named.map_or_else(|| domain.provider(), Provider::named);
        let rails = open_rails(domain, provider.as_ref(), options)?;
        if rails.is_empty() && size > 1 {
            return Err(no_fabric());
        }
        let identity = Identity {
            id: PeerId::random()?,
            name: options.name.clone(),
            born: SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_nanos() as u64,
            addresses: Vec::new(),
        };
        let engine = Engine::new(domain, identity.id, rails, options)?;
        let team_id = TEAMS_MADE.fetch_add(1, Relaxed);
        Ok(Self {
            team_id,
            rank,
            size,
            identity,
            fabric: provider.map_or("verbs".into(), |provider| provider.to_string()),
            nics: engine.nics(),
            settings: Settings::resolve(domain.config()),
            engine,
            bindings: Bindings::new(rank),
            directory: Directory::new(team_id, rank, size),
            last_publish: Mutex::default(),
            publishing: Turns::default(),
            domain: domain.clone(),
        })
    }

    /// Starts to take calls, unless it does already, and says where.
    pub(super) fn listen(&self) -> Result<Identity> {
        let rails = self
            .engine
            .read(|engine| engine.check_open().map(|()| engine.rails()))??;
        let (mut identity, mut lost) = (self.identity.clone(), None);
        for (nic, rail) in rails {
            match rail.listen() {
                Ok(address) => identity.addresses.push((nic, address)),
                // Its interface has been removed.
                Err(error) if error.errno() == libc::EADDRNOTAVAIL => lost = Some(error),
                Err(error) => return Err(error),
            }
        }
        lost.filter(|_| identity.addresses.is_empty())
            .map_or(Ok(identity), Err)
    }

    pub(super) fn check_fabric(&self, announced: &Announcement) -> Result<()> {
        match &announced.identity {
            Some((_, fabric)) if *fabric != self.fabric => {
                let cause = format!(
                    "a peer runs on the fabric {fabric:?}, and this team on {:?}",
                    self.fabric
                );
                Err(Error::new(ErrorKind::Unavailable, libc::ENETUNREACH, cause)
                    .remedy("give both the same PINFOLD_FABRIC"))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (out.debug_struct("Team").field("rank", &self.rank))
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}

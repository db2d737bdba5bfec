//! The fabric under test, and a team on it that belongs to no job.
//!
//! It is `tcp`, with two NICs on loopback, unless `RMA_FABRIC` names another.

use std::env;

use pinfold::rma::{Endpoint, MemoryKind, RemoteSegment, Segment, Team, TeamOptions};
use pinfold::space::Space;
use pinfold::{Domain, NicOptions};

pub fn name() -> String {
    env::var("RMA_FABRIC").unwrap_or("tcp".into())
}

/// A domain with the fabric's NICs.
pub fn open(settings: &str, options: &NicOptions) -> Domain {
    let fabric = name();
    let domain = crate::support::open(&format!(
        "fabric={fabric} listen=127.0.0.1,127.0.0.2 {settings}"
    ));
    match fabric.starts_with("verbs") {
        true => domain.add_devices(&["rxe0", "rxe1"], options),
        false => domain.add_all_devices(options),
    }
    .unwrap();
    domain
}

pub struct Node {
    pub endpoint: Endpoint,
    pub team: Team,
    pub kind: MemoryKind,
    pub domain: Domain,
}

impl Node {
    pub fn new(settings: &str) -> Self {
        Self::on(open(settings, &NicOptions::default()), None)
    }

    pub fn on(domain: Domain, name: Option<&str>) -> Self {
        let mut options = TeamOptions::default();
        options.name = name.map(String::from);
        let team = Team::new(&domain, 0, 1, &options).unwrap();
        Self::of(domain, team)
    }

    pub fn of(domain: Domain, team: Team) -> Self {
        Self {
            endpoint: team.endpoint(&[]).unwrap(),
            team,
            kind: MemoryKind::new(&domain, Space::Host).unwrap(),
            domain,
        }
    }

    /// A segment of zeros on the first endpoint, and the team's bytes.
    pub fn offer(&self, len: usize) -> (Segment, Vec<u8>) {
        let segment = self.kind.allocate(len).unwrap();
        let bytes = self.team.export(&[self.endpoint.bind(&segment).unwrap()]);
        (segment, bytes.unwrap())
    }

    /// Adds a peer, and gives the segment of its first endpoint.
    pub fn meet(&self, bytes: &[u8]) -> RemoteSegment {
        self.team
            .remote(self.team.add_peer(bytes).unwrap(), 0)
            .unwrap()
    }
}

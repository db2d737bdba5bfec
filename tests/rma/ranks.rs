//! Running a test as several processes, and the bytes that they move.

use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::{env, thread};

use pinfold::rma::{Endpoint, MemoryKind, RemoteSegment, Segment, TcpGather, Team, TeamOptions};
use pinfold::space::{Slot, Space};
use pinfold::{Domain, Nic, NicOptions};

use crate::gather::{PATIENCE, listen};

pub const NICS: [Nic; 2] = [Nic::new(0), Nic::new(1)];

pub struct Rank {
    pub rank: u32,
    pub domain: Domain,
    pub team: Team,
    pub endpoint: Endpoint,
    pub gather: TcpGather,
    /// On rank 0, the other ranks.
    pub children: Vec<Child>,
}

impl Rank {
    /// The calling test is rank 0, and runs itself again for each other rank.
    pub fn join(size: u32, settings: &str) -> Self {
        Self::join_with(size, settings, &NicOptions::default())
    }

    pub fn join_with(size: u32, settings: &str, options: &NicOptions) -> Self {
        let (rank, gather, children) = match env::var("RMA_RANK") {
            Ok(place) => {
                let (rank, root) = place.split_once('@').unwrap();
                let rank = rank.parse().unwrap();
                (
                    rank,
                    TcpGather::join(root, rank, size, PATIENCE),
                    Vec::new(),
                )
            }
            Err(_) => {
                let (listener, root) = listen();
                let spawn = |rank| {
                    let mut command = Command::new(env::current_exe().unwrap());
                    command.args([
                        thread::current().name().unwrap(),
                        "--exact",
                        "--include-ignored",
                        "--nocapture",
                    ]);
                    command
                        .env("RMA_RANK", format!("{rank}@{root}"))
                        .stdout(Stdio::null())
                        .spawn()
                        .unwrap()
                };
                let children = (1..size).map(spawn).collect();
                (0, TcpGather::host(listener, size, PATIENCE), children)
            }
        };
        let domain = crate::fabric::open(settings, options);
        if let Ok(expected) = env::var("EXPECTED_WATCH") {
            assert!(settings.contains("watch") || domain.watch().to_string() == expected);
        }
        let team = Team::new(&domain, rank, size, &TeamOptions::default()).unwrap();
        let (endpoint, gather) = (team.endpoint(&[]).unwrap(), gather.unwrap());
        Self {
            rank,
            domain,
            team,
            endpoint,
            gather,
            children,
        }
    }

    pub fn attach(&mut self, space: Space, len: usize) -> Segment {
        let kind = MemoryKind::new(&self.domain, space).unwrap();
        self.endpoint.attach(&kind, len, &mut self.gather).unwrap()
    }

    pub fn previous(&self) -> u32 {
        (self.rank + self.team.size() - 1) % self.team.size()
    }

    /// The next rank's segment.
    pub fn next(&self) -> RemoteSegment {
        self.team
            .remote((self.rank + 1) % self.team.size(), 0)
            .unwrap()
    }

    /// It makes no call on the team.
    pub fn barrier(&mut self) {
        self.gather.barrier().unwrap();
    }

    pub fn leave(mut self) {
        self.barrier();
        for child in &mut self.children {
            assert!(child.wait().unwrap().success());
        }
        drop((self.endpoint, self.team));
        self.domain.close().unwrap();
    }
}

/// Random bytes that depend on `seed`. They repeat at a prime, since making them is slow.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 100_003;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; PERIOD];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise.repeat(2)
    });
    let (period, mut bytes) = (
        &NOISE[seed * 101 % PERIOD..][..PERIOD],
        Vec::with_capacity(len),
    );
    while bytes.len() < len {
        bytes.extend_from_slice(&period[..PERIOD.min(len - bytes.len())]);
    }
    bytes
}

#[track_caller]
pub fn assert_holds(slot: &Slot, offset: usize, expected: &[u8]) {
    let mut seen = vec![0; expected.len().min(1 << 18)];
    for (at, part) in (offset..).step_by(1 << 18).zip(expected.chunks(1 << 18)) {
        slot.read(at, &mut seen[..part.len()]).unwrap();
        assert!(
            seen[..part.len()] == *part,
            "wrong bytes from offset {at}, of {}",
            expected.len()
        );
    }
}

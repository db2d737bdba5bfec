//! Questions about segments, put and get, between two ranks in this process.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use pinfold::rma::{Endpoint, MemoryKind, RemoteSegment, Segment, Team, TeamOptions};
use pinfold::space::Space;
use pinfold::{Domain, NicOptions, Result};

use super::super::watches;
use super::answer::{fault, require};
use super::pages::{LEN, Pages, new_bytes};

type Question = (&'static str, fn(&Pair) -> Result<String>);

pub(super) const QUESTIONS: [Question; 4] = [
    ("do put and get reach a segment?", |pair| {
        put_and_get(pair, Space::Host)
    }),
    ("does a datagram arrive?", datagram),
    (
        "does a sleeping target take a notice and an atomic?",
        notice_and_atomic,
    ),
    (
        "does a put to a destroyed segment stay out of its successor?",
        destroyed_segment,
    ),
];

struct Rank {
    endpoint: Endpoint,
    team: Team,
    domain: Domain,
}

impl Rank {
    fn new(nic: &str, rank: u32) -> Result<Self> {
        let (domain, mut options) = (watches::open(None)?, TeamOptions::default());
        domain.add_device(nic, &NicOptions::default())?;
        options.bounce_bytes = 256 << 10;
        let team = Team::new(&domain, rank, 2, &options)?;
        Ok(Self {
            endpoint: team.endpoint(&[])?,
            team,
            domain,
        })
    }

    fn publish(
        &self,
        segment: Option<&Segment>,
        to: Sender<Vec<u8>>,
        from: Receiver<Vec<u8>>,
    ) -> Result<()> {
        let mut gather = |own: &[u8], all: &mut [u8]| {
            let other = to.send(own.to_vec()).ok().and_then(|()| from.recv().ok());
            let other = other.ok_or_else(|| fault("the other rank has failed"))?;
            let mut parts = [own, &other];
            parts.rotate_left(self.team.rank() as usize);
            all.copy_from_slice(&parts.concat());
            Ok(())
        };
        let binding = segment
            .map(|segment| self.endpoint.bind(segment))
            .transpose()?;
        self.team.publish(binding.as_slice(), &mut gather)
    }
}

pub(super) struct Pair {
    near: Rank,
    far: Rank,
}

impl Pair {
    pub fn new(nic: &str) -> Result<Self> {
        Ok(Self {
            near: Rank::new(nic, 0)?,
            far: Rank::new(nic, 1)?,
        })
    }

    /// Publishes any segment of the far rank's.
    fn publish(&self, segment: Option<&Segment>) -> Result<()> {
        let ((to_far, from_near), (to_near, from_far)) = (mpsc::channel(), mpsc::channel());
        std::thread::scope(|scope| {
            let near = scope.spawn(|| self.near.publish(None, to_far, from_far));
            let far = self.far.publish(segment, to_near, from_near);
            far.and(
                near.join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            )
        })
    }

    fn expose(&self, segment: &Segment) -> Result<RemoteSegment> {
        self.publish(Some(segment))?;
        self.near.team.remote(1, 0)
    }
}

pub(super) fn put_and_get(pair: &Pair, space: Space) -> Result<String> {
    let allocate = |rank: &Rank| MemoryKind::new(&rank.domain, space)?.allocate(LEN);
    let (near, far) = (allocate(&pair.near)?, allocate(&pair.far)?);
    let (remote, endpoint) = (pair.expose(&far)?, &pair.near.endpoint);
    let ([sent, fetched], mut seen) = ([LEN; 2].map(new_bytes), vec![0; LEN]);
    near.write(0, &sent)?;
    endpoint.put(&remote, 0, &near)?;
    far.read(0, &mut seen)?;
    require(seen == sent, "a put's bytes did not arrive")?;
    far.write(0, &fetched)?;
    endpoint.get(&remote, 0, &near)?;
    near.read(0, &mut seen)?;
    require(seen == fetched, "a get's bytes did not arrive")?;
    Ok(match far.is_registered() {
        true => "yes, directly".into(),
        false => "yes, but through bounce buffers".into(),
    })
}

fn datagram(pair: &Pair) -> Result<String> {
    let (sent, mut room) = (new_bytes(8), [0; 8]);
    pair.publish(None)?;
    pair.near.team.send(1, &sent)?;
    let received = pair.far.team.receive(&mut room, Duration::from_secs(5))?;
    require(received == Some((0, 8)) && sent == room, "it was lost")?;
    Ok("yes".into())
}

fn notice_and_atomic(pair: &Pair) -> Result<String> {
    let segment = MemoryKind::new(&pair.far.domain, Space::Host)?.allocate(8)?;
    let (remote, endpoint) = (pair.expose(&segment)?, &pair.near.endpoint);
    endpoint.put_and_notify(&remote, 0, &40u64.to_ne_bytes(), b"done")?;
    let olds = [
        endpoint.fetch_add(&remote, 0, 2)?,
        endpoint.fetch_add(&remote, 0, 0)?,
    ];
    require(olds == [40, 42], "an atomic gave a wrong value")?;
    let notice = pair.far.team.receive_notice(Duration::ZERO)?;
    require(
        notice.is_some_and(|notice| notice.bytes == b"done"),
        "the notice was lost",
    )?;
    Ok("yes".into())
}

fn destroyed_segment(pair: &Pair) -> Result<String> {
    let (pages, kind) = (
        Pages::new()?,
        MemoryKind::new(&pair.far.domain, Space::Host)?,
    );
    // SAFETY: no reference points into the pages, and they outlive both segments.
    let segment = || unsafe { kind.at(pages.start(), LEN) };
    let old = segment()?;
    let (remote, in_time) = (pair.expose(&old)?, new_bytes(8));
    pair.near.endpoint.put(&remote, 0, &in_time)?;
    require(
        pages.bytes().starts_with(&in_time),
        "a put in time did not arrive",
    )?;
    drop(old);
    let (_successor, before) = (segment()?, pages.bytes());
    let refusal = pair.near.endpoint.put(&remote, 0, &new_bytes(8)).err();
    require(pages.bytes() == before, "it landed there")?;
    match refusal {
        Some(error) if error.errno() == libc::ESTALE => Ok("yes".into()),
        // Linux 5.10's Soft-RoCE drops such a write, and does not say so.
        Some(error) if error.errno() == libc::ETIMEDOUT => {
            Ok("yes, but the NIC sends no refusal, so the put times out".into())
        }
        other => Err(other.unwrap_or_else(|| fault("it was not refused"))),
    }
}

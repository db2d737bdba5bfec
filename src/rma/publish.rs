//! Publishing: telling every rank of the segments, and making the connections that are missing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::gather::Exchange;
use super::queue::Address;
use super::remote::{Offer, Stage, Target};
use super::segment::Gate;
use super::wire::{Reader, Writer, garbled};
use super::{AllGather, Binding, NicSet, RemoteSegment, Team};
use crate::space::Slot;
use crate::sys::sync::{lock, write_lock};
use crate::{Error, Result};

/// What each rank says first.
struct Announcement {
    nics: NicSet,
    mtu: u64,
    /// By rank: whether it has no working connection to that one.
    lacks: Vec<u8>,
    /// For each of its NICs.
    datagrams: Vec<Address>,
    endpoints: Vec<Stage<Offer>>,
}

impl Announcement {
    fn read(bytes: &[u8], size: u32) -> Result<Self> {
        let mut from = Reader(bytes);
        let ([nics, mtu, endpoints], lacks) = (from.words()?, from.bytes()?.to_vec());
        let (nics, datagrams) = (NicSet::from_bits_retain(nics), addresses(from.bytes()?)?);
        if lacks.len() != size as usize || datagrams.len() != nics.len() {
            return Err(garbled());
        }
        let endpoints = (0..endpoints)
            .map(|_| Stage::read(&mut from))
            .collect::<Result<_>>()?;
        Ok(Self {
            nics,
            mtu,
            lacks,
            datagrams,
            endpoints,
        })
    }
}

fn addresses(bytes: &[u8]) -> Result<Vec<Address>> {
    bytes
        .chunks(Address::LEN)
        .map(Address::from_bytes)
        .collect()
}

fn flattened(addresses: Vec<Address>) -> Vec<u8> {
    addresses.into_iter().flat_map(Address::to_bytes).collect()
}

impl Team {
    /// Makes bound segments known to every rank. It is collective: each rank calls it, with any
    /// number of its own, none included. If it fails on one rank, it fails on all.
    ///
    /// What was published before stays so. Peers learn which of those have been destroyed, and
    /// connections that have failed are made anew.
    pub fn publish(&self, bindings: &[Binding<'_>], gather: &mut impl AllGather) -> Result<()> {
        let endpoint = |binding: &Binding<'_>| match binding.team == self.0.id {
            true => Ok(binding.endpoint),
            false => Err(Error::invalid("a segment is bound in another team")
                .remedy("bind it to an endpoint of this one")),
        };
        self.publish_endpoints(bindings.iter().map(endpoint).collect(), gather)
    }

    /// A rank that has already failed still takes part, so that the others do not wait for it.
    pub(crate) fn publish_endpoints(
        &self,
        endpoints: Result<Vec<u32>>,
        gather: &mut dyn AllGather,
    ) -> Result<()> {
        self.0.domain.check_usable()?;
        let _turn = lock(&self.0.publishing);
        let mut exchange = Exchange {
            gather,
            rank: self.rank(),
            size: self.size(),
        };
        let mut gates = Vec::new();
        let mine = endpoints.and_then(|endpoints| self.announce(&endpoints, &mut gates));
        let published = exchange.run(mine).and_then(|all| {
            let all = all
                .iter()
                .map(|bytes| Announcement::read(bytes, self.size()));
            let all = all.collect::<Result<Vec<_>>>()?;
            self.connect(&all, &mut exchange)?;
            self.record(all, &gates);
            Ok(())
        });
        published.map_err(|error| error.context("cannot publish"))
    }

    /// `gates` gets the segment that each endpoint offers.
    fn announce(&self, named: &[u32], gates: &mut Vec<Option<Arc<Gate>>>) -> Result<Vec<u8>> {
        named
            .iter()
            .try_for_each(|&index| self.endpoint_at(index).map(drop))?;
        let (berths, mut stages) = (lock(&self.0.berths), Writer::default());
        for (berth, index) in berths.iter().zip(0..) {
            let mut stage = berth.stage();
            if named.contains(&index) {
                if let (Stage::Unpublished, Some(gate)) = (&stage, &berth.segment) {
                    stage = Stage::Published(gate);
                }
                stage.published(self.rank(), index)?;
            }
            gates.push(
                berth
                    .segment
                    .clone()
                    .filter(|_| matches!(stage, Stage::Published(_))),
            );
            match stage.map(|gate| gate.enter(|slot| self.offer(gate.id, slot, berth.nics))) {
                Stage::Published(Some(offer)) => Stage::Published(offer?),
                Stage::Published(None) | Stage::Destroyed => Stage::Destroyed,
                Stage::Unbound => Stage::Unbound,
                Stage::Unpublished => Stage::Unpublished,
            }
            .write(&mut stages);
        }
        drop(berths);
        let (mut engine, mut out) = (self.engine()?, Writer::default());
        // Connections that broke unseen must be asked for now.
        engine.progress();
        // A peer may leave the last all-gather, and send a request, before this rank does.
        engine.expose(gates.iter().flatten());
        let lacks = (0..self.size())
            .map(|rank| u8::from(rank != self.rank() && !engine.is_connected(rank)));
        (out.words([self.0.nics.bits(), engine.mtu() as u64, gates.len() as u64]))
            .bytes(&lacks.collect::<Vec<_>>())
            .bytes(&flattened(engine.datagram_addresses()));
        Ok([out.0, stages.0].concat())
    }

    fn offer(&self, id: u64, slot: &Slot, mut nics: NicSet) -> Result<Offer> {
        let region = slot.arena().region.as_ref();
        if let Some(region) = region {
            nics &= NicSet::of(region.nics().iter().copied());
        }
        let is_relaxed = |nic| {
            self.0
                .domain
                .verbs(nic)
                .is_ok_and(|pd| pd.relaxed_ordering())
        };
        Ok(Offer {
            id,
            addr: slot.addr() as u64,
            len: slot.len() as u64,
            nics,
            needs_read_back: slot.space().device().is_some() || nics.nics().any(is_relaxed),
            keys: region.map(|region| region.descriptor()).transpose()?,
        })
    }

    fn connect(&self, all: &[Announcement], exchange: &mut Exchange<'_>) -> Result<()> {
        if !all.iter().any(|other| other.lacks.contains(&1)) {
            // Only a team of one is connected from the start.
            return self.route_datagrams(all);
        }
        let own = self.rank() as usize;
        let is_renewed = |&rank: &usize| all[own].lacks[rank] == 1 || all[rank].lacks[own] == 1;
        let renewed: Vec<_> = (0..all.len()).filter(is_renewed).collect();
        let offer_ends = || {
            let (mut engine, mut out) = (self.engine()?, Writer::default());
            for &rank in &renewed {
                let ends = engine.open_links(rank as u32, self.0.nics & all[rank].nics)?;
                out.words([rank as u64]).bytes(&flattened(ends));
            }
            Ok(out.0)
        };
        let join_ends = |offers: Vec<Vec<u8>>| {
            for &rank in &renewed {
                let mut from = Reader(&offers[rank]);
                let ends = loop {
                    let ([meant_for], ends) = (from.words()?, from.bytes()?);
                    if meant_for == own as u64 {
                        break addresses(ends)?;
                    }
                };
                self.engine()?.connect_links(rank as u32, &ends)?;
            }
            self.route_datagrams(all).map(|()| Vec::new())
        };
        let joined = exchange
            .run(offer_ends())
            .and_then(|offers| exchange.run(join_ends(offers)));
        if let Err(error) = &joined {
            let mut engine = self.engine()?;
            renewed
                .iter()
                .for_each(|&rank| engine.fail(rank as u32, error.clone()));
        }
        joined.map(drop)
    }

    fn route_datagrams(&self, all: &[Announcement]) -> Result<()> {
        let mut engine = self.engine()?;
        for (other, rank) in all.iter().zip(0..) {
            let mut theirs = other.nics.nics().zip(&other.datagrams);
            engine.route_datagrams(rank, theirs.find(|&(nic, _)| self.0.nics.has(nic)))?;
        }
        let mtus = all
            .iter()
            .map(|other| other.mtu as usize)
            .filter(|&mtu| mtu > 0);
        engine.set_max_datagram(mtus.min().unwrap_or(0));
        Ok(())
    }

    fn record(&self, all: Vec<Announcement>, gates: &[Option<Arc<Gate>>]) {
        let mut directory = write_lock(&self.0.directory);
        directory.resize(all.len(), Vec::new());
        for ((known, announced), rank) in directory.iter_mut().zip(all).zip(0..) {
            let mut before = std::mem::take(known);
            for (stage, endpoint) in announced.endpoints.into_iter().zip(0..) {
                let at = endpoint as usize;
                known.push(stage.map(|offer| {
                    match before.get(at) {
                        Some(Stage::Published(same)) if same.0.offer == offer => {
                            let same = same.clone();
                            before[at] = Stage::Unbound;
                            same
                        }
                        _ => RemoteSegment(Arc::new(Target {
                            team: self.0.id,
                            rank,
                            endpoint,
                            offer,
                            own: gates
                                .get(at)
                                .filter(|_| rank == self.rank())
                                .cloned()
                                .flatten(),
                            is_gone: false.into(),
                        })),
                    }
                }));
            }
            for stage in before {
                stage.map(|gone| gone.0.is_gone.store(true, Relaxed));
            }
        }
        drop(directory);
        for (berth, gate) in lock(&self.0.berths).iter_mut().zip(gates) {
            let pair = berth.segment.as_ref().zip(gate.as_ref());
            berth.is_published = pair.is_some_and(|(bound, offered)| Arc::ptr_eq(bound, offered));
        }
    }
}

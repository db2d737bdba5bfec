//! The run itself, which the two ends go through in step.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use pinfold::{Domain, Error, Nic, Result, Watch};

use super::buffer::Buffer;
use super::channel::{Channel, Message, unexpected};
use super::end::End;
use super::exchange::Exchange;
use super::keys::KeySource;
use super::link::Link;
use super::options::{Options, Verb, Workload};
use super::report::{EndReport, Measure, Row};
use crate::kit::verbs::queue::Remote;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Client,
    Server,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Column {
    Cached,
    Uncached,
}

pub(super) struct Session<'a> {
    /// One for each NIC in use.
    links: Vec<Link>,
    end: End,
    role: Role,
    channel: &'a mut Channel,
    options: &'a Options,
    workload: &'a Workload,
    rounds_done: u64,
}

impl<'a> Session<'a> {
    pub(super) fn connect(
        end: End,
        role: Role,
        channel: &'a mut Channel,
        options: &'a Options,
        workload: &'a Workload,
    ) -> Result<Self> {
        if end.used.len() != workload.nics {
            let cause = format!(
                "the client uses {} NICs and the server {}",
                workload.nics,
                end.used.len()
            );
            return Err(Error::invalid(cause).remedy("give both ends as many with --nics"));
        }
        let links: Vec<_> = end
            .used
            .iter()
            .map(|(_, port)| Link::new(port, channel))
            .collect::<Result<_>>()?;
        channel.send(&Message::Addresses(
            links.iter().map(Link::address).collect(),
        ))?;
        match channel.receive()? {
            Message::Addresses(peers) if peers.len() == links.len() => {
                links
                    .iter()
                    .zip(&peers)
                    .try_for_each(|(link, peer)| link.connect(peer))?;
            }
            _ => return Err(unexpected()),
        }
        channel.send(&Message::Connected)?;
        match channel.receive()? {
            Message::Connected => Ok(Self {
                links,
                end,
                role,
                channel,
                options,
                workload,
                rounds_done: 0,
            }),
            _ => Err(unexpected()),
        }
    }

    /// The timings mean something only at the client.
    pub(super) fn run(&mut self) -> Result<(Vec<Row>, EndReport)> {
        let show_progress = self.role == Role::Client && std::io::stderr().is_terminal();
        let progress = |text: String| show_progress.then(|| eprint!("{text:32}\r"));
        let mut rows = Vec::new();
        for &operation in &self.workload.operations {
            for &size in &self.workload.sizes {
                progress(format!("{operation}, {size} bytes"));
                let cached = self.measure(operation, size, Column::Cached)?;
                let uncached = self.measure(operation, size, Column::Uncached)?;
                rows.push(Row {
                    operation,
                    size,
                    cached,
                    uncached,
                });
            }
        }
        progress(String::new());
        self.one_region()?;

        let (stats, mut report) = (
            self.end.cached.stats(),
            std::mem::take(&mut self.end.report),
        );
        (report.registrations, report.kernel_registrations) =
            (stats.registrations, stats.kernel_registrations);
        Ok((rows, report))
    }

    /// The connections stay up while the ends swap their reports, so that no request is cut off.
    pub(super) fn channel(&mut self) -> &mut Channel {
        self.channel
    }

    /// One round trip on one link. Filling and comparing are outside its time.
    fn round(
        &mut self,
        link: usize,
        verb: Verb,
        keys: &KeySource,
        buffer: &mut Buffer,
    ) -> Result<Duration> {
        let (ping, pong) = (2 * self.rounds_done, 2 * self.rounds_done + 1);
        let (outgoing, incoming) = if self.role == Role::Client {
            (ping, pong)
        } else {
            (pong, ping)
        };
        self.rounds_done += 1;
        buffer.fill(outgoing)?;

        let (nic, link, channel) = (
            self.end.used[link].0,
            &mut self.links[link],
            &mut *self.channel,
        );
        match self.role {
            Role::Client => drop(link.receive_note(channel)?),
            Role::Server => link.send_note(Remote::default(), channel)?,
        }
        let mut exchange = Exchange {
            link,
            channel,
            nic,
            verb,
            keys,
            buffer,
        };
        let start = Instant::now();
        match self.role {
            Role::Client => exchange.send().and_then(|()| exchange.receive()),
            Role::Server => exchange.receive().and_then(|()| exchange.send()),
        }?;
        let elapsed = start.elapsed();

        buffer.verify(incoming)?;
        self.end.report.verified_messages += 1;
        self.end.report.verified_bytes += buffer.size as u64;
        Ok(elapsed)
    }

    fn measure(&mut self, verb: Verb, size: usize, column: Column) -> Result<Measure> {
        let Workload {
            rounds,
            remap_every,
            ..
        } = *self.workload;
        let mut buffer = Buffer::new(self.end.placement, size)?;
        let mut keys = self.keys(verb, &buffer, column)?;
        let (before, mut times) = (keys.domain.stats(), Vec::new());
        for round in 0..rounds {
            if round > 0 && round.is_multiple_of(remap_every) {
                let old = buffer.whole();
                report_unmap(&keys.domain, &buffer)?;
                buffer = buffer.replace()?;
                self.end.report.remaps += 1;
                match buffer.whole() == old {
                    true => self.end.report.remaps_at_same_address += 1,
                    false => keys = self.keys(verb, &buffer, column)?,
                }
            }
            times.push(self.round(round as usize % self.links.len(), verb, &keys, &mut buffer)?);
            // Device memory is cached even under `none`, and this column must register every time.
            if column == Column::Uncached && keys.domain.stats().regions > 0 {
                keys.domain.flush()?;
            }
        }
        let after = keys.domain.stats();
        // The next column gets all of `ulimit -l`, and starts cold.
        keys.domain.flush()?;

        times.sort_unstable();
        let total: Duration = times.iter().sum();
        Ok(Measure {
            latency_us: times[times.len() / 2].as_secs_f64() * 1e6 / 2.0,
            megabytes_per_second: 2.0 * size as f64 * f64::from(rounds) / total.as_secs_f64() / 1e6,
            hits: after.hits - before.hits,
            misses: after.misses - before.misses,
        })
    }

    fn keys(&mut self, verb: Verb, buffer: &Buffer, column: Column) -> Result<KeySource> {
        if column == Column::Uncached {
            return Ok(KeySource::leases(&self.end.uncached));
        }
        let nics: Vec<Nic> = self.end.used.iter().map(|&(nic, _)| nic).collect();
        let mut keys = KeySource::leases(&self.end.cached);
        for note in keys.page_on_demand(self.options, &nics, verb, buffer)? {
            self.end.note(note);
        }
        let on_host = self.end.placement.staged
            || self.end.placement.device.kind == pinfold::hmem::Kind::System;
        for nic in nics {
            let path = &mut self.end.report.nics[nic.index() as usize].path;
            if keys.is_on_demand(nic) {
                *path = Some("on-demand".into());
            } else if path.is_none() {
                let in_kernel = on_host && keys.domain.registers_in_kernel(nic)?;
                *path = Some(if in_kernel { "module" } else { "ibv_reg_mr" }.into());
            }
        }
        Ok(keys)
    }

    /// Runs every operation over every NIC in use from one lease, and counts what each NIC paid.
    fn one_region(&mut self) -> Result<()> {
        let domain = self.end.cached.clone();
        let counts = || {
            domain
                .nics()
                .map(|nic| domain.registrations(nic))
                .collect::<Result<Vec<_>>>()
        };
        let before = counts()?;
        let size = self.workload.sizes.iter().copied().max().unwrap_or(1);
        let mut buffer = Buffer::new(self.end.placement, size)?;
        let keys = KeySource::one_lease(&domain, self.end.used[0].0, &buffer)?;
        for link in 0..self.links.len() {
            for &verb in &self.workload.operations {
                self.round(link, verb, &keys, &mut buffer)?;
                self.end.report.nics[self.end.used[link].0.index() as usize].region_messages += 2;
            }
        }
        for ((nic, after), before) in self.end.report.nics.iter_mut().zip(counts()?).zip(before) {
            nic.region_registrations = after - before;
        }
        Ok(())
    }
}

/// Only `manual` is told of an unmap: the run tests that the other watches see it.
fn report_unmap(domain: &Domain, buffer: &Buffer) -> Result<()> {
    let (addr, len) = buffer.whole();
    match domain.watch() {
        Watch::Manual => domain.invalidate(addr, len),
        _ => Ok(()),
    }
}

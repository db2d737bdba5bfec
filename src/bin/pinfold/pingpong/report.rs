//! What a run found, as JSON and as tables. Half of its text comes from the peer, so is escaped.

use std::fmt::{self, Display, Formatter};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::options::Verb;
use crate::output::{escaped, exact_size};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Report {
    /// Whether the timings are an emulator's.
    pub emulated: bool,
    pub rounds: u32,
    pub remap_every: u32,
    /// As the client saw them.
    pub rows: Vec<Row>,
    pub client: EndReport,
    pub server: EndReport,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Row {
    pub operation: Verb,
    pub size: usize,
    pub cached: Measure,
    pub uncached: Measure,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Measure {
    /// Half of the median round trip.
    pub latency_us: f64,
    /// Over all rounds, those that missed included.
    pub megabytes_per_second: f64,
    pub hits: u64,
    pub misses: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct EndReport {
    pub watch: String,
    pub memory: String,
    /// Whether device memory went through a host buffer.
    pub staged: bool,
    pub nics: Vec<NicReport>,
    pub verified_messages: u64,
    pub verified_bytes: u64,
    pub remaps: u64,
    pub remaps_at_same_address: u64,
    /// Registrations of the cached column, and of the step on one region.
    pub registrations: u64,
    pub kernel_registrations: u64,
    /// Where this end did other than what was asked, and why.
    pub notes: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct NicReport {
    pub name: String,
    pub used: bool,
    /// Who made its registrations for the cached column: `module`, `ibv_reg_mr` or `on-demand`.
    pub path: Option<String>,
    /// Messages through one lease on one region, and what that cost this NIC.
    pub region_messages: u64,
    pub region_registrations: u64,
}

impl Display for Verb {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        out.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Display for Measure {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            latency_us,
            megabytes_per_second: rate,
            hits,
            misses,
        } = self;
        let digits = if *rate < 10.0 { 3 } else { 1 };
        write!(
            out,
            "{latency_us:>10.1} {rate:>8.digits$} {hits:>6} {misses:>6}"
        )
    }
}

impl EndReport {
    fn pages_on_demand(&self) -> bool {
        self.nics
            .iter()
            .any(|nic| nic.path.as_deref() == Some("on-demand"))
    }

    fn summary(&self) -> String {
        let used = self.nics.iter().filter(|nic| nic.used);
        let used: Vec<_> = used
            .map(|nic| format!("{} ({})", nic.name, nic.path.as_deref().unwrap_or("idle")))
            .collect();
        let staged = if self.staged {
            ", staged through the host"
        } else {
            ""
        };
        escaped(&format!(
            "{} memory{staged}; watch {}; keys on {}",
            self.memory,
            self.watch,
            used.join(", ")
        ))
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let ends = [("client", &self.client), ("server", &self.server)];
        for (name, end) in ends {
            writeln!(out, "{name}: {}", end.summary())?;
            end.notes
                .iter()
                .try_for_each(|note| writeln!(out, "        {}", escaped(note)))?;
        }
        if self.emulated {
            writeln!(
                out,
                "The timings are emulated: they say nothing of real hardware."
            )?;
        }

        let title = if self.client.pages_on_demand() {
            " on demand "
        } else {
            " cached "
        };
        let columns = "latency us     MB/s   hits misses";
        writeln!(
            out,
            "\n{:15}  {title:-^33}  {:-^33}",
            "", " register every time "
        )?;
        writeln!(
            out,
            "{:5} {:>9}  {columns}  {columns}  speed-up",
            "", "size"
        )?;
        for Row {
            operation,
            size: bytes,
            cached,
            uncached,
        } in &self.rows
        {
            let ratio = uncached.latency_us / cached.latency_us;
            writeln!(
                out,
                "{operation:5} {:>9}  {cached}  {uncached}  {ratio:>7.2}x",
                exact_size(*bytes as u64)
            )?;
        }

        writeln!(out, "\nOne lease on one region, over the NICs in use:")?;
        let width = ends
            .iter()
            .flat_map(|(_, end)| &end.nics)
            .map(|nic| nic.name.len())
            .fold(3, usize::max)
            .min(64);
        writeln!(out, "        {:width$}  messages  registrations", "NIC")?;
        for (name, end) in ends {
            for (at, nic) in end.nics.iter().enumerate() {
                let (
                    name,
                    NicReport {
                        region_messages,
                        region_registrations,
                        ..
                    },
                ) = (if at == 0 { name } else { "" }, nic);
                writeln!(
                    out,
                    "{name:6}  {:width$}  {region_messages:>8}  {region_registrations:>13}",
                    escaped(&nic.name)
                )?;
            }
        }

        let both =
            |field: fn(&EndReport) -> u64| field(&self.client).saturating_add(field(&self.server));
        writeln!(
            out,
            "\nVerified every byte of {} messages ({:.1} MB), across {} remaps ({} at the same address).",
            both(|end| end.verified_messages),
            both(|end| end.verified_bytes) as f64 / 1e6,
            both(|end| end.remaps),
            both(|end| end.remaps_at_same_address),
        )
    }
}

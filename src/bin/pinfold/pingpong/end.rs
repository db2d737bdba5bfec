//! One end's NICs and its two domains.

use std::sync::Arc;

use pinfold::hmem::Kind;
use pinfold::{Config, Domain, Error, ErrorKind, Nic, NicOptions, Result, Watch};

use super::buffer::{Buffer, Placement};
use super::keys::KeySource;
use super::options::Options;
use super::report::{EndReport, NicReport};
use crate::kit::verbs::RawPd;
use crate::kit::verbs::queue::{Port, PortChoice};
use crate::verbs_config::verbs_config;

pub(super) struct End {
    /// Watches nothing, so each lease registers. It borrows the other's protection domains, under
    /// the same numbers, and is dropped first.
    pub uncached: Domain,
    /// Has every NIC of the machine, to show that the unused ones cost nothing.
    pub cached: Domain,
    /// The NICs that carry traffic, in the order in which they pair with the peer's.
    pub used: Vec<(Nic, Port)>,
    pub placement: Placement,
    pub report: EndReport,
}

impl End {
    /// Opens `count` NICs, unless the options say which.
    pub(super) fn open(options: &Options, count: usize) -> Result<Self> {
        let nic_options = NicOptions::default().relaxed_ordering(options.relaxed_ordering);
        let cached = Domain::open(&verbs_config())?;
        let mut config = verbs_config();
        config.watch = Some(Watch::None);
        let uncached = Domain::open(&config)?;
        let nics = cached.add_all_devices(&nic_options).map_err(|error| match error.errno() {
            libc::ENODEV => error.remedy("install rdma-core and see `rdma link`; with no NIC, tools/run uses an emulated one"),
            _ => error,
        })?;
        let mut pds = Vec::new();
        for nic in nics {
            let pd = cached.raw_pd(nic)?;
            // SAFETY: `cached` outlives `uncached`, here and in `Self`, and a session drops its
            // queue pairs before its `End`.
            let pd = unsafe {
                uncached.add_pd(pd, &nic_options)?;
                RawPd::borrow(pd)?
            };
            pds.push((nic, Arc::new(pd)));
        }
        let used = choose(&pds, options, count)?;
        let report = EndReport {
            watch: cached.watch().to_string(),
            memory: match options.memory.kind {
                Kind::System => "host".into(),
                _ => options.memory.to_string(),
            },
            nics: (pds.iter())
                .map(|(nic, pd)| NicReport {
                    name: pd.name().into(),
                    used: used.iter().any(|(used, _)| used == nic),
                    ..NicReport::default()
                })
                .collect(),
            ..EndReport::default()
        };
        let placement = Placement {
            device: options.memory,
            staged: false,
        };
        let mut end = Self {
            uncached,
            cached,
            used,
            placement,
            report,
        };
        end.stage_if_unreachable()?;
        Ok(end)
    }

    fn stage_if_unreachable(&mut self) -> Result<()> {
        if self.placement.device.kind == Kind::System {
            return Ok(());
        }
        let buffer = Buffer::new(self.placement, 1)?;
        let mut attempts = self.used.iter().map(|(nic, port)| {
            KeySource::one_lease(&self.uncached, *nic, &buffer)
                .map_err(|why| (port.pd().name().to_owned(), why))
        });
        match attempts.find_map(Result::err) {
            Some((name, why)) if why.kind() == ErrorKind::Unavailable => {
                (self.placement.staged, self.report.staged) = (true, true);
                self.note(format!(
                    "{name} can register {} memory neither as a dma-buf nor by address",
                    self.placement.device.kind
                ));
            }
            Some((_, error)) => return Err(error),
            None => {}
        }
        self.uncached.flush()
    }

    pub(super) fn note(&mut self, note: String) {
        if !self.report.notes.contains(&note) {
            self.report.notes.push(note);
        }
    }
}

fn choose(pds: &[(Nic, Arc<RawPd>)], options: &Options, count: usize) -> Result<Vec<(Nic, Port)>> {
    let choice = PortChoice {
        port: options.nic_port,
        gid_index: options.gid_index,
        ..PortChoice::of(&Config::from_environment()?)
    };
    let pick = |(nic, pd): &(Nic, Arc<RawPd>)| Port::pick(pd, choice).map(|port| (*nic, port));
    let names: Vec<_> = options
        .nics
        .iter()
        .map(|name| name.trim())
        .filter(|name| !name.is_empty())
        .collect();
    let count = match names[..] {
        [] => count,
        [only] if only.eq_ignore_ascii_case("all") => usize::MAX,
        _ => {
            let mut chosen: Vec<(Nic, Port)> = Vec::new();
            for name in names {
                // Opening the device gives its exact name, or the reason why the domain lacks it.
                let device = RawPd::open(name)?;
                let found = pds.iter().find(|(nic, pd)| {
                    pd.name() == device.name() && chosen.iter().all(|(earlier, _)| earlier != nic)
                });
                let twice = || {
                    Error::invalid(format!("{} is named twice", device.name()))
                        .remedy("name each NIC once")
                };
                chosen.push(pick(found.ok_or_else(twice)?)?);
            }
            return Ok(chosen);
        }
    };
    let active: Vec<_> = pds
        .iter()
        .filter_map(|pd| pick(pd).ok())
        .take(count)
        .collect();
    if active.is_empty() {
        // No port is usable: fail with the first NIC's reason.
        pick(&pds[0])?;
    }
    Ok(active)
}

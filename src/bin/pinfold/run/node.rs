//! What pinfold will cache on this node, and what else is here that the stacks cache for.

use std::path::Path;
use std::{env, fs};

use clap::ValueEnum;
use pinfold::{Config, Domain, LinkLayer, NicOptions, Result, Watch};

use super::monitor;
use crate::verbs_config::verbs_config;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum RemoteKeys {
    /// It covers only its bytes and dies, as in plain verbs
    Revoked,
    /// It covers whole pages and keeps working, as in an MPI library's cache
    Cached,
}

/// Each text is a reason, as a clause.
#[derive(Default)]
pub(super) struct Node {
    /// Why pinfold will not cache all that a verbs program registers.
    pub(super) uncached: Option<String>,
    /// Why libfabric may register by another way than its verbs provider.
    pub(super) other_provider: Option<String>,
    /// Why libfabric needs its cache to map other processes' memory, whatever the network.
    pub(super) maps_peers: Option<String>,
    /// Why pinfold cannot be libfabric's memory monitor.
    pub(super) no_monitor: Option<String>,
    /// The watch is `hooks`, which other patchers of libc would displace.
    pub(super) is_hooked: bool,
}

impl Node {
    pub(super) fn probe(mut config: Config, keys: RemoteKeys) -> Result<Self> {
        (config.stats, config.fabric) = (Some(false), verbs_config().fabric);
        // As the preload library does: an unmodified program reports no change.
        config.watch = config
            .watch
            .filter(|&watch| watch != Watch::Manual)
            .or(Some(Watch::Auto));
        let domain = Domain::open(&config)?;
        let mut node = Self {
            uncached: (unwatched(&domain).or_else(unknown_accelerator))
                .or_else(|| revoked_on_gpu(keys)),
            other_provider: named_provider().or_else(|| {
                has_entry("/sys/class/cxi", "cxi").then(|| "Slingshot does not use verbs".into())
            }),
            maps_peers: peer_mappings(),
            no_monitor: monitor::obstacle(&domain),
            is_hooked: domain.watch() == Watch::Hooks,
        };
        node.look_at_nics(&domain, keys);
        Ok(node)
    }

    fn look_at_nics(&mut self, domain: &Domain, keys: RemoteKeys) {
        let mut has_active = false;
        for nic in domain
            .add_all_devices(&NicOptions::default())
            .unwrap_or_default()
        {
            let Ok(info) = domain.nic_info(nic) else {
                continue;
            };
            let Some(port) = info.ports.iter().find(|port| port.active) else {
                continue;
            };
            let name = &info.name;
            has_active = true;
            // EFA and Omni-Path.
            if port.link == LinkLayer::Other || name.starts_with("hfi1") {
                self.other_provider
                    .get_or_insert(format!("{name} has a provider of its own"));
            }
            if keys == RemoteKeys::Revoked && !domain.has_windows(nic).unwrap_or(false) {
                self.uncached.get_or_insert(format!(
                    "{name} has no memory windows, so revoked keys are registered each time \
                     (--remote-keys=cached needs none)"
                ));
            }
        }
        if !has_active {
            self.uncached
                .get_or_insert("there is no active RDMA device here".into());
        }
    }
}

fn unwatched(domain: &Domain) -> Option<String> {
    let why = "the watch is `none`, so pinfold caches no host memory (PINFOLD_WATCH=hooks \
               would, for a program that unmaps only through libc; see `pinfold doctor`)";
    (domain.watch() == Watch::None).then(|| why.into())
}

fn has_entry(folder: &str, prefix: &str) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
}

fn unknown_accelerator() -> Option<String> {
    let drivers = [("neuron", "Neuron"), ("habanalabs", "Gaudi")];
    let is_loaded = |module| Path::new("/sys/module").join(module).exists();
    let (_, name) = drivers.into_iter().find(|&(module, _)| is_loaded(module))?;
    Some(format!(
        "pinfold cannot cache the memory of this node's {name} devices"
    ))
}

fn has_gpu() -> bool {
    let exists = |path| Path::new(path).exists();
    exists("/dev/nvidiactl") || exists("/dev/kfd") || has_entry("/dev/dri", "renderD")
}

fn revoked_on_gpu(keys: RemoteKeys) -> Option<String> {
    let why = "revoked keys on this node's GPU memory are registered each time \
               (--remote-keys=cached caches them)";
    (keys == RemoteKeys::Revoked && has_gpu()).then(|| why.into())
}

/// With a cache of no entries, the domains of libfabric's `shm` provider fail to open.
fn peer_mappings() -> Option<String> {
    let xpmem = Path::new("/dev/xpmem").exists().then_some("XPMEM");
    let what = has_gpu().then_some("GPU").or(xpmem)?;
    Some(format!("its shm provider needs it for {what} mappings"))
}

fn named_provider() -> Option<String> {
    let list = env::var("FI_PROVIDER").ok()?;
    excludes_verbs(&list).then(|| format!("FI_PROVIDER={list} is not verbs"))
}

/// Reads libfabric's filter: names with commas between, layers with semicolons, and `^` to negate.
fn excludes_verbs(filter: &str) -> bool {
    let filter = filter.trim().to_lowercase();
    let (is_negated, list) = filter
        .strip_prefix('^')
        .map_or((false, &*filter), |list| (true, list));
    // A utility provider, such as ofi_rxm, runs on any core provider.
    let cores = list
        .split([',', ';'])
        .filter(|name| !name.is_empty() && !name.starts_with("ofi_"));
    let cores: Vec<_> = cores.collect();
    !cores.is_empty() && cores.contains(&"verbs") == is_negated
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn provider_filters_are_read_as_libfabric_reads_them() {
        for filter in [
            "",
            "verbs",
            "Verbs;ofi_rxm",
            "shm,verbs",
            "ofi_rxm",
            "^tcp,psm3",
        ] {
            assert!(!excludes_verbs(filter), "{filter}");
        }
        for filter in ["cxi", "tcp;ofi_rxm", "^verbs", "^shm,verbs"] {
            assert!(excludes_verbs(filter), "{filter}");
        }
    }
}

//! What a caller can set, and what it comes to.

use std::time::Duration;

use crate::Watch;

const DEFAULT_SWEEP_INTERVAL: Duration = Duration::from_millis(250);

/// A domain's settings. What is left as `None` comes from its `PINFOLD_*` variable, else a default.
///
/// ```
/// let mut config = pinfold::Config::default();
/// config.watch = Some(pinfold::Watch::Manual);
/// config.set("max_bytes", "64 MiB")?;
/// assert_eq!(config.max_bytes, Some(64 << 20));
/// # Ok::<(), pinfold::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// How changes to memory are seen. Default: [`Watch::Auto`].
    pub watch: Option<Watch>,
    /// Idle regions are evicted past this many pinned bytes; `u64::MAX` is no limit.
    ///
    /// Default: a quarter of the machine's memory or of the cgroup's limit; half of
    /// `RLIMIT_MEMLOCK`, with each region counted once for each of its NICs; and no more huge pages
    /// than their pool has free.
    pub max_bytes: Option<u64>,
    /// Idle regions are evicted past this many; `u64::MAX` is no limit. Default: 262,144.
    pub max_regions: Option<u64>,
    /// Whether the module makes the MRs of verbs NICs, where it can. Default: true.
    pub kernel_registration: Option<bool>,
    /// Whether a hit under [`Watch::Uffd`] asks the kernel first. Default: true.
    ///
    /// False promises that no thread unmaps while another acquires, and that `SHM_REMAP` is unused.
    pub uffd_probe: Option<bool>,
    /// How often regions of freed device memory are looked for. Default: 250 ms.
    pub sweep_interval: Option<Duration>,
    /// Whether the counters go to standard error at close, or else at exit. Default: false.
    pub stats: Option<bool>,
    /// Puts and gets of up to this many bytes are copied rather than registered. Default: 16 KiB.
    pub bounce_threshold: Option<u64>,
    /// A peer that leaves a put or a get unanswered for this long has failed. Default: 30 s.
    pub peer_timeout: Option<Duration>,
    /// Whether idle regions stay cached across `fork`, which then copies their pages. Default: false.
    pub keep_on_fork: Option<bool>,
    /// Whether every key of a verbs NIC has PCIe relaxed ordering, or only those that ask for it.
    ///
    /// Default: also a team's own keys, and all keys of a NIC that has no other kind.
    pub relaxed_ordering: Option<bool>,
    /// The traffic class of a team's packets. Default: on RoCE v2 the port's own or else 106, and 0 elsewhere.
    pub traffic_class: Option<u8>,
    /// Their service level, which on RoCE is the Ethernet priority: 0 to 15. Default: 0.
    pub service_level: Option<u8>,
    /// A team's InfiniBand partition. Default: the first of which the port is a full member.
    pub pkey: Option<u16>,
    /// The libfabric provider whose domains are added as devices, and that teams run on: such as
    /// `tcp`, `efa` or `verbs;ofi_rxm`. Default: `verbs`, which needs no libfabric.
    pub fabric: Option<String>,
    /// Where teams listen on a fabric of sockets: interfaces or addresses, each with or without a
    /// port, such as `eth0,eth1` or `10.0.0.1:7000`. Each is a NIC.
    ///
    /// Default: the address at which this process has joined a [`TcpGather`](crate::rma::TcpGather),
    /// or else loopback.
    pub listen: Option<String>,
}

impl Config {
    /// Takes what is left as `None` from `other`.
    pub(super) fn or(&self, other: Self) -> Self {
        Self {
            watch: self.watch.or(other.watch),
            max_bytes: self.max_bytes.or(other.max_bytes),
            max_regions: self.max_regions.or(other.max_regions),
            kernel_registration: self.kernel_registration.or(other.kernel_registration),
            uffd_probe: self.uffd_probe.or(other.uffd_probe),
            sweep_interval: self.sweep_interval.or(other.sweep_interval),
            stats: self.stats.or(other.stats),
            bounce_threshold: self.bounce_threshold.or(other.bounce_threshold),
            peer_timeout: self.peer_timeout.or(other.peer_timeout),
            keep_on_fork: self.keep_on_fork.or(other.keep_on_fork),
            relaxed_ordering: self.relaxed_ordering.or(other.relaxed_ordering),
            traffic_class: self.traffic_class.or(other.traffic_class),
            service_level: self.service_level.or(other.service_level),
            pkey: self.pkey.or(other.pkey),
            fabric: self.fabric.clone().or(other.fabric),
            listen: self.listen.clone().or(other.listen),
        }
    }

    pub(super) fn sweep_interval_or_default(&self) -> Duration {
        self.sweep_interval.unwrap_or(DEFAULT_SWEEP_INTERVAL)
    }
}

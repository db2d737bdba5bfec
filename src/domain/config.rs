//! What a caller can set, and what it comes to.

use std::time::Duration;

use crate::cache::Usage;
use crate::sys::memlock;
use crate::{Result, Watch};

const DEFAULT_MAX_REGIONS: u64 = 1 << 18;
const DEFAULT_SWEEP_INTERVAL: Duration = Duration::from_millis(250);
const DEFAULT_BOUNCE_THRESHOLD: u64 = 16 << 10;
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(30);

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
    /// Default: a quarter of the machine's memory, and half of `RLIMIT_MEMLOCK` with each region
    /// counted once for each of its NICs.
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
}

/// A [`Config`] with nothing left open.
pub(crate) struct Resolved {
    pub(crate) given: Config,
    pub(crate) watch: Watch,
    pub(crate) limits: Usage,
    pub(crate) kernel_registration: bool,
    pub(crate) uffd_probe: bool,
    pub(crate) sweep_interval: Duration,
    pub(crate) stats: bool,
    pub(crate) bounce_threshold: u64,
    pub(crate) peer_timeout: Duration,
}

impl Config {
    pub(crate) fn resolve(&self) -> Result<Resolved> {
        let environment = Self::from_environment()?;
        let max_bytes = self.max_bytes.or(environment.max_bytes);
        // The other half is left for what the process registers without this domain.
        let half_of_memlock = || memlock::limit().map(|limit| limit / 2);
        Ok(Resolved {
            given: Self {
                bounce_threshold: self.bounce_threshold.or(environment.bounce_threshold),
                peer_timeout: self.peer_timeout.or(environment.peer_timeout),
                ..self.clone()
            },
            watch: self.watch.or(environment.watch).unwrap_or(Watch::Auto),
            limits: Usage {
                regions: self
                    .max_regions
                    .or(environment.max_regions)
                    .unwrap_or(DEFAULT_MAX_REGIONS),
                bytes: max_bytes.unwrap_or_else(|| memlock::physical_memory() / 4),
                charged: max_bytes
                    .is_none()
                    .then(half_of_memlock)
                    .flatten()
                    .unwrap_or(u64::MAX),
            },
            kernel_registration: self
                .kernel_registration
                .or(environment.kernel_registration)
                .unwrap_or(true),
            uffd_probe: self.uffd_probe.or(environment.uffd_probe).unwrap_or(true),
            sweep_interval: self
                .sweep_interval
                .or(environment.sweep_interval)
                .unwrap_or(DEFAULT_SWEEP_INTERVAL),
            stats: self.stats.or(environment.stats).unwrap_or(false),
            bounce_threshold: self
                .bounce_threshold
                .or(environment.bounce_threshold)
                .unwrap_or(DEFAULT_BOUNCE_THRESHOLD),
            peer_timeout: self
                .peer_timeout
                .or(environment.peer_timeout)
                .unwrap_or(DEFAULT_PEER_TIMEOUT),
        })
    }
}

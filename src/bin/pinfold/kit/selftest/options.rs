//! What to run the table on.

use pinfold::{Config, Watch};

/// What to run the table on.
#[derive(Clone, Debug)]
pub struct Options {
    /// The watch. `None` takes it from `PINFOLD_WATCH`, as an application would.
    pub watch: Option<Watch>,
    /// The RDMA device. `None` is io_uring.
    pub device: Option<String>,
    /// As [`Config::uffd_probe`].
    pub uffd_probe: Option<bool>,
    /// Whether changes are reported under `manual`. If not, the table must find stale keys.
    pub invalidate: bool,
    /// Also runs the cases that compact the node's memory or take a page offline for good.
    pub disturb_the_node: bool,
    /// Tries watched ranges, in place of the cache.
    pub watched_ranges: bool,
    /// Only the cases whose names contain this.
    pub only: String,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            watch: None,
            device: None,
            uffd_probe: None,
            invalidate: true,
            disturb_the_node: false,
            watched_ranges: false,
            only: String::new(),
        }
    }
}

impl Options {
    pub(super) fn config(&self) -> Config {
        let mut config = Config::default();
        (config.watch, config.uffd_probe) = (self.watch, self.uffd_probe);
        // The table asks what the watch makes of a fork.
        config.keep_on_fork = Some(true);
        config
    }
}

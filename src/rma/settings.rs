//! The settings of puts and gets, with their defaults.

use std::time::Duration;

use crate::Config;

const DEFAULT_BOUNCE_THRESHOLD: u64 = 16 << 10;
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// The fields of a [`Config`] that concern this layer, with nothing left open.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) bounce_threshold: u64,
    pub(super) peer_timeout: Duration,
}

impl Settings {
    pub(super) fn resolve(config: &Config) -> Self {
        Self {
            bounce_threshold: config.bounce_threshold.unwrap_or(DEFAULT_BOUNCE_THRESHOLD),
            peer_timeout: config.peer_timeout.unwrap_or(DEFAULT_PEER_TIMEOUT),
        }
    }
}

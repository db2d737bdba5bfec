//! The settings of puts and gets, with their defaults.

use std::time::Duration;

use crate::{Access, Config};

const DEFAULT_BOUNCE_THRESHOLD: u64 = 16 << 10;
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(30);
/// As good as for ever, and still safe to add to a clock.
const LONGEST_PEER_TIMEOUT: Duration = Duration::from_secs(1 << 30);

/// The fields of a [`Config`] that concern this layer, with nothing left open.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) bounce_threshold: u64,
    pub(super) peer_timeout: Duration,
    /// What this layer's own keys ask for. With the setting on, every key has it unasked.
    pub(super) ordering: Access,
}

impl Settings {
    pub(super) fn resolve(config: &Config) -> Self {
        Self {
            bounce_threshold: config.bounce_threshold.unwrap_or(DEFAULT_BOUNCE_THRESHOLD),
            peer_timeout: (config.peer_timeout.unwrap_or(DEFAULT_PEER_TIMEOUT))
                .min(LONGEST_PEER_TIMEOUT),
            ordering: match config.relaxed_ordering {
                None => Access::RELAXED_ORDERING,
                Some(_) => Access::empty(),
            },
        }
    }
}

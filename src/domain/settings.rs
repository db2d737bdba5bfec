//! Settings by name: `PINFOLD_*` variables, and [`Config::set`].

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use super::config::Config;
use crate::spelling::{choice, count, duration, nearest, or_unlimited, size, switch};
use crate::{Error, Result, Watch};

const PREFIX: &str = "PINFOLD_";
/// A variable this few edits away from a setting is a typing mistake; others may be a newer release's.
const TYPO_DISTANCE: usize = 2;

/// Stores a trimmed, lower-case value, or says what it should have been.
type Setter = fn(&mut Config, &str) -> Result<(), String>;

const SETTINGS: &[(&str, Setter)] = &[
    ("WATCH", |config, text| {
        store(
            &mut config.watch,
            choice(text, &Watch::ALL.map(|watch| (watch.name(), watch))),
        )
    }),
    ("MAX_BYTES", |config, text| {
        store(&mut config.max_bytes, or_unlimited(text, size))
    }),
    ("MAX_REGIONS", |config, text| {
        store(&mut config.max_regions, or_unlimited(text, count))
    }),
    ("KERNEL_REGISTRATION", |config, text| {
        store(&mut config.kernel_registration, switch(text))
    }),
    ("UFFD_PROBE", |config, text| {
        store(&mut config.uffd_probe, switch(text))
    }),
    ("SWEEP_INTERVAL", |config, text| {
        store(&mut config.sweep_interval, duration(text))
    }),
    ("STATS", |config, text| {
        store(&mut config.stats, switch(text))
    }),
    ("BOUNCE_THRESHOLD", |config, text| {
        store(&mut config.bounce_threshold, or_unlimited(text, size))
    }),
    ("PEER_TIMEOUT", |config, text| {
        store(&mut config.peer_timeout, duration(text))
    }),
    ("KEEP_ON_FORK", |config, text| {
        store(&mut config.keep_on_fork, switch(text))
    }),
    ("RELAXED_ORDERING", |config, text| {
        store_unless_auto(&mut config.relaxed_ordering, text, |text| {
            switch(text).map_err(|_| "use on, off".into())
        })
    }),
    ("TRAFFIC_CLASS", |config, text| {
        store_unless_auto(&mut config.traffic_class, text, |text| {
            byte_up_to(text, 255)
        })
    }),
    ("SERVICE_LEVEL", |config, text| {
        store_unless_auto(&mut config.service_level, text, |text| byte_up_to(text, 15))
    }),
    ("PKEY", |config, text| {
        store_unless_auto(&mut config.pkey, text, pkey)
    }),
    // Which names are right, only libfabric can tell.
    ("FABRIC", |config, text| {
        store(&mut config.fabric, Ok(text.into()))
    }),
    ("LISTEN", |config, text| {
        store(&mut config.listen, Ok(text.into()))
    }),
    // The preload library reads it. A domain only checks its spelling.
    ("REMOTE_KEYS", |_, text| {
        choice(text, &[("revoked", ()), ("cached", ())])
    }),
    // The same.
    ("FABRIC_MONITOR", |_, text| switch(text).map(drop)),
    // The same. Any text is a path.
    ("RECORD", |_, _| Ok(())),
];

impl Config {
    /// Sets a field from text, as its variable would: `set("max_bytes", "64M")`.
    ///
    /// Letter case, surrounding spaces and the `PINFOLD_` prefix make no difference. An empty
    /// value changes nothing.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let bare = bare_name(name);
        let Some((_, setter)) = SETTINGS.iter().find(|(known, _)| *known == bare) else {
            return Err(unknown(name));
        };
        match value.trim().to_lowercase().as_str() {
            "" => Ok(()),
            text => setter(self, text).map_err(|remedy| {
                Error::invalid(format!("{PREFIX}{bare} cannot be {value:?}")).remedy(remedy)
            }),
        }
    }

    /// What the `PINFOLD_*` variables set. A wrong value or a mistyped name is an error.
    pub fn from_environment() -> Result<Self> {
        let mut config = Self::default();
        for (name, value) in variables() {
            let name = name.to_string_lossy();
            if is_foreign(&name) {
                log::warn!("ignoring a variable: {}", unknown(&name));
            } else {
                config.set(&name, &value)?;
            }
        }
        Ok(config)
    }
}

/// The environment's `PINFOLD_*` variables, in any letter case.
fn variables() -> impl Iterator<Item = (OsString, String)> {
    std::env::vars_os()
        .filter(|(name, _)| {
            name.to_ascii_uppercase()
                .as_bytes()
                .starts_with(PREFIX.as_bytes())
        })
        .map(|(name, value)| (name, value.to_string_lossy().into_owned()))
}

/// Whether a name is too unlike every setting to be a typing mistake.
fn is_foreign(name: &str) -> bool {
    nearest_setting(name).1 > TYPO_DISTANCE
}

fn bare_name(name: &str) -> String {
    let name = name.trim().to_ascii_uppercase().replace('-', "_");
    name.strip_prefix(PREFIX).unwrap_or(&name).to_owned()
}

fn nearest_setting(name: &str) -> (&'static str, usize) {
    nearest(&bare_name(name), SETTINGS.iter().map(|&(known, _)| known))
}

fn unknown(name: &str) -> Error {
    Error::invalid(format!("there is no setting {name:?}")).remedy(format!(
        "the nearest is {PREFIX}{}",
        nearest_setting(name).0
    ))
}

fn store<T>(field: &mut Option<T>, value: Result<T, String>) -> Result<(), String> {
    value.map(|value| *field = Some(value))
}

fn store_unless_auto<T>(
    field: &mut Option<T>,
    text: &str,
    parse: fn(&str) -> Result<T, String>,
) -> Result<(), String> {
    let value = (text != "auto").then(|| parse(text)).transpose();
    *field = value.map_err(|remedy| remedy + " or auto")?;
    Ok(())
}

fn byte_up_to(text: &str, most: u8) -> Result<u8, String> {
    let parsed = match text.strip_prefix("0x") {
        Some(digits) => u8::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let fitting = parsed.ok().filter(|&value| value <= most);
    fitting.ok_or_else(|| format!("use a number from 0 to {most}"))
}

/// Always hexadecimal, as subnet managers write it. The top bit, for membership, may be set.
fn pkey(text: &str) -> Result<u16, String> {
    let parsed = u16::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16);
    let valid = parsed.ok().filter(|pkey| pkey & 0x7fff != 0);
    valid.ok_or_else(|| "use a partition from 0x1 to 0x7fff".into())
}

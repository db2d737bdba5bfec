//! Values as people type them. Text arrives trimmed and in lower case; an error is the remedy.
//!
//! The command compiles this file too, so that its flags are read as the settings are.

use std::time::Duration;

use pinfold::{Error, ErrorKind, Result};

/// The candidate most like `text`, and how many edits away it is.
pub(crate) fn nearest<'a>(
    text: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> (&'a str, usize) {
    let scored = candidates
        .into_iter()
        .map(|name| (name, strsim::damerau_levenshtein(text, name)));
    scored
        .min_by_key(|&(_, distance)| distance)
        .unwrap_or(("", usize::MAX))
}

pub(crate) fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| *name == text);
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        let (guess, _) = nearest(text, names.iter().copied());
        format!("use one of {}; the nearest is {guess}", names.join(", "))
    })
}

pub(crate) fn switch(text: &str) -> Result<bool, String> {
    match text {
        "1" | "y" | "yes" | "true" => Ok(true),
        "0" | "n" | "no" | "false" => Ok(false),
        _ => choice(text, &[("on", true), ("off", false)]),
    }
}

pub(crate) fn or_unlimited(
    text: &str,
    parse: fn(&str) -> Result<u64, String>,
) -> Result<u64, String> {
    match text {
        "unlimited" | "inf" | "infinity" => Ok(u64::MAX),
        _ => parse(text).map_err(|remedy| format!("{remedy}, or unlimited")),
    }
}

/// Every unit is binary, as with `ulimit`.
pub(crate) fn size(text: &str) -> Result<u64, String> {
    let parser = parse_size::Config::new().with_binary();
    parser
        .parse_size(text)
        .map_err(|_| "use a size such as 4096, 64M or 2 GiB".into())
}

pub(crate) fn count(text: &str) -> Result<u64, String> {
    // "1.000" is a thousand in some countries, and a count has no bytes.
    let parsed = parse_size::parse_size(text)
        .ok()
        .filter(|_| !text.contains(['.', 'b']));
    parsed.ok_or_else(|| "use a whole number such as 4096 or 100k".into())
}

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let parsed = humantime::parse_duration(text)
        .ok()
        .filter(|time| !time.is_zero());
    parsed.ok_or_else(|| "use a time above zero with its unit, such as 250ms or 2s".into())
}

/// What the name of a counter stands for.
pub(crate) enum Counter {
    Total(u64),
    /// A NIC's share, as in `nic0.registrations`.
    Of(u32),
}

/// Looks `name` up among counters, of which `per_nic` is also kept for each NIC.
pub(crate) fn counter(
    name: &str,
    counters: impl Iterator<Item = (&'static str, u64)>,
    per_nic: &str,
) -> Result<Counter> {
    let (wanted, counters) = (name.trim().to_lowercase(), Vec::from_iter(counters));
    let nic = || {
        wanted
            .strip_prefix("nic")?
            .strip_suffix(per_nic)?
            .strip_suffix('.')?
            .parse()
            .ok()
    };
    choice(&wanted, &counters)
        .map(Counter::Total)
        .or_else(|remedy| {
            let cause = format!("there is no counter {name:?}");
            nic().map(Counter::Of).ok_or_else(|| {
                Error::new(ErrorKind::InvalidInput, libc::ENOENT, cause).remedy(remedy)
            })
        })
}

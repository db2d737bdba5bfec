//! What a process inherits: its variables and its memlock limit.

use std::env;
use std::ffi::OsStr;

use log::LevelFilter;
use nix::sys::resource::{Resource, getrlimit};
use pinfold::Config;

use super::container::Container;
use super::finding::{Finding, quoted};
use crate::memlock;
use crate::output::rounded_size;

/// Judges each `PINFOLD_*` variable, and unsets the wrong ones so that the other checks can run.
///
/// # Safety
/// The process has no other thread.
pub(super) unsafe fn settings() -> Vec<Finding> {
    let (mut sound, mut wrong) = (Vec::new(), Vec::new());
    for (variable, value) in env::vars_os() {
        let (name, text) = (variable.to_string_lossy(), value.to_string_lossy());
        if !name.to_ascii_uppercase().starts_with("PINFOLD_") {
            continue;
        }
        match Config::default().set(&name, &text) {
            Ok(()) => sound.push(quoted(&format!("{name}={text}"))),
            Err(error) => {
                // SAFETY: the caller's promise.
                unsafe { env::remove_var(&variable) };
                wrong.push((variable, value, error));
            }
        }
    }
    let mut findings = Vec::new();
    for (variable, value, error) in wrong {
        let unset = format!("unset {}", quoted(&variable.to_string_lossy()));
        // SAFETY: the caller's promise.
        findings.push(match unsafe { is_ignored(&variable, &value) } {
            true => Finding::warn("settings", format!("ignored: {error}"), &[&unset]),
            false => Finding::fail(
                "settings",
                format!("no domain can open: {error}"),
                &[&unset],
            ),
        });
    }
    if !sound.is_empty() {
        findings.push(Finding::ok("settings", sound.join(" ")));
    } else if findings.is_empty() {
        findings.push(Finding::ok("settings", "no PINFOLD_* variable is set"));
    }
    findings
}

/// Whether the library starts in spite of a wrong variable, when that is the only one.
///
/// # Safety
/// The process has no other thread.
unsafe fn is_ignored(variable: &OsStr, value: &OsStr) -> bool {
    // The finding says what the library's warning would.
    let level = log::max_level();
    log::set_max_level(LevelFilter::Off);
    // SAFETY: the caller's promise.
    let outcome = unsafe {
        env::set_var(variable, value);
        let outcome = Config::from_environment();
        env::remove_var(variable);
        outcome
    };
    log::set_max_level(level);
    outcome.is_ok()
}

pub(super) fn memlock(container: Container) -> Finding {
    let Some(limit) = memlock::limit() else {
        return Finding::ok("memlock", "no limit applies to this process");
    };
    let size = rounded_size(limit);
    // The default cap is the lesser of half this limit and a quarter of memory.
    if limit / 2 >= memlock::physical_memory() / 4 {
        return Finding::ok(
            "memlock",
            format!("{size}, at least half of the machine's memory"),
        );
    }
    let text = format!("only {size} can be registered, and by default half of that is cached");
    Finding::warn("memlock", text, &[&raise_memlock(container)])
}

pub(super) fn raise_memlock(container: Container) -> String {
    match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((soft, hard)) if soft < hard && hard >= memlock::physical_memory() / 2 => {
            "ulimit -S -l hard".into()
        }
        _ => container.lift_memlock(),
    }
}

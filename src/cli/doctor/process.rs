//! What a process inherits: its variables and its memlock limit.

use nix::sys::resource::{Resource, getrlimit};

use super::container::Container;
use super::finding::{Finding, quoted};
use crate::Config;
use crate::cli::output::rounded_size;
use crate::domain::settings::{is_foreign, variables};
use crate::sys::memlock;

/// Judges each `PINFOLD_*` variable, and unsets the wrong ones so that the other checks can run.
///
/// # Safety
/// The process has no other thread.
pub(super) unsafe fn settings() -> Vec<Finding> {
    let (mut findings, mut sound) = (Vec::new(), Vec::new());
    for (variable, value) in variables().collect::<Vec<_>>() {
        let name = variable.to_string_lossy();
        let Err(error) = Config::default().set(&name, &value) else {
            sound.push(quoted(&format!("{name}={value}")));
            continue;
        };
        let unset = format!("unset {}", quoted(&name));
        findings.push(match is_foreign(&name) {
            true => Finding::warn("settings", format!("ignored: {error}"), &[&unset]),
            false => Finding::fail(
                "settings",
                format!("no domain can open: {error}"),
                &[&unset],
            ),
        });
        // SAFETY: the caller's promise.
        unsafe { std::env::remove_var(&variable) };
    }
    if !sound.is_empty() {
        findings.push(Finding::ok("settings", sound.join(" ")));
    } else if findings.is_empty() {
        findings.push(Finding::ok("settings", "no PINFOLD_* variable is set"));
    }
    findings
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

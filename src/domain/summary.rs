//! The line that `PINFOLD_STATS=1` prints for each domain, when it closes or the process exits.

use std::fmt::Write;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Inner;
use super::process::domains;
use crate::Watch;

/// A forked child inherits the handler, but none of the domains.
pub(super) fn print_at_exit() {
    extern "C" fn at_exit() {
        let _ = std::panic::catch_unwind(|| {
            // A signal handler may have called `exit` from under the lock.
            let unlocked = domains(|domain| !domain.cache.is_locked_by_this_thread());
            unlocked.iter().for_each(|domain| domain.print_summary());
        });
    }
    static HOOKED: AtomicBool = AtomicBool::new(false);
    if !HOOKED.swap(true, Relaxed) {
        // SAFETY: the handler takes no arguments, and does not unwind.
        unsafe { libc::atexit(at_exit) };
    }
}

impl Inner {
    /// Prints at most once, since the application's own exit handlers may close the domain.
    pub(super) fn print_summary(&self) {
        if !self.owes_summary.swap(false, Relaxed) {
            return;
        }
        let host = nix::sys::utsname::uname();
        let host = host.map(|names| names.nodename().to_string_lossy().into_owned());
        let who = format!(
            "pinfold: host={} pid={} domain={}",
            host.unwrap_or_default().escape_debug(),
            std::process::id(),
            self.number
        );
        let watch = self.watcher.watch();
        let mut text = format!("{who} watch={watch}");
        for (name, value) in self.stats().iter() {
            let _ = match value {
                u64::MAX => write!(text, " {name}=unlimited"),
                _ => write!(text, " {name}={value}"),
            };
        }
        text.push('\n');
        for (better, why) in self.passed_over.iter().filter(|_| watch == Watch::None) {
            let _ = writeln!(text, "{who} could not use the {better} watch: {why}");
        }
        // One write, so that the ranks of a job do not mix their lines.
        let _ = nix::unistd::write(io::stderr(), text.as_bytes());
    }
}

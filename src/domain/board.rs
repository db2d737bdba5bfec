//! A domain's counters, where `pinfold stat` can read them.
//!
//! The board is a memfd, which the command finds in `/proc/PID/fd`. Its name leads to the pipe that
//! the reaper polls, and the reaper fills it in when [`ASK`] is written there. So a domain that
//! nobody looks at does nothing, and leaves nothing behind.
//!
//! Commands and libraries of different releases meet here: add lines, but change none.

use std::fmt::Write;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::fstat;

use super::Inner;

/// The name goes on with the process's id, the domain's number, and the pipe's descriptor and inode.
pub(crate) const NAME: &str = "pinfold-stat";
pub(crate) const ASK: u8 = 1;

pub(super) struct Board {
    file: File,
    postings: u64,
}

impl Board {
    pub(super) fn new(number: u64, bell: BorrowedFd<'_>) -> Option<Self> {
        let made = fstat(bell).and_then(|pipe| {
            let (pid, fd, inode) = (std::process::id(), bell.as_raw_fd(), pipe.st_ino);
            let name = format!("{NAME} {pid} {number} {fd} {inode}");
            memfd_create(name.as_str(), MFdFlags::MFD_CLOEXEC)
        });
        let made = made.inspect_err(|errno| {
            log::info!("`pinfold stat` will not show this domain: no memfd ({errno})");
        });
        let file = made.ok()?.into();
        Some(Self { file, postings: 0 })
    }

    /// Writes a CRC, by which a reader can tell a torn read, then `KEY VALUE` lines and a NUL.
    ///
    /// Only for a thread that blocks signals: under `ulimit -f 0` the write raises one.
    pub(super) fn post(&mut self, domain: &Inner) {
        self.postings += 1;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut text = format!(
            "posting {}\ntime {}\nwatch {}\n",
            self.postings,
            now.as_secs(),
            domain.watcher.watch()
        );
        for (name, value) in domain.stats().iter() {
            let _ = writeln!(text, "counter {name} {value}");
        }
        for (watch, why) in &domain.passed_over {
            let _ = writeln!(text, "passed_over {watch} {why}");
        }
        let text = format!("{} {text}\0", crc32fast::hash(text.as_bytes()));
        let _ = self.file.write_all_at(text.as_bytes(), 0);
    }
}

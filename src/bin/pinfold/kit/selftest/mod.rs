//! The table of memory changes: does the device see the new bytes after each?
//!
//! The cases run in a child process, on memory and files of their own, and change no setting.

/// Makes a call of libc's whose result is -1 on failure. A refusal skips the case.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: cases run in a process of their own, on memory that no reference points into.
        let result = unsafe { libc::$function($($argument as _),*) } as isize;
        $crate::kit::selftest::step::checked(stringify!($function), result)
    }};
}

/// As `call!`, past libc and any hook in it.
macro_rules! raw {
    ($number:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: as for `call!`.
        let result = unsafe { libc::syscall(libc::$number, $($argument as usize),*) } as isize;
        $crate::kit::selftest::step::checked(&stringify!($number)[4..], result)
    }};
}

mod actors;
mod calls;
mod cases;
mod device;
mod foreign;
mod memory;
mod options;
mod report;
mod scene;
mod setup;
mod step;
mod trial;
mod worker;

pub use self::actors::Child;
pub use self::device::{Device, Key};
pub use self::foreign::ForeignUffd;
pub use self::options::Options;
pub use self::report::{Effect, Report, Row, Verdict};
use pinfold::{Error, Result};

/// Runs the table. An error means that it could not start; what it found is in the report.
///
/// It forks, so no other thread may be at work in the process.
pub fn run(options: &Options) -> Result<Report> {
    let only = options.only.trim().to_lowercase();
    let cases: Vec<_> = cases::all()
        .filter(|case| case.name().to_lowercase().contains(&only))
        .collect();
    if cases.is_empty() {
        return Err(Error::invalid(format!("no case's name contains {only:?}"))
            .remedy("run them all to see the names"));
    }
    worker::run(options, &cases)
}

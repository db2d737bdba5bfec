//! The table of memory changes: does the device see the new bytes after each?
//!
//! The cases run in a child process, on memory and files of their own, and change no setting.

/// Makes a call of libc's whose result is -1 on failure. A refusal skips the case.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: cases run in a process of their own, on memory that no reference points into.
        let result = unsafe { libc::$function($($argument as _),*) } as isize;
        $crate::kit::selftest::checked(stringify!($function), result)
    }};
}

/// As `call!`, past libc and any hook in it.
macro_rules! raw {
    ($number:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: as for `call!`.
        let result = unsafe { libc::syscall(libc::$number, $($argument as usize),*) } as isize;
        $crate::kit::selftest::checked(&stringify!($number)[4..], result)
    }};
}

mod actors;
mod calls;
mod cases;
mod device;
mod foreign;
mod memory;
mod report;
mod trial;
mod worker;

pub use self::actors::Child;
pub use self::cases::Effect;
pub use self::device::{Device, Key};
pub use self::foreign::ForeignUffd;
pub use self::report::{Report, Row, Verdict};
use pinfold::{Config, Error, Result, Watch};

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
            only: String::new(),
        }
    }
}

impl Options {
    fn config(&self) -> Config {
        let mut config = Config::default();
        (config.watch, config.uffd_probe) = (self.watch, self.uffd_probe);
        config
    }
}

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

/// A step of a case, or the verdict that ends the case early.
pub type Step<T = ()> = std::result::Result<T, Verdict>;

fn skip<T>(why: impl Into<String>) -> Step<T> {
    Err(Verdict::Skipped(why.into()))
}

fn refused(what: &str, error: impl std::fmt::Display) -> Verdict {
    Verdict::Skipped(format!("{what} was refused: {error}"))
}

fn checked(call: &str, result: isize) -> Step<usize> {
    match result {
        -1 => Err(refused(call, nix::errno::Errno::last())),
        _ => Ok(result as usize),
    }
}

//! How a step of a case ends.

use super::report::Verdict;

/// A step of a case, or the verdict that ends the case early.
pub type Step<T = ()> = std::result::Result<T, Verdict>;

pub(super) fn skip<T>(why: impl Into<String>) -> Step<T> {
    Err(Verdict::Skipped(why.into()))
}

pub(super) fn refused(what: &str, error: impl std::fmt::Display) -> Verdict {
    Verdict::Skipped(format!("{what} was refused: {error}"))
}

pub(super) fn checked(call: &str, result: isize) -> Step<usize> {
    match result {
        -1 => Err(refused(call, nix::errno::Errno::last())),
        _ => Ok(result as usize),
    }
}

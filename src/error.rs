//! The one error type: what went wrong, its `errno`, and the remedy.

use std::{fmt, io};

use nix::errno::Errno;

/// The result of a pinfold call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong, or a step was left out.
    InvalidInput,
    /// The range is not mapped, or not with the rights asked for.
    BadMemory,
    /// The memory changed after the lease was taken.
    Stale,
    /// A limit was reached, and evicting could not help.
    Limit,
    /// A driver, device, kernel feature or capability is absent.
    Unavailable,
    /// The object is in use, or the call would have to wait.
    Busy,
    /// The object was inherited through `fork`.
    Forked,
    /// A peer died or did not answer in time.
    Peer,
    /// The system or a driver refused for another reason.
    System,
}

/// An error whose text names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}: {errno:?} ({}){}", errno.desc(), remedy.as_deref().map(|text| format!("; {text}")).unwrap_or_default())]
struct Details {
    kind: ErrorKind,
    errno: Errno,
    cause: String,
    remedy: Option<String>,
}

impl Error {
    /// Makes an error from a positive `errno` and a phrase that says what failed.
    #[cold]
    pub fn new(kind: ErrorKind, errno: i32, cause: impl fmt::Display) -> Self {
        let errno = match Errno::from_raw(errno) {
            Errno::UnknownErrno => Errno::EIO,
            known => known,
        };
        Self(Box::new(Details {
            kind,
            errno,
            cause: cause.to_string(),
            remedy: None,
        }))
    }

    /// Adds what the reader should do about it.
    #[must_use]
    pub fn remedy(mut self, remedy: impl fmt::Display) -> Self {
        self.0.remedy = Some(remedy.to_string());
        self
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The positive `errno`; the C ABI returns its negation.
    pub fn errno(&self) -> i32 {
        self.0.errno as i32
    }

    /// What failed, without the `errno` and the remedy.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// Makes an [`ErrorKind::InvalidInput`] with `EINVAL`.
    pub fn invalid(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, libc::EINVAL, cause)
    }

    /// Makes an [`ErrorKind::System`] with the `errno` of `error`, or `EIO` if it has none.
    pub fn system(error: impl Into<io::Error>, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::System, errno_of(&error.into()), cause)
    }

    /// For the use, in a forked child, of a domain or of something made from one.
    pub(crate) fn inherited(what: &str) -> Self {
        let cause = format!("this {what} was inherited through fork");
        Self::new(ErrorKind::Forked, libc::EPERM, cause).remedy("open a new domain in the child")
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Puts what the caller was doing ahead of the cause.
    pub(crate) fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.cause = format!("{doing}: {}", self.0.cause);
        self
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}

pub(crate) fn errno_of(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EIO)
}

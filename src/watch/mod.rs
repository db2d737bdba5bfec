//! Learning that the pages behind an address have changed.

mod inbox;
mod uffd;

use std::fmt;
use std::sync::Arc;

pub(crate) use self::inbox::{Change, Inbox};
use self::uffd::UffdWatch;
use crate::error::errno_of;
use crate::sys::module::{self, Module};
use crate::{Error, ErrorKind, Result};

/// How a domain learns that memory has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Watch {
    /// The first that works of `Module`, `Uffd` and `None`.
    Auto,
    /// The kernel module: all memory that can be pinned, and no system call on a hit.
    Module,
    /// userfaultfd: private anonymous memory, and one system call on a hit.
    Uffd,
    /// The caller reports every change through [`Domain::invalidate`](crate::Domain::invalidate).
    Manual,
    /// Nothing is watched, so only pre-registered and device memory is cached.
    None,
}

impl Watch {
    pub(crate) const ALL: [Self; 5] = [
        Self::Auto,
        Self::Module,
        Self::Uffd,
        Self::Manual,
        Self::None,
    ];

    /// Its name in `PINFOLD_WATCH`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Module => "module",
            Self::Uffd => "uffd",
            Self::Manual => "manual",
            Self::None => "none",
        }
    }
}

impl fmt::Display for Watch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// A watch at work.
pub(crate) enum Watcher {
    Module(Module),
    Uffd(UffdWatch),
    Manual,
    None,
}

impl Watcher {
    /// Starts a watch. `passed_over` gains the reason for each better one that `Auto` tried.
    pub(crate) fn start(
        watch: Watch,
        inbox: &Arc<Inbox>,
        passed_over: &mut Vec<(Watch, Error)>,
    ) -> Result<Self> {
        match watch {
            Watch::Module => open_module().map(Self::Module),
            Watch::Uffd => UffdWatch::join(inbox).map(Self::Uffd),
            Watch::Manual => Ok(Self::Manual),
            Watch::None => Ok(Self::None),
            Watch::Auto => {
                for watch in [Watch::Module, Watch::Uffd] {
                    match Self::start(watch, inbox, passed_over) {
                        Ok(watcher) => return Ok(watcher),
                        Err(error) => {
                            log::info!("not using the {watch} watch: {error}");
                            passed_over.push((watch, error));
                        }
                    }
                }
                Ok(Self::None)
            }
        }
    }

    pub(crate) fn watch(&self) -> Watch {
        match self {
            Self::Module(_) => Watch::Module,
            Self::Uffd(_) => Watch::Uffd,
            Self::Manual => Watch::Manual,
            Self::None => Watch::None,
        }
    }

    pub(crate) fn module(&self) -> Option<&Module> {
        match self {
            Self::Module(module) => Some(module),
            _ => None,
        }
    }

    /// Waits until every change that has returned to its caller is in the inbox.
    pub(crate) fn catch_up(&self) {
        if let Self::Uffd(uffd) = self {
            uffd.catch_up();
        }
    }
}

fn open_module() -> Result<Module> {
    let path = module::PATH;
    let module = Module::open().map_err(|error| {
        let errno = errno_of(&error);
        Error::new(ErrorKind::Unavailable, errno, format!("cannot use {path}")).remedy(match errno {
            libc::ENOENT | libc::ENODEV | libc::ENXIO => {
                "load the module (`sudo modprobe pinfold`), and pass the device into any container"
            }
            libc::EACCES | libc::EPERM => "let this user, and any container, read and write it",
            _ => "load a pinfold module as new as this library",
        })
    })?;
    check_abi(module.abi()).map(|()| module)
}

/// A newer module only adds to its ABI, so only an older one is refused.
fn check_abi(abi: u32) -> Result<()> {
    let needed = module::ABI_VERSION;
    if abi >= needed {
        return Ok(());
    }
    let cause = format!("the loaded module has ABI {abi}, and this library needs {needed}");
    Err(Error::new(ErrorKind::Unavailable, libc::EPROTO, cause).remedy("upgrade the module"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_older_module_is_refused() {
        assert!(check_abi(module::ABI_VERSION + 1).is_ok());
        let error = check_abi(module::ABI_VERSION - 1).unwrap_err();
        assert!(error.to_string().contains("upgrade the module"), "{error}");
    }
}

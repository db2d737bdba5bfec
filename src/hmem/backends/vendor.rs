//! What the GPU back ends share: binding to a vendor's library, and its errors.

use std::fmt::Display;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_NOW};

use crate::sys::fork::Generation;
use crate::sys::gpu::exit;
use crate::sys::gpu::loaded::Lib;
use crate::{Error, ErrorKind, Result};

/// A vendor's library, from absent through loaded to initialised. It is never unloaded.
///
/// Nothing is locked while it binds, since a library's constructor may call pinfold.
pub(super) struct Vendor<A> {
    lib: Lib,
    /// What to load if the process has not, best first.
    sonames: &'static [&'static str],
    bind: fn(Library) -> Result<A>,
    api: OnceLock<Result<A>>,
    /// The process in which it was first seen initialised.
    started: OnceLock<Generation>,
}

impl<A> Vendor<A> {
    pub const fn new(
        lib: Lib,
        sonames: &'static [&'static str],
        bind: fn(Library) -> Result<A>,
    ) -> Self {
        Self {
            lib,
            sonames,
            bind,
            api: OnceLock::new(),
            started: OnceLock::new(),
        }
    }

    /// Loads the library if need be, and runs `init` on it.
    pub fn start(&self, init: impl FnOnce(&A) -> Result<()>) -> Result<()> {
        if self.started.get().is_some() {
            return self.api().map(drop);
        }
        let api = match self.loaded() {
            Some(api) => api,
            None => self.adopt(load(self.sonames)?),
        };
        init(api.as_ref().map_err(Error::clone)?)?;
        self.mark_started();
        Ok(())
    }

    /// Whether the process has initialised it, by a `probe` that initialises nothing.
    pub fn is_active(&self, probe: impl FnOnce(&A) -> bool) -> bool {
        if let Some(&started) = self.started.get() {
            return !started.is_inherited();
        }
        let active = matches!(self.loaded(), Some(Ok(api)) if probe(api));
        if active {
            self.mark_started();
        }
        active
    }

    /// Whether it was found initialised, after which no call here needs the dynamic loader.
    pub fn is_started(&self) -> bool {
        self.started.get().is_some()
    }

    /// The calls of a library that is bound, initialised or not.
    pub fn bound(&self) -> Option<&A> {
        self.api.get()?.as_ref().ok()
    }

    /// The calls of an initialised library.
    pub fn api(&self) -> Result<&A> {
        match (self.started.get(), self.api.get()) {
            (Some(&started), Some(Ok(api))) if !started.is_inherited() => Ok(api),
            _ => Err(Error::new(
                ErrorKind::Forked,
                libc::EPERM,
                "a GPU's driver does not survive fork",
            )
            .remedy("fork before the first use of a GPU, or exec in the child")),
        }
    }

    fn loaded(&self) -> Option<&Result<A>> {
        self.api.get().or_else(|| {
            let library = self.lib.open_loaded()?;
            Some(self.adopt(library))
        })
    }

    fn adopt(&self, library: Library) -> &Result<A> {
        let api = (self.bind)(library).inspect_err(|error| log::warn!("{error}"));
        self.api.get_or_init(|| api)
    }

    fn mark_started(&self) {
        if self.started.set(Generation::now()).is_ok() {
            exit::install_handler();
        }
    }
}

fn load(sonames: &[&str]) -> Result<Library> {
    // SAFETY: a vendor's library is fit to be loaded on any thread.
    let open = |name: &&str| unsafe { Library::open(Some(*name), RTLD_NOW | libc::RTLD_NODELETE) };
    let mut reasons = Vec::new();
    for attempt in sonames.iter().map(open) {
        match attempt {
            Ok(library) => return Ok(library),
            Err(error) => reasons.push(reason(&error)),
        }
    }
    Err(unavailable(reasons.join("; "))
        .remedy("install the vendor's driver, or add its folder to LD_LIBRARY_PATH"))
}

/// A function that the library may lack.
///
/// # Safety
/// `F` is its type, and the library stays loaded.
pub(super) unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe { library.get::<F>(name) }.ok().map(|found| *found)
}

pub(super) fn too_old(error: libloading::Error) -> Error {
    unavailable(reason(&error)).remedy("upgrade the vendor's driver")
}

fn reason(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

pub(super) fn unavailable(why: impl Display) -> Error {
    let cause = format!("the driver is not available ({why})");
    Error::new(ErrorKind::Unavailable, libc::ENODEV, cause)
}

/// Turns any failure to initialise a library into "not available".
pub(super) fn not_started(error: Error) -> Error {
    let text = error.to_string();
    unavailable(text.split_once(':').map_or(&*text, |(cause, _errno)| cause))
        .remedy("check that the machine has such a GPU, and that this user may open it")
}

/// The error of a driver's call, with the `errno` nearest to its status.
pub(super) fn failed(call: &str, status: impl Display, errno: i32) -> Error {
    let kind = match errno {
        libc::ENOMEM => ErrorKind::Limit,
        libc::ENODEV | libc::EOPNOTSUPP => ErrorKind::Unavailable,
        libc::EINVAL => ErrorKind::InvalidInput,
        libc::EBUSY => ErrorKind::Busy,
        _ => ErrorKind::System,
    };
    Error::new(kind, errno, format!("{call} gave {status}"))
}

/// A dma-buf with its length in bytes.
pub(super) fn measure(dmabuf: OwnedFd) -> Result<(OwnedFd, u64)> {
    let file = File::from(dmabuf);
    let metadata = file.metadata();
    let metadata = metadata.map_err(|error| Error::system(error, "measuring a dma-buf"))?;
    Ok((file.into(), metadata.len()))
}

pub(super) fn one_chunk_only(kind: &str) -> Error {
    crate::hmem::backend::lacks(kind, "dma-buf that spans several allocations")
        .remedy("take each chunk of the range by itself")
}

//! Watching memory for a cache that is not pinfold's.

use std::fmt;
use std::ops::Range;

use super::handle::Domain;
use crate::cache::Owner;
use crate::hmem::cacheable;
use crate::sys::page::{page_size, whole_pages};
use crate::sys::thread::NoCancel;
use crate::watch::{Validator, Watched};
use crate::{Error, ErrorKind, Result};

/// Host memory that is watched, but neither pinned nor registered. It keeps its domain open.
pub struct WatchedRange {
    domain: Domain,
    number: u32,
    pages: Range<usize>,
    validator: Validator,
}

impl Domain {
    /// Watches the pages under these bytes, so that you can tell whether a pin or a registration of
    /// your own still reaches them. It needs no NIC, and counts against no limit on bytes.
    ///
    /// Pin first and watch next, while no other thread changes the memory. Where one may, watch
    /// first, pin, and start again unless the range is unchanged: a first pin can itself replace
    /// pages, by breaking copy-on-write.
    ///
    /// Memory that this domain's watch cannot see is an error.
    ///
    /// ```
    /// let domain = pinfold::Domain::open(&pinfold::Config::default())?;
    /// let buffer = vec![1u8; 1 << 16];
    /// // Register the buffer here.
    /// let range = domain.watch_range(buffer.as_ptr(), buffer.len()).ok();
    /// let may_reuse_the_key = range.as_ref().is_some_and(|range| range.is_unchanged());
    /// # Ok::<(), pinfold::Error>(())
    /// ```
    pub fn watch_range(&self, addr: *const u8, len: usize) -> Result<WatchedRange> {
        let _no_cancel = NoCancel::new();
        WatchedRange::new(self, addr.addr(), len)
            .map_err(|error| error.context(format_args!("cannot watch {len} bytes at {addr:p}")))
    }
}

impl WatchedRange {
    fn new(domain: &Domain, addr: usize, len: usize) -> Result<Self> {
        domain.check_usable()?;
        let end = addr.checked_add(len);
        let end = end.filter(|end| len > 0 && end.checked_add(page_size()).is_some());
        let end = end.ok_or_else(|| {
            Error::invalid("the range is empty, or wraps").remedy("check the length")
        })?;
        if cacheable::resolve(addr, len, None)?.is_some() {
            let error = Error::new(
                ErrorKind::BadMemory,
                libc::EOPNOTSUPP,
                "it is device memory",
            );
            return Err(error.remedy("take a lease on it"));
        }
        let (store, pages) = (domain.store(), whole_pages(&(addr..end)));
        let validators = store.validators();
        let validator = validators.choose(&pages, None);
        let range = Self {
            number: store.change(|_| validators.ranges().insert(&pages))?,
            domain: domain.clone(),
            pages,
            validator,
        };
        validators.arm_range(range.watched())?;
        Ok(range)
    }

    /// Whether a pin of these pages that you hold still reaches what is mapped there.
    ///
    /// A no is final, and may have been needless. A forked child always gets one. It allocates
    /// nothing, and under [`Watch::Module`](crate::Watch::Module) makes no system call.
    pub fn is_unchanged(&self) -> bool {
        let store = self.domain.store();
        // Closing zeroes the module's words, and may have raced with `watch_range`.
        !store.is_inherited()
            && store.validators().is_range_unchanged(self.watched())
            && !store.cache().is_closed()
    }

    fn watched(&self) -> Watched<'_> {
        Watched {
            id: self.number,
            range: self.pages.clone(),
            validator: &self.validator,
        }
    }
}

impl Drop for WatchedRange {
    fn drop(&mut self) {
        if !self.domain.is_inherited() {
            self.domain.store().validators().release_range(self.number);
        }
    }
}

impl fmt::Debug for WatchedRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("WatchedRange");
        fields.field("pages", &self.pages).finish_non_exhaustive()
    }
}

//! A request that has missed, and the region that would serve it.

use std::ops::Range;
use std::sync::Arc;

use super::Inner;
use super::dmabuf::Buffer;
use super::record::{Backing, Guard, Record};
use crate::cache::{Shape, Wanted};
use crate::hmem::{Kind, cacheable};
use crate::sys::page::whole_pages;
use crate::watch::Watcher;
use crate::{Access, Result};

/// After this many registrations that a change overtook, the next is not watched or cached.
pub(super) const WATCHED_ATTEMPTS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Cache,
    Exact,
    Preregister,
}

/// A request, and how far the attempts to serve it have come.
pub(super) struct Ask {
    pub(super) wanted: Wanted,
    pub(super) purpose: Purpose,
    pub(super) buffer: Option<Arc<Buffer>>,
    hint: Option<Kind>,
    pub(super) attempts: u32,
    /// It has been found to be, so this process's mappings can explain a failure.
    pub(super) is_host_memory: bool,
}

impl Ask {
    pub(super) fn new(mut wanted: Wanted, purpose: Purpose) -> Self {
        wanted.rights = Access::from_bits_retain(wanted.rights)
            .with_implied()
            .bits();
        Self {
            wanted,
            purpose,
            buffer: None,
            hint: None,
            attempts: 0,
            is_host_memory: false,
        }
    }

    pub(super) fn hinted(self, hint: Option<Kind>) -> Self {
        Self { hint, ..self }
    }

    pub(super) fn bytes(&self) -> Range<usize> {
        self.wanted.addr..self.wanted.addr + self.wanted.len
    }

    /// Whether even attempts that relied on no watch have been overtaken by changes.
    pub(super) fn is_hopeless(&self) -> bool {
        self.attempts > 2 * WATCHED_ATTEMPTS
    }

    pub(super) fn writes(&self) -> bool {
        self.wanted.rights & Access::LOCAL_WRITE.bits() != 0
    }
}

/// A region that is yet to be made.
pub(super) struct Plan {
    pub(super) shape: Shape,
    pub(super) record: Box<Record>,
    /// The most that its NIC can register at once.
    pub(super) longest: usize,
}

impl Inner {
    /// Finds out what the memory is, and starts to watch it.
    pub(super) fn plan(&self, ask: &mut Ask) -> Result<Plan> {
        let Wanted {
            nic,
            addr,
            len,
            rights,
        } = ask.wanted;
        let (bytes, longest) = (ask.bytes(), self.nics.get(nic)?.max_len);
        super::explain::check_length(len, longest)?;
        let pages = whole_pages(&bytes);
        let watched = ask.attempts < WATCHED_ATTEMPTS;
        let (span, guard, backing) = if let Some(buffer) = &ask.buffer {
            (
                pages.start..pages.end.min(buffer.len),
                Guard::DmaBuf,
                Some(Backing::DmaBuf(buffer.clone())),
            )
        } else if let Some(device) = cacheable::resolve(addr, len, ask.hint)? {
            device.prepare()?;
            (
                device.span(),
                Guard::Device,
                Some(Backing::Device(Arc::new(device))),
            )
        } else {
            let guard = match &self.watcher {
                Watcher::Module(_) if watched => Guard::Module,
                Watcher::Uffd(uffd) if watched && uffd.arm(&pages) => Guard::Uffd,
                Watcher::Manual => Guard::Caller,
                _ => Guard::Blind,
            };
            ask.is_host_memory = true;
            (pages, guard, None)
        };
        let shape = Shape {
            range: if ask.purpose == Purpose::Exact || span.len() > longest {
                bytes
            } else {
                span
            },
            rights,
            shared: match ask.purpose {
                Purpose::Cache => watched && guard != Guard::Blind,
                Purpose::Exact => false,
                Purpose::Preregister => true,
            },
            addressed: guard != Guard::DmaBuf,
            charged: backing.is_none(),
        };
        Ok(Plan {
            shape,
            record: Record::new(guard, backing),
            longest,
        })
    }
}

//! Running the caller's code: its registrars, and its listeners for the death of keys.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use super::Nic;
use super::record::Grant;
use crate::{Error, ErrorKind, Keys, Result};

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Whether a registrar has called back in. This thread must then not wait for its own work.
pub(super) fn in_callback() -> bool {
    IN_CALLBACK.get()
}

/// Runs the caller's code. A panic in it must not strand a region half made or half destroyed.
pub(super) fn call_out<R>(callback: impl FnOnce() -> Result<R>) -> Result<R> {
    let outer = IN_CALLBACK.replace(true);
    let result = catch_unwind(AssertUnwindSafe(callback));
    IN_CALLBACK.set(outer);
    result.unwrap_or_else(|_| {
        Err(Error::new(
            ErrorKind::System,
            libc::EIO,
            "a callback panicked",
        ))
    })
}

/// A key that is about to stop working.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadKey {
    /// The NIC that it belongs to.
    pub nic: Nic,
    /// The keys.
    pub keys: Keys,
    /// The registrar's handle for them.
    pub cookie: usize,
    /// The bytes that they covered.
    pub range: Range<usize>,
}

type Listener = Box<dyn Fn(&DeadKey) + Send + Sync>;

/// Callbacks, in a list that only grows, so that none is called under a lock.
#[derive(Default)]
pub(super) struct Listeners(OnceLock<Box<(Listener, Listeners)>>);

impl Listeners {
    pub(super) fn push(&self, listener: Listener) {
        let (mut last, mut link) = (self, Box::new((listener, Self::default())));
        while let Err(refused) = last.0.set(link) {
            (last, link) = (&last.0.wait().1, refused);
        }
    }

    fn iter(&self) -> impl Iterator<Item = &Listener> {
        std::iter::successors(self.0.get(), |link| link.1.0.get()).map(|link| &link.0)
    }

    /// Tells each that a key is about to be deregistered.
    pub(super) fn announce(&self, grant: &Grant, range: &Range<usize>) {
        for listener in self.iter() {
            let _ = call_out(|| {
                listener(&DeadKey {
                    nic: Nic::new(grant.nic),
                    keys: grant.registration.keys,
                    cookie: grant.registration.cookie,
                    range: range.clone(),
                });
                Ok(())
            });
        }
    }
}

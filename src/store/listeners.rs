//! The caller's listeners for the death of keys.

use std::ops::Range;
use std::sync::OnceLock;

use super::mr::Mr;
use super::nics::Nic;
use crate::Keys;
use crate::callback::call_out;

/// A key that is about to stop working.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadKey {
    /// The NIC that it belongs to.
    pub nic: Nic,
    /// The keys.
    pub keys: Keys,
    /// The registrar's handle for them. Zero for a memory window, of which only the remote key dies.
    pub cookie: usize,
    /// The bytes that they covered.
    pub range: Range<usize>,
}

type Listener = Box<dyn Fn(&DeadKey) + Send + Sync>;

/// Callbacks, in a list that only grows, so that none is called under a lock.
#[derive(Default)]
pub(crate) struct Listeners(OnceLock<Box<(Listener, Listeners)>>);

impl Listeners {
    pub(crate) fn push(&self, listener: Listener) {
        let (mut last, mut link) = (self, Box::new((listener, Self::default())));
        while let Err(refused) = last.0.set(link) {
            (last, link) = (&last.0.wait().1, refused);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.get().is_none()
    }

    fn iter(&self) -> impl Iterator<Item = &Listener> {
        std::iter::successors(self.0.get(), |link| link.1.0.get()).map(|link| &link.0)
    }

    /// Tells each that a key is about to be deregistered.
    pub(super) fn announce(&self, mr: &Mr, range: &Range<usize>) {
        for listener in self.iter() {
            let _ = call_out(|| {
                listener(&DeadKey {
                    nic: Nic::new(mr.nic),
                    keys: mr.registration.keys,
                    cookie: mr.registration.cookie,
                    range: range.clone(),
                });
                Ok(())
            });
        }
    }
}

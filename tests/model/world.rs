//! The least of a domain that drives the cache, with a NIC whose keys loom watches.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::thread::JoinHandle;

use crate::Keys;
use crate::cache::{Cache, Locked, Opening, Payload, Shape, Slot, Usage, Wanted};
use crate::sys::platform::{AtomicU32, THREAD};

const LEN: usize = 4096;

pub type Lease = (Keys, &'static Slot);

pub struct World {
    /// A region's payload is its key.
    cache: Cache<usize>,
    pub doubt: AtomicU32,
    /// For each key that works, its buffer. Loom fails any use that races with deregistering.
    nic: [UnsafeCell<Option<usize>>; 4],
}

impl Payload for usize {
    fn other_keys(&self, _: u32) -> Option<Keys> {
        None
    }
}

fn range(buffer: usize) -> Range<usize> {
    (buffer + 1) * LEN..(buffer + 2) * LEN
}

fn wanted(buffer: usize) -> Wanted {
    Wanted {
        nic: 0,
        addr: range(buffer).start,
        len: LEN,
        rights: 0,
    }
}

impl World {
    pub fn new(max_regions: u64) -> &'static Self {
        let limits = Usage {
            regions: max_regions,
            bytes: u64::MAX,
            charged: u64::MAX,
        };
        Box::leak(Box::new(Self {
            cache: Cache::new(limits, false, Box::leak(Box::default())).unwrap(),
            doubt: AtomicU32::new(0),
            nic: Default::default(),
        }))
    }

    /// Runs `work` on another thread, which has the lane that `seat` made for `thread`, if any.
    pub fn spawn<R: 'static>(
        &'static self,
        thread: usize,
        work: impl FnOnce() -> R + 'static,
    ) -> JoinHandle<R> {
        loom::thread::spawn(move || {
            THREAD.with(|pointer| pointer.set(thread));
            work()
        })
    }

    pub fn seat(&self, thread: usize) {
        let own = THREAD.with(|pointer| pointer.replace(thread));
        self.cache.lock().free_slot(std::ptr::null()).unwrap();
        THREAD.with(|pointer| pointer.set(own));
    }

    fn change<R>(&self, change: impl FnOnce(&mut Locked<'_, usize>) -> R) -> R {
        let mut cache = self.cache.lock();
        let result = change(&mut cache);
        let doomed = cache.collect();
        drop(cache);
        if !doomed.is_empty() {
            doomed
                .iter()
                .for_each(|region| self.set_key(*region.payload, None));
            self.cache
                .lock()
                .recycle(doomed.iter().map(|region| region.id));
        }
        result
    }

    fn set_key(&self, key: usize, buffer: Option<usize>) {
        // SAFETY: loom checks that nothing races with this.
        let was = self.nic[key].with_mut(|entry| unsafe { entry.replace(buffer) });
        assert_ne!(
            was.is_some(),
            buffer.is_some(),
            "registered or deregistered twice"
        );
    }

    pub fn buffer_of(&self, key: usize) -> Option<usize> {
        // SAFETY: loom checks that nothing races with this.
        self.nic[key].with(|entry| unsafe { *entry })
    }

    pub fn miss(&self, buffer: usize, key: usize) -> Lease {
        let shape = Shape {
            range: range(buffer),
            rights: 0,
            shared: true,
            addressed: true,
            charged: false,
        };
        self.change(|cache| {
            cache.make_room(Usage {
                regions: 1,
                ..Usage::default()
            })
        });
        let (slot, id) = self.change(|cache| {
            let slot = cache.free_slot(std::ptr::null()).unwrap();
            // SAFETY: the world is never dropped.
            let id =
                unsafe { cache.insert(&shape, Box::new(key), &self.doubt, slot, &shape.range) };
            (slot, id.unwrap())
        });
        self.set_key(key, Some(buffer));
        let keys = Keys {
            lkey: key as u64,
            rkey: 0,
        };
        self.change(|cache| {
            cache.open(
                id,
                slot,
                Opening {
                    nic: 0,
                    keys,
                    probed: false,
                    promised: false,
                },
            )
        });
        (keys, slot)
    }

    /// Both lock-free ways, as an acquire tries them.
    pub fn hit(&self, buffer: usize) -> Option<Lease> {
        let search = || self.cache.search(wanted(buffer), |_| true);
        self.cache.hit(wanted(buffer)).or_else(search)
    }

    /// Moves bytes through a lease, releases it, and gives its key.
    pub fn finish(&self, (keys, slot): Lease, buffer: usize) -> u64 {
        assert_eq!(
            self.buffer_of(keys.lkey as usize),
            Some(buffer),
            "a held key is dead or wrong"
        );
        if slot.clear() && slot.must_settle() {
            self.change(|cache| {
                cache.settle(slot);
                cache.trim();
            });
        }
        keys.lkey
    }

    pub fn invalidate(&self, buffer: usize) {
        self.change(|cache| cache.invalidate(&range(buffer), |_| true));
    }

    /// Applies a change that was posted by raising `doubt`.
    pub fn drain(&self, buffer: usize) {
        self.change(|cache| {
            cache.invalidate(&range(buffer), |_| true);
            self.doubt.store(0, SeqCst);
        });
    }

    /// The keys that work once the reaper has done only what it was woken for.
    pub fn live_keys(&self) -> Vec<usize> {
        assert_eq!(self.doubt.load(Relaxed), 0);
        if self.cache.is_unsettled() {
            self.change(|cache| {
                cache.settle_all();
                cache.trim();
            });
        }
        (0..self.nic.len())
            .filter(|&key| self.buffer_of(key).is_some())
            .collect()
    }
}

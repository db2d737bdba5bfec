//! Opening and closing a domain, and the threads that come and go in between.

use std::cell::RefCell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::{io, ptr, thread};

use super::board::Board;
use super::inner::{Inner, Locked, RECHECK, in_callback};
use super::{Config, summary};
use crate::cache::{Cache, Slot, SlotPool};
use crate::error::errno_of;
use crate::nic::verbs::Pd;
use crate::sys::fork::{Generation, PerProcess};
use crate::sys::membarrier;
use crate::sys::platform::THREADS;
use crate::sys::sync::lock;
use crate::sys::thread::spawn_quiet;
use crate::watch::{Inbox, Watcher};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
struct Process {
    /// Keeps each domain until it is closed and its last lease is released.
    domains: Mutex<Vec<Arc<Inner>>>,
    opened: AtomicU64,
    slots: SlotPool,
}

static PROCESS: PerProcess<Process> = PerProcess::new();

/// The process's domains that `wanted` picks.
pub(super) fn domains(wanted: impl Fn(&Inner) -> bool) -> Vec<Arc<Inner>> {
    let all = lock(&PROCESS.get().domains);
    all.iter().filter(|inner| wanted(inner)).cloned().collect()
}

/// The domains in which this thread has a lane.
struct Lanes(Vec<Weak<Inner>>);

impl Drop for Lanes {
    fn drop(&mut self) {
        for inner in self.0.iter().filter_map(Weak::upgrade) {
            if !inner.is_inherited() {
                inner.cache.lock().leave_lane();
            }
        }
    }
}

thread_local! {
    static LANES: RefCell<Lanes> = const { RefCell::new(Lanes(Vec::new())) };
}

fn out_of_resources(error: io::Error) -> Error {
    Error::system(
        error,
        "cannot get the memory, files or thread that a domain needs",
    )
    .remedy("check `ulimit -v`, `ulimit -n` and `ulimit -u`")
}

impl Inner {
    pub(super) fn open(config: &Config) -> Result<Arc<Self>> {
        let settings = config.resolve()?;
        let process = PROCESS.get();
        let inbox = Arc::new(Inbox::new().map_err(out_of_resources)?);
        let mut passed_over = Vec::new();
        let watcher =
            Watcher::start(settings.watch, &inbox, &mut passed_over).map_err(|error| {
                error.context(format_args!(
                    "the {} watch is not available",
                    settings.watch
                ))
            })?;
        let cache = Cache::new(settings.limits, !membarrier::enable(), &process.slots)
            .map_err(out_of_resources)?;

        if settings.stats {
            summary::print_at_exit();
        }
        let inner = Arc::new_cyclic(|this| Self {
            number: process.opened.fetch_add(1, Relaxed),
            owes_summary: AtomicBool::new(settings.stats),
            cache,
            watcher,
            inbox,
            settings,
            passed_over,
            generation: Generation::now(),
            closed: AtomicBool::new(false),
            this: this.clone(),
            nics: Default::default(),
            mourners: Default::default(),
            counters: Default::default(),
            handles: AtomicUsize::new(1),
            reaper: Mutex::new(None),
            devices: Default::default(),
            dmabufs: Default::default(),
            region_keys: Mutex::default(),
        });
        let board = Board::new(inner.number, inner.inbox.bell());
        let reaped = Arc::clone(&inner);
        let reaper = spawn_quiet("pinfold-reaper", move || reaped.reap_until_closed(board));
        *lock(&inner.reaper) = Some(reaper.map_err(out_of_resources)?);
        lock(&process.domains).push(Arc::clone(&inner));
        Ok(inner)
    }

    /// A free slot of this thread's. Mark it before unlocking.
    pub(super) fn free_slot(&self, cache: &mut Locked<'_>) -> Result<&'static Slot> {
        // Checked under the lock, so that no region is made after the closing flush.
        self.check_usable()?;
        if !cache.has_lane() {
            // A thread that is already exiting keeps its lane, for the next with its pointer.
            let _ = LANES.try_with(|lanes| {
                let Lanes(lanes) = &mut *lanes.borrow_mut();
                lanes.retain(|inner| inner.strong_count() > 0);
                lanes.push(self.this.clone());
            });
        }
        cache
            .free_slot(ptr::from_ref(self).cast())
            .map_err(|error| match errno_of(&error) {
                libc::EUSERS => Error::new(
                    ErrorKind::Limit,
                    libc::EUSERS,
                    format!("{THREADS} threads use this domain already"),
                )
                .remedy("spread them over several domains"),
                _ => out_of_resources(error),
            })
    }

    pub(super) fn close(&self) -> Result<()> {
        if self.is_inherited() {
            return Ok(());
        }
        let busy =
            |cause, remedy| Err(Error::new(ErrorKind::Busy, libc::EBUSY, cause).remedy(remedy));
        let leases = self.cache.lock().leases();
        if leases > 0 {
            let cause = format!(
                "cannot close a domain that has {leases} leases or pre-registered pieces out"
            );
            return busy(cause, "release them first");
        }
        if self.handles.load(SeqCst) > 1 {
            return busy(
                "cannot close a domain that is still in use".into(),
                "destroy what was made from it first",
            );
        }
        self.shut_down();
        Ok(())
    }

    pub(super) fn shut_down(&self) {
        self.print_summary();
        self.closed.store(true, SeqCst);
        self.inbox.ring();
        let reaper = lock(&self.reaper).take();
        if let Some(reaper) = reaper.filter(|reaper| reaper.thread().id() != thread::current().id())
        {
            reaper.thread().unpark();
            let _ = reaper.join();
        }
        self.change(|cache| {
            cache.settle_all();
            cache.flush(true);
        });
        self.nics.verbs().for_each(Pd::release_whole_address_space);
        // No registrar may be called once `close` has returned, on any thread.
        let mut cache = self.cache.lock();
        while cache.dying() > 0 && !in_callback() {
            cache = cache.wait(RECHECK);
        }
        self.finish_if_empty(cache);
    }

    /// Lets go of a closed domain, once its last region is gone. The caller keeps it alive.
    pub(super) fn finish_if_empty(&self, cache: Locked<'_>) {
        if !self.closed.load(Relaxed) || cache.usage().regions + cache.dying() > 0 {
            return;
        }
        if let Some(module) = self.watcher.module() {
            // A forked child may keep the file open, and with it the caller's protection domains.
            let _ = module.close();
        }
        drop(cache);
        lock(&PROCESS.get().domains).retain(|inner| !ptr::eq(&**inner, self));
    }
}

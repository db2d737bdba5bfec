//! Opening and closing a domain.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::{io, ptr, thread};

use super::board::Board;
use super::inner::{Inner, Locked, RECHECK};
use super::process::PROCESS;
use super::{Config, summary};
use crate::cache::Cache;
use crate::callback::in_callback;
use crate::nic::verbs::Pd;
use crate::sys::fork::Generation;
use crate::sys::membarrier;
use crate::sys::sync::lock;
use crate::sys::thread::spawn_quiet;
use crate::watch::{Inbox, Watcher};
use crate::{Error, ErrorKind, Result};

pub(super) fn out_of_resources(error: io::Error) -> Error {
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
            listeners: Default::default(),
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

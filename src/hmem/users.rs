//! Counting each kind's open drivers, so that the first initialises it and the last cleans it up.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::exclusive::{Exclusive, cannot_wait};
use super::ipc;
use super::kind::Kind;
use crate::Result;
use crate::sys::fork::PerProcess;
use crate::sys::sync::lock;

/// Each kind has its own, so that a user's kind can be built on another.
#[derive(Default)]
struct Users {
    count: Mutex<Count>,
    /// Orders `init` against `cleanup`.
    change: Exclusive,
}

#[derive(Default)]
struct Count {
    drivers: usize,
    is_initialised: bool,
}

impl Users {
    fn of(kind: Kind) -> Arc<Self> {
        static ALL: PerProcess<Mutex<HashMap<Kind, Arc<Users>>>> = PerProcess::new();
        Arc::clone(ALL.lock().entry(kind).or_default())
    }

    fn add_if_initialised(&self) -> bool {
        let mut count = lock(&self.count);
        count.drivers += usize::from(count.is_initialised);
        count.is_initialised
    }
}

pub(super) fn add(kind: Kind) -> Result<()> {
    let users = Users::of(kind);
    if users.add_if_initialised() {
        return Ok(());
    }
    // A built-in `init` may wait for the dynamic loader, so no thread may wait for it. It can be
    // repeated, and `cleanup` does not undo it.
    let is_custom = matches!(kind, Kind::Custom(_));
    if !is_custom {
        kind.backend().init()?;
    }
    let busy = || cannot_wait(format_args!("the {kind} driver is opened or closed"));
    // System memory has no `cleanup` to wait for.
    let changing = (kind != Kind::System).then(|| users.change.begin().ok_or_else(busy));
    let _changing = changing.transpose()?;
    if !users.add_if_initialised() {
        if is_custom {
            kind.backend().init()?;
        }
        let mut count = lock(&users.count);
        count.drivers += 1;
        count.is_initialised = true;
    }
    Ok(())
}

pub(super) fn remove(kind: Kind) {
    let users = Users::of(kind);
    let mut count = lock(&users.count);
    count.drivers -= 1;
    if count.drivers > 0 {
        return;
    }
    // Work in progress is an `add`, which then takes over the initialised driver.
    let Some(_changing) = users.change.try_begin() else {
        return;
    };
    count.is_initialised = false;
    drop(count);
    ipc::close_idle_of(kind);
    kind.backend().cleanup();
}

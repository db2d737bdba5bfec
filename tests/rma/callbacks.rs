//! The caller's code calls back into the team, the spaces and the domain.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use memmap2::MmapRaw;
use pinfold::hmem::{AllocationInfo, Backend, BasePtr, Device, DeviceInfo, Flags, Kind, Place};
use pinfold::rma::{Endpoint, MemoryKind, Segment, Team, TeamOptions};
use pinfold::space::{Space, Spaces};
use pinfold::{Access, Domain, Result};

use crate::assert_fails;
use crate::ranks::assert_holds;
use crate::steps::alone;
use crate::support::open;

thread_local! {
    static HOOK: RefCell<Option<Box<dyn FnOnce()>>> = const { RefCell::new(None) };
}

/// Runs `body`, and checks that a callback on this thread ran `hook` to its end meanwhile.
#[track_caller]
pub fn with_hook<R>(hook: impl FnOnce() + 'static, body: impl FnOnce() -> R) -> R {
    let has_run = Rc::new(AtomicBool::new(false));
    let flag = Rc::clone(&has_run);
    HOOK.set(Some(Box::new(move || {
        hook();
        flag.store(true, SeqCst);
    })));
    let result = body();
    assert!(has_run.load(SeqCst), "the hook did not run, or panicked");
    result
}

pub fn run_hook() {
    if let Ok(Some(hook)) = HOOK.try_with(RefCell::take) {
        hook();
    }
}

type CopyHook = (Vec<Range<usize>>, Arc<dyn Fn() + Send + Sync>);
static COPY_HOOK: Mutex<Option<CopyHook>> = Mutex::new(None);

/// Runs `body`, while each copy to or from these segments of [`hooked_space`] runs `hook`, on whatever
/// thread. Gives how many did so to the hook's end.
pub fn on_every_copy_of(
    segments: &[&Segment],
    hook: impl Fn() + Send + Sync + 'static,
    body: impl FnOnce(),
) -> usize {
    let (count, ranges) = (
        Arc::new(AtomicUsize::new(0)),
        segments
            .iter()
            .map(|one| one.addr()..one.addr() + one.len()),
    );
    let counted = Arc::clone(&count);
    *COPY_HOOK.lock().unwrap() = Some((
        ranges.collect(),
        Arc::new(move || {
            hook();
            counted.fetch_add(1, SeqCst);
        }),
    ));
    body();
    drop(COPY_HOOK.lock().unwrap().take());
    count.load(SeqCst)
}

/// A hook that takes each lock of the team, the spaces and the domain.
pub fn calling_back(domain: &Domain, team: &Team) -> impl FnOnce() + Send + 'static {
    let (domain, team) = (domain.clone(), team.clone());
    move || {
        team.progress().unwrap();
        let _ = (team.stats(), team.remote(team.rank(), 0), domain.stats());
        let segment = MemoryKind::new(&domain, Space::Host)
            .unwrap()
            .allocate(1)
            .unwrap();
        let _ = team.endpoint(&[]).unwrap().bind(&segment).unwrap();
        let slot = Spaces::new(&domain).allocate(Space::Host, 1, Access::empty());
        slot.unwrap().free().unwrap();
        domain.flush().unwrap();
    }
}

/// A kind of memory whose copies run the hook. It is managed, so that no NIC registers it.
#[derive(Default)]
struct Hooked(Mutex<BTreeMap<usize, MmapRaw>>);

pub fn hooked_space() -> Space {
    static KIND: LazyLock<Kind> = LazyLock::new(|| Kind::add(Hooked::default()).unwrap());
    Device {
        kind: *KIND,
        index: 0,
    }
    .into()
}

// SAFETY: its allocations are mappings of their own, which last until they are freed.
unsafe impl Backend for Hooked {
    fn name(&self) -> &'static str {
        "hooked"
    }

    fn init(&self) -> Result<()> {
        Ok(())
    }

    fn device_count(&self) -> Result<u32> {
        Ok(1)
    }

    fn device_info(&self, _: u32) -> Result<DeviceInfo> {
        let mut info = DeviceInfo::default();
        info.capacity = 1 << 30;
        Ok(info)
    }

    fn allocate(&self, _: u32, len: usize) -> Result<usize> {
        let map = MmapRaw::from(memmap2::MmapMut::map_anon(len).unwrap());
        let base = map.as_ptr() as usize;
        self.0.lock().unwrap().insert(base, map);
        Ok(base)
    }

    unsafe fn free(&self, base: BasePtr<'_>) -> Result<()> {
        self.0.lock().unwrap().remove(&base.ptr().addr()).unwrap();
        Ok(())
    }

    fn query(&self, addr: usize) -> Result<Option<AllocationInfo>> {
        let all = self.0.lock().unwrap();
        let nearest = all.range(..=addr).next_back();
        Ok(nearest
            .filter(|&(base, map)| addr < base + map.len())
            .map(|(&base, map)| {
                AllocationInfo::new(0, base, map.len(), base as u64, Flags::MANAGED)
            }))
    }

    fn copy(&self, _: u32, to: Place<'_>, from: Place<'_>) -> Result<()> {
        let is_in =
            |range: &Range<usize>| range.contains(&to.addr()) || range.contains(&from.addr());
        let hook = COPY_HOOK.lock().unwrap().clone();
        hook.iter()
            .filter(|(ranges, _)| ranges.iter().any(is_in))
            .for_each(|(_, hook)| hook());
        run_hook();
        // SAFETY: both sides are mapped in the host, and are of one length.
        unsafe { std::ptr::copy(from.addr() as *const u8, to.addr() as *mut u8, to.len()) };
        Ok(())
    }

    fn fill(&self, _: u32, to: Place<'_>, byte: u8) -> Result<()> {
        // SAFETY: it is mapped in the host.
        unsafe { (to.addr() as *mut u8).write_bytes(byte, to.len()) };
        Ok(())
    }
}

fn team_of_one(space: Space) -> (Domain, Team, Endpoint, MemoryKind) {
    let domain = open("watch=none");
    let team = Team::new(&domain, 0, 1, &TeamOptions::default()).unwrap();
    let (endpoint, kind) = (
        team.endpoint(&[]).unwrap(),
        MemoryKind::new(&domain, space).unwrap(),
    );
    (domain, team, endpoint, kind)
}

#[test]
fn an_all_gather_may_use_its_team_but_not_publish() {
    let (domain, team, endpoint, kind) = team_of_one(Space::Host);
    let mut gather = |mine: &[u8], all: &mut [u8]| {
        calling_back(&domain, &team)();
        assert_fails(
            team.publish(&[], &mut alone),
            libc::EDEADLK,
            "its team is publishing",
        );
        alone(mine, all)
    };
    let _segment = endpoint.attach(&kind, 10, &mut gather).unwrap();
    assert_eq!(team.remote(0, 0).unwrap().size(), 10);

    let mut broken = |_: &[u8], _: &mut [u8]| panic!("in the all-gather");
    assert_fails(team.publish(&[], &mut broken), libc::EIO, "panicked");
    team.publish(&[], &mut alone).unwrap();
}

#[test]
fn threads_take_turns_at_publishing() {
    let ((_, team, ..), is_gathering) = (team_of_one(Space::Host), AtomicBool::new(false));
    let gather = |mine: &[u8], all: &mut [u8]| {
        assert!(!is_gathering.swap(true, SeqCst));
        thread::sleep(Duration::from_millis(5));
        is_gathering.store(false, SeqCst);
        alone(mine, all)
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| team.publish(&[], &mut { gather }).unwrap());
        }
    });
}

#[test]
fn a_back_end_may_use_the_team_and_destroy_the_segment_that_it_copies() {
    let (domain, team, endpoint, kind) = team_of_one(hooked_space());
    let segment = endpoint.attach(&kind, 10, &mut alone).unwrap();
    let own = team.remote(0, 0).unwrap();
    with_hook(calling_back(&domain, &team), || {
        endpoint.put(&own, 0, b"hello")
    })
    .unwrap();
    assert_holds(&segment, 0, b"hello");

    HOOK.set(Some(Box::new(|| panic!("in the back end"))));
    assert_fails(endpoint.put(&own, 0, b"other"), libc::EIO, "panicked");

    let mut seen = [0; 5];
    with_hook(
        || segment.destroy().unwrap(),
        || endpoint.get(&own, 0, &mut seen),
    )
    .unwrap();
    assert_eq!(&seen, b"hello");
    assert_fails(endpoint.put(&own, 0, b"x"), libc::ESTALE, "was destroyed");
}

#[test]
fn destroying_a_segment_waits_for_another_threads_copy() {
    static HAS_COPIED: AtomicBool = AtomicBool::new(false);
    let (_, team, endpoint, kind) = team_of_one(hooked_space());
    let segment = endpoint.attach(&kind, 10, &mut alone).unwrap();
    let (own, (started, copy_started)) = (team.remote(0, 0).unwrap(), mpsc::channel());
    let slow_copy = move || {
        started.send(()).unwrap();
        crate::support::eventually("the segment's end", || team.remote(0, 0).is_err());
        thread::sleep(Duration::from_millis(50));
        HAS_COPIED.store(true, SeqCst);
    };
    thread::scope(|scope| {
        scope.spawn(|| with_hook(slow_copy, || endpoint.put(&own, 0, b"x")).unwrap());
        copy_started.recv().unwrap();
        segment.destroy().unwrap();
        assert!(HAS_COPIED.load(SeqCst));
    });
}

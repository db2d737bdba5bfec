//! Model-checks the cache's own source with loom: hit, release, evict and invalidate.

#[allow(dead_code, unused_imports)]
#[path = "../../src/cache/mod.rs"]
mod cache;
mod platform;
mod world;

mod sys {
    pub(crate) use crate::platform;
}

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use pinfold::Keys;
use world::World;

const OTHER: usize = 4;
const THIRD: usize = 6;

/// `LOOM_MAX_PREEMPTIONS` deepens the search.
fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 10_000;
    builder.check(model);
}

/// A cache that holds buffer 0 under key 0, idle.
fn warm(max_regions: u64) -> &'static World {
    let world = World::new(max_regions);
    world.seat(OTHER);
    world.finish(world.miss(0, 0), 0);
    world
}

fn hit_races_invalidate(outcomes: &'static [AtomicUsize; 2]) {
    check(move || {
        let world = warm(4);
        let hitter = world.spawn(OTHER, move || {
            world.hit(0).map(|lease| world.finish(lease, 0))
        });
        world.invalidate(0);
        assert!(world.hit(0).is_none());
        outcomes[usize::from(hitter.join().unwrap().is_some())].fetch_add(1, Relaxed);
        assert_eq!(world.live_keys(), [0; 0]);
    });
}

#[test]
fn a_hit_keeps_its_key_through_an_invalidation() {
    static OUTCOMES: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    hit_races_invalidate(&OUTCOMES);
    assert!(
        OUTCOMES.iter().all(|count| count.load(Relaxed) > 0),
        "{OUTCOMES:?}"
    );
}

#[test]
#[should_panic]
fn the_model_notices_a_missing_heavy_fence() {
    static OUTCOMES: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    platform::SABOTAGED.set(true);
    hit_races_invalidate(&OUTCOMES);
}

#[test]
fn a_release_on_a_thread_with_no_lane_is_never_missed() {
    check(|| {
        let world = World::new(4);
        let lease = world.miss(0, 0);
        let releaser = world.spawn(OTHER, move || world.finish(lease, 0));
        world.invalidate(0);
        releaser.join().unwrap();
        assert_eq!(world.live_keys(), [0; 0]);
    });
}

#[test]
fn a_slot_can_be_reused_while_its_last_release_is_settling() {
    check(|| {
        let world = warm(4);
        let lease = world.miss(1, 1);
        world.invalidate(1);
        let releaser = world.spawn(THIRD, move || world.finish(lease, 1));
        let lease = world.hit(0).unwrap();
        world.invalidate(0);
        world.finish(lease, 0);
        releaser.join().unwrap();
        assert_eq!(world.live_keys(), [0; 0]);
    });
}

#[test]
fn a_hit_is_not_fooled_by_a_region_that_is_evicted_and_reused() {
    check(|| {
        let world = warm(1);
        let hitter = world.spawn(OTHER, move || {
            world.hit(0).map(|lease| world.finish(lease, 0))
        });
        world.finish(world.miss(1, 1), 1);
        hitter.join().unwrap();
        assert_eq!(world.live_keys().len(), 1);
    });
}

#[test]
fn a_hit_finds_its_key_or_none_while_the_index_grows() {
    check(|| {
        let world = warm(4);
        world.finish(world.miss(1, 1), 1);
        let hitter = world.spawn(OTHER, move || {
            world.hit(0).map(|lease| world.finish(lease, 0))
        });
        world.finish(world.miss(2, 2), 2);
        hitter.join().unwrap();
        assert_eq!(world.live_keys(), [0, 1, 2]);
    });
}

#[test]
fn a_posted_change_is_seen_even_as_it_is_applied() {
    check(|| {
        let world = warm(4);
        world.doubt.store(1, SeqCst);
        let hitter = world.spawn(OTHER, move || world.hit(0).is_some());
        world.drain(0);
        assert!(!hitter.join().unwrap(), "a stale key");
        assert_eq!(world.live_keys(), [0; 0]);
    });
}

//! The monitor's subscriptions, under a model of libfabric's caches (`util_mr_cache.c`).

#[allow(dead_code)]
#[path = "../src/monitor/subscriptions.rs"]
mod subscriptions;

use std::collections::VecDeque;

use pinfold::{Config, Domain, Watch};

use self::subscriptions::{Span, Subscriptions};

/// No page is larger.
const STRIDE: usize = 1 << 16;
const ENTRIES: usize = 4;
const BUDGET: usize = 16;

struct Model {
    domain: Domain,
    monitor: Subscriptions,
    unsubscribes: bool,
    /// For each buffer, how often it has been remapped.
    mappings: Vec<u32>,
    /// Each domain's entries, oldest first: a buffer, and the mapping that was registered.
    caches: [VecDeque<(usize, u32)>; 3],
    /// The notifying thread has taken this span, and perhaps has told libfabric.
    in_hand: Option<(Span, bool)>,
    registrations: usize,
}

fn span(buffer: usize) -> Span {
    ((buffer + 1) * STRIDE, 100)
}

impl Model {
    fn new(unsubscribes: bool, buffers: usize) -> Self {
        let mut config = Config::default();
        config.watch = Some(Watch::Manual);
        let domain = Domain::open(&config).unwrap();
        Self {
            monitor: Subscriptions::new(domain.clone(), BUDGET),
            domain,
            unsubscribes,
            mappings: vec![0; buffers],
            caches: Default::default(),
            in_hand: None,
            registrations: 0,
        }
    }

    fn remap(&mut self, buffer: usize) {
        self.mappings[buffer] += 1;
        self.domain.invalidate(span(buffer).0 as _, 1).unwrap();
    }

    fn uncache(&mut self, cache: usize, index: usize) {
        let (buffer, _) = self.caches[cache].remove(index).unwrap();
        if self.unsubscribes {
            self.monitor.unsubscribe(span(buffer));
        }
    }

    fn register(&mut self, cache: usize, buffer: usize) {
        let mapping = self.mappings[buffer];
        if let Some(index) = self.caches[cache]
            .iter()
            .position(|entry| entry.0 == buffer)
        {
            if self.monitor.validate(span(buffer)) {
                return assert_eq!(self.caches[cache][index].1, mapping, "a stale key");
            }
            self.uncache(cache, index);
        }
        if self.caches[cache].len() == ENTRIES {
            self.uncache(cache, 0);
        }
        self.registrations += 1;
        self.caches[cache].push_back((buffer, mapping));
        if !self.monitor.subscribe(span(buffer)) {
            self.uncache(cache, self.caches[cache].len() - 1);
        }
    }

    /// One step of the notifying thread, between any two of which libfabric may run.
    fn step(&mut self) {
        match self.in_hand.take() {
            None => {
                self.monitor.sweep_step();
                self.in_hand = self.monitor.next_retired().map(|span| (span, false));
            }
            Some((retired, false)) => {
                for cache in 0..self.caches.len() {
                    let mut entries = self.caches[cache].iter();
                    if let Some(index) = entries.position(|entry| span(entry.0) == retired) {
                        self.uncache(cache, index);
                    }
                }
                self.in_hand = Some((retired, true));
            }
            Some((retired, true)) => self.monitor.forget(retired),
        }
    }

    fn finish_steps(&mut self) {
        while self.in_hand.is_some() || self.monitor.has_work() {
            self.step();
        }
    }
}

#[test]
fn no_order_of_events_gives_a_stale_key_or_passes_the_limit() {
    for seed in 1..=200u64 {
        let buffers = [2, 6, 100][seed as usize % 3];
        let mut model = Model::new(seed % 2 == 0, buffers);
        let mut state = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mut below = |bound: usize| {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            (state >> 33) as usize % bound
        };
        for _ in 0..2000 {
            match below(100) {
                0..50 => model.register(below(3), below(buffers)),
                50..60 => model.remap(below(buffers)),
                60..62 => model.monitor.start_sweep(),
                _ => model.step(),
            }
        }
        let counters = model.monitor.counters();
        assert!(
            counters.reused > 0 && counters.most_ranges <= 2 * BUDGET,
            "seed {seed}: {counters}"
        );
    }
}

#[test]
fn one_domain_registers_once_for_each_mapping() {
    for unsubscribes in [false, true] {
        let mut model = Model::new(unsubscribes, 1);
        for _ in 0..10 {
            (0..3).for_each(|_| model.register(0, 0));
            model.remap(0);
        }
        assert_eq!(model.registrations, 10);
    }
}

#[test]
fn a_buffer_in_use_outlasts_a_stream_of_others() {
    for unsubscribes in [false, true] {
        let mut model = Model::new(unsubscribes, 1000);
        for buffer in 1..1000 {
            model.register(0, 0);
            model.register(1, buffer);
            model.finish_steps();
        }
        assert_eq!(
            (model.registrations, model.monitor.counters().refused),
            (1000, 0)
        );
        assert!(model.monitor.len() <= BUDGET);
    }
}

#[test]
fn a_sweep_has_libfabric_drop_what_has_changed() {
    let mut model = Model::new(false, 2);
    (0..2).for_each(|buffer| model.register(0, buffer));
    model.remap(0);
    model.monitor.start_sweep();
    model.finish_steps();
    assert_eq!(
        (model.monitor.len(), &model.caches[0]),
        (1, &[(1, 0)].into())
    );
}

//! The steps that every case goes through.

use std::time::Instant;

use pinfold::{Access, Config, Domain, Error, Lease, Nic, Result, Watch};

use super::cases::{Case, Needs};
use super::device::{Device, Key};
use super::memory::Memory;
use super::options::Options;
use super::report::{Effect, Report, Row, Verdict};
use super::scene::Scene;
use super::step::{Step, refused, skip};
use crate::kit::IO_URING;
use crate::kit::cow::copies_pinned_pages;

pub(super) struct Runner<'a> {
    options: &'a Options,
    domain: Domain,
    nic: Nic,
    device: Device,
    probes: bool,
    /// The byte last written. Each writing takes the next, so that no old page can pass for new.
    byte: u8,
}

fn failed(error: Error) -> Verdict {
    Verdict::Failed(error.to_string())
}

fn expect(holds: bool, otherwise: &str) -> Step {
    holds
        .then_some(())
        .ok_or_else(|| Verdict::Failed(otherwise.into()))
}

impl<'a> Runner<'a> {
    pub(super) fn new(options: &'a Options) -> Result<Self> {
        let domain = Domain::open(&options.config())?;
        let (device, nic) = Device::add_to(&domain, options.device.as_deref())?;
        Ok(Self {
            options,
            domain,
            nic,
            device,
            probes: options
                .uffd_probe
                .or(Config::from_environment()?.uffd_probe)
                != Some(false),
            byte: 0,
        })
    }

    pub(super) fn heading(&self) -> Report {
        Report {
            watch: self.domain.watch().to_string(),
            device: self.options.device.as_deref().unwrap_or(IO_URING).into(),
            rows: Vec::new(),
        }
    }

    pub(super) fn run(&mut self, case: &Case) -> Row {
        let (started, before, mut cached) = (Instant::now(), self.domain.stats(), false);
        let verdict = match (self.attempt(case, &mut cached), self.exception(case)) {
            (Ok(()), _) => Verdict::Fresh,
            (Err(Verdict::Stale(_)), Some(why)) => Verdict::Exception(why.into()),
            (Err(verdict), _) => verdict,
        };
        let _ = self.domain.flush();
        let after = self.domain.stats();
        Row {
            cached,
            hits: after.hits - before.hits,
            registrations: after.registrations - before.registrations,
            milliseconds: started.elapsed().as_millis() as u64,
            ..case.row(verdict)
        }
    }

    fn exception(&self, case: &Case) -> Option<&'static str> {
        match (self.domain.watch(), case.needs) {
            (Watch::Uffd, Needs::Notifier) => Some("userfaultfd is not told of this change"),
            (Watch::Uffd, Needs::Probe) if !self.probes => Some("uffd_probe is off"),
            (Watch::Hooks, Needs::Kernel) if self.lacks_uffd() => {
                Some("it is made past libc, and there is no userfaultfd")
            }
            _ => None,
        }
    }

    fn lacks_uffd(&self) -> bool {
        let mut passed_over = self.domain.watches_passed_over().iter();
        passed_over.any(|&(watch, _)| watch == Watch::Uffd)
    }

    fn attempt(&mut self, case: &Case, cached: &mut bool) -> Step {
        let watch = self.domain.watch();
        if case.needs == Needs::TheNode && !self.options.disturb_the_node {
            return skip("it would disturb the whole node");
        }
        if case.memory.is_only_read() && matches!(self.device, Device::Ring(..)) {
            return skip("io_uring pins only for writing");
        }
        let mut scene = Scene::new(case.memory, &self.domain, self.nic)?;
        if !case.memory.is_only_read() {
            scene.write(self.next_byte())?;
        }
        if self.options.watched_ranges {
            return self.attempt_watched(case, scene, cached);
        }
        let first = self.lease(&scene)?;
        let seen = self
            .device
            .read(scene.addr, scene.len, first.keys(), Key::Local);
        expect(
            seen.map_err(failed)? == scene.bytes(),
            "the first key reaches other bytes",
        )?;
        drop(first);

        *cached = self.hits(&scene)?.1;
        let should_cache = self.can_watch(case) && !self.is_copied_by_registering(case);
        expect(*cached || !should_cache, "it was not cached")?;
        expect(
            !*cached || should_cache,
            "it was cached, though it cannot be watched",
        )?;

        self.change(case, &mut scene)?;
        let (lease, hit) = self.hits(&scene)?;
        self.compare(&scene, &lease)?;
        let should_hit = watch == Watch::Module && case.effect() == Effect::Keeps;
        expect(
            hit || !should_hit,
            "it was registered again, though its pages stayed",
        )
    }

    /// Plays another library's cache, which reuses its own key while the range is unchanged.
    fn attempt_watched(&mut self, case: &Case, mut scene: Scene, watched: &mut bool) -> Step {
        let (addr, len, watch) = (scene.addr as _, scene.len, self.domain.watch());
        // SAFETY: the only peer is the loopback, and no reference points into a scene's memory.
        let own = unsafe {
            self.domain
                .acquire_exact(self.nic, addr, len, scene.access())
        };
        let own = own.map_err(|error| refused("the pin", error))?;
        let range = self.domain.watch_range(addr, len);
        *watched = range.is_ok();
        let range = match (range, self.can_watch(case)) {
            (Ok(range), true) => range,
            (Err(_), false) => return Ok(()),
            (Err(error), true) => return Err(failed(error)),
            (Ok(_), false) => return expect(false, "it was watched, though it cannot be"),
        };
        expect(range.is_unchanged(), "it was changed from the start")?;

        self.change(case, &mut scene)?;
        if range.is_unchanged() {
            return self.compare(&scene, &own);
        }
        // The kernel reports a fork of hugetlb pages as it does their replacement.
        let seems_kept = case.effect() == Effect::Keeps && case.name() != "hugetlb: fork";
        expect(
            watch != Watch::Module || !seems_kept,
            "it counts as changed, though its pages stayed",
        )
    }

    fn can_watch(&self, case: &Case) -> bool {
        match self.domain.watch() {
            Watch::Hooks if self.lacks_uffd() && case.memory == Memory::Foreign => true,
            Watch::Uffd | Watch::Hooks => case.memory.suits_uffd(),
            watch => watch != Watch::None,
        }
    }

    /// Verbs forces its way into a read-only mapping, and such a kernel then copies the pages that
    /// the module has just pinned.
    fn is_copied_by_registering(&self, case: &Case) -> bool {
        self.domain.watch() == Watch::Module
            && case.memory == Memory::ReadProtected
            && copies_pinned_pages()
    }

    /// Makes the case's change, and writes new bytes.
    fn change(&mut self, case: &Case, scene: &mut Scene) -> Step {
        (case.change)(scene)?;
        let is_manual = self.domain.watch() == Watch::Manual;
        if is_manual && self.options.invalidate && case.effect() != Effect::Keeps {
            self.domain
                .invalidate(scene.addr as _, scene.len)
                .map_err(failed)?;
        }
        scene.write(self.next_byte())
    }

    fn next_byte(&mut self) -> u8 {
        self.byte = self.byte % u8::MAX + 1;
        self.byte
    }

    /// Kernels and devices differ in what they pin. Where no key can be had, none can be stale.
    fn lease(&self, scene: &Scene) -> Step<Lease> {
        let (addr, len, access) = (scene.addr as _, scene.len, scene.access());
        // SAFETY: the only peer is the loopback, and no reference points into a scene's memory.
        unsafe {
            self.domain
                .acquire_raw(self.nic, addr, len, access)
                .map_err(|error| {
                    let is_refusal = match error.errno() {
                        libc::EFAULT | libc::EOPNOTSUPP | libc::EINVAL => true,
                        // io_uring counts a whole huge page, which on Arm can exceed the limit.
                        libc::ENOMEM => {
                            matches!(self.device, Device::Ring(..)) && scene.memory.is_huge()
                        }
                        _ => false,
                    } && self
                        .domain
                        .acquire_exact(self.nic, addr, len, access)
                        .is_err();
                    if is_refusal {
                        refused("the pin", error)
                    } else {
                        failed(error)
                    }
                })
        }
    }

    /// A lease, and whether it needed no registration.
    fn hits(&self, scene: &Scene) -> Step<(Lease, bool)> {
        let before = self.domain.stats().registrations;
        let lease = self.lease(scene)?;
        Ok((lease, self.domain.stats().registrations == before))
    }

    /// Moves bytes with each key, in each direction that the lease allows.
    fn compare(&mut self, scene: &Scene, lease: &Lease) -> Step {
        let stale = |key, what| Verdict::Stale(format!("the {key:?} key {what}").to_lowercase());
        for &key in self.device.keys() {
            let seen = self.device.read(scene.addr, scene.len, lease.keys(), key);
            if seen.map_err(failed)? != scene.bytes() {
                return Err(stale(key, "reads old pages"));
            }
            if scene.access().contains(Access::REMOTE_WRITE) {
                let bytes = vec![self.next_byte(); scene.len];
                // SAFETY: no reference points into a scene's memory.
                unsafe { self.device.write(scene.addr, &bytes, lease.keys(), key) }
                    .map_err(failed)?;
                if scene.bytes() != bytes {
                    return Err(stale(key, "writes old pages"));
                }
            }
        }
        Ok(())
    }
}

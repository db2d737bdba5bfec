//! A segment whose memory is replaced, while its owner makes no call.

use std::sync::Mutex;

use log::{LevelFilter, Log, Metadata, Record};
use pinfold::rma::{MemoryKind, Team, TeamOptions};
use pinfold::space::Space;

use crate::double::on_double;
use crate::nics::guest_rig;
use crate::rig::{Memory, PAGES, Rig, assert_refused};
use crate::support::eventually;

struct Warnings(Mutex<Vec<String>>);

impl Log for Warnings {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

fn check_report(mut rig: Rig) {
    static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(LevelFilter::Warn);
    // Bounce buffers for every NIC would not fit under the usual `ulimit -l`.
    let mut options = TeamOptions::default();
    options.nics = vec![rig.nics[0]];
    let team = Team::new(&rig.domain, 0, 1, &options).unwrap();
    let mut alone = |own: &[u8], all: &mut [u8]| {
        all.copy_from_slice(own);
        Ok(())
    };
    let kind = MemoryKind::new(&rig.domain, Space::Host).unwrap();
    let [lost, kept] = [(); 2].map(|()| {
        let (memory, endpoint) = (Memory::new(PAGES), team.endpoint(&[]).unwrap());
        // SAFETY: the memory is only used through raw pointers, and is dropped after the segment.
        let segment = unsafe { kind.at(memory.as_ptr(), PAGES) }.unwrap();
        team.publish(&[endpoint.bind(&segment).unwrap()], &mut alone)
            .unwrap();
        (segment, memory, endpoint)
    });
    let (segment, memory, endpoint) = &lost;
    let remotes = [0, 1].map(|index| team.remote(0, index).unwrap());
    let rkeys: Vec<_> = rig
        .nics
        .iter()
        .map(|&nic| segment.keys(nic).unwrap().rkey)
        .collect();
    rig.prove(0, memory, rkeys[0]);

    memory.remap();
    let expected = format!("{PAGES} pre-registered bytes at {:#x}", memory.addr);
    let lines = || {
        WARNINGS
            .0
            .lock()
            .unwrap()
            .iter()
            .filter(|line| line.contains(&expected))
            .count()
    };
    eventually("the warning", || lines() > 0);
    for (wire, &rkey) in rig.wires.iter_mut().zip(&rkeys) {
        assert!(wire.read_with_rkey(memory.addr, 1, rkey).is_err());
    }
    assert_refused(segment.keys(rig.nics[0]), libc::ESTALE, "unmapped");
    assert_refused(
        endpoint.put(&remotes[0], 0, b"to it"),
        libc::ESTALE,
        "unmapped",
    );
    assert_refused(
        endpoint.put(&remotes[1], 0, segment),
        libc::ESTALE,
        "unmapped",
    );
    let again = team.publish(&[endpoint.bind(segment).unwrap()], &mut alone);
    assert_refused(again, libc::ESTALE, "unmapped");

    team.publish(&[], &mut alone).unwrap();
    assert_refused(team.remote(0, 0), libc::ESTALE, "destroyed");
    let rkey = kept.0.keys(rig.nics[0]).unwrap().rkey;
    rig.prove(0, &kept.1, rkey);
    drop(lost);
    assert_eq!((rig.domain.stats().stale_regions, lines()), (1, 1));
}

#[test]
fn it_is_reported_and_its_keys_are_ended() {
    on_double("a b", || check_report(Rig::uffd()));
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn it_is_reported_in_the_guest() {
    check_report(guest_rig());
}

//! The table of memory changes, under every watch.

use pinfold::{Config, Watch};

use crate::kit::selftest::{self, Effect, Options, Report, Row, Verdict};
use crate::rig::device_name;
use crate::setting::{in_guest, kernel_is_before, module_in_guest};

const WATCHES: [&str; 6] = [
    "module",
    "uffd",
    "uffd unprobed",
    "manual",
    "manual unreported",
    "none",
];

/// Cases that need a kernel at least this new.
const SINCE: [(&str, (u32, u32)); 7] = [
    ("UFFDIO_COPY", (5, 11)),
    ("MADV_DONTNEED_LOCKED", (5, 18)),
    ("hugetlb: MADV_DONTNEED", (5, 18)),
    ("MADV_COLLAPSE", (6, 1)),
    ("UFFDIO_MOVE", (6, 8)),
    ("MADV_GUARD_INSTALL", (6, 13)),
    ("through process_madvise", (6, 13)),
];

/// Cases that need settings, privileges or a file system that only the guest is sure to have.
const GUEST_ONLY: [&str; 9] = [
    "hugetlb",
    "THP",
    "MADV_COLLAPSE",
    "KSM",
    "NUMA",
    "compaction",
    "MADV_SOFT_OFFLINE",
    "MADV_PAGEOUT, by another process",
    "FALLOC_FL",
];

/// The guest with verbs skips only what its kernel lacks, and a new kernel runs that natively.
fn may_skip(row: &Row, on_ring: bool) -> bool {
    let is = |part: &str| row.name.contains(part);
    SINCE
        .iter()
        .any(|&(part, version)| is(part) && kernel_is_before(version))
        || is("read-only key, shared file") && kernel_is_before((6, 2))
        || on_ring && is("read-only key")
        || on_ring
            && kernel_is_before((6, 5))
            && ["private file", "SHM_REMAP", "System V"]
                .into_iter()
                .any(is)
        || (on_ring || !in_guest()) && GUEST_ONLY.into_iter().any(is)
}

fn is_right(row: &Row, watch: &str, on_ring: bool, watched_ranges: bool) -> bool {
    let unreported = watch == "manual unreported";
    let may_be_uncached = (watch.starts_with("uffd") || watch.starts_with("hooks"))
        && !row.name.starts_with("private:");
    // There the driver's pin copies the pages that the module has pinned.
    let is_copied =
        watch == "module" && row.name.contains("read-only mapping") && kernel_is_before((5, 19));
    match &row.verdict {
        Verdict::Fresh if watch == "none" => (row.cached, row.hits) == (false, 0),
        // This shows that each such case does replace pages, and that the table notices.
        Verdict::Fresh if unreported => row.effect != Effect::Replaces,
        Verdict::Fresh if watched_ranges => row.cached || may_be_uncached,
        Verdict::Fresh if watch == "module" && row.effect == Effect::Keeps => {
            (row.hits, row.registrations) == (2, 1)
        }
        Verdict::Fresh => row.cached && row.hits > 0 || may_be_uncached || is_copied,
        Verdict::Stale(_) => unreported && row.effect != Effect::Keeps,
        Verdict::Exception(_) if watch == "hooks alone" => {
            let past_libc = [
                ", by raw system call",
                "through io_uring",
                "through process_madvise",
            ];
            past_libc.iter().any(|part| row.name.contains(part))
        }
        Verdict::Exception(_) => {
            let documented = ["MADV_GUARD_INSTALL", "grows over the hole"];
            watch == "uffd unprobed" && row.name.contains("SHM_REMAP")
                || watch.starts_with("uffd")
                    && documented.iter().any(|part| row.name.contains(part))
        }
        Verdict::Skipped(why) if watch == "hooks alone" && why.contains("userfaultfd") => true,
        Verdict::Skipped(_) => may_skip(row, on_ring),
        Verdict::Failed(_) => false,
    }
}

pub fn check(watch: &str, device: Option<&str>, watched_ranges: bool) -> Report {
    let mut config = Config::default();
    config
        .set("watch", watch.split(' ').next().unwrap())
        .unwrap();
    let report = selftest::run(&Options {
        watch: config.watch,
        device: device.map(String::from),
        uffd_probe: Some(watch != "uffd unprobed"),
        invalidate: watch != "manual unreported",
        disturb_the_node: in_guest() && device.is_some(),
        watched_ranges,
        // There each deregistration waits for an RCU grace period, which is long under emulation.
        only: if in_guest() && device.is_none() && kernel_is_before((6, 5)) {
            "memfd"
        } else {
            ""
        }
        .into(),
    });
    let report = report.unwrap();
    println!("{} ({watch})", report.summary());
    let wrong = report
        .rows
        .iter()
        .filter(|row| !is_right(row, watch, device.is_none(), watched_ranges));
    let wrong: Vec<_> = wrong.map(Row::to_string).collect();
    assert!(
        wrong.is_empty(),
        "wrong under {watch}:\n{}",
        wrong.join("\n")
    );
    assert_eq!(report.passed(), watch != "manual unreported");
    report
}

isolated! {
    fn on_io_uring(watch in module_in_guest(&WATCHES)) {
        if kernel_is_before((5, 19)) {
            return println!("the table on io_uring: skipped: needs Linux 5.19");
        }
        check(watch, None, false);
    }

    fn on_watched_ranges(watch in module_in_guest(&WATCHES)) {
        check(watch, device_name(), true);
    }

    #[ignore = "skipped: needs the guest (tools/guest-tests)"]
    fn on_soft_roce(watch in WATCHES) {
        check(watch, Some("rxe0"), false);
    }

    fn a_report_survives_json_and_bad_options_are_named() {
        let options = Options { watch: Some(Watch::Manual), only: " MemFD: ftruncate".into(), ..Options::default() };
        let report = selftest::run(&options).unwrap();
        assert_eq!(report.rows.len(), 2);
        let copy: Report = serde_json::from_str(&serde_json::to_string(&report).unwrap()).unwrap();
        assert_eq!(copy.to_string(), report.to_string());

        let error = |options| selftest::run(&options).unwrap_err().to_string();
        assert!(error(Options { only: "no such".into(), ..Options::default() }).contains("\"no such\""));
        let no_device = error(Options { device: Some("absent0".into()), ..options });
        assert!(no_device.starts_with("cannot run the self-test"), "{no_device}");
    }
}

//! The table of memory changes, on this node's NICs.

use super::finding::{Finding, quoted};
use crate::arguments::rdma_device;
use crate::kit::IO_URING;
use crate::kit::selftest::{self, Report, Row, Verdict};
use crate::output::escaped;

/// The RDMA devices to test, where `None` is io_uring.
pub(super) fn choose(named: &[String], with_a_link: Vec<String>) -> Vec<Option<String>> {
    let device = |name: &String| rdma_device(name).map(str::to_owned);
    match (named, with_a_link.as_slice()) {
        ([], []) => vec![None],
        ([], names) | (names, _) => names.iter().map(device).collect(),
    }
}

pub(super) fn run(device: Option<String>, only: Option<&str>) -> (Finding, Option<Report>) {
    let name = device.clone().unwrap_or(IO_URING.into());
    let options = selftest::Options {
        device,
        only: only.unwrap_or_default().into(),
        ..Default::default()
    };
    let report = match selftest::run(&options) {
        Ok(report) => report,
        Err(error) => {
            let text = format!("cannot run on {name}: {error}");
            let mend = match options.device {
                Some(_) => format!("pinfold pingpong --nics {}", quoted(&name)),
                None => "pinfold doctor --self-test --nics DEVICE".into(),
            };
            return (Finding::fail("self-test", text, &[&mend]), None);
        }
    };
    let finding = if report.passed() {
        Finding::ok("self-test", report.summary())
    } else {
        let details = format!(
            "pinfold doctor --self-test --nics {} --verbose",
            quoted(&name)
        );
        let is_stale = |row: &Row| matches!(row.verdict, Verdict::Stale(_));
        let mend = match report.rows.iter().any(is_stale) {
            true => "export PINFOLD_WATCH=none  # and report this as a bug",
            false => &details,
        };
        Finding::fail("self-test", report.summary(), &[mend])
    };
    (finding, Some(report))
}

/// The cases in which a key was not fresh, or all.
pub(super) fn rows(report: &Report, all: bool) -> String {
    let text = match all {
        true => report.to_string(),
        false => {
            let stands_out =
                |row: &&Row| row.is_bad() || matches!(row.verdict, Verdict::Exception(_));
            report
                .rows
                .iter()
                .filter(stands_out)
                .map(|row| format!("{row}\n"))
                .collect()
        }
    };
    let lines = text.lines().filter(|line| *line != report.summary());
    lines
        .map(|line| format!("{:6}{}\n", "", escaped(line)))
        .collect()
}

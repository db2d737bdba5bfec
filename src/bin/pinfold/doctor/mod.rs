//! `pinfold doctor`: what works on this node, and the command that mends the rest.

mod container;
mod distribution;
mod files;
mod finding;
mod gpus;
mod hooks;
mod nics;
mod ordering;
mod process;
mod questions;
mod self_test;
mod system;
mod watches;

use std::process::ExitCode;

use clap::Args;
use pinfold::{Domain, Error, Result, Watch};
use serde::Serialize;

use self::container::Container;
use self::finding::{Finding, Status};
use crate::kit::selftest;
use crate::output;

/// Check this node, and say how to mend what is missing.
///
/// It tries the module, userfaultfd, each NIC and each GPU as a program would, and says which watch
/// a program gets and why. Run it as the job's user, and in the job's container. It changes nothing.
#[derive(Args)]
#[command(after_help = "Examples:
  pinfold doctor                                  each finding, and the command that mends it
  pinfold doctor --self-test                      also prove that no key goes stale here
  pinfold doctor --self-test --nics mlx5_0 -v     on one NIC, with every case shown
  pinfold doctor --self-test --only hardware      only the table of what the hardware does
  srun -N 64 pinfold doctor --strict --json       a line of JSON from each node

Exit status:
  0  pinfold works, if perhaps not at its best
  1  a finding is FAIL, or with --strict WARN
  2  the arguments are wrong")]
pub(super) struct Options {
    /// Also change memory in every known way, and check that each NIC then sees the new bytes.
    /// Then ask each NIC and GPU what only hardware can tell, and print the answers as a table.
    #[arg(long)]
    self_test: bool,
    /// The self-test's NICs, or io_uring (default: all with a link, else io_uring).
    #[arg(
        long,
        value_name = "NAME",
        value_delimiter = ',',
        requires = "self_test"
    )]
    nics: Vec<String>,
    /// Only the self-test's cases whose names contain this; `hardware` for only the questions.
    #[arg(long, value_name = "TEXT", requires = "self_test")]
    only: Option<String>,
    /// Show every case of the self-test, and not only those that went wrong.
    #[arg(short, long, requires = "self_test")]
    verbose: bool,
    /// Exit with 1 on a warning too.
    #[arg(long)]
    strict: bool,
    /// Print one line of JSON.
    #[arg(long)]
    json: bool,
    /// The self-test runs this under `pinfold run`.
    #[arg(long, hide = true, value_name = "NIC", exclusive = true)]
    verbs_program: Option<String>,
}

#[derive(Serialize)]
struct Report {
    host: String,
    kernel: String,
    version: &'static str,
    /// The worst of the findings.
    status: Status,
    /// Absent if no domain can open.
    watch: Option<&'static str>,
    findings: Vec<Finding>,
    self_test: Vec<selftest::Report>,
    hardware: Vec<questions::Answer>,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    if let Some(nic) = &options.verbs_program {
        return questions::verbs_program(nic).map(|()| ExitCode::SUCCESS);
    }
    let show = |text: String| match options.json {
        true => Ok(true),
        false => output::print(&text),
    };
    let (mut report, nics_with_a_link) = examine()?;
    let Report {
        version,
        host,
        kernel,
        ..
    } = &report;
    show(output::escaped(&format!("pinfold {version} on {host}, Linux {kernel}")) + "\n\n")?;
    show(report.findings.iter().map(Finding::to_string).collect())?;

    if options.self_test && report.watch.is_some() {
        let nics = self_test::choose(&options.nics, nics_with_a_link);
        let only_asks = (options.only.as_ref())
            .is_some_and(|only| only.trim().eq_ignore_ascii_case(questions::NAME));
        for nic in nics.iter().filter(|_| !only_asks).cloned() {
            let (finding, table) = self_test::run(nic, options.only.as_deref());
            show(finding.to_string())?;
            show(
                table
                    .iter()
                    .map(|table| self_test::rows(table, options.verbose))
                    .collect(),
            )?;
            report.findings.push(finding);
            report.self_test.extend(table);
        }
        // After the tables, which fork, and so want no driver's threads at work.
        if only_asks || options.only.is_none() {
            let ask = |nic: &String| questions::ask(nic, &report.self_test);
            report.hardware = nics.iter().flatten().flat_map(ask).collect();
            let finding = questions::finding(&report.hardware);
            show(finding.to_string() + &questions::table(&report.hardware, &report.kernel))?;
            report.findings.push(finding);
        }
    }

    let statuses = || report.findings.iter().map(|finding| finding.status);
    let [failures, warnings] = [Status::Fail, Status::Warn]
        .map(|wanted| statuses().filter(|&status| status == wanted).count());
    let verdict = match (failures, warnings) {
        (0, 0) => "Nothing to mend.".into(),
        (0, _) => format!("pinfold works here, and could do better: {warnings} WARN."),
        _ => format!("Something is wrong here: {failures} FAIL, {warnings} WARN."),
    };
    show(format!("\n{verdict}\n"))?;
    report.status = statuses()
        .filter(|&status| status != Status::Note)
        .fold(Status::Ok, Status::max);
    if options.json {
        output::print(&output::json_line(&report)?)?;
    }
    Ok(ExitCode::from(u8::from(
        failures > 0 || options.strict && warnings > 0,
    )))
}

/// Runs every check but the self-test. Also gives the NICs that one could run on.
fn examine() -> Result<(Report, Vec<String>)> {
    // SAFETY: the command has started no thread yet.
    let mut findings = unsafe { process::settings() };
    let are_settings_sound = findings
        .iter()
        .all(|finding| finding.status != Status::Fail);
    let container = Container::detect();
    findings.extend([system::finding(), container.finding()]);

    let module = watches::module(container);
    let has_module = module.iter().all(|finding| finding.status == Status::Ok);
    findings.extend(module);
    findings.extend(watches::module_beside_rdma(container));
    findings.push(watches::userfaultfd(container, has_module));
    findings.push(watches::seccomp(container));
    findings.push(process::memlock(container));

    let domain = watches::open(None);
    let verdict = watches::chosen(&domain, &findings);
    let watch = domain.as_ref().ok().map(|domain| domain.watch().name());
    let automatic = (domain.as_ref().ok().map(Domain::watch)).filter(|_| !watches::is_named());
    let mut nics_with_a_link = Vec::new();
    // If no domain opens under any watch, NICs and GPUs go unchecked, and `verdict` says why.
    if let Ok(domain) = domain.or_else(|_| watches::open(Some(Watch::None))) {
        findings.extend(nics::check(&domain, container));
        findings.extend(ordering::check(&domain));
        findings.extend(gpus::check(&domain, container));
        let connecting = domain
            .nics()
            .filter(|&nic| nics::check_connections(&domain, nic).is_ok());
        let infos = connecting.filter_map(|nic| domain.nic_info(nic).ok());
        let linked = infos.filter(|info| info.ports.iter().any(|port| port.active));
        nics_with_a_link.extend(linked.map(|info| info.name));
    }
    findings.push(verdict);
    findings.extend(automatic.and_then(hooks::offer));

    let names = nix::sys::utsname::uname();
    let names = names.map_err(|errno| Error::system(errno, "cannot name this machine"))?;
    let report = Report {
        host: names.nodename().to_string_lossy().into_owned(),
        kernel: names.release().to_string_lossy().into_owned(),
        version: env!("CARGO_PKG_VERSION"),
        status: Status::Ok,
        watch: watch.filter(|_| are_settings_sound),
        findings,
        self_test: Vec::new(),
        hardware: Vec::new(),
    };
    Ok((report, nics_with_a_link))
}

//! The process that runs the cases. If one crashes or hangs, another goes on from the next.

use std::io::{self, BufRead, BufReader, PipeWriter, Write};

use nix::sys::signal::{SigSet, Signal};
use pinfold::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::actors::Child;
use super::cases::Case;
use super::options::Options;
use super::report::{Report, Row, Verdict};
use super::trial::Runner;

const SECONDS_PER_CASE: u32 = 60;

#[derive(Serialize, Deserialize)]
enum Message {
    Started(Report),
    CannotStart { errno: i32, cause: String },
    Finished(Row),
}

pub(super) fn run(options: &Options, cases: &[&Case]) -> Result<Report> {
    let mut report = Report::default();
    while report.rows.len() < cases.len() {
        let cannot_start = |error| Error::system(error, "cannot start the self-test's process");
        let (reader, mut writer) = io::pipe().map_err(cannot_start)?;
        let left = &cases[report.rows.len()..];
        let worker = Child::fork(move || work(options, left, &mut writer).is_ok());
        let worker = worker.map_err(|errno| cannot_start(errno.into()))?;
        let lines = BufReader::new(reader).lines().map_while(io::Result::ok);
        let mut started = false;
        for message in lines.map_while(|line| serde_json::from_str(&line).ok()) {
            match message {
                Message::Started(Report { watch, device, .. }) => {
                    (report.watch, report.device, started) = (watch, device, true);
                }
                Message::CannotStart { errno, cause } => return Err(cannot_run(errno, &cause)),
                Message::Finished(row) => report.rows.push(row),
            }
        }
        let end = match worker.wait() {
            Err(Some(Signal::SIGALRM)) => format!("no end in {SECONDS_PER_CASE} seconds"),
            Err(Some(signal)) => format!("the process died of {signal}"),
            _ => "the process ended early".into(),
        };
        if !started {
            return Err(cannot_run(libc::EIO, &end));
        }
        let unfinished = cases.get(report.rows.len());
        report
            .rows
            .extend(unfinished.map(|case| case.row(Verdict::Failed(end))));
    }
    Ok(report)
}

/// `text` may be that of an [`Error`], whose errno is then not said twice.
fn cannot_run(errno: i32, text: &str) -> Error {
    let name = nix::errno::Errno::from_raw(errno);
    let middle = format!(": {name:?} ({})", name.desc());
    let (cause, rest) = text.rsplit_once(&middle).unwrap_or((text, ""));
    let cause = format!("cannot run the self-test: {cause}");
    let error = Error::new(ErrorKind::Unavailable, errno, cause);
    match rest.strip_prefix("; ") {
        Some(remedy) => error.remedy(remedy),
        None => error,
    }
}

fn work(options: &Options, cases: &[&Case], parent: &mut PipeWriter) -> io::Result<()> {
    let mut send = |message| writeln!(parent, "{}", serde_json::to_string(&message)?);
    SigSet::from(Signal::SIGALRM).thread_unblock()?;
    nix::unistd::alarm::set(SECONDS_PER_CASE);
    let mut runner = match Runner::new(options) {
        Ok(runner) => runner,
        Err(error) => {
            let (errno, cause) = (error.errno(), error.to_string());
            return send(Message::CannotStart { errno, cause });
        }
    };
    send(Message::Started(runner.heading()))?;
    cases.iter().try_for_each(|case| {
        nix::unistd::alarm::set(SECONDS_PER_CASE);
        send(Message::Finished(runner.run(case)))
    })
}

//! A running program that uses the C library. job.c lists the orders that it takes.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::support::cc;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| cc::program("tests/cli/job.c"));

pub struct Job {
    child: Option<Child>,
    answers: BufReader<ChildStdout>,
    pub pid: u32,
}

impl Job {
    pub fn start(variables: &[(&str, &str)], orders: &[&str]) -> Self {
        let mut command = Command::new(&*PROGRAM);
        command.envs(variables.iter().copied());
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut job = Self {
            answers: BufReader::new(child.stdout.take().unwrap()),
            pid: child.id(),
            child: Some(child),
        };
        for order in orders {
            job.order(order);
        }
        job
    }

    pub fn order(&mut self, order: &str) -> u32 {
        let orders = self.child.as_mut().and_then(|child| child.stdin.as_mut());
        writeln!(orders.unwrap(), "{order}").unwrap();
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        answer
            .trim()
            .parse()
            .unwrap_or_else(|_| panic!("{order}: {}", self.finish()))
    }

    pub fn stop(&self) {
        kill(Pid::from_raw(self.pid as i32), Signal::SIGSTOP).unwrap();
        waitpid(Pid::from_raw(self.pid as i32), Some(WaitPidFlag::WUNTRACED)).unwrap();
    }

    pub fn resume(&self) {
        kill(Pid::from_raw(self.pid as i32), Signal::SIGCONT).unwrap();
    }

    /// How often the domain's thread has gone to sleep.
    pub fn naps(&self) -> String {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap();
        let statuses =
            tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
        let reapers: String = statuses
            .filter(|status| status.contains("pinfold-reaper"))
            .collect();
        let line = reapers
            .lines()
            .find(|line| line.starts_with("voluntary_ctxt_switches"));
        line.unwrap().to_owned()
    }

    /// Lets it return from `main`, and gives what it printed as errors.
    pub fn finish(&mut self) -> String {
        let output = self.child.take().unwrap().wait_with_output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{}: {errors}", output.status);
        errors
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

//! A peer in a process of its own, which a test can stop, kill, or put in another network namespace.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, io, process, thread};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use pinfold::NicOptions;

use crate::fabric::{self, Node};
use crate::ranks::pattern;

/// Far more than sockets and queues hold.
pub const LEN: usize = 24 << 20;
const REPLY: &str = "reply: ";

/// The calling test again, behind a command such as `unshare`.
pub fn this_test(behind: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(behind).arg(env::current_exe().unwrap());
    command.args([
        thread::current().name().unwrap(),
        "--exact",
        "--include-ignored",
        "--nocapture",
    ]);
    command
}

pub struct Process {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Process {
    /// The test must have begun with [`obey_if_spawned`].
    pub fn spawn(behind: &[&str]) -> Self {
        let mut command = this_test(behind);
        command
            .env("RMA_PROCESS", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut process = Self { child, output };
        process.reply();
        process
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    fn tell(&mut self, order: &str, argument: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{order} {argument}").unwrap();
    }

    pub fn reply(&mut self) -> String {
        let reply = self
            .output
            .find_map(|line| Some(line.unwrap().split_once(REPLY)?.1.into()));
        reply.expect("the process has ended")
    }

    /// Has it make a team with a segment of [`LEN`] bytes, and gives the team's bytes.
    pub fn offer(&mut self, settings: &str) -> Vec<u8> {
        self.tell("offer", settings);
        serde_json::from_str(&self.reply()).unwrap()
    }

    /// Whether its whole segment is the pattern of this seed.
    pub fn holds(&mut self, seed: usize) -> bool {
        self.tell("holds", &seed.to_string());
        self.reply() == "true"
    }

    /// Has it put to a peer again and again. Its reply is the `errno` that ends this.
    pub fn flood(&mut self, peer: &[u8]) {
        self.tell("flood", &format!("{peer:?}"));
    }

    pub fn stop(&self) {
        kill(self.pid(), Signal::SIGSTOP).unwrap();
        waitpid(self.pid(), Some(WaitPidFlag::WUNTRACED)).unwrap();
    }

    pub fn resume(&self) {
        kill(self.pid(), Signal::SIGCONT).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// In a [`Process`], does as it is told and never returns.
pub fn obey_if_spawned() {
    if env::var_os("RMA_PROCESS").is_none() {
        return;
    }
    let mut offered = None;
    println!("{REPLY}");
    for line in io::stdin().lines().map(Result::unwrap) {
        match (line.split_once(' ').unwrap(), &offered) {
            (("offer", settings), _) => {
                let node = Node::on(fabric::open(settings, &NicOptions::default()), None);
                let (segment, bytes) = node.offer(LEN);
                println!("{REPLY}{bytes:?}");
                offered = Some((node, segment));
            }
            (("holds", seed), Some((_, segment))) => {
                let mut held = vec![0; LEN];
                segment.read(0, &mut held).unwrap();
                println!("{REPLY}{}", held == pattern(seed.parse().unwrap(), LEN));
            }
            (("flood", peer), Some((node, segment))) => {
                let remote = node.meet(&serde_json::from_str::<Vec<u8>>(peer).unwrap());
                segment.memset(.., 1).unwrap();
                let mut puts = std::iter::repeat_with(|| node.endpoint.put(&remote, 0, segment));
                println!("{REPLY}{}", puts.find_map(Result::err).unwrap().errno());
            }
            _ => panic!("{line}"),
        }
    }
    process::exit(0);
}

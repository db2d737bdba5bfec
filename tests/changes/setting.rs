//! Where a test runs: in a process of its own, natively or in the guest.

use std::process::Command;

const INSIDE: &str = "CHANGES_TEST_PROCESS";

/// Declares tests that each run in a new process, since they fork, filter and count what is pinned.
///
/// `fn name(watch in ["a", "b"])` has one process for each watch. `module` runs only in the guest.
macro_rules! isolated {
    ($($(#[$attribute:meta])* fn $name:ident($($watch:ident in $watches:expr)?) $body:block)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            let _watches: &[&str] = &[""];
            $(let _watches: &[&str] = &$watches;)?
            $crate::setting::isolate(_watches, |_watch| {
                $(let $watch = _watch;)?
                $body
            });
        }
    )*};
}

pub fn isolate(watches: &[&str], test: impl Fn(&str)) {
    if let Ok(watch) = std::env::var(INSIDE) {
        nix::unistd::alarm::set(300);
        return test(&watch);
    }
    let thread = std::thread::current();
    let name = thread.name().unwrap();
    for watch in watches {
        if watch.starts_with("module") && !in_guest() {
            println!("{name} under {watch}: skipped: needs the guest (tools/guest-tests)");
            continue;
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([
            name,
            "--exact",
            "--include-ignored",
            "--nocapture",
            "--quiet",
        ]);
        let output = succeed(command.env(INSIDE, watch));
        assert!(output.contains("1 passed"), "{name} did not run: {output}");
        let is_news = |line: &&str| {
            !["running 1", "test result", "."]
                .iter()
                .any(|noise| line.starts_with(noise))
        };
        for line in output
            .lines()
            .filter(|line| !line.is_empty())
            .filter(is_news)
        {
            println!("{line}");
        }
    }
}

/// Runs a command that must succeed, and gives what it printed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success(),
        "{command:?}: {}\n{text}",
        output.status
    );
    text
}

pub fn in_guest() -> bool {
    std::env::var_os("VM_KERNEL").is_some()
}

pub fn kernel_is_before(version: (u32, u32)) -> bool {
    let system = nix::sys::utsname::uname().unwrap();
    let mut numbers = system.release().to_str().unwrap().split(['.', '-']);
    let mut next = || numbers.next().unwrap().parse::<u32>().unwrap();
    (next(), next()) < version
}

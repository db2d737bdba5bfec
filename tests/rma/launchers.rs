//! The all-gather through PMIx. Each test starts itself under `$LAUNCHER`, by default Debian's mpirun.
//! `launchers.sh` runs them under the others.

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};
use std::time::Duration;
use std::{env, fs};

use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use pinfold::rma::{AllGather, PmixGather};

use crate::assert_fails;
use crate::gather::{PATIENCE, this_test};
use crate::support::{cc, pattern};

const SIZE: u32 = 3;
const MPIRUN: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe";

fn is_rank() -> bool {
    env::var_os("PMIX_NAMESPACE").is_some()
}

fn words(variable: &str, default: &str) -> Vec<String> {
    let text = env::var(variable).unwrap_or(default.into());
    text.split_whitespace().map(Into::into).collect()
}

/// mpirun listens on every address, so it gets a network of its own where that can be had.
fn isolation() -> &'static [&'static str] {
    const WORDS: &[&str] = &[
        "unshare",
        "-rn",
        "sh",
        "-c",
        "ip link set lo up && exec \"$@\"",
        "sh",
    ];
    let works = || {
        Command::new("env")
            .args(WORDS)
            .arg("true")
            .output()
            .unwrap()
            .status
            .success()
    };
    if env::var_os("LAUNCHER").is_none() && works() {
        WORDS
    } else {
        &[]
    }
}

fn job(launcher: &[String], program: &Command) -> Command {
    let mut job = Command::new("timeout");
    job.args(["-k", "5", "200"])
        .args(isolation())
        .args(launcher)
        .args(["-n", &SIZE.to_string()])
        .arg(program.get_program())
        .args(program.get_args())
        .envs([("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_osc", "^ucx")])
        .env(
            "OMPI_MCA_btl",
            env::var("OMPI_MCA_btl").unwrap_or("self,vader".into()),
        );
    job
}

fn count(output: &Output, words: &str) -> u32 {
    String::from_utf8_lossy(&output.stdout)
        .matches(words)
        .count() as u32
}

fn assert_all_pass(program: &Command) {
    let output = job(&words("LAUNCHER", MPIRUN), program).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    for rank in 0..SIZE {
        assert_eq!(
            count(&output, &format!("rank {rank} of {SIZE} passed")),
            1,
            "{output:?}"
        );
    }
}

fn join() -> PmixGather {
    let mut gather = PmixGather::join().unwrap();
    gather.set_timeout(PATIENCE);
    gather
}

fn on_each_rank(body: impl FnOnce(&mut PmixGather)) {
    if !is_rank() {
        return assert_all_pass(&this_test(&[]));
    }
    let mut gather = join();
    body(&mut gather);
    println!("rank {} of {} passed", gather.rank(), gather.size());
}

fn gather_and_check(gather: &mut PmixGather, round: u64, len: usize) {
    let part = |rank: u32| pattern(round * 100 + u64::from(rank), len);
    let mut all = vec![0; SIZE as usize * len];
    gather.all_gather(&part(gather.rank()), &mut all).unwrap();
    assert!(
        all == (0..SIZE).flat_map(part).collect::<Vec<_>>(),
        "round {round}, of {len} bytes"
    );
}

#[test]
fn every_rank_gets_every_part_in_order() {
    on_each_rank(|gather| {
        let lens = [1, 240, 241, 5000, 16_368, 16_369, (2 << 20) + 1];
        for (round, len) in (0..).zip(lens.into_iter().chain(1..30)) {
            gather_and_check(gather, round, len);
            gather.barrier().unwrap();
        }
        assert_fails(gather.all_gather(&[0], &mut [0]), libc::EINVAL, "same size");
        gather_and_check(&mut join(), 99, 8);
    });
}

#[test]
fn a_barrier_waits_for_the_last_rank() {
    on_each_rank(|gather| {
        let mut pids = [0; 4 * SIZE as usize];
        gather
            .all_gather(&std::process::id().to_le_bytes(), &mut pids)
            .unwrap();
        let flag = format!("{}/barrier-{pids:?}", env!("CARGO_TARGET_TMPDIR"));
        if gather.rank() == SIZE - 1 {
            std::thread::sleep(Duration::from_millis(200));
            fs::write(&flag, "").unwrap();
        }
        gather.barrier().unwrap();
        assert!(fs::exists(&flag).unwrap());
        gather.barrier().unwrap();
        let _ = fs::remove_file(flag);
    });
}

#[test]
fn memory_does_not_follow_the_bytes_gathered() {
    // SAFETY: it takes no pointers.
    let heap = || unsafe { libc::mallinfo2() };
    let resident = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status
            .lines()
            .find(|line| line.starts_with("RssShmem"))
            .unwrap();
        let shared: usize = line.split_whitespace().nth(1).unwrap().parse().unwrap();
        heap().uordblks + heap().hblkhd + (shared << 10)
    };
    on_each_rank(|gather| {
        let mut run = |rounds: std::ops::Range<u64>| {
            rounds.for_each(|round| gather_and_check(gather, round, 10_000 + round as usize));
            resident()
        };
        let (before, after) = (run(0..10), run(10..160));
        // Keeping the values would take 4.5 MB.
        assert!(after < before + (1 << 20), "{before} bytes became {after}");
    });
}

#[test]
fn a_forked_child_touches_nothing() {
    on_each_rank(|gather| {
        gather_and_check(gather, 0, 8);
        let inherited = join();
        // SAFETY: the child only allocates, which glibc allows, and exits.
        match unsafe { fork() }.unwrap() {
            ForkResult::Child => {
                let errors = [gather.barrier().err(), PmixGather::join().err()];
                let refused = errors.iter().all(|error| {
                    error
                        .as_ref()
                        .is_some_and(|error| error.errno() == libc::EPERM)
                });
                // SAFETY: the child never returns to the owner. With none open, an exit would say
                // goodbye to the launcher.
                drop((inherited, unsafe { std::ptr::read(gather) }));
                std::process::exit((!refused).into());
            }
            ForkResult::Parent { child } => {
                assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
            }
        }
        gather_and_check(gather, 1, 8);
    });
}

/// Rank 1 does `fault`, and the others must get an error from `call`. The launcher is told to let
/// them live, where it can be.
fn the_others_get_an_error(
    fault: fn(PmixGather),
    call: fn(&mut PmixGather) -> pinfold::Result<()>,
) {
    if !is_rank() {
        let launcher = [
            words("LAUNCHER", MPIRUN),
            words("SURVIVE", "--enable-recovery"),
        ]
        .concat();
        let mut job = job(&launcher, &this_test(&[]))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(job.stdout.take().unwrap()).lines();
        let reports: Vec<_> = (lines.by_ref().map(Result::unwrap))
            .filter(|line| line.contains("outcome:"))
            .take(SIZE as usize - 1)
            .collect();
        // After a rank's death, mpirun on several nodes never ends by itself.
        kill(Pid::from_raw(job.id() as i32), Signal::SIGTERM).unwrap();
        let status = job.wait().unwrap();
        assert!(
            reports.iter().all(|line| line.contains("outcome: Err")),
            "{reports:?}"
        );
        let were_killed = env::var_os("LAUNCHER_KILLS").is_some() && status.code() == Some(137);
        return assert!(
            reports.len() as u32 == SIZE - 1 || were_killed,
            "{reports:?}, {status}"
        );
    }
    let mut gather = join();
    gather_and_check(&mut gather, 0, 8);
    gather.barrier().unwrap();
    // So that no rank is still in the barrier, and then that the fault comes before the call.
    std::thread::sleep(Duration::from_millis(if gather.rank() == 1 {
        500
    } else {
        700
    }));
    if gather.rank() == 1 {
        return fault(gather);
    }
    gather.set_timeout(Duration::from_secs(1));
    let outcome = call(&mut gather);
    if let Err(error) = &outcome {
        assert_eq!(error.kind(), pinfold::ErrorKind::Peer, "{error}");
        assert_fails(gather.barrier(), libc::ENOTCONN, "earlier");
    }
    println!("outcome: {outcome:?}");
    // A launcher may end the job at the first exit.
    std::thread::sleep(Duration::from_millis(500));
}

fn die(_: PmixGather) {
    raise(Signal::SIGKILL).unwrap();
}

fn gather_a_byte(gather: &mut PmixGather) -> pinfold::Result<()> {
    gather.all_gather(&[0], &mut [0; SIZE as usize])
}

#[test]
fn a_dead_rank_fails_an_all_gather() {
    the_others_get_an_error(die, gather_a_byte);
}

#[test]
fn a_dead_rank_fails_a_barrier() {
    the_others_get_an_error(die, PmixGather::barrier);
}

#[test]
fn a_rank_that_has_left_fails_an_all_gather() {
    the_others_get_an_error(drop, gather_a_byte);
}

#[test]
fn a_rank_in_another_call_fails_an_all_gather() {
    let stray = |mut gather: PmixGather| {
        assert!(
            gather
                .all_gather(&[0; 2], &mut [0; 2 * SIZE as usize])
                .is_err()
        );
        std::thread::sleep(Duration::from_millis(500));
    };
    the_others_get_an_error(stray, gather_a_byte);
}

#[test]
fn with_no_launcher_it_names_the_remedy() {
    if let Ok(words) = env::var("EXPECTED") {
        let error = PmixGather::join().unwrap_err();
        assert_eq!(error.kind(), pinfold::ErrorKind::Unavailable);
        return assert!(error.to_string().contains(&words), "{error}");
    }
    let cases: [(&[&str], _); 3] = [
        (&["-i"], "`mpirun`"),
        (
            &["-i", "SLURM_STEP_ID=0"],
            "srun started this process without PMIx",
        ),
        (
            &["-i", "PMIX_NAMESPACE=gone", "PMIX_RANK=0"],
            "cannot reach the launcher",
        ),
    ];
    for (settings, words) in cases {
        let expected = format!("EXPECTED={words}");
        let output = this_test(&[settings, &[&expected]].concat())
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn a_c_program_needs_no_mpi() {
    assert_all_pass(Command::new(cc::program("tests/rma/launchers.c")).arg("jggcjgc"));
}

#[test]
fn it_works_before_during_and_after_mpi() {
    let mpicc = env::var("MPICC").unwrap_or("mpicc.openmpi".into());
    let flags = ["--showme:compile", "--showme:link"]
        .map(|flag| {
            String::from_utf8(Command::new(&mpicc).arg(flag).output().unwrap().stdout).unwrap()
        })
        .join(" ");
    let library = env::current_exe().unwrap().with_file_name("libpinfold.so");
    let mut arguments = vec![
        "-DWITH_MPI",
        "-Iuapi",
        "tests/rma/launchers.c",
        library.to_str().unwrap(),
    ];
    arguments.extend(flags.split_whitespace());
    let program = cc::compile("tests/rma/launchers-mpi", &arguments);
    // Open MPI 5 does not learn its own rank if anything else has started PMIx.
    let orders: &[_] = match env::var_os("MPI_COMES_FIRST") {
        Some(_) => &["IjgmgcF", "IjgmFgc"],
        None => &["IjgmgcF", "jgIgmFgc", "jgcImF"],
    };
    for steps in orders {
        assert_all_pass(Command::new(&program).arg(steps));
    }
}

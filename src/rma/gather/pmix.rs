//! An all-gather through the launcher, by PMIx.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{env, fmt, io};

use super::exchange::AllGather;
use super::rounds::Rounds;
use super::shape::check_lengths;
use super::within::within;
use crate::error::errno_of;
use crate::rma::deadline::Deadline;
use crate::sys::fork::Generation;
use crate::sys::pmix::{Client, StartError};
use crate::sys::sync::{lock, try_lock_uncounted};
use crate::{Error, ErrorKind, Result};

/// That of Slurm's own PMIx collectives.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// The process that first tried to join. PMIx's thread does not survive a fork.
static JOINER: OnceLock<Generation> = OnceLock::new();
/// It lasts until the process exits: PMIx's keys do, and MPI may yet want the same connection.
static JOB: OnceLock<Result<Job>> = OnceLock::new();
/// How many `PmixGather`s there are.
static OPEN: AtomicUsize = AtomicUsize::new(0);

struct Job {
    client: &'static Client,
    size: u32,
    /// None once a call has failed, since the ranks may then be out of step.
    rounds: Mutex<Option<Rounds>>,
}

/// An [`AllGather`] for a job that `mpirun`, `srun --mpi=pmix` or another PMIx launcher started. It
/// needs no address and no MPI, and works beside MPI, though Open MPI 5 needs `MPI_Init` to come
/// first. libpmix is opened at run time.
///
/// Drop it before the process exits, or the launcher takes the rank to have died. All those of one
/// process share one sequence of collective calls.
///
/// ```no_run
/// use pinfold::rma::{PmixGather, Team, TeamOptions};
///
/// let domain = pinfold::Domain::open(&pinfold::Config::default())?;
/// domain.add_all_devices(&pinfold::NicOptions::default())?;
/// let mut gather = PmixGather::join()?;
/// let team = Team::new(&domain, gather.rank(), gather.size(), &TeamOptions::default())?;
/// team.publish(&[], &mut gather)?;
/// # Ok::<(), pinfold::Error>(())
/// ```
pub struct PmixGather {
    job: &'static Job,
    timeout: Duration,
}

fn is_forked() -> bool {
    JOINER.get().is_some_and(|joiner| joiner.is_inherited())
}

fn no_launcher() -> Error {
    let (cause, remedy) = match env::var_os("SLURM_STEP_ID") {
        Some(_) => (
            "srun started this process without PMIx",
            "use `srun --mpi=pmix`, if `srun --mpi=list` has it; or meet over TCP",
        ),
        None => (
            "no PMIx launcher started this process",
            "start it with Open MPI's `mpirun` or with `srun --mpi=pmix`; or meet over TCP",
        ),
    };
    Error::new(ErrorKind::Unavailable, libc::ENOTCONN, cause).remedy(remedy)
}

fn unanswered(error: &io::Error, deadline: Deadline) -> Error {
    if errno_of(error) != libc::ETIMEDOUT {
        return Error::new(
            ErrorKind::System,
            errno_of(error),
            "cannot start a thread to wait for the launcher",
        )
        .remedy("check `ulimit -u` and `ulimit -v`");
    }
    let cause = format!(
        "a rank or the launcher has not answered in {:?}",
        deadline.limit()
    );
    Error::new(ErrorKind::Peer, libc::ETIMEDOUT, cause).remedy(
        "check that every rank is running and makes the same calls, or set a longer time-out",
    )
}

/// A rank that exits in mid-job says no goodbye, so that the launcher ends the others' wait.
extern "C" fn leave_at_exit() {
    if !is_forked()
        && OPEN.load(SeqCst) == 0
        && let Some(Ok(job)) = JOB.get()
        && try_lock_uncounted(&job.rounds).is_some_and(|mut rounds| rounds.take().is_some())
    {
        // SAFETY: only the holder of the rounds makes calls, and they have just been taken away.
        unsafe { job.client.finalize() };
    }
}

impl Job {
    fn start() -> Result<Self> {
        let unreachable = |reason| {
            let cause = format!("cannot reach the launcher ({reason})");
            Error::new(ErrorKind::Unavailable, libc::ECONNREFUSED, cause)
                .remedy("use a libpmix as new as the launcher's; a container needs the host's network and the launcher's temporary folder")
        };
        let client = Client::start().map_err(|error| match error {
            StartError::NoLibrary(reason) => {
                let cause = format!("cannot open libpmix ({reason})");
                Error::new(ErrorKind::Unavailable, libc::ENOENT, cause)
                    .remedy("install it (libpmix2 on Debian, pmix on RHEL), or add its folder to LD_LIBRARY_PATH")
            }
            StartError::NoServer(reason) => unreachable(reason),
        })?;
        let client: &Client = Box::leak(Box::new(client));
        let size = client.job_size().map_err(unreachable)?;
        // SAFETY: the function does not unwind.
        unsafe { libc::atexit(leave_at_exit) };
        Ok(Self {
            client,
            size,
            rounds: Mutex::new(Some(Rounds::new(client, size))),
        })
    }
}

impl PmixGather {
    /// Connects to the launcher, without waiting for the other ranks. With no launcher it fails at
    /// once, with `ENOTCONN`.
    pub fn join() -> Result<Self> {
        Self::refuse_if_forked()?;
        // Left to itself, PMIx would make this process a job of one.
        if JOB.get().is_none() && env::var_os("PMIX_NAMESPACE").is_none() {
            return Err(no_launcher());
        }
        JOINER.get_or_init(Generation::now);
        let job = JOB.get_or_init(Job::start).as_ref().map_err(Error::clone)?;
        OPEN.fetch_add(1, SeqCst);
        Ok(Self {
            job,
            timeout: DEFAULT_TIMEOUT,
        })
    }

    /// This process's rank, which is also that in `MPI_COMM_WORLD`.
    pub fn rank(&self) -> u32 {
        self.job.client.rank()
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> u32 {
        self.job.size
    }

    /// Limits each later collective call. The default is five minutes.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Waits until every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        // A bare fence would pass over a rank that has died.
        self.all_gather(&[0], &mut vec![0; self.size() as usize])
    }

    pub(crate) fn refuse_if_forked() -> Result<()> {
        if !is_forked() {
            return Ok(());
        }
        let cause = "the connection to the launcher does not survive fork";
        Err(Error::new(ErrorKind::Forked, libc::EPERM, cause)
            .remedy("make collective calls in the parent"))
    }
}

impl AllGather for PmixGather {
    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        check_lengths(mine, all, self.size())?;
        Self::refuse_if_forked()?;
        let (deadline, mut slot) = (Deadline::after(self.timeout), lock(&self.job.rounds));
        let mut rounds = slot.take().ok_or_else(|| {
            Error::new(
                ErrorKind::Peer,
                libc::ENOTCONN,
                "an earlier all-gather failed",
            )
            .remedy("start the job again, or let the remaining ranks meet over TCP")
        })?;
        let mine = mine.to_vec();
        let work = move || rounds.all_gather(&mine).map(|gathered| (gathered, rounds));
        // Not every launcher honours PMIx's own time-outs.
        let (gathered, rounds) = within(deadline, c"pinfold-pmix", work)
            .map_err(|error| unanswered(&error, deadline))??;
        *slot = Some(rounds);
        all.copy_from_slice(&gathered);
        Ok(())
    }
}

impl Drop for PmixGather {
    fn drop(&mut self) {
        // A panic is no orderly end.
        if !std::thread::panicking() {
            OPEN.fetch_sub(1, SeqCst);
        }
    }
}

impl fmt::Debug for PmixGather {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("PmixGather").field("rank", &self.rank()))
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

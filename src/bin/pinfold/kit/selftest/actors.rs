//! Other threads and processes, that make a change or only stand by.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use nix::sched::{self, CloneFlags};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{self, ForkResult, Pid};

use super::step::{Step, refused, skip};

const STACK: usize = 1 << 20;

/// A forked process, which is killed when this is dropped or its parent dies.
pub struct Child(Pid);

impl Child {
    /// Runs `work`, which says whether it succeeded. No other thread but pinfold's may be at work.
    pub fn fork(work: impl FnOnce() -> bool) -> nix::Result<Self> {
        // SAFETY: the only other threads are pinfold's, whose locks a child does not take.
        if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
            return Ok(Self(child));
        }
        let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);
        let worked = catch_unwind(AssertUnwindSafe(work)).unwrap_or(false);
        // SAFETY: it ends the process without running the parent's exit handlers.
        unsafe { libc::_exit((!worked).into()) }
    }

    /// A child that only keeps its copy of the memory.
    pub fn idle() -> Step<Self> {
        let pause = || loop {
            unistd::pause();
        };
        Self::fork(pause).map_err(|errno| refused("fork", errno))
    }

    /// Fails unless the work succeeded, with the signal that ended it if there was one.
    pub fn wait(self) -> Result<(), Option<Signal>> {
        match waitpid(std::mem::ManuallyDrop::new(self).0, None) {
            Ok(WaitStatus::Exited(_, 0)) => Ok(()),
            Ok(WaitStatus::Signaled(_, signal, _)) => Err(Some(signal)),
            _ => Err(None),
        }
    }

    fn finish(child: nix::Result<Self>) -> Step {
        let child = child.map_err(|errno| refused("a new process", errno))?;
        child
            .wait()
            .or_else(|_| skip("the other process's call was refused"))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
        let _ = waitpid(self.0, None);
    }
}

pub(super) fn in_child<T>(work: impl FnOnce() -> Step<T>) -> Step {
    Child::finish(Child::fork(|| work().is_ok()))
}

/// Runs `work` in a child that may reach into this process, and gives it this one's id.
pub(super) fn in_debugger<T>(work: impl FnOnce(Pid) -> Step<T>) -> Step {
    let this = unistd::getpid();
    // Yama asks for this, which admits descendants only. Without Yama it fails, harmlessly.
    let _ = raw!(SYS_prctl(libc::PR_SET_PTRACER, this.as_raw(), 0, 0, 0));
    in_child(|| work(this))
}

/// Runs `work` in another process that shares this address space, as after `vfork`.
pub(super) fn in_twin(work: impl Fn() -> Step) -> Step {
    let mut stack = vec![0; STACK];
    let work = Box::new(|| work().is_err().into());
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: this thread sleeps until the twin, which has a stack of its own, has ended.
    let twin = unsafe { sched::clone(work, &mut stack, flags, Some(libc::SIGCHLD)) };
    Child::finish(twin.map(Child))
}

pub(super) fn in_thread(work: impl FnOnce() -> Step + Send) -> Step {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|_| skip("the thread panicked"))
}

/// A thread that sleeps until this is dropped.
pub(super) struct Sleeper {
    /// An address in its stack, far below what it uses.
    pub(super) deep: usize,
    running: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Sleeper {
    pub(super) fn start(room: usize) -> Step<Self> {
        let ((tell, told), (wake, woken)) = (mpsc::channel(), mpsc::channel());
        let thread = thread::Builder::new()
            .stack_size(4 * STACK + room)
            .spawn(move || {
                let _ = tell.send((&raw const woken).addr() - STACK - room);
                let _ = woken.recv();
            });
        let thread = thread.map_err(|error| refused("a new thread", error))?;
        Ok(Self {
            deep: told
                .recv()
                .map_err(|error| refused("a new thread", error))?,
            running: Some((wake, thread)),
        })
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        if let Some((wake, thread)) = self.running.take() {
            drop(wake);
            let _ = thread.join();
        }
    }
}

//! Rank 0's wait for the other ranks, among whatever else connects to its port.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll, ppoll};
use nix::sys::socket::{Backlog, listen};

use super::exchange::VERSION;
use crate::rma::deadline::Deadline;
use crate::rma::errors::garbled;
use crate::wire::Reader;
use crate::{Error, ErrorKind, Result};

/// The version, the rank and the job's size.
const HELLO_LEN: usize = 24;
/// The most files that go to callers who have not said who they are. The rest wait in the kernel.
const MOST_STRANGERS: usize = 32;
/// How long after connecting a caller is safe from being turned out to make room.
const GRACE: Duration = Duration::from_secs(1);

struct Stranger {
    stream: TcpStream,
    hello: [u8; HELLO_LEN],
    heard: usize,
    grace: Deadline,
}

struct Lobby {
    listener: TcpListener,
    size: u32,
    deadline: Deadline,
    /// Oldest first.
    strangers: VecDeque<Stranger>,
    joined: BTreeMap<u64, TcpStream>,
    /// The rank and size of the last caller that belonged to some other job.
    misfit: Option<(u64, u64)>,
}

fn cannot_accept(error: impl Into<io::Error>) -> Error {
    Error::system(error, "cannot accept the ranks").remedy("each takes a file: see `ulimit -n`")
}

/// The time since a connection was made, if nothing has been sent on it. It includes the wait to be
/// accepted, so that a queue of thousands uses up its grace all at once.
fn age(stream: &TcpStream) -> Duration {
    // SAFETY: zeroes are a valid `tcp_info`, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let mut len = size_of_val(&info) as libc::socklen_t;
        let (fd, place) = (stream.as_raw_fd(), (&raw mut info).cast());
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len);
        info
    };
    Duration::from_millis(info.tcpi_last_data_sent.into())
}

fn has_hung_up(stream: &TcpStream) -> bool {
    let hang_up = PollFlags::from_bits_retain(libc::POLLRDHUP);
    poll(
        &mut [PollFd::new(stream.as_fd(), hang_up)],
        PollTimeout::ZERO,
    ) == Ok(1)
}

/// Gives a blocking connection to each rank from 1 on, in order.
pub(super) fn admit(
    listener: TcpListener,
    size: u32,
    deadline: Deadline,
) -> Result<Vec<TcpStream>> {
    listener.set_nonblocking(true).map_err(cannot_accept)?;
    listen(&listener, Backlog::MAXALLOWABLE).map_err(cannot_accept)?;
    let mut lobby = Lobby {
        listener,
        size,
        deadline,
        strangers: VecDeque::new(),
        joined: BTreeMap::new(),
        misfit: None,
    };
    while !lobby.is_complete() {
        let left = deadline.left().map_err(|_| lobby.timed_out())?;
        let has_room = lobby.strangers.len() < MOST_STRANGERS && lobby.accept()?;
        let oldest = lobby.strangers.front().filter(|_| !has_room);
        match oldest.map(|stranger| stranger.grace.left()) {
            _ if lobby.is_complete() => {}
            None => lobby.wait(left, true)?,
            Some(Ok(grace)) => lobby.wait(left.min(grace), false)?,
            Some(Err(_)) => lobby.turn_out_oldest()?,
        }
    }
    Ok(lobby.joined.into_values().collect())
}

impl Lobby {
    fn is_complete(&self) -> bool {
        self.joined.len() + 1 == self.size as usize
    }

    /// Takes in one caller, if there is any. False if a stranger must first give up its file.
    fn accept(&mut self) -> Result<bool> {
        let stream = match self.listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) => {
                return match Errno::from_raw(error.raw_os_error().unwrap_or(0)) {
                    Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM => {
                        match self.strangers.is_empty() {
                            true => Err(cannot_accept(error)),
                            false => Ok(false),
                        }
                    }
                    Errno::EBADF | Errno::EINVAL | Errno::EPERM | Errno::EACCES => {
                        Err(cannot_accept(error))
                    }
                    // Nobody is calling, or the error is of that one connection.
                    _ => Ok(true),
                };
            }
        };
        stream.set_nonblocking(true).map_err(cannot_accept)?;
        let grace = GRACE.min(self.deadline.limit() / 4);
        let caller = Stranger {
            grace: Deadline::after(grace.saturating_sub(age(&stream))),
            stream,
            hello: [0; HELLO_LEN],
            heard: 0,
        };
        let undecided = self.hear(caller)?;
        self.strangers.extend(undecided);
        Ok(true)
    }

    /// Sleeps until a stranger speaks, or, if there is room, another calls.
    fn wait(&mut self, longest: Duration, has_room: bool) -> Result<()> {
        let mut files: Vec<_> = (self.strangers.iter())
            .map(|stranger| stranger.stream.as_fd())
            .chain(has_room.then(|| self.listener.as_fd()))
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        let longest = longest.min(Duration::from_secs(3600));
        match ppoll(&mut files, Some(longest.into()), None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(cannot_accept(errno)),
        }
        let spoke: Vec<_> = files.iter().map(|file| file.any() != Some(false)).collect();
        for (stranger, spoke) in std::mem::take(&mut self.strangers).into_iter().zip(spoke) {
            let undecided = if spoke {
                self.hear(stranger)?
            } else {
                Some(stranger)
            };
            self.strangers.extend(undecided);
        }
        Ok(())
    }

    fn turn_out_oldest(&mut self) -> Result<()> {
        // Its hello may have come since the last look.
        match self.strangers.pop_front() {
            Some(oldest) => self.hear(oldest).map(drop),
            None => Ok(()),
        }
    }

    /// Reads what a stranger has sent, and gives it back if it may yet prove to be a rank.
    fn hear(&mut self, mut stranger: Stranger) -> Result<Option<Stranger>> {
        match stranger.stream.read(&mut stranger.hello[stranger.heard..]) {
            Ok(len @ 1..) => stranger.heard += len,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return Ok(None),
        }
        let version = VERSION.to_le_bytes();
        if !version.starts_with(&stranger.hello[..stranger.heard.min(version.len())]) {
            return Ok(None);
        }
        if stranger.heard < HELLO_LEN {
            return Ok(Some(stranger));
        }
        let [_, rank, size] = Reader::new(&stranger.hello, garbled).u64s()?;
        self.seat(rank, size, stranger.stream).map(|()| None)
    }

    fn seat(&mut self, rank: u64, size: u64, stream: TcpStream) -> Result<()> {
        if size != u64::from(self.size) || !(1..size).contains(&rank) {
            self.misfit = Some((rank, size));
            return Ok(());
        }
        if self
            .joined
            .get(&rank)
            .is_some_and(|first| !has_hung_up(first))
        {
            if has_hung_up(&stream) {
                return Ok(());
            }
            // Nothing tells which of the two is ours, and a guess could give keys to another job.
            let cause =
                format!("a second process joined as rank {rank} of {size}, which does not fit");
            return Err(
                Error::invalid(cause).remedy(format!("start each of the {size} ranks once"))
            );
        }
        let ready = stream
            .set_nonblocking(false)
            .and_then(|()| stream.set_nodelay(true));
        ready.map_err(cannot_accept)?;
        self.joined.insert(rank, stream);
        Ok(())
    }

    fn timed_out(&self) -> Error {
        let absent = (1..)
            .find(|rank| !self.joined.contains_key(rank))
            .unwrap_or(0);
        let cause = format!(
            "rank {absent} has not joined in {:?}",
            self.deadline.limit()
        );
        let (cause, remedy) = match self.misfit {
            Some((rank, size)) => (
                format!("{cause}, and a process came as rank {rank} of {size}, which does not fit"),
                format!("give every rank the size {}", self.size),
            ),
            None => (
                cause,
                "check that every rank is running, and see their errors".into(),
            ),
        };
        Error::new(ErrorKind::Peer, libc::ETIMEDOUT, cause).remedy(remedy)
    }
}

//! An all-gather over TCP, through rank 0.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Mutex;
use std::time::Duration;

use super::exchange::{AllGather, VERSION};
use super::lobby::admit;
use super::lookup::look_up;
use super::shape::check_lengths;
use crate::error::errno_of;
use crate::rma::deadline::{Deadline, nap};
use crate::sys::fork::PerProcess;
use crate::sys::sync::lock;
use crate::wire::packed;
use crate::{Error, ErrorKind, Result};

const RETRY: Duration = Duration::from_millis(10);

static MEETING_ADDRESS: PerProcess<Mutex<Option<IpAddr>>> = PerProcess::new();

/// This process's own address in the last job of several ranks that it joined. A forked child has
/// joined none.
pub(in crate::rma) fn meeting_address() -> Option<IpAddr> {
    *lock(MEETING_ADDRESS.existing()?)
}

/// An [`AllGather`] for jobs that have no other. Rank 0 listens, and the others connect to it.
///
/// It neither authenticates nor encrypts, and keys pass through it: use a network that you trust.
#[derive(Debug)]
pub struct TcpGather {
    rank: u32,
    size: u32,
    timeout: Duration,
    /// On rank 0, to all others in order; on those, to rank 0. Empty once a call has failed.
    streams: Vec<TcpStream>,
}

/// Calls `step` with the bytes moved so far and the time left, until `len` have moved. A socket's
/// own time-out would start afresh after each signal and each part of a message.
fn move_all(
    len: usize,
    deadline: Deadline,
    mut step: impl FnMut(usize, Duration) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match step(done, deadline.left()?) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(moved) => done += moved,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn read_by(deadline: Deadline, mut stream: &TcpStream, bytes: &mut [u8]) -> io::Result<()> {
    move_all(bytes.len(), deadline, |done, left| {
        stream.set_read_timeout(Some(left))?;
        stream.read(&mut bytes[done..])
    })
}

fn write_by(deadline: Deadline, mut stream: &TcpStream, bytes: &[u8]) -> io::Result<()> {
    move_all(bytes.len(), deadline, |done, left| {
        stream.set_write_timeout(Some(left))?;
        stream.write(&bytes[done..])
    })
}

fn lost(error: &io::Error, cause: impl fmt::Display) -> Error {
    let errno = match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => libc::ETIMEDOUT,
        io::ErrorKind::UnexpectedEof => libc::ECONNRESET,
        _ => errno_of(error),
    };
    Error::new(ErrorKind::Peer, errno, cause)
        .remedy("check that every rank is running, and see their errors")
}

impl TcpGather {
    /// Meets the other ranks. Rank 0 listens on `address`, such as `"10.0.0.1:7471"`, and on no
    /// other, until all have connected. Ranks may start in any order.
    ///
    /// `timeout` limits this call, with its look-up of a name, and each later one, whatever signals
    /// arrive. Whatever else connects to rank 0's port is ignored.
    pub fn join(
        address: impl ToSocketAddrs,
        rank: u32,
        size: u32,
        timeout: Duration,
    ) -> Result<Self> {
        if rank >= size {
            return Err(
                Error::invalid(format!("there can be no rank {rank} of {size}"))
                    .remedy("ranks count from 0"),
            );
        }
        let deadline = Deadline::after(timeout);
        let addresses = look_up(address, deadline)?;
        let streams = match rank {
            _ if size == 1 => Vec::new(),
            0 => {
                let listener = TcpListener::bind(&addresses[..]).map_err(|error| {
                    Error::system(error, format!("cannot listen on {addresses:?}"))
                        .remedy("give an address of rank 0's machine, and a free port")
                })?;
                admit(listener, size, deadline)?
            }
            _ => vec![connect(
                &addresses,
                [VERSION, rank.into(), size.into()],
                deadline,
            )?],
        };
        Ok(Self::joined(rank, size, timeout, streams))
    }

    /// As [`join`](Self::join) for rank 0, with a socket of the caller's, whose port the system
    /// may have chosen.
    pub fn host(listener: TcpListener, size: u32, timeout: Duration) -> Result<Self> {
        if size == 0 {
            return Err(Error::invalid("there can be no job of 0 ranks"));
        }
        let streams = admit(listener, size, Deadline::after(timeout))?;
        Ok(Self::joined(0, size, timeout, streams))
    }

    fn joined(rank: u32, size: u32, timeout: Duration, streams: Vec<TcpStream>) -> Self {
        // Of the addresses that ranks came to, one that is not loopback serves them all.
        let address = (streams.iter().flat_map(TcpStream::local_addr))
            .map(|address| address.ip().to_canonical())
            .min_by_key(IpAddr::is_loopback);
        if address.is_some() {
            *MEETING_ADDRESS.lock() = address;
        }
        Self {
            rank,
            size,
            timeout,
            streams,
        }
    }

    /// Waits until every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.all_gather(&[0], &mut vec![0; self.size as usize])
    }

    fn exchange(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let (deadline, len) = (Deadline::after(self.timeout), packed([mine.len() as u64]));
        let with =
            |rank: usize| move |error| lost(&error, format!("the all-gather lost rank {rank}"));
        if self.rank != 0 {
            let root = &self.streams[0];
            let sent = write_by(deadline, root, &[&len, mine].concat());
            return sent
                .and_then(|()| read_by(deadline, root, all))
                .map_err(with(0));
        }
        all[..mine.len()].copy_from_slice(mine);
        for (stream, rank) in self.streams.iter().zip(1..) {
            let mut theirs = [0; 8];
            read_by(deadline, stream, &mut theirs).map_err(with(rank))?;
            if theirs[..] != len {
                return Err(Error::invalid(format!(
                    "ranks 0 and {rank} are in different collective calls"
                ))
                .remedy("make the same calls, in the same order, on every rank"));
            }
            read_by(
                deadline,
                stream,
                &mut all[rank * mine.len()..][..mine.len()],
            )
            .map_err(with(rank))?;
        }
        (self.streams.iter().zip(1..))
            .try_for_each(|(stream, rank)| write_by(deadline, stream, all).map_err(with(rank)))
    }

    pub(crate) fn size(&self) -> u32 {
        self.size
    }
}

/// Connects to rank 0, which may not be listening yet.
fn connect(addresses: &[SocketAddr], hello: [u64; 3], deadline: Deadline) -> Result<TcpStream> {
    let attempt = |address| {
        let stream =
            TcpStream::connect_timeout(address, deadline.left()? / addresses.len() as u32)?;
        // With no listener on a local port, the kernel may connect a socket to itself.
        if stream.local_addr()? == *address {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        write_by(deadline, &stream, &packed(hello)).map(|()| stream)
    };
    loop {
        if let Some(stream) = addresses.iter().flat_map(attempt).next() {
            return Ok(stream);
        }
        let cause = format!(
            "rank 0 has not answered at {addresses:?} in {:?}",
            deadline.limit()
        );
        nap(deadline
            .left()
            .map_err(|error| lost(&error, cause))?
            .min(RETRY));
    }
}

impl AllGather for TcpGather {
    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        check_lengths(mine, all, self.size)?;
        if self.streams.is_empty() && self.size > 1 {
            return Err(Error::new(
                ErrorKind::Peer,
                libc::ENOTCONN,
                "an earlier all-gather failed",
            )
            .remedy("join again on every rank"));
        }
        // Hanging up tells the others, who would otherwise wait out their time.
        self.exchange(mine, all)
            .inspect_err(|_| self.streams.clear())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_meeting_address_is_where_the_ranks_met() {
        const PATIENCE: Duration = Duration::from_secs(120);
        let listener = TcpListener::bind("127.0.0.9:0").unwrap();
        let root = listener.local_addr().unwrap();
        let guest = TcpGather::join(root, 1, 2, PATIENCE).unwrap();
        let own = guest.streams[0].local_addr().unwrap().ip();
        assert_ne!(own, root.ip());
        assert_eq!(meeting_address(), Some(own));
        TcpGather::host(listener, 2, PATIENCE).unwrap();
        assert_eq!(meeting_address(), Some(root.ip()));
        TcpGather::join("127.0.0.7:1", 0, 1, PATIENCE).unwrap();
        assert_eq!(meeting_address(), Some(root.ip()));
    }
}

//! The handshake: lines of JSON over a stream socket.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use pinfold::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::options::Workload;
use super::report::{EndReport, Report};
use crate::kit::errno_of;

const DEFAULT_PORT: u16 = 18515;
const LONGEST_LINE: usize = 32 << 20;

/// In the order in which they are sent. A change of protocol renames the first.
#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    #[serde(rename = "pinfold pingpong 1")]
    Hello(Workload),
    Addresses(Vec<Vec<u8>>),
    Connected,
    Finished(EndReport),
    Report(Box<Report>),
    /// At any time.
    Failed(String),
}

pub(super) struct Channel {
    socket: std::fs::File,
    received: Vec<u8>,
    pub patience: Duration,
}

fn peer_error(errno: i32, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Peer, errno, cause)
}

pub(super) fn unexpected() -> Error {
    peer_error(
        libc::EPROTO,
        "the peer is not this version of `pinfold pingpong`",
    )
    .remedy("run the same release at both ends")
}

/// HOST, HOST:PORT or :PORT, where an IPv6 host needs brackets only before a port.
fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    let text = text.trim();
    let found = match text.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => return Ok(vec![(ip, DEFAULT_PORT).into()]),
        Err(_) if text.starts_with(':') => format!("127.0.0.1{text}").to_socket_addrs(),
        Err(_) if text.contains(':') => text.to_socket_addrs(),
        // A bare number would be read as an IPv4 address.
        Err(_) if text.bytes().all(|byte| byte.is_ascii_digit()) => {
            Err(io::Error::other("it has no host"))
        }
        Err(_) => (text, DEFAULT_PORT).to_socket_addrs(),
    };
    found.map(Iterator::collect).map_err(|error| {
        Error::invalid(format!("cannot use the address {text:?} ({error})"))
            .remedy("give HOST or HOST:PORT")
    })
}

fn is_readable(fd: impl AsFd, limit: Option<Duration>) -> Result<bool> {
    let limit = limit.map_or(PollTimeout::NONE, |limit| {
        limit.try_into().unwrap_or(PollTimeout::MAX)
    });
    loop {
        match poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], limit) {
            Err(nix::Error::EINTR) => {}
            Err(error) => return Err(Error::system(error, "cannot wait for the peer")),
            Ok(ready) => return Ok(ready > 0),
        }
    }
}

impl Channel {
    fn new(socket: impl Into<OwnedFd>, patience: Duration) -> Self {
        Self {
            socket: socket.into().into(),
            received: Vec::new(),
            patience,
        }
    }

    fn over_tcp(stream: TcpStream, patience: Duration) -> Result<Self> {
        (stream
            .set_nodelay(true)
            .and_then(|()| stream.set_write_timeout(Some(patience))))
        .map_err(|error| Error::system(error, "cannot set up the connection"))?;
        Ok(Self::new(stream, patience))
    }

    /// For two ends in one process.
    pub(super) fn pair(patience: Duration) -> Result<[Self; 2]> {
        let ends =
            UnixStream::pair().map_err(|error| Error::system(error, "cannot make sockets"))?;
        Ok([ends.0, ends.1].map(|end| Self::new(end, patience)))
    }

    /// Takes one client, and then stops listening.
    pub(super) fn accept(
        address: &str,
        limit: Option<Duration>,
        patience: Duration,
    ) -> Result<Self> {
        let failed = |error| {
            Error::system(error, format!("cannot listen on {address:?}"))
                .remedy("give an address of this machine, and a free port")
        };
        let listener = TcpListener::bind(&*resolve(address)?).map_err(failed)?;
        let local = listener.local_addr().map_err(failed)?;
        eprintln!("waiting for a client on {local}");
        if !is_readable(&listener, limit)? {
            return Err(
                peer_error(libc::ETIMEDOUT, format!("no client came to {local}"))
                    .remedy(format!("run `pinfold pingpong --connect {local}`")),
            );
        }
        Self::over_tcp(listener.accept().map_err(failed)?.0, patience)
    }

    /// Keeps trying while it is refused, so that the two ends may be started in any order.
    pub(super) fn connect(address: &str, patience: Duration) -> Result<Self> {
        const PAUSE: Duration = Duration::from_millis(100);
        let (candidates, deadline) = (resolve(address)?, Instant::now() + patience);
        let mut waiting = false;
        loop {
            let mut errno = libc::EHOSTUNREACH;
            for candidate in &candidates {
                let left = deadline
                    .saturating_duration_since(Instant::now())
                    .max(PAUSE);
                match TcpStream::connect_timeout(candidate, left) {
                    Ok(stream) => return Self::over_tcp(stream, patience),
                    Err(_) if errno == libc::ECONNREFUSED => {}
                    Err(error) => errno = error.raw_os_error().unwrap_or(libc::ETIMEDOUT),
                }
            }
            if errno != libc::ECONNREFUSED || Instant::now() >= deadline {
                return Err(peer_error(errno, format!("cannot connect to {address:?}"))
                    .remedy("start `pinfold pingpong --listen HOST` there, with the same HOST"));
            }
            if !std::mem::replace(&mut waiting, true) {
                eprintln!("waiting for a server on {address:?}");
            }
            std::thread::sleep(PAUSE);
        }
    }

    pub(super) fn send(&mut self, message: &Message) -> Result<()> {
        let mut line = serde_json::to_vec(message).map_err(Error::invalid)?;
        line.push(b'\n');
        self.socket.write_all(&line).map_err(|error| {
            self.check()
                .err()
                .unwrap_or_else(|| peer_error(errno_of(&error), "cannot write to the peer"))
        })
    }

    pub(super) fn receive(&mut self) -> Result<Message> {
        let deadline = Instant::now() + self.patience;
        let (message, len) = self.peek(deadline)?.ok_or_else(|| {
            peer_error(
                libc::ETIMEDOUT,
                format!("the peer said nothing for {:?}", self.patience),
            )
            .remedy("check that it is running, or raise --timeout")
        })?;
        self.received.drain(..len);
        Ok(message)
    }

    /// Fails if the peer has failed or gone. Never waits.
    pub(super) fn check(&mut self) -> Result<()> {
        self.peek(Instant::now()).map(drop)
    }

    /// Puts a failed transfer down to the peer's death, if that is what it was. A dying process
    /// loses its keys and queue pairs a moment before its socket.
    pub(super) fn explain(&mut self, error: Error) -> Error {
        const LAST_MOMENT: Duration = Duration::from_secs(3);
        if error.errno() == libc::ETIMEDOUT {
            return error;
        }
        match self.peek(Instant::now() + LAST_MOMENT.min(self.patience)) {
            Err(gone) if gone.errno() == libc::ECONNRESET => gone,
            _ => error,
        }
    }

    /// The next message and its length, if it is whole by the deadline.
    fn peek(&mut self, deadline: Instant) -> Result<Option<(Message, usize)>> {
        let mut searched = 0;
        let len = loop {
            if let Some(at) = self.received[searched..]
                .iter()
                .position(|&byte| byte == b'\n')
            {
                break searched + at + 1;
            }
            searched = self.received.len();
            if searched > LONGEST_LINE {
                return Err(unexpected());
            }
            if !is_readable(
                &self.socket,
                Some(deadline.saturating_duration_since(Instant::now())),
            )? {
                return Ok(None);
            }
            let mut part = [0; 4096];
            match io::Read::read(&mut self.socket, &mut part) {
                Ok(0) | Err(_) => return Err(peer_error(libc::ECONNRESET, "the peer has gone")),
                Ok(len) => self.received.extend(&part[..len]),
            }
        };
        match serde_json::from_slice(&self.received[..len]).map_err(|_| unexpected())? {
            Message::Failed(why) => Err(peer_error(
                libc::ECONNABORTED,
                format!("the peer failed ({why:?})"),
            )),
            message => Ok(Some((message, len))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_transfer_is_put_down_to_a_peer_only_if_that_goes() {
        let refused = || Error::new(ErrorKind::BadMemory, libc::EACCES, "a transfer failed");
        let [mut near, far] = Channel::pair(Duration::from_millis(1)).unwrap();
        assert_eq!(near.explain(refused()).errno(), libc::EACCES);

        near.patience = Duration::MAX;
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(20));
            drop(far);
        });
        assert_eq!(near.explain(refused()).cause(), "the peer has gone");
    }

    #[test]
    fn addresses_are_read_as_people_type_them() {
        for (typed, meant) in [
            (" 127.0.0.1 ", "127.0.0.1:18515"),
            ("127.0.0.1:9", "127.0.0.1:9"),
            (":9", "127.0.0.1:9"),
            ("::1", "[::1]:18515"),
            ("[::1]", "[::1]:18515"),
            ("[::1]:9", "[::1]:9"),
        ] {
            assert_eq!(resolve(typed).unwrap(), [meant.parse().unwrap()]);
        }
        for wrong in ["", "0", "18515", "127.0.0.1:99999", "127.0.0.1:"] {
            assert!(resolve(wrong).is_err(), "{wrong}");
        }
    }
}

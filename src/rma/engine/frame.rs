//! What the two ends of a connection say to each other.

use crate::Result;
use crate::rma::atomic::Atomic;
use crate::rma::errors::garbled;
use crate::rma::peer::{PeerId, Sender};
use crate::rma::queue::Remote;
use crate::rma::transport::Serial;
use crate::wire::{Reader, Writer};

/// What comes with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    /// Only those who have the target's bytes know this, and a restarted target has another.
    pub(super) target: PeerId,
    pub(super) sender: Sender,
    /// The caller's link. A later call has a later one.
    pub(super) serial: Serial,
}

impl Hello {
    const START: &[u8] = b"pinfold2";

    pub(super) fn to_bytes(self) -> Vec<u8> {
        let mut out = Writer::default();
        out.raw(Self::START)
            .u64s(self.target.0)
            .u64s(self.sender.id.0);
        out.u32(self.sender.rank.unwrap_or(u32::MAX))
            .u32(self.serial)
            .finish()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut from = Reader::new(
            bytes.strip_prefix(Self::START).ok_or_else(garbled)?,
            garbled,
        );
        Ok(Self {
            target: PeerId(from.u64s()?),
            sender: Sender {
                id: PeerId(from.u64s()?),
                rank: Some(from.u32()?).filter(|&rank| rank != u32::MAX),
            },
            serial: from.u32()?,
        })
    }
}

/// What an initiator asks about a segment.
#[derive(Clone, Copy, Debug)]
pub(super) enum Request {
    /// For this connection's NIC. The reply has the end, address and key of each piece.
    Keys,
    /// That the owner copy, since no NIC can reach the segment. `buffer` is the initiator's.
    Copy {
        offset: u64,
        len: usize,
        is_put: bool,
        buffer: Remote,
    },
    /// The reply has the old value.
    Atomic(u64, Atomic),
}

#[derive(Debug)]
pub(super) enum Frame {
    Ping,
    Pong,

    // From the initiator.
    Datagram(Vec<u8>),
    Notice {
        id: u64,
        bytes: Vec<u8>,
    },
    Request {
        id: u64,
        segment: u64,
        request: Request,
    },
    /// Answers a `Revoke`: no request with that segment's keys is out, and none will be.
    Released {
        segment: u64,
    },
    /// It has given up another link, whose late writes must not land.
    Abandoned(Serial),

    // From the target.
    /// With an `errno`, the bytes are its cause.
    Reply {
        id: u64,
        errno: i32,
        bytes: Vec<u8>,
    },
    Revoke {
        segment: u64,
    },
}

impl Frame {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut out = Writer::default();
        match *self {
            Self::Ping => out.u32(1),
            Self::Pong => out.u32(2),
            Self::Datagram(ref bytes) => out.u32(3).raw(bytes),
            Self::Notice { id, ref bytes } => out.u32(4).u64s([id]).raw(bytes),
            Self::Released { segment } => out.u32(5).u64s([segment]),
            Self::Abandoned(serial) => out.u32(6).u32(serial),
            Self::Reply {
                id,
                errno,
                ref bytes,
            } => out.u32(7).u64s([id]).u32(errno as u32).raw(bytes),
            Self::Revoke { segment } => out.u32(8).u64s([segment]),
            Self::Request {
                id,
                segment,
                request,
            } => {
                out.u32(9).u64s([id, segment]);
                match request {
                    Request::Keys => out.u32(0),
                    Request::Copy {
                        offset,
                        len,
                        is_put,
                        buffer,
                    } => out.u32(1).u64s([
                        offset,
                        len as u64,
                        is_put.into(),
                        buffer.addr,
                        buffer.rkey,
                    ]),
                    Request::Atomic(offset, Atomic::FetchAdd(value)) => {
                        out.u32(2).u64s([offset, value])
                    }
                    Request::Atomic(offset, Atomic::CompareSwap { expected, desired }) => {
                        out.u32(3).u64s([offset, expected, desired])
                    }
                }
            }
        }
        .finish()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut from = Reader::new(bytes, garbled);
        Ok(match from.u32()? {
            1 => Self::Ping,
            2 => Self::Pong,
            3 => Self::Datagram(from.rest().to_vec()),
            4 => Self::Notice {
                id: from.u64()?,
                bytes: from.rest().to_vec(),
            },
            5 => Self::Released {
                segment: from.u64()?,
            },
            6 => Self::Abandoned(from.u32()?),
            7 => Self::Reply {
                id: from.u64()?,
                errno: from.u32()? as i32,
                bytes: from.rest().to_vec(),
            },
            8 => Self::Revoke {
                segment: from.u64()?,
            },
            9 => Self::Request {
                id: from.u64()?,
                segment: from.u64()?,
                request: read_request(&mut from)?,
            },
            _ => return Err(garbled()),
        })
    }
}

fn read_request(from: &mut Reader<'_>) -> Result<Request> {
    Ok(match from.u32()? {
        0 => Request::Keys,
        1 => {
            let [offset, len, is_put, addr, rkey] = from.u64s()?;
            Request::Copy {
                offset,
                len: len.try_into().map_err(|_| garbled())?,
                is_put: is_put != 0,
                buffer: Remote { addr, rkey },
            }
        }
        2 => Request::Atomic(from.u64()?, Atomic::FetchAdd(from.u64()?)),
        3 => {
            let [offset, expected, desired] = from.u64s()?;
            Request::Atomic(offset, Atomic::CompareSwap { expected, desired })
        }
        _ => return Err(garbled()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::packed;

    #[test]
    fn version_2_has_these_bytes() {
        let request = |request| Frame::Request {
            id: 7,
            segment: 8,
            request,
        };
        let copy = Request::Copy {
            offset: 1,
            len: 2,
            is_put: true,
            buffer: Remote { addr: 3, rkey: 4 },
        };
        let swap = Atomic::CompareSwap {
            expected: 2,
            desired: 3,
        };
        let asking =
            |kind: u8, words: Vec<u8>| [packed([7, 8]), vec![kind, 0, 0, 0], words].concat();
        for (frame, kind, body) in [
            (Frame::Ping, 1, vec![]),
            (Frame::Pong, 2, vec![]),
            (Frame::Datagram(vec![9]), 3, vec![9]),
            (
                Frame::Notice {
                    id: 7,
                    bytes: vec![9],
                },
                4,
                [packed([7]), vec![9]].concat(),
            ),
            (Frame::Released { segment: 8 }, 5, packed([8])),
            (Frame::Abandoned(258), 6, vec![2, 1, 0, 0]),
            (
                Frame::Reply {
                    id: 7,
                    errno: 5,
                    bytes: vec![9],
                },
                7,
                [packed([7]), vec![5, 0, 0, 0, 9]].concat(),
            ),
            (Frame::Revoke { segment: 8 }, 8, packed([8])),
            (request(Request::Keys), 9, asking(0, vec![])),
            (request(copy), 9, asking(1, packed([1, 2, 1, 3, 4]))),
            (
                request(Request::Atomic(1, Atomic::FetchAdd(2))),
                9,
                asking(2, packed([1, 2])),
            ),
            (
                request(Request::Atomic(1, swap)),
                9,
                asking(3, packed([1, 2, 3])),
            ),
        ] {
            let golden = [vec![kind, 0, 0, 0], body].concat();
            assert_eq!(frame.to_bytes(), golden);
            assert_eq!(
                format!("{:?}", Frame::from_bytes(&golden).unwrap()),
                format!("{frame:?}")
            );
        }
        let golden = [b"pinfold2".to_vec(), packed([1, 2, 3, 4, 6 << 32 | 5])].concat();
        let hello = Hello::from_bytes(&golden).unwrap();
        assert_eq!(
            (hello.target, hello.sender.rank, hello.serial),
            (PeerId([1, 2]), Some(5), 6)
        );
        assert_eq!(hello.to_bytes(), golden);
    }
}

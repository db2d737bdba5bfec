//! One message, by rendezvous: both ends' leases are on its path, as in an MPI library.
//!
//! | operation | sender | receiver |
//! |---|---|---|
//! | send, write | leases and announces; then transfers | leases, posts a receive and answers |
//! | read | leases and announces; then waits | leases, reads and answers |

use pinfold::{Lease, Nic, Result};

use super::buffer::{Buffer, Half};
use super::channel::{Channel, unexpected};
use super::keys::KeySource;
use super::link::Link;
use super::options::Verb;
use crate::kit::verbs::queue::{Local, Operation, Remote};

pub(super) struct Exchange<'a> {
    pub link: &'a mut Link,
    pub channel: &'a mut Channel,
    pub nic: Nic,
    pub verb: Verb,
    pub keys: &'a KeySource,
    pub buffer: &'a mut Buffer,
}

impl Exchange<'_> {
    /// A half as this end's NIC and as the peer's see it.
    fn lease(&self, half: Half) -> Result<(Local, Remote, Option<Lease>)> {
        let (keys, lease) = self.keys.take(self.nic, self.verb, self.buffer, half)?;
        let addr = self.buffer.addr(half).addr();
        let local = Local {
            addr,
            len: self.buffer.size,
            lkey: keys.lkey,
        };
        Ok((
            local,
            Remote {
                addr: addr as u64,
                rkey: keys.rkey,
            },
            lease,
        ))
    }

    pub(super) fn send(&mut self) -> Result<()> {
        self.buffer.stage(Half::Outgoing)?;
        let (local, source, _lease) = self.lease(Half::Outgoing)?;
        self.link.send_note(source, self.channel)?;
        let target = self.link.receive_note(self.channel)?;
        let operation = match self.verb {
            Verb::Send => Operation::Send,
            Verb::Write => Operation::Write(target),
            Verb::Read => return Ok(()),
        };
        // SAFETY: `self` holds the only borrow of the buffer.
        unsafe { self.link.transfer(operation, local, self.channel) }
    }

    pub(super) fn receive(&mut self) -> Result<()> {
        let source = self.link.receive_note(self.channel)?;
        let (local, target, _lease) = self.lease(Half::Incoming)?;
        if self.verb == Verb::Read {
            // SAFETY: `self` holds the only borrow of the buffer.
            unsafe {
                self.link
                    .transfer(Operation::Read(source), local, self.channel)
            }?;
            self.link.send_note(Remote::default(), self.channel)?;
        } else {
            let is_send = self.verb == Verb::Send;
            // SAFETY: as above.
            unsafe {
                self.link
                    .expect(if is_send { local } else { Local::default() })
            }?;
            self.link.send_note(target, self.channel)?;
            if self.link.finish(self.channel)?.received() != local.len && is_send {
                return Err(unexpected());
            }
        }
        self.buffer.stage(Half::Incoming)
    }
}

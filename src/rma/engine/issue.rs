//! Cutting a job into work requests, as far as there is room.

use super::Engine;
use super::job::{Chunk, Job, Leg, Path};
use super::link::{CREDITS, Link, LinkId, Sent};
use super::pool::{CHUNK, Use};
use super::serve::{MESSAGE_LEN, Request};
use crate::Result;
use crate::rma::queue::{Local, Operation, Remote};
use crate::rma::wire::garbled;
use crate::space::Bytes;

/// The longest work request. Completions are how a peer shows that it lives, so they must keep coming.
const LONGEST: usize = 1 << 20;

/// The next bytes of a leg, and their way.
struct Step<'a> {
    job: u64,
    leg: &'a Leg,
    link: LinkId,
    bytes: Bytes,
    /// In the segment.
    offset: u64,
}

impl Engine {
    /// Says whether there is no more to post.
    pub(super) fn issue(&mut self, id: u64) -> bool {
        let mut job = std::mem::take(self.jobs.get_mut(&id).expect("a job outlives its backlog"));
        let issued = match job.error {
            Some(_) => Ok(true),
            None => self.issue_all(id, &mut job),
        };
        job.is_issued = issued.unwrap_or_else(|error| {
            job.error = Some(error);
            true
        });
        job.settle();
        let is_issued = job.is_issued;
        self.jobs.insert(id, job);
        is_issued
    }

    fn issue_all(&mut self, id: u64, job: &mut Job) -> Result<bool> {
        while let Some(leg) = job.legs.get(job.leg) {
            let (whole, stripe) = (leg.block.local.bytes, job.chunks % leg.nics.len());
            let nic = leg
                .nics
                .nics()
                .nth(stripe)
                .expect("it is below their count");
            let link = LinkId {
                rank: leg.block.remote.rank(),
                nic,
            };
            let Some(longest) = self
                .link_with_room(link)?
                .map(|link| link.queue.max_message())
            else {
                return Ok(false);
            };
            // Chunks of one length, and as many for each NIC, so that all finish together.
            let chunks =
                (whole.len.div_ceil(LONGEST.min(longest))).next_multiple_of(leg.nics.len());
            let len = whole.len.div_ceil(chunks).min(whole.len - job.done);
            let (bytes, offset) = (
                whole.part(job.done, len)?,
                leg.block.offset + job.done as u64,
            );
            let step = Step {
                job: id,
                leg,
                link,
                bytes,
                offset,
            };
            let posted = match &leg.block.remote.0.offer.keys {
                None => self.ask(&step)?,
                Some(keys) => {
                    let found = keys.resolve(nic.index(), offset, 1)?;
                    let remote = Remote {
                        addr: found.addr,
                        rkey: found.rkey,
                    };
                    let bytes = bytes.part(0, found.reach.min(len as u64) as usize)?;
                    let posted = self.reach(&Step { bytes, ..step }, stripe, remote)?;
                    if posted.is_some()
                        && leg.block.is_put
                        && leg.block.remote.0.offer.needs_read_back
                    {
                        job.read_backs.retain(|&(other, _)| other != link);
                        job.read_backs.push((link, remote));
                    }
                    posted
                }
            };
            let Some(len) = posted else { return Ok(false) };
            (job.outstanding, job.done, job.chunks) =
                (job.outstanding + 1, job.done + len, job.chunks + 1);
            if job.done == whole.len {
                (job.leg, job.done, job.chunks) = (job.leg + 1, 0, 0);
            }
        }
        // A read pushes the link's earlier writes ahead of it, into memory.
        while let Some(&(link, remote)) = job.read_backs.last() {
            let has_room = self.link_with_room(link)?.is_some();
            let Some(buffer) = has_room.then(|| self.pool.take(Use::Sending, 1)).flatten() else {
                return Ok(false);
            };
            let local = self.pool.local(link.nic, buffer.bytes);
            let chunk = Chunk {
                job: id,
                len: 0,
                buffer: Some(buffer),
                sink: None,
            };
            self.post(link, Operation::Read(remote), local, Sent::Chunk(chunk));
            job.read_backs.pop();
            job.outstanding += 1;
        }
        Ok(true)
    }

    fn link_with_room(&self, id: LinkId) -> Result<Option<&Link>> {
        match &self.failures[id.rank as usize] {
            Some(error) => Err(error.clone()),
            None => {
                Ok(Some(self.links.get(&id).ok_or_else(garbled)?).filter(|link| link.has_room()))
            }
        }
    }

    /// Posts a read or a write, and says of how many bytes. `None` if it must wait for a buffer.
    fn reach(&mut self, step: &Step<'_>, stripe: usize, remote: Remote) -> Result<Option<usize>> {
        let (block, nic, Bytes { addr, len, .. }) = (&step.leg.block, step.link.nic, step.bytes);
        let direct = match (&step.leg.path, &block.local.slot) {
            (Path::Leased { lkeys, .. }, _) => Some(Local {
                addr,
                len,
                lkey: lkeys[stripe],
            }),
            (Path::Slot, Some(slot)) => {
                (slot.arena().keys_at(nic, addr)).map(|(keys, reach)| Local {
                    addr,
                    len: len.min(reach),
                    lkey: keys.lkey,
                })
            }
            _ => None,
        };
        let (local, chunk) = match direct {
            Some(local) => (
                local,
                Chunk {
                    job: step.job,
                    len: local.len,
                    buffer: None,
                    sink: None,
                },
            ),
            None => match self.stage(step, 0)? {
                Some((chunk, bytes)) => (self.pool.local(nic, bytes), chunk),
                None => return Ok(None),
            },
        };
        let inline = block.is_put
            && direct.is_none()
            && local.len <= self.links[&step.link].queue.max_inline();
        let operation = if block.is_put {
            Operation::Write(remote)
        } else {
            Operation::Read(remote)
        };
        self.post(step.link, operation, local, Sent::Chunk(chunk))
            .inline = inline;
        Ok(Some(local.len))
    }

    /// Asks a segment's owner to move some bytes, and says how many. `None` if it must wait.
    fn ask(&mut self, step: &Step<'_>) -> Result<Option<usize>> {
        if self.links[&step.link].unanswered.len() == CREDITS {
            return Ok(None);
        }
        let Some((chunk, bytes)) = self.stage(step, MESSAGE_LEN)? else {
            return Ok(None);
        };
        let (block, nic) = (&step.leg.block, step.link.nic);
        let request = Request {
            segment: block.remote.0.offer.id,
            offset: step.offset,
            len: bytes.len,
            is_put: block.is_put,
            buffer: self.pool.remote(nic, bytes),
        };
        let (buffer, message) = (
            chunk.buffer.as_ref().expect("it is staged"),
            request.to_bytes(),
        );
        buffer.write(bytes.len, &message);
        let local = self.pool.local(nic, buffer.part(bytes.len, message.len()));
        self.post(step.link, Operation::Send, local, Sent::Message);
        self.links
            .entry(step.link)
            .and_modify(|link| link.unanswered.push(chunk));
        Ok(Some(bytes.len))
    }

    /// Takes a buffer for a step's first bytes and `spare` more, and for a put fills it.
    fn stage(&mut self, step: &Step<'_>, spare: usize) -> Result<Option<(Chunk, Bytes)>> {
        let bytes = step.bytes.part(0, step.bytes.len.min(CHUNK))?;
        let Some(buffer) = self.pool.take(Use::Sending, bytes.len + spare) else {
            return Ok(None);
        };
        let (staged, is_put) = (buffer.part(0, bytes.len), step.leg.block.is_put);
        // SAFETY: the buffer is ours, and the leg vouches for its source.
        if is_put && let Err(error) = unsafe { staged.copy_from(bytes) } {
            self.pool.give(buffer);
            return Err(error);
        }
        let chunk = Chunk {
            job: step.job,
            len: bytes.len,
            buffer: Some(buffer),
            sink: (!is_put).then_some(bytes),
        };
        Ok(Some((chunk, staged)))
    }
}

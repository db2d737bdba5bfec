//! The connections over one NIC: one for payloads, and one for the notes that arrange them.

use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};
use pinfold::{Access, Error, Result};

use super::channel::{Channel, unexpected};
use crate::kit::loopback::BareMr;
use crate::kit::verbs::queue::{
    Address, Completion, CompletionQueue, Local, Operation, Port, QueueOptions, RcQueue, Remote,
    Work,
};

/// No more notes than this are ever on their way in one direction.
const DEPTH: usize = 4;
/// An address and a key, each little-endian.
type Note = [[u8; 8]; 2];

pub(super) struct Link {
    data: RcQueue,
    notes: RcQueue,
    /// The completions of `data`, which has one request at a time.
    transfers: Arc<CompletionQueue>,
    notes_sent: Arc<CompletionQueue>,
    notes_received: Arc<CompletionQueue>,
    /// Registered beside the cache, to keep out of its counters.
    mr: BareMr,
    /// `DEPTH` notes to receive, then as many to send.
    memory: MmapRaw,
    sent: usize,
}

impl Link {
    pub(super) fn new(port: &Port, channel: &Channel) -> Result<Self> {
        let options = QueueOptions {
            send_depth: DEPTH as u32,
            receive_depth: DEPTH as u32,
            max_inline: size_of::<Note>() as u32,
            timeout: channel.patience,
        };
        let completions = || CompletionQueue::new(port.pd(), 2 * DEPTH as u32);
        let (transfers, notes_sent, notes_received) =
            (completions()?, completions()?, completions()?);
        let memory = MmapMut::map_anon(2 * DEPTH * size_of::<Note>());
        let memory =
            MmapRaw::from(memory.map_err(|error| Error::system(error, "cannot map memory"))?);
        let link = Self {
            data: RcQueue::new(port, &transfers, &transfers, &options)?,
            notes: RcQueue::new(port, &notes_sent, &notes_received, &options)?,
            transfers,
            notes_sent,
            notes_received,
            // SAFETY: the mapping is ours, is only used through raw pointers, and is dropped later.
            mr: unsafe {
                BareMr::new(
                    port.pd(),
                    memory.as_ptr().addr(),
                    memory.len(),
                    Access::LOCAL_WRITE,
                )
            }?,
            memory,
            sent: 0,
        };
        (0..DEPTH).try_for_each(|index| link.expect_note(index))?;
        Ok(link)
    }

    pub(super) fn address(&self) -> Vec<u8> {
        [
            self.data.address().to_bytes(),
            self.notes.address().to_bytes(),
        ]
        .concat()
    }

    pub(super) fn connect(&self, peer: &[u8]) -> Result<()> {
        let (data, notes) = peer.split_at_checked(Address::LEN).ok_or_else(unexpected)?;
        self.data.connect(&Address::from_bytes(data)?)?;
        self.notes.connect(&Address::from_bytes(notes)?)
    }

    fn note(&self, index: usize) -> (*mut Note, Local) {
        let note = self.memory.as_mut_ptr().cast::<Note>().wrapping_add(index);
        (
            note,
            Local {
                addr: note.addr(),
                len: size_of::<Note>(),
                lkey: self.mr.keys().lkey,
            },
        )
    }

    fn expect_note(&self, index: usize) -> Result<()> {
        // SAFETY: the note's memory outlives the queue, and is not read until the receive completes.
        unsafe { self.notes.post_receive(index as u64, self.note(index).1) }
    }

    pub(super) fn send_note(&mut self, remote: Remote, channel: &mut Channel) -> Result<()> {
        if self.sent >= DEPTH {
            wait(&self.notes_sent, channel)?;
        }
        let (note, local) = self.note(DEPTH + self.sent % DEPTH);
        self.sent += 1;
        let inline = local.len <= self.notes.max_inline();
        // SAFETY: the note's memory outlives the queue, and its last send has completed.
        unsafe {
            note.write([remote.addr, remote.rkey].map(u64::to_le_bytes));
            Ok(self.notes.post(&[Work {
                inline,
                ..Work::new(0, Operation::Send, local)
            }])?)
        }
    }

    /// Waits for the peer's next note.
    pub(super) fn receive_note(&self, channel: &mut Channel) -> Result<Remote> {
        let index = wait(&self.notes_received, channel)?.id() as usize;
        // SAFETY: the receive into this note has completed.
        let [addr, rkey] = unsafe { self.note(index).0.read() }.map(u64::from_le_bytes);
        self.expect_note(index)?;
        Ok(Remote { addr, rkey })
    }

    /// Runs one transfer to its end.
    ///
    /// # Safety
    /// Nothing holds a reference to the local bytes.
    pub(super) unsafe fn transfer(
        &self,
        operation: Operation,
        local: Local,
        channel: &mut Channel,
    ) -> Result<()> {
        // The immediate is what tells the target that a write has landed.
        let immediate = matches!(operation, Operation::Write(_)).then_some(0);
        // SAFETY: the caller's promise.
        unsafe {
            self.data.post(&[Work {
                immediate,
                ..Work::new(0, operation, local)
            }])
        }?;
        self.finish(channel).map(drop)
    }

    /// Offers a buffer for the peer's next send, or none for its next write.
    ///
    /// # Safety
    /// Nothing holds a reference to the local bytes until `finish` returns.
    pub(super) unsafe fn expect(&self, local: Local) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.data.post_receive(0, local) }
    }

    /// Waits for the payload's request, or stops it.
    pub(super) fn finish(&self, channel: &mut Channel) -> Result<Completion> {
        wait(&self.transfers, channel).inspect_err(|_| drop(self.data.abort()))
    }
}

fn wait(queue: &CompletionQueue, channel: &mut Channel) -> Result<Completion> {
    let waited = queue.wait_unless(channel.patience, || channel.check());
    waited.map_err(|error| channel.explain(error))
}

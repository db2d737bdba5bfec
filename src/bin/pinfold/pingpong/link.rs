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
const SLOTS: usize = 4;
/// An address and a key, each little-endian.
type Note = [[u8; 8]; 2];

pub(super) struct Link {
    data: RcQueue,
    notes: RcQueue,
    /// Of `data`, which has one request at a time.
    transfers: Arc<CompletionQueue>,
    notes_sent: Arc<CompletionQueue>,
    notes_received: Arc<CompletionQueue>,
    /// Registered beside the cache, to keep out of its counters.
    mr: BareMr,
    /// `SLOTS` notes to receive, then as many to send.
    slots: MmapRaw,
    told: usize,
}

impl Link {
    pub(super) fn new(port: &Port, channel: &Channel) -> Result<Self> {
        let options = QueueOptions {
            send_depth: SLOTS as u32,
            receive_depth: SLOTS as u32,
            max_inline: size_of::<Note>() as u32,
            timeout: channel.patience,
        };
        let completions = || CompletionQueue::new(port.pd(), 2 * SLOTS as u32);
        let (transfers, notes_sent, notes_received) =
            (completions()?, completions()?, completions()?);
        let slots = MmapMut::map_anon(2 * SLOTS * size_of::<Note>());
        let slots =
            MmapRaw::from(slots.map_err(|error| Error::system(error, "cannot map memory"))?);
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
                    slots.as_ptr().addr(),
                    slots.len(),
                    Access::LOCAL_WRITE,
                )
            }?,
            slots,
            told: 0,
        };
        (0..SLOTS).try_for_each(|slot| link.expect_note(slot))?;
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

    fn slot(&self, slot: usize) -> (*mut Note, Local) {
        let note = self.slots.as_mut_ptr().cast::<Note>().wrapping_add(slot);
        (
            note,
            Local {
                addr: note.addr(),
                len: size_of::<Note>(),
                lkey: self.mr.keys().lkey,
            },
        )
    }

    fn expect_note(&self, slot: usize) -> Result<()> {
        // SAFETY: the slot outlives the queue, and is not read until the receive completes.
        unsafe { self.notes.post_receive(slot as u64, self.slot(slot).1) }
    }

    /// Sends a note.
    pub(super) fn tell(&mut self, place: Remote, channel: &mut Channel) -> Result<()> {
        if self.told >= SLOTS {
            wait(&self.notes_sent, channel)?;
        }
        let (note, local) = self.slot(SLOTS + self.told % SLOTS);
        self.told += 1;
        let inline = local.len <= self.notes.max_inline();
        // SAFETY: the slot outlives the queue, and its last send has completed.
        unsafe {
            note.write([place.addr, place.rkey].map(u64::to_le_bytes));
            Ok(self.notes.post(&[Work {
                inline,
                ..Work::new(0, Operation::Send, local)
            }])?)
        }
    }

    /// Waits for the peer's next note.
    pub(super) fn hear(&self, channel: &mut Channel) -> Result<Remote> {
        let slot = wait(&self.notes_received, channel)?.id() as usize;
        // SAFETY: the receive into this slot has completed.
        let [addr, rkey] = unsafe { self.slot(slot).0.read() }.map(u64::from_le_bytes);
        self.expect_note(slot)?;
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

//! An all-gather made of PMIx's put, fence and get.
//!
//! PMIx cannot delete a key, and each commit sends all of a process's keys again. So keys are reused
//! where the launcher's store allows that, and otherwise emptied after use.

use std::ffi::{CStr, CString};
use std::fmt::Display;

use crate::sys::pmix::Client;
use crate::wire::packed;
use crate::{Error, ErrorKind, Result};

/// The round's number, and the length of each rank's whole part.
const HEADER_LEN: usize = 16;
/// The lengths of reused values: PMIx 4's store loses a key whose length keeps changing. They are
/// small, since every later round carries them.
const CELLS: [usize; 3] = [256, 2 << 10, 16 << 10];

#[derive(Clone, Copy, Debug)]
enum Keys {
    /// Rounds alternate between two, since a rank may be a round ahead of one that is reading.
    Reused,
    /// A new one for each round, since readers keep the first value that they see.
    Fresh,
}

pub(super) struct Rounds {
    client: &'static Client,
    size: u32,
    /// Whether a fence brings all values to each node, or else a get fetches its own.
    collects: bool,
    /// Unknown until the first all-gather.
    keys: Option<Keys>,
    next: u64,
}

fn key(name: impl Display) -> CString {
    CString::new(format!("pinfold.{name}")).unwrap_or_default()
}

fn lost(cause: impl Display) -> Error {
    Error::new(ErrorKind::Peer, libc::ECONNRESET, cause)
        .remedy("check that every rank is running, and makes the same calls in the same order")
}

fn unfinished(reason: String) -> Error {
    lost(format_args!(
        "the all-gather lost a rank or the launcher ({reason})"
    ))
}

impl Rounds {
    pub(super) fn new(client: &'static Client, size: u32) -> Self {
        // PMIx 5's shared store takes its size from the first fence that collects, and never grows.
        let stores = std::env::var("PMIX_GDS_MODULE").unwrap_or_default();
        Self {
            client,
            size,
            collects: !stores.contains("shmem"),
            keys: None,
            next: 0,
        }
    }

    pub(super) fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<u8>> {
        let keys = self.keys.map_or_else(|| self.try_reuse(), Ok)?;
        self.keys = Some(keys);
        let longest = match keys {
            Keys::Reused => CELLS[CELLS.len() - 1] - HEADER_LEN,
            // Some releases refuse a message of 16 MiB, and two rounds' values travel together.
            Keys::Fresh => ((4 << 20) / self.size as usize).clamp(1 << 10, 1 << 20),
        };
        let mut all = vec![0; mine.len() * self.size as usize];
        for (piece, offset) in mine.chunks(longest).zip((0..).step_by(longest)) {
            let header = packed([self.next, mine.len() as u64]);
            let mut value = [&header, piece].concat();
            let key = self.next_key(keys, &mut value)?;
            self.round(&key, &value, |rank, theirs| {
                if theirs.len() != value.len() || !theirs.starts_with(&header) {
                    return Err(lost(format_args!(
                        "rank {rank} has died, or is in another collective call"
                    )));
                }
                all[rank as usize * mine.len() + offset..][..piece.len()]
                    .copy_from_slice(&theirs[HEADER_LEN..][..piece.len()]);
                Ok(())
            })?;
        }
        Ok(all)
    }

    /// Starts a round, and pads its value if the key needs that.
    fn next_key(&mut self, keys: Keys, value: &mut Vec<u8>) -> Result<CString> {
        let round = self.next;
        self.next += 1;
        match keys {
            Keys::Reused => {
                let cell = CELLS.into_iter().find(|&cell| cell >= value.len());
                value.resize(cell.unwrap_or(value.len()), 0);
                Ok(key(format_args!("{}.{}", value.len(), round % 2)))
            }
            Keys::Fresh => {
                // Every rank had read that round's value before it entered the last round's fence.
                if let Some(read) = round.checked_sub(2) {
                    self.client.put(&key(read), &[0]).map_err(unfinished)?;
                }
                Ok(key(round))
            }
        }
    }

    /// Puts `mine`, and shows `see` the value of each rank.
    fn round(
        &self,
        key: &CStr,
        mine: &[u8],
        mut see: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        (self.client.put(key, mine))
            .and_then(|()| self.client.commit_and_fence(self.collects))
            .map_err(unfinished)?;
        (0..self.size).try_for_each(|rank| {
            if rank == self.client.rank() {
                return see(rank, mine);
            }
            let theirs = self
                .client
                .get(rank, key, self.collects)
                .map_err(|reason| {
                    lost(format_args!(
                        "rank {rank} has died, or is in another collective call ({reason})"
                    ))
                })?;
            see(rank, &theirs)
        })
    }

    /// Finds out whether every rank sees a key's second value. No version number tells: it depends
    /// on the store that each client and its server agreed on.
    fn try_reuse(&self) -> Result<Keys> {
        if !self.collects {
            return Ok(Keys::Fresh);
        }
        let all_say_yes = |name, answer: bool| {
            let mut yes = true;
            let count = |_, theirs: &[u8]| {
                yes &= theirs == [1];
                Ok(())
            };
            self.round(&key(name), &[answer.into()], count)
                .map(|()| yes)
        };
        all_say_yes("trial", false)?;
        // Nobody may still be about to read the first value.
        self.client.commit_and_fence(false).map_err(unfinished)?;
        let seen = all_say_yes("trial", true)?;
        Ok(match all_say_yes("verdict", seen)? {
            true => Keys::Reused,
            false => Keys::Fresh,
        })
    }
}

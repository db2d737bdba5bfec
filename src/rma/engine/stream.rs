//! Frames of any length over short messages, of which none is sent unless a receive awaits it.
//!
//! A message's first byte says how many receives its sender has posted again.

use std::collections::VecDeque;

use super::frame::Frame;
use crate::Result;
use crate::rma::errors::garbled;
use crate::rma::transport::RECEIVES;

pub(super) const MESSAGE_LEN: usize = 512;
const LONGEST_FRAME: usize = 1 << 20;

pub(super) struct Stream {
    unsent: VecDeque<u8>,
    /// The start of a frame whose end has not come.
    partial: Vec<u8>,
    /// The peer's receives that this end may use, and this end's that the peer has not been told of.
    credits: usize,
    to_return: usize,
}

impl Default for Stream {
    fn default() -> Self {
        Self {
            unsent: VecDeque::new(),
            partial: Vec::new(),
            credits: RECEIVES,
            to_return: 0,
        }
    }
}

impl Stream {
    pub(super) fn push(&mut self, frame: &Frame) {
        let bytes = frame.to_bytes();
        self.unsent.extend((bytes.len() as u32).to_le_bytes());
        self.unsent.extend(bytes);
    }

    pub(super) fn unsent(&self) -> usize {
        self.unsent.len()
    }

    pub(super) fn next_message(&mut self) -> Option<Vec<u8>> {
        // The last credit is kept for returning many, or both ends could be left with none.
        let may_send = match self.to_return >= RECEIVES / 2 {
            true => self.credits > 0,
            false => self.credits > 1 && !self.unsent.is_empty(),
        };
        may_send.then(|| {
            self.credits -= 1;
            let bytes = self.unsent.drain(..self.unsent.len().min(MESSAGE_LEN - 1));
            [std::mem::take(&mut self.to_return) as u8]
                .into_iter()
                .chain(bytes)
                .collect()
        })
    }

    /// Takes in a message whose receive has been posted again, and adds the frames that it ends.
    pub(super) fn receive(&mut self, message: &[u8], frames: &mut Vec<Frame>) -> Result<()> {
        let (&credits, bytes) = message.split_first().ok_or_else(garbled)?;
        self.credits += usize::from(credits);
        self.to_return += 1;
        self.partial.extend_from_slice(bytes);
        let mut rest = &self.partial[..];
        while let Some((&len, after)) = rest.split_first_chunk() {
            let len = u32::from_le_bytes(len) as usize;
            if len > LONGEST_FRAME {
                return Err(garbled());
            }
            let Some((frame, after)) = after.split_at_checked(len) else {
                break;
            };
            frames.push(Frame::from_bytes(frame)?);
            rest = after;
        }
        self.partial.drain(..self.partial.len() - rest.len());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_ends_in_any_order_deliver_all_and_never_overrun_the_receives() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut ends = [Stream::default(), Stream::default()];
            let mut in_flight = [VecDeque::new(), VecDeque::new()];
            let (mut sent, mut received) = ([vec![], vec![]], [vec![], vec![]]);
            for step in 0..8000 {
                let from = random.usize(..2);
                match random.u8(..3) {
                    0 if step < 600 => {
                        let frame = Frame::Datagram(vec![step as u8; random.usize(..4097)]);
                        ends[from].push(&frame);
                        sent[from].push(frame.to_bytes());
                    }
                    1 => in_flight[from].extend(std::iter::from_fn(|| ends[from].next_message())),
                    _ => (in_flight[from].pop_front().iter()).for_each(|message| {
                        ends[1 - from]
                            .receive(message, &mut received[from])
                            .unwrap()
                    }),
                }
                assert!(in_flight[from].len() <= RECEIVES);
            }
            let received =
                received.map(|frames| Vec::from_iter(frames.iter().map(Frame::to_bytes)));
            assert!(received == sent, "seed {seed}");
            assert!(ends.iter_mut().all(|end| end.next_message().is_none()));
        }
    }
}

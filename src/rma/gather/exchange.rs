//! The caller's all-gather, and messages of any length over it.

use crate::callback::call_out;
use crate::rma::errors::garbled;
use crate::wire::{Reader, Writer};
use crate::{Error, ErrorKind, Result};

/// Starts each header in every release, so that ranks of two can meet and say so.
pub(super) const VERSION: u64 = u64::from_le_bytes(*b"pinfold1");
/// That of all else that ranks exchange. Format 1 has 0 or 1 in its place, for whether it has failed.
const FORMAT: u8 = 2;
/// A rank of format 1 takes any other for a failure, and shows this as its reason.
const REFUSAL: &str = "it has team wire format 2, and this rank has format 1; use one release of pinfold on every rank";
/// The most that one rank contributes to a round.
const LONGEST: usize = 1 << 28;

/// The one collective that pinfold needs, as `MPI_Allgather` on bytes. Closures implement it.
pub trait AllGather {
    /// Fills `all` with every rank's `mine`, in order of rank. `mine` is equally long on all
    /// ranks, and never empty.
    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()>;
}

impl<F: FnMut(&[u8], &mut [u8]) -> Result<()>> AllGather for F {
    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self(mine, all)
    }
}

/// What each rank says of its body, before the bodies are gathered.
struct Header {
    format: u8,
    has_failed: bool,
    history: Option<u32>,
    len: usize,
}

impl Header {
    fn to_bytes(&self, rank: u32) -> Vec<u8> {
        let flags = [
            self.format,
            self.has_failed.into(),
            self.history.is_some().into(),
            0,
        ];
        let mut out = Writer::default();
        out.u64s([VERSION, rank.into()])
            .raw(&flags)
            .u32(self.history.unwrap_or(0));
        out.u64s([self.len as u64]).finish()
    }

    fn from_bytes(bytes: &[u8], place: u64) -> Result<Self> {
        let mut from = Reader::new(bytes, garbled);
        let ([start, rank], flags) = (from.u64s()?, from.u32()?.to_le_bytes());
        let (history, len) = (from.u32()?, from.u64()?);
        if start == VERSION && rank != place {
            return Err(
                Error::invalid(format!("the all-gather put rank {rank} in place {place}"))
                    .remedy("give the team the rank and the size that the all-gather uses"),
            );
        }
        if start != VERSION || len > LONGEST as u64 {
            return Err(garbled());
        }
        Ok(Self {
            format: flags[0].max(1),
            has_failed: flags[1] != 0,
            history: (flags[2] != 0).then_some(history),
            len: len as usize,
        })
    }
}

/// An all-gather of unequal lengths, which also spreads one rank's failure to all.
pub(in crate::rma) struct Exchange<'a> {
    gather: &'a mut dyn AllGather,
    rank: u32,
    size: u32,
}

impl<'a> Exchange<'a> {
    pub(in crate::rma) fn new(gather: &'a mut dyn AllGather, rank: u32, size: u32) -> Self {
        Self { gather, rank, size }
    }

    /// Gathers each rank's changes, if all have a history and it is the same. Otherwise it gives
    /// `None` on every rank, and they must [`run`](Self::run) with all that there is to tell.
    pub(in crate::rma) fn try_changes(
        &mut self,
        changes: Option<(u32, Result<Vec<u8>>)>,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        let (history, mine) = changes.unzip();
        self.round(history, mine.unwrap_or_else(|| Ok(REFUSAL.into())))
    }

    pub(in crate::rma) fn run(&mut self, mine: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        self.round(Some(0), mine)?.ok_or_else(garbled)
    }

    fn round(
        &mut self,
        history: Option<u32>,
        mine: Result<Vec<u8>>,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        let (mut body, failure) = match mine {
            Ok(body) => (body, None),
            Err(error) => (error.to_string().into_bytes(), Some(error)),
        };
        let own = Header {
            format: FORMAT,
            has_failed: failure.is_some(),
            history,
            len: body.len(),
        };
        let own = own.to_bytes(self.rank);
        let headers = self.gather_equal(&own)?;
        let headers = headers
            .chunks(own.len())
            .zip(0..)
            .map(|(bytes, place)| Header::from_bytes(bytes, place));
        let headers = headers.collect::<Result<Vec<_>>>()?;
        let stranger = headers.iter().position(|header| header.format != FORMAT);
        if stranger.is_some() {
            body = REFUSAL.into();
        } else if history.is_none() || headers.iter().any(|header| header.history != history) {
            return Ok(None);
        }
        let longest = headers.iter().map(|header| header.len).max().unwrap_or(0);
        body.resize(longest, 0);
        let bodies = if longest == 0 {
            Vec::new()
        } else {
            self.gather_equal(&body)?
        };
        if let Some(rank) = stranger {
            let cause = format!(
                "rank {rank} has team wire format {}, and this rank has format {FORMAT}",
                headers[rank].format
            );
            return Err(Error::new(ErrorKind::Peer, libc::EPROTONOSUPPORT, cause)
                .remedy("use one release of pinfold on every rank"));
        }
        if let Some(error) = failure {
            return Err(error);
        }
        let unpad = |(rank, header): (usize, &Header)| {
            let body = &bodies[rank * longest..][..header.len];
            if !header.has_failed {
                return Ok(body.to_vec());
            }
            let cause = format!("rank {rank} failed ({})", String::from_utf8_lossy(body));
            Err(Error::new(ErrorKind::Peer, libc::ECANCELED, cause))
        };
        headers
            .iter()
            .enumerate()
            .map(unpad)
            .collect::<Result<_>>()
            .map(Some)
    }

    fn gather_equal(&mut self, mine: &[u8]) -> Result<Vec<u8>> {
        let mut all = vec![0; mine.len() * self.size as usize];
        call_out(|| self.gather.all_gather(mine, &mut all)).map(|()| all)
    }
}

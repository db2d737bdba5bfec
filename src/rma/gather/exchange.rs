//! The caller's all-gather, and messages of any length over it.

use crate::callback::call_out;
use crate::rma::errors::garbled;
use crate::wire::{Reader, packed};
use crate::{Error, ErrorKind, Result};

/// Starts each header, and changes with the format of anything that ranks exchange.
pub(super) const VERSION: u64 = u64::from_le_bytes(*b"pinfold1");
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

    pub(in crate::rma) fn run(&mut self, mine: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let (mut body, failure) = match mine {
            Ok(body) => (body, None),
            Err(error) => (error.to_string().into_bytes(), Some(error)),
        };
        let header = packed([
            VERSION,
            self.rank.into(),
            failure.is_some().into(),
            body.len() as u64,
        ]);
        let headers = self.gather_equal(&header)?;
        let read = |(header, place)| match Reader::new(header, garbled).u64s()? {
            [VERSION, rank, failed, len] if rank == place && len <= LONGEST as u64 => {
                Ok((failed != 0, len as usize))
            }
            [VERSION, rank, ..] if rank != place => Err(Error::invalid(format!(
                "the all-gather put rank {rank} in place {place}"
            ))
            .remedy("give the team the rank and the size that the all-gather uses")),
            _ => Err(garbled()),
        };
        let headers = headers
            .chunks(header.len())
            .zip(0..)
            .map(read)
            .collect::<Result<Vec<_>>>()?;
        let longest = headers.iter().map(|&(_, len)| len).max().unwrap_or(0);
        body.resize(longest, 0);
        let bodies = if longest == 0 {
            Vec::new()
        } else {
            self.gather_equal(&body)?
        };
        if let Some(error) = failure {
            return Err(error);
        }
        let unpad = |(rank, &(failed, len)): (usize, &(bool, usize))| {
            let body = &bodies[rank * longest..][..len];
            if !failed {
                return Ok(body.to_vec());
            }
            let cause = format!("rank {rank} failed ({})", String::from_utf8_lossy(body));
            Err(Error::new(ErrorKind::Peer, libc::ECANCELED, cause))
        };
        headers.iter().enumerate().map(unpad).collect()
    }

    fn gather_equal(&mut self, mine: &[u8]) -> Result<Vec<u8>> {
        let mut all = vec![0; mine.len() * self.size as usize];
        call_out(|| self.gather.all_gather(mine, &mut all)).map(|()| all)
    }
}

//! The check of an all-gather's arguments.

use crate::{Error, Result};

pub(super) fn check_lengths(mine: &[u8], all: &[u8], size: u32) -> Result<()> {
    if Some(all.len()) == mine.len().checked_mul(size as usize) {
        return Ok(());
    }
    let (all, mine) = (all.len(), mine.len());
    let cause = format!("{all} bytes are not {mine} from each of {size} ranks");
    Err(Error::invalid(cause).remedy("give the team and the all-gather the same size"))
}

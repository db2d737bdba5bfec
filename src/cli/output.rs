//! Printing to a reader who may have gone.

use std::io::{self, Write};

use crate::{Error, Result};

/// Writes to standard output. Gives false once nobody reads it, as after `| head`.
pub(super) fn print(text: &str) -> Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::system(error, "cannot write to standard output")),
    }
}

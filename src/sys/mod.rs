//! Raw system calls and foreign functions.

pub(crate) mod gpu;
pub(crate) mod verbs;

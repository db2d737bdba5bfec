//! The queue pairs that teams run on. They lie in `sys::verbs`, which the command compiles too.

#[cfg(test)]
mod tests;

pub(crate) use crate::sys::verbs::queue::*;

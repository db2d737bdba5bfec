//! The built-in kinds.

mod system;

pub(super) use system::System;

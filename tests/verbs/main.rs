//! Verbs NICs: on Soft-RoCE in the guest, and on a test double of libibverbs.

mod loopback;
mod support;

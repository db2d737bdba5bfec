//! Verbs NICs: on Soft-RoCE in the guest, and on a test double of libibverbs.

mod c_abi;
mod discovery;
mod dmabuf;
mod double;
mod drivers;
mod in_flight;
mod key_reuse;
#[path = "../../src/bin/pinfold/kit/mod.rs"]
mod kit;
mod limits;
mod loopback;
mod nics;
mod odp;
mod pingpong;
mod ranks;
mod rig;
mod self_test;
mod stale;
#[path = "../support/mod.rs"]
mod support;
mod unmapped;
mod windows;

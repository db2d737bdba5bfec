//! A memory-registration cache for RDMA that never hands out a stale key.
//!
//! Open a [`Domain`], add your NICs to it, and take a [`Lease`] for each transfer. The first lease
//! on some memory registers it; later ones cost nanoseconds. A [`Watch`] sees the memory change.
//!
//! ```no_run
//! use pinfold::{Config, Domain, NicOptions};
//!
//! let domain = Domain::open(&Config::default())?;
//! let nic = domain.add_device("mlx5_0", &NicOptions::default())?;
//!
//! let mut buffer = vec![0u8; 1 << 20];
//! let lease = domain.acquire_slice_mut(nic, &mut buffer)?;
//! println!("post a receive with lkey {:#x}", lease.keys().lkey);
//! drop(lease); // once it has completed
//! # Ok::<(), pinfold::Error>(())
//! ```
//!
//! | to | see |
//! |---|---|
//! | use your own protection domain, an io_uring, or another device | [`Domain::add_pd`], [`Domain::add_io_uring`], [`Registrar`] |
//! | reach the same bytes through another NIC | [`Lease::keys_for`] |
//! | register ahead of time, and give peers the keys | [`Domain::preregister`], [`Descriptor`] |
//! | keep a cache of your own true | [`Domain::watch_range`] |
//! | page on demand | [`Domain::acquire_on_demand`] |
//! | allocate, copy and share GPU memory | [`hmem`] |
//! | allocate registered memory | [`space`] |
//! | put and get between processes | [`rma`] |

// `spelling` and `sys::verbs` are also compiled into the command, and name the public API as it does.
extern crate self as pinfold;

mod cache;
mod callback;
mod capi;
mod descriptor;
mod domain;
mod error;
pub mod hmem;
mod libfabric;
mod nic;
pub mod rma;
pub mod space;
mod spelling;
mod store;
mod sys;
mod telemetry;
mod watch;
mod wire;

pub use descriptor::{Descriptor, DescriptorTable, RemoteAddress};
pub use domain::WatchedRange;
pub use domain::rdma_devices;
pub use domain::{Config, Domain, PreregisterOptions, Preregistered};
pub use domain::{OdpLease, OdpOptions, OdpPolicy, OdpScope, Prefetch};
pub use error::{Error, ErrorKind, Result};
pub use nic::verbs::{
    LinkLayer, NicInfo, NicOptions, OdpCapabilities, OdpOperations, PortInfo, Transport,
};
pub use nic::{Access, DmaBufRange, Keys, Registrar, Registration, Request};
pub use store::{DeadKey, Lease, Nic};
pub use telemetry::Stats;
pub use watch::Watch;

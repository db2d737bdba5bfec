//! Host and device memory behind one typed interface.
//!
//! A [`Driver`] allocates memory of one [`Kind`]. The type of a pointer says what may be done
//! with it:
//!
//! | type | points at | copy, fill | export | IPC handle | freed by |
//! |---|---|---|---|---|---|
//! | [`HostPtr`], byte slices | host memory | yes | no | no | its owner |
//! | [`DevicePtr`] | any part of an allocation | yes | yes | its base's, with an offset | |
//! | [`BasePtr`] | the start of an allocation | through [`BasePtr::ptr`] | likewise | yes | its [`Allocation`] |
//! | [`PeerPtr`] | a peer's allocation | yes | no | no | nobody: its [`PeerMapping`] closes it |
//!
//! ```
//! use pinfold::hmem::{self, Driver, Kind};
//!
//! // A GPU if there is one. The same code runs on system memory.
//! let driver = Driver::open(Kind::Cuda).or_else(|_| Driver::open(Kind::System))?;
//! let buffer = driver.allocate(0, 1 << 20)?;
//! let middle = buffer.ptr().slice(100..105)?;
//! hmem::copy(middle, b"hello")?;
//!
//! let mut back = [0; 5];
//! hmem::copy(&mut back, middle)?;
//! assert_eq!(&back, b"hello");
//! assert_eq!(hmem::classify(middle.addr())?.kind, driver.kind());
//! # Ok::<(), pinfold::Error>(())
//! ```

mod backend;
mod backends;
pub(crate) mod cacheable;
mod classify;
mod driver;
pub(crate) mod exclusive;
mod info;
mod ipc;
mod kind;
mod pointer;
mod registry;
mod sharing;
mod topology;
mod transfer;
mod users;

pub use backend::Backend;
pub(crate) use classify::classify_for_transfer;
pub use classify::{AddressInfo, classify};
pub use driver::{Allocation, Driver, HostRegistration, PeerMapping};
pub use info::{AllocationInfo, DeviceInfo, DmaBuf, Flags};
pub use ipc::{IpcHandle, IpcStats, close_idle_mappings, ipc_stats, set_ipc_limits};
pub use kind::{CustomKind, Device, Kind};
pub use pointer::{BasePtr, DevicePtr, HostPtr, PeerPtr, Place};
pub use topology::{Distance, NearNic, nearest_nics};
pub use transfer::{Destination, Source, copy, fill};

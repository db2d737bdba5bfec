//! Misuses that must not compile. For comparison, this does:
//!
//! ```no_run
//! # use pinfold::hmem::*;
//! fn right(own: Allocation, peer: PeerMapping, bytes: &mut [u8]) -> pinfold::Result<()> {
//!     own.base().ipc_handle()?;
//!     own.ptr().slice(8..)?.share()?;
//!     own.ptr().export()?;
//!     copy(&mut *bytes, peer.ptr())?;
//!     copy(HostPtr::from(bytes), own.ptr())?;
//!     own.free()
//! }
//! ```
//!
//! Only a base makes an IPC handle:
//! ```compile_fail,E0599
//! # use pinfold::hmem::*;
//! fn wrong(interior: DevicePtr) { interior.ipc_handle(); }
//! ```
//! ```compile_fail,E0599
//! # use pinfold::hmem::*;
//! fn wrong(host: HostPtr) { host.ipc_handle(); }
//! ```
//!
//! The pointers do not stand in for each other:
//! ```compile_fail,E0308
//! # use pinfold::hmem::*;
//! fn wrong(interior: DevicePtr) -> BasePtr { interior }
//! ```
//! ```compile_fail,E0308
//! # use pinfold::hmem::*;
//! fn wrong(peer: PeerPtr) -> DevicePtr { peer }
//! ```
//! ```compile_fail,E0308
//! # use pinfold::hmem::*;
//! fn wrong(driver: Driver, device: DevicePtr) { unsafe { driver.register_host(device) }; }
//! ```
//!
//! A peer's mapping cannot be freed, exported or shared again:
//! ```compile_fail,E0599
//! # use pinfold::hmem::*;
//! fn wrong(peer: PeerMapping) { peer.free(); }
//! ```
//! ```compile_fail,E0599
//! # use pinfold::hmem::*;
//! fn wrong(peer: PeerMapping) { peer.ptr().export(); }
//! ```
//! ```compile_fail,E0599
//! # use pinfold::hmem::*;
//! fn wrong(peer: PeerMapping) { peer.ptr().share(); }
//! ```
//!
//! The CPU cannot follow a device pointer:
//! ```compile_fail,E0614
//! # use pinfold::hmem::*;
//! fn wrong(device: DevicePtr) -> u8 { *device }
//! ```
//!
//! No pointer outlives its memory, and nothing is freed twice:
//! ```compile_fail,E0505
//! # use pinfold::hmem::*;
//! fn wrong(own: Allocation) { let ptr = own.ptr(); own.free(); fill(ptr, 0); }
//! ```
//! ```compile_fail,E0505
//! # use pinfold::hmem::*;
//! fn wrong(peer: PeerMapping) { let ptr = peer.ptr(); drop(peer); fill(ptr, 0); }
//! ```
//! ```compile_fail,E0382
//! # use pinfold::hmem::*;
//! fn wrong(own: Allocation) { own.free(); own.free(); }
//! ```
//!
//! Shared bytes are not written, and a host pointer stays on its thread:
//! ```compile_fail,E0277
//! # use pinfold::hmem::*;
//! fn wrong(bytes: &[u8], device: DevicePtr) { copy(bytes, device); }
//! ```
//! ```compile_fail,E0277
//! # use pinfold::hmem::*;
//! fn wrong(host: HostPtr<'static>) { std::thread::spawn(move || fill(host, 0)); }
//! ```

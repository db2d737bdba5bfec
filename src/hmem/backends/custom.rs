//! A user's back end. Its methods are callbacks: they run with no lock held, and may call back in.

use crate::Result;
use crate::callback::call_out;
use crate::hmem::backend::Backend;
use crate::hmem::info::{AllocationInfo, DeviceInfo, DmaBuf};
use crate::hmem::pointer::{BasePtr, DevicePtr, HostPtr, PeerPtr, Place};

pub(in crate::hmem) struct Custom {
    /// Asked once, so that it cannot change and printing a kind calls nothing.
    pub name: &'static str,
    pub backend: Box<dyn Backend>,
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> Result<$output> {
            call_out(|| self.backend.$name($($argument),*))
        }
    )*};
    ($(unsafe fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> Result<$output> {
            // SAFETY: the caller's promise, passed on.
            call_out(|| unsafe { self.backend.$name($($argument),*) })
        }
    )*};
}

// SAFETY: every call goes to a `Backend`, and one that panics is a failure.
#[deny(clippy::missing_trait_methods)]
unsafe impl Backend for Custom {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cleanup(&self) {
        let _ = call_out(|| {
            self.backend.cleanup();
            Ok(())
        });
    }

    /// After a panic it is taken to be, so that its memory is not mistaken for the host's.
    fn is_active(&self) -> bool {
        call_out(|| Ok(self.backend.is_active())).unwrap_or(true)
    }

    fn identity(&self, addr: usize) -> Option<u64> {
        call_out(|| Ok(self.backend.identity(addr))).ok()?
    }

    fn ipc_handle_len(&self) -> Option<usize> {
        call_out(|| Ok(self.backend.ipc_handle_len())).ok()?
    }

    fn ipc_is_live(&self, handle: &[u8]) -> bool {
        call_out(|| Ok(self.backend.ipc_is_live(handle))).unwrap_or(false)
    }

    forward! {
        fn init() -> ();
        fn device_count() -> u32;
        fn device_info(device: u32) -> DeviceInfo;
        fn allocate(device: u32, len: usize) -> usize;
        fn query(addr: usize) -> Option<AllocationInfo>;
        fn copy(device: u32, to: Place<'_>, from: Place<'_>) -> ();
        fn fill(device: u32, to: Place<'_>, byte: u8) -> ();
        fn unregister_host(memory: HostPtr<'_>) -> ();
        fn prepare(base: BasePtr<'_>) -> ();
        fn export(range: DevicePtr<'_>) -> DmaBuf;
        fn flush_writes(device: u32) -> ();
        fn ipc_handle(base: BasePtr<'_>, handle: &mut [u8]) -> ();
    }

    forward! {
        unsafe fn free(base: BasePtr<'_>) -> ();
        unsafe fn register_host(memory: HostPtr<'_>) -> ();
        unsafe fn open_ipc(device: u32, handle: &[u8], len: usize) -> usize;
        unsafe fn close_ipc(mapping: PeerPtr<'_>) -> ();
    }
}

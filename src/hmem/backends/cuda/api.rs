//! Reaching the CUDA driver through cudarc without a panic, and with a context.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::Mutex;

use cudarc::driver::sys::{self as cu, CUcontext, CUdevice, CUdeviceptr, CUresult};
use libloading::os::unix::Library;

use super::super::vendor::{self, Vendor, symbol, unavailable};
use crate::Result;
use crate::sys::fork::PerProcess;
use crate::sys::gpu::loaded::Lib;

/// The two that a driver installs, in the order in which cudarc tries them.
const SONAMES: &[&str] = &["libcuda.so", "libcuda.so.1"];

/// All that is called through cudarc, which panics on a missing symbol. CUDA 11.3 has them.
const NEEDED: &str = "cuInit cuDeviceGet cuDeviceGetCount cuDeviceGetName cuDeviceGetPCIBusId \
    cuDeviceGetAttribute cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 \
    cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxGetFlags cuMemGetInfo_v2 cuMemAlloc_v2 \
    cuMemFree_v2 cuMemcpy cuMemsetD8_v2 cuStreamSynchronize cuMemGetAddressRange_v2 \
    cuMemHostRegister_v2 cuMemHostUnregister cuPointerGetAttributes cuPointerSetAttribute \
    cuIpcGetMemHandle cuIpcOpenMemHandle_v2 cuIpcCloseMemHandle cuFlushGPUDirectRDMAWrites";

pub(super) static DRIVER: Vendor<Api> = Vendor::new(Lib::Cuda, SONAMES, bind);

/// Devices whose primary context is kept retained, since making one takes long.
static KEPT: PerProcess<Mutex<BTreeSet<CUdevice>>> = PerProcess::new();

type Export = unsafe extern "C" fn(*mut c_void, CUdeviceptr, usize, c_uint, u64) -> c_uint;

/// The calls that cudarc leaves out when an application builds it for an older toolkit.
pub(super) struct Api {
    /// `cuMemGetHandleForAddressRange`, from 11.7.
    pub export: Option<Export>,
    /// `cuCtxSetFlags`, from 12.1.
    pub set_context_flags: Option<unsafe extern "C" fn(c_uint) -> c_uint>,
    _library: Library,
}

fn bind(library: Library) -> Result<Api> {
    // SAFETY: the addresses are only compared.
    let address = |library: &Library, name: &str| unsafe { symbol::<*const c_void>(library, name) };
    let missing = |name: &&str| address(&library, name).is_none();
    if let Some(name) = NEEDED.split_whitespace().find(missing) {
        return Err(unavailable(format!("libcuda has no {name}"))
            .remedy("upgrade to a driver for CUDA 11.3 or later"));
    }
    let cudarcs = vendor::load(SONAMES)?;
    if address(&cudarcs, "cuInit") != address(&library, "cuInit") {
        return Err(unavailable("libcuda.so is not the libcuda that is in use")
            .remedy("take the toolkit's stubs folder out of LD_LIBRARY_PATH"));
    }
    // SAFETY: the types are those of cuda.h, and `Api` keeps the library.
    unsafe {
        Ok(Api {
            export: symbol(&library, "cuMemGetHandleForAddressRange"),
            set_context_flags: symbol(&library, "cuCtxSetFlags"),
            _library: library,
        })
    }
}

/// Calls the driver, and names the call in its error.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: `bind` found the symbol. Each use passes its own locals for outputs, and
        // ranges that a typed pointer vouches for.
        $crate::hmem::backends::cuda::api::check(stringify!($name), unsafe { cu::$name($($argument),*) })
    };
}
pub(super) use call;

pub(super) fn check(call: &str, status: CUresult) -> Result<()> {
    let errno = match status {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => libc::ENOMEM,
        CUresult::CUDA_ERROR_INVALID_VALUE => libc::EINVAL,
        CUresult::CUDA_ERROR_NOT_SUPPORTED => libc::EOPNOTSUPP,
        CUresult::CUDA_ERROR_NOT_FOUND => libc::ENOENT,
        CUresult::CUDA_ERROR_ALREADY_MAPPED
        | CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => libc::EBUSY,
        _ => libc::EIO,
    };
    Err(vendor::failed(call, format_args!("{status:?}"), errno))
}

pub(super) fn handle(device: u32) -> Result<CUdevice> {
    DRIVER.api()?;
    let mut handle = 0;
    call!(cuDeviceGet(&mut handle, device as c_int))?;
    Ok(handle)
}

/// A context pushed on this thread, until it is dropped.
pub(super) struct Current {
    retained: Option<CUdevice>,
}

impl Current {
    /// Pushes `context`, or if that is null the device's primary context.
    pub fn push(mut context: CUcontext, device: u32) -> Result<Self> {
        let mut retained = None;
        if context.is_null() {
            let device = handle(device)?;
            let mut kept = KEPT.lock();
            if !kept.contains(&device) {
                call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
                kept.insert(device);
            }
            // Retaining again outlasts a concurrent cleanup, and revives a context that was reset.
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            retained = Some(device);
        }
        call!(cuCtxPushCurrent_v2(context))
            .inspect_err(|_| retained.into_iter().for_each(release))?;
        Ok(Self { retained })
    }

    pub fn primary(device: u32) -> Result<Self> {
        Self::push(ptr::null_mut(), device)
    }

    /// Any context will do: one that is kept already, so that no other device gets one.
    pub fn any() -> Result<Self> {
        let kept = KEPT.lock().first().copied();
        Self::primary(kept.unwrap_or(0) as u32)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        let mut popped = ptr::null_mut();
        let _ = call!(cuCtxPopCurrent_v2(&mut popped));
        self.retained.into_iter().for_each(release);
    }
}

pub(super) fn release_kept() {
    std::mem::take(&mut *KEPT.lock())
        .into_iter()
        .for_each(release);
}

fn release(device: CUdevice) {
    let _ = call!(cuDevicePrimaryCtxRelease_v2(device));
}

//! The Level Zero loader, and pinfold's own context and command lists in it.

use std::ffi::CStr;
use std::ptr;
use std::sync::{Mutex, OnceLock};

use libloading::os::unix::Library;

use super::super::vendor::{Vendor, failed, too_old, unavailable};
use crate::sys::gpu::loaded::Lib;
use crate::sys::gpu::ze::*;
use crate::sys::sync::lock;
use crate::{Error, Result};

pub(super) static LOADER: Vendor<Api> = Vendor::new(Lib::ZeLoader, &["libze_loader.so.1"], bind);

fn bind(library: Library) -> Result<Api> {
    // SAFETY: the bindings come from the loader's own header.
    unsafe { Api::from_library(library) }.map_err(too_old)
}

/// Calls the loader, and names the call in its error.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        // SAFETY: each use passes handles that the driver made, its own locals for outputs and
        // descriptions, and ranges that a typed pointer vouches for.
        $crate::hmem::backends::ze::api::check(stringify!($name), unsafe { $api.$name($($argument),*) })
    };
}
pub(super) use call;

/// A structure with its `stype` set, and the fields not named zero.
macro_rules! typed {
    ($structure:ident, $stype:ident $(, $field:ident: $value:expr)*) => {
        $structure { stype: $stype, $($field: $value,)* ..Default::default() }
    };
}
pub(super) use typed;

pub(super) fn check(call: &str, status: ze_result_t) -> Result<()> {
    let errno = match status {
        ZE_RESULT_SUCCESS => return Ok(()),
        ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY
        | ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
        | ZE_RESULT_ERROR_UNSUPPORTED_SIZE => libc::ENOMEM,
        ZE_RESULT_ERROR_INVALID_ARGUMENT => libc::EINVAL,
        ZE_RESULT_ERROR_UNINITIALIZED => libc::ENODEV,
        ZE_RESULT_ERROR_UNSUPPORTED_FEATURE | ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION => {
            libc::EOPNOTSUPP
        }
        _ => libc::EIO,
    };
    Err(failed(call, format_args!("{status:#x}"), errno))
}

/// Level Zero's idiom for a list: one call for the count, and one for the items.
pub(super) fn list<T: Clone>(
    blank: T,
    get: impl Fn(&mut u32, *mut T) -> Result<()>,
) -> Result<Vec<T>> {
    let mut count = 0;
    get(&mut count, ptr::null_mut())?;
    let mut items = vec![blank; count as usize];
    if count > 0 {
        get(&mut count, items.as_mut_ptr())?;
    }
    items.truncate(count as usize);
    Ok(items)
}

/// The first driver that has GPUs. The context holds no memory, and lasts as long as the process,
/// since the cache may ask for an identity at any time.
pub(super) struct Session {
    pub api: &'static Api,
    pub driver: ze_driver_handle_t,
    pub context: ze_context_handle_t,
    pub gpus: Vec<Gpu>,
}

pub(super) struct Gpu {
    pub handle: ze_device_handle_t,
    pub tiles: Vec<ze_device_handle_t>,
    pub properties: ze_device_properties_t,
    /// Only one thread at a time may use a list, so each copy takes one out.
    idle_lists: Mutex<Vec<ze_command_list_handle_t>>,
}

// SAFETY: any thread may use these handles, and a command list has one user at a time.
unsafe impl Send for Session {}
// SAFETY: likewise.
unsafe impl Sync for Session {}

static SESSION: OnceLock<Result<Session>> = OnceLock::new();

impl Session {
    pub fn is_open() -> bool {
        SESSION.get().is_some()
    }

    pub fn get() -> Result<&'static Self> {
        let api = LOADER.api()?;
        let session = SESSION.get().unwrap_or_else(|| {
            // `zeInit` loads drivers, so it runs outside the cell. A thread that loses the race
            // leaves one empty context behind.
            let opened = Self::open(api);
            SESSION.get_or_init(|| opened)
        });
        session.as_ref().map_err(Error::clone)
    }

    fn open(api: &'static Api) -> Result<Self> {
        // An application that called only `zeInitDrivers` has not enabled `zeDriverGet`.
        call!(api, zeInit(ZE_INIT_FLAG_GPU_ONLY))?;
        for driver in list(ptr::null_mut(), |n, out| call!(api, zeDriverGet(n, out)))? {
            let mut gpus = Vec::new();
            for handle in list(ptr::null_mut(), |n, out| {
                call!(api, zeDeviceGet(driver, n, out))
            })? {
                let mut properties =
                    typed!(ze_device_properties_t, ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES);
                call!(api, zeDeviceGetProperties(handle, &mut properties))?;
                if properties.type_ == ZE_DEVICE_TYPE_GPU {
                    let tiles =
                        |n: &mut u32, out| call!(api, zeDeviceGetSubDevices(handle, n, out));
                    gpus.push(Gpu {
                        handle,
                        tiles: list(ptr::null_mut(), tiles)?,
                        properties,
                        idle_lists: Mutex::default(),
                    });
                }
            }
            if !gpus.is_empty() {
                let wanted = typed!(ze_context_desc_t, ZE_STRUCTURE_TYPE_CONTEXT_DESC);
                let mut context = ptr::null_mut();
                call!(api, zeContextCreate(driver, &wanted, &mut context))?;
                return Ok(Self {
                    api,
                    driver,
                    context,
                    gpus,
                });
            }
        }
        Err(unavailable("Level Zero found no GPU"))
    }

    /// Gives `append` a list of the device's, on which a command is done when it has been appended.
    pub fn run(
        &self,
        device: u32,
        append: impl FnOnce(ze_command_list_handle_t) -> Result<()>,
    ) -> Result<()> {
        let gpu = &self.gpus[device as usize];
        let mut commands = lock(&gpu.idle_lists).pop().unwrap_or(ptr::null_mut());
        if commands.is_null() {
            let wanted = typed!(ze_command_queue_desc_t, ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                mode: ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS);
            call!(
                self.api,
                zeCommandListCreateImmediate(self.context, gpu.handle, &wanted, &mut commands)
            )?;
        }
        let result = append(commands);
        lock(&gpu.idle_lists).push(commands);
        result
    }

    pub fn destroy_lists(&self) {
        for gpu in &self.gpus {
            let lists = std::mem::take(&mut *lock(&gpu.idle_lists));
            for commands in lists {
                let _ = call!(self.api, zeCommandListDestroy(commands));
            }
        }
    }

    /// A function of the driver's own, if it has it.
    pub fn extension(&self, name: &CStr) -> Option<*mut std::ffi::c_void> {
        let mut found = ptr::null_mut();
        call!(
            self.api,
            zeDriverGetExtensionFunctionAddress(self.driver, name.as_ptr(), &mut found)
        )
        .ok()?;
        (!found.is_null()).then_some(found)
    }
}

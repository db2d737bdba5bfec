//! The structs and numbers of DLPack 1.x.

use std::ffi::{CStr, c_void};

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const CUDA_HOST: i32 = 3;
pub const ROCM: i32 = 10;
pub const ROCM_HOST: i32 = 11;
pub const CUDA_MANAGED: i32 = 13;
pub const ONE_API: i32 = 14;

pub const READ_ONLY: u64 = 1;
pub const IS_COPIED: u64 = 2;
pub const SUBBYTE_TYPE_PADDED: u64 = 4;

pub const UNSIGNED: u8 = 1;

#[repr(C)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub type_code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    /// In items. Null means C order.
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// `DLManagedTensor`, from before 1.0.
#[repr(C)]
pub struct Legacy {
    pub tensor: Tensor,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`. Only the fields up to `deleter` are the same in every major version.
#[repr(C)]
pub struct Versioned {
    pub major: u32,
    pub minor: u32,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: Tensor,
}

/// What a capsule holds.
pub trait Managed: Sized {
    /// The capsule's name, until a consumer takes the tensor out.
    const NAME: &'static CStr;

    fn new(tensor: Tensor, deleter: unsafe extern "C" fn(*mut Self)) -> Self;
}

impl Managed for Legacy {
    const NAME: &'static CStr = c"dltensor";

    fn new(tensor: Tensor, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self {
            tensor,
            context: std::ptr::null_mut(),
            deleter: Some(deleter),
        }
    }
}

impl Managed for Versioned {
    const NAME: &'static CStr = c"dltensor_versioned";

    fn new(tensor: Tensor, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self {
            major: 1,
            minor: 0,
            context: std::ptr::null_mut(),
            deleter: Some(deleter),
            flags: 0,
            tensor,
        }
    }
}

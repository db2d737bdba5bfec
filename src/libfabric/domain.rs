//! A provider's domain, and the memory that is registered with it.

use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::{self, NonNull};

use super::ffi::*;
use super::info::Info;
use super::library::Libfabric;
use super::object::{Fid, check, operation};
use crate::Result;

/// Keeps a region out of the `verbs` provider's cache, even if the program has turned that on.
const OFI_MR_NOCACHE: u64 = 1 << 60;

/// Whose memory a region is. A device has its number.
#[derive(Clone, Copy)]
pub(crate) enum Iface {
    System,
    Cuda(u32),
    Rocr,
    Ze(u32),
}

/// What may be done with a region, besides reading it locally.
#[derive(Clone, Copy)]
pub(crate) struct Rights {
    pub(crate) local_write: bool,
    pub(crate) remote_read: bool,
    pub(crate) remote_write: bool,
}

impl Rights {
    fn flags(self) -> u32 {
        let flag = |is_set, flags| if is_set { flags } else { 0 };
        // To a region that can send, `ofi_rxm` adds the right to be read by peers.
        FI_WRITE
            | flag(self.local_write, FI_READ | FI_RECV)
            | flag(self.remote_read, FI_REMOTE_READ | FI_SEND)
            | flag(self.remote_write, FI_REMOTE_WRITE)
    }
}

pub(crate) struct FabricDomain {
    pub(super) domain: Fid<fid_domain>,
    pub(super) fabric: Fid<fid_fabric>,
    info: Info,
    mr_flags: u64,
}

/// Registered memory. Its owner keeps the domain alive for longer.
pub(crate) struct Mr(pub(super) Fid<fid_mr>);

impl FabricDomain {
    pub(crate) fn open(info: Info) -> Result<Self> {
        let (library, none) = (Libfabric::loaded(), ptr::null_mut());
        // SAFETY: the info is libfabric's own, and the domain's field is dropped before the fabric's.
        unsafe {
            let attributes = info.get().fabric_attr;
            let fabric = Fid::<fid_fabric>::open("open a fabric", |out| {
                (library.fabric)(attributes, out, none) as isize
            })?;
            let parent = fabric.as_ptr();
            let domain = Fid::open(&format!("open {}", info.name()), |out| {
                operation!((*parent).ops, domain(parent, info.as_ptr(), out, none))
            })?;
            let provider = info.provider();
            if provider == "cxi" {
                use_descriptors(&domain)?;
            }
            Ok(Self {
                domain,
                fabric,
                info,
                mr_flags: if provider.starts_with("verbs") {
                    OFI_MR_NOCACHE
                } else {
                    0
                },
            })
        }
    }

    pub(crate) fn info(&self) -> &Info {
        &self.info
    }

    /// Whether peers name memory by its address, rather than by its offset in its region.
    pub(crate) fn takes_addresses(&self) -> bool {
        self.info.has_mr_mode(FI_MR_VIRT_ADDR)
    }

    /// Whether a region has no key until it is bound to an endpoint, through which peers reach it.
    pub(crate) fn binds_regions(&self) -> bool {
        self.info.has_mr_mode(FI_MR_ENDPOINT)
    }

    pub(crate) fn reaches_devices(&self) -> bool {
        self.info.get().caps & FI_HMEM != 0
    }

    /// # Safety
    /// The caller is entitled to expose the bytes with these rights, and drops the result first.
    pub(crate) unsafe fn register(
        &self,
        bytes: Range<usize>,
        rights: Rights,
        iface: Iface,
    ) -> Result<Mr> {
        /// Later releases have longer attributes.
        #[repr(C)]
        struct WithRoom(fi_mr_attr, [u64; 8]);
        let range = libc::iovec {
            iov_base: ptr::with_exposed_provenance_mut(bytes.start),
            iov_len: bytes.len(),
        };
        let (iface, device) = match iface {
            Iface::System => (FI_HMEM_SYSTEM, 0),
            Iface::Cuda(device) => (FI_HMEM_CUDA, device),
            Iface::Rocr => (FI_HMEM_ROCR, 0),
            Iface::Ze(device) => (FI_HMEM_ZE, device),
        };
        let mut attributes = WithRoom(fi_mr_attr::default(), [0; 8]);
        let attr = &mut attributes.0;
        (attr.mr_iov, attr.iov_count, attr.access) = (&range, 1, rights.flags().into());
        (attr.iface, attr.device.cuda) = (iface, device as c_int);
        let (domain, key_bits) = (self.domain.as_ptr(), 8 * self.info.domain().mr_key_size);
        // Where the provider leaves keys to its caller they are random, so that none comes back.
        let key_mask = u64::MAX >> (64 - key_bits.clamp(8, 63));
        let register = |out| loop {
            attributes.0.requested_key = RandomState::new().hash_one(bytes.start) & key_mask;
            let attr = (&raw const attributes).cast();
            // SAFETY: the caller's promise.
            match unsafe {
                operation!(
                    (*domain).mr,
                    regattr(domain.cast(), attr, self.mr_flags, out)
                )
            } {
                taken if taken == -(FI_ENOKEY as isize) && key_bits >= 32 => {}
                result => break result,
            }
        };
        // SAFETY: it makes a region.
        unsafe { Fid::open("register memory", register) }.map(Mr)
    }

    /// Whether it is safe to sleep on a queue's descriptor.
    pub(super) fn may_sleep_on<T>(&self, queue: &Fid<T>) -> bool {
        let (fabric, mut queue) = (self.fabric.as_ptr(), queue.fid());
        // SAFETY: both are live.
        unsafe { operation!((*fabric).ops, trywait(fabric, &mut queue, 1)) == 0 }
    }
}

/// Unless it is told this, `cxi` ignores local keys, and pins each request's buffer anew.
fn use_descriptors(domain: &Fid<fid_domain>) -> Result<()> {
    /// The start of `struct fi_cxi_dom_ops`.
    #[repr(C)]
    struct CxiOperations {
        _others: [usize; 2],
        enable_hybrid_mr_desc: Option<unsafe extern "C" fn(*mut fid, bool) -> c_int>,
    }
    let (own, name, mut table) = (domain.fid(), c"dom_ops_v3".as_ptr(), ptr::null_mut());
    // SAFETY: the domain is live, and where the provider knows this name, it gives such a table.
    let enabled = unsafe {
        match operation!(
            (*own).ops,
            ops_open(own, name, 0, &mut table, ptr::null_mut())
        ) {
            0 => operation!(
                table.cast::<CxiOperations>(),
                enable_hybrid_mr_desc(own, true)
            ),
            refused => refused,
        }
    };
    check(enabled, "have cxi use local keys").map(drop)
}

impl Mr {
    /// Its descriptor, and its remote key.
    pub(crate) fn keys(&self) -> (u64, u64) {
        // SAFETY: the region is live.
        let region = unsafe { &*self.0.as_ptr() };
        (region.mem_desc.expose_provenance() as u64, region.key)
    }

    pub(crate) fn into_raw(self) -> usize {
        ManuallyDrop::new(self).0.as_ptr().expose_provenance()
    }

    /// # Safety
    /// `raw` came from [`into_raw`](Self::into_raw), and is not used again.
    pub(crate) unsafe fn from_raw(raw: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe {
            Fid::from_raw(NonNull::new_unchecked(ptr::with_exposed_provenance_mut(
                raw,
            )))
        })
    }
}

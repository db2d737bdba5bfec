//! The verbs that this library takes over. Each is unsafe as its manual page says.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use nix::errno::Errno;

use crate::call::{created, creating, is_nested, with_status};
use crate::ffi::*;
use crate::fork_init::fork_init;
use crate::lifetime;
use crate::process::Process;
use crate::proxy::{Proxy, Request};
use crate::register::{Memory, hit, serve_or_pass};
use crate::verbs::{MrInitAttr, Verbs};

fn mapped(pd: *mut ibv_pd, addr: *mut c_void, len: usize, flags: c_uint) -> Request {
    Request {
        pd,
        addr,
        len,
        flags,
        is_dmabuf: false,
    }
}

fn in_dmabuf(pd: *mut ibv_pd, offset: u64, len: usize, flags: c_uint) -> Request {
    Request {
        is_dmabuf: true,
        ..mapped(pd, ptr::without_provenance_mut(offset as usize), len, flags)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    len: usize,
    flags: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the caller's promise.
    unsafe { ibv_reg_mr_iova2(pd, addr, len, addr.addr() as u64, flags) }
}

/// As the only caller of [`hit`], it gets all of pinfold's hit inlined.
#[inline(never)]
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    len: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    #[cold]
    unsafe extern "C" fn miss(
        pd: *mut ibv_pd,
        addr: *mut c_void,
        len: usize,
        iova: u64,
        flags: c_uint,
    ) -> *mut ibv_mr {
        let request = mapped(pd, addr, len, flags);
        // SAFETY: the caller's promise.
        unsafe {
            serve_or_pass(request, Memory::Mapped { iova }, |verbs| {
                match verbs.ibv_reg_mr_iova2(pd, addr, len, iova, flags) {
                    // libibverbs is older than that function.
                    Err(_) if iova == addr.addr() as u64 => verbs.ibv_reg_mr(pd, addr, len, flags),
                    outcome => outcome,
                }
            })
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        if iova != addr.addr() as u64 || is_nested() {
            return miss(pd, addr, len, iova, flags);
        }
        hit(pd, addr, len, flags).unwrap_or_else(|| miss(pd, addr, len, addr.addr() as u64, flags))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    len: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the caller's promise.
    unsafe {
        serve_or_pass(
            mapped(pd, addr, len, flags),
            Memory::Mapped { iova },
            |verbs| verbs.ibv_reg_mr_iova(pd, addr, len, iova, flags),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    len: usize,
    iova: u64,
    fd: c_int,
    flags: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the caller's promise.
    unsafe {
        serve_or_pass(
            in_dmabuf(pd, offset, len, flags),
            Memory::DmaBuf { fd, iova },
            |verbs| verbs.ibv_reg_dmabuf_mr(pd, offset, len, iova, fd, flags),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_ex(pd: *mut ibv_pd, attr: *mut MrInitAttr) -> *mut ibv_mr {
    const MAPPED_AT: u64 = MrInitAttr::ADDR | MrInitAttr::IOVA;
    const DMABUF: u64 = MrInitAttr::FD | MrInitAttr::FD_OFFSET | MrInitAttr::IOVA;
    // SAFETY: the caller's promise. Only the fields that the mask names are read.
    unsafe {
        let (len, flags) = ((*attr).length, (*attr).access as c_uint);
        let at = |addr, iova| (mapped(pd, addr, len, flags), Memory::Mapped { iova });
        let (request, memory) = match (*attr).comp_mask {
            MrInitAttr::ADDR => at((*attr).addr, (*attr).addr.addr() as u64),
            MAPPED_AT => at((*attr).addr, (*attr).iova),
            DMABUF => {
                let (fd, iova) = ((*attr).fd, (*attr).iova);
                let request = in_dmabuf(pd, (*attr).fd_offset, len, flags);
                (request, Memory::DmaBuf { fd, iova })
            }
            _ => (mapped(pd, ptr::null_mut(), len, flags), Memory::Other),
        };
        serve_or_pass(request, memory, |verbs| verbs.ibv_reg_mr_ex(pd, attr))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    #[cold]
    unsafe extern "C" fn pass(mr: *mut ibv_mr) -> c_int {
        // SAFETY: the caller's promise.
        with_status(|| unsafe { Verbs::serving((*mr).context)?.ibv_dereg_mr(mr) })
    }
    // SAFETY: the caller's promise.
    unsafe {
        match Proxy::of(mr) {
            Some(proxy) => Proxy::destroy(proxy),
            None => pass(mr),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    mr: *mut ibv_mr,
    changes: c_int,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    len: usize,
    flags: c_uint,
) -> c_int {
    // SAFETY: the caller's promise.
    with_status(|| unsafe {
        match Proxy::of(mr) {
            Some(proxy) => lifetime::reregister(proxy, changes, pd, addr, len, flags),
            None => Verbs::serving((*mr).context)?.ibv_rereg_mr(mr, changes, pd, addr, len, flags),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the caller's promise.
    let pd = unsafe { create(context, |verbs| verbs.ibv_alloc_pd(context)) };
    creating(|| {
        let pd = created(pd)?;
        // SAFETY: the caller's promise.
        if unsafe { Verbs::serving(context) }.is_ok_and(Verbs::is_pinfolds)
            && let Some(process) = Process::current()
        {
            process.pds.remember(pd, context);
        }
        Ok(pd)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the caller's promise.
    with_status(|| unsafe {
        lifetime::free_pd(pd, || Verbs::serving((*pd).context)?.ibv_dealloc_pd(pd))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the caller's promise.
    with_status(|| unsafe {
        lifetime::leave_device(context);
        Verbs::serving(context)?.ibv_close_device(context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    with_status(fork_init)
}

/// Queues count against the same limits as idle regions do: locked memory, and the rdma cgroup's.
unsafe fn create<T>(
    context: *mut ibv_context,
    verb: impl Fn(&Verbs) -> Result<*mut T, Errno>,
) -> *mut T {
    let is_nested = is_nested();
    creating(|| {
        // SAFETY: the caller's promise.
        let attempt = || created(verb(unsafe { Verbs::serving(context) }?)?);
        match is_nested {
            true => attempt(),
            false => Process::with_room(0, attempt),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    depth: c_int,
    user: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: the caller's promise.
    unsafe {
        create(context, |verbs| {
            verbs.ibv_create_cq(context, depth, user, channel, vector)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the caller's promise.
    unsafe { create((*pd).context, |verbs| verbs.ibv_create_qp(pd, attr)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_srq(pd: *mut ibv_pd, attr: *mut c_void) -> *mut ibv_srq {
    // SAFETY: the caller's promise.
    unsafe { create((*pd).context, |verbs| verbs.ibv_create_srq(pd, attr)) }
}

//! The verbs that the C header defines inline: calls through a context's tables.
//!
//! Every function here needs live verbs objects.

use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};

use super::ffi::*;
use super::objects::Owned;
use super::status::{created, status};

/// One operation of a context's extended table, which grows downwards from the context.
macro_rules! extended {
    ($context:expr, $operation:ident) => {{
        use std::mem::offset_of;

        use super::ffi::{ibv_context, verbs_context};

        let context: *mut ibv_context = $context;
        let table = context
            .wrapping_byte_sub(offset_of!(verbs_context, context))
            .cast::<verbs_context>();
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, $operation);
        if (*context).abi_compat.addr() == usize::MAX && (*table).sz >= needed {
            (*table).$operation
        } else {
            None
        }
    }};
}
pub(super) use extended;

fn unsupported() -> io::Error {
    io::Error::from_raw_os_error(libc::EOPNOTSUPP)
}

/// `ibv_query_device_ex`. A device that lacks it has no extended capability.
pub(crate) unsafe fn query_device_ex(context: *mut ibv_context) -> io::Result<ibv_device_attr_ex> {
    let mut attr = ibv_device_attr_ex::default();
    // SAFETY: the context is open, and the provider is told the size of `attr`.
    let code = unsafe {
        extended!(context, query_device_ex).map_or(libc::EOPNOTSUPP, |query| {
            query(context, ptr::null(), &mut attr, size_of_val(&attr))
        })
    };
    match code {
        libc::EOPNOTSUPP | libc::ENOSYS => Ok(ibv_device_attr_ex::default()),
        _ => status(code).map(|()| attr),
    }
}

/// `ibv_query_port`, and the speed of a lane. `old` is the library's function of that name.
pub(crate) unsafe fn query_port(
    old: unsafe extern "C" fn(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int,
    context: *mut ibv_context,
    port: u8,
) -> io::Result<(ibv_port_attr, u32)> {
    /// Where `active_speed_ex` is, which XDR needs and older headers lack.
    const SPEED_EX: usize = std::mem::offset_of!(ibv_port_attr, port_cap_flags2) + size_of::<u16>();
    #[derive(Default)]
    #[repr(C)]
    struct WithRoom(ibv_port_attr, u32);
    let mut whole = WithRoom::default();
    let attr = (&raw mut whole).cast::<ibv_port_attr>();
    // SAFETY: the context is open; the old structure is a prefix of the new one.
    status(unsafe {
        match extended!(context, query_port) {
            Some(query) => query(context, port, attr, size_of::<WithRoom>()),
            None => old(context, port, attr.cast()),
        }
    })?;
    // SAFETY: the word lies within `whole`, and is aligned.
    let speed = match unsafe { attr.byte_add(SPEED_EX).cast::<u32>().read() } {
        0 => whole.0.active_speed.into(),
        speed => speed,
    };
    Ok((whole.0, speed))
}

/// `ibv_advise_mr`.
pub(crate) unsafe fn advise_mr(
    pd: *mut ibv_pd,
    advice: ib_uverbs_advise_mr_advice,
    flags: u32,
    mut range: ibv_sge,
) -> io::Result<()> {
    // SAFETY: the protection domain is live, and the list has the one entry that is claimed.
    unsafe {
        let advise = extended!((*pd).context, advise_mr).ok_or_else(unsupported)?;
        status(advise(pd, advice, flags, &mut range, 1))
    }
}

/// `ibv_alloc_mw`, of type 1.
pub(crate) unsafe fn alloc_mw(pd: *mut ibv_pd) -> io::Result<Owned<ibv_mw>> {
    // SAFETY: the protection domain is live, and the new window is ours.
    unsafe {
        let ops = &raw const (*(*pd).context).ops;
        let (alloc, dealloc) = (*ops)
            .alloc_mw
            .zip((*ops).dealloc_mw)
            .ok_or_else(unsupported)?;
        Ok(Owned::new(created(alloc(pd, IBV_MW_TYPE_1))?, dealloc))
    }
}

/// `ibv_bind_mw`. Providers read past the end of `struct ibv_mr`, so the MR must be libibverbs' own.
pub(crate) unsafe fn bind_mw(
    qp: NonNull<ibv_qp>,
    window: NonNull<ibv_mw>,
    request: &mut ibv_mw_bind,
) -> io::Result<()> {
    // SAFETY: both objects are live, and the caller answers for the request.
    unsafe {
        let ops = &raw const (*(*qp.as_ptr()).context).ops;
        let bind = (*ops).bind_mw.ok_or_else(unsupported)?;
        status(bind(qp.as_ptr(), window.as_ptr(), request))
    }
}

/// `ibv_poll_cq`: fills the start of `out`, and returns how much of it.
pub(crate) unsafe fn poll_cq(cq: NonNull<ibv_cq>, out: &mut [ibv_wc]) -> io::Result<usize> {
    let room = i32::try_from(out.len()).unwrap_or(i32::MAX);
    // SAFETY: the queue is live, and `out` has `room` entries.
    let count = unsafe {
        let ops = &raw const (*(*cq.as_ptr()).context).ops;
        (*ops).poll_cq.ok_or_else(unsupported)?(cq.as_ptr(), room, out.as_mut_ptr())
    };
    usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(libc::EIO))
}

/// `ibv_req_notify_cq`.
pub(crate) unsafe fn request_event(cq: NonNull<ibv_cq>, solicited_only: bool) -> io::Result<()> {
    // SAFETY: the queue is live.
    unsafe {
        let ops = &raw const (*(*cq.as_ptr()).context).ops;
        let request = (*ops).req_notify_cq.ok_or_else(unsupported)?;
        status(request(cq.as_ptr(), solicited_only.into()))
    }
}

/// `ibv_post_send`. On failure, `refused` is the first request that was not posted.
pub(crate) unsafe fn post_send(
    qp: NonNull<ibv_qp>,
    first: *mut ibv_send_wr,
    refused: &mut *mut ibv_send_wr,
) -> io::Result<()> {
    // SAFETY: the queue pair is live, and the caller answers for the requests.
    unsafe {
        let ops = &raw const (*(*qp.as_ptr()).context).ops;
        let post = (*ops).post_send.ok_or_else(unsupported)?;
        status(post(qp.as_ptr(), first, refused))
    }
}

/// `ibv_post_recv`, of one request.
pub(crate) unsafe fn post_recv(qp: NonNull<ibv_qp>, request: &mut ibv_recv_wr) -> io::Result<()> {
    // SAFETY: the queue pair is live, and the caller answers for the request.
    unsafe {
        let ops = &raw const (*(*qp.as_ptr()).context).ops;
        let post = (*ops).post_recv.ok_or_else(unsupported)?;
        status(post(qp.as_ptr(), request, &mut ptr::null_mut()))
    }
}

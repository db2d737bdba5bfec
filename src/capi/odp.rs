//! `pinfold_odp_lease`: on-demand paging.

use std::ffi::{c_int, c_void};

use super::boundary::{boxed, call, input, output, unbox};
use super::domain::{borrow, pinfold_domain};
use super::lease::pinfold_keys;
use super::sized::{Growable, read_optional, write_sized};
use crate::{
    Access, Error, Nic, OdpLease, OdpOperations, OdpOptions, OdpPolicy, OdpScope, Prefetch, Result,
    Transport,
};

/// Keys that page on demand, or under `PINFOLD_ODP_PREFER` an ordinary lease in their place.
pub struct pinfold_odp_lease(OdpLease);

/// Fail with -EOPNOTSUPP, naming what the NIC lacks.
pub const PINFOLD_ODP_REQUIRE: u32 = 0;
/// Take an ordinary lease from the pinning cache if the NIC cannot.
pub const PINFOLD_ODP_PREFER: u32 = 1;

/// The keys cover exactly the bytes asked for, until they are released.
pub const PINFOLD_ODP_RANGE: u32 = 0;
/// They cover every address of the process, until the domain is closed. Remote rights give -EACCES.
pub const PINFOLD_ODP_WHOLE_ADDRESS_SPACE: u32 = 1;
/// The same with remote rights allowed: a peer with the key reaches ALL of the process's memory.
pub const PINFOLD_ODP_EXPOSE_WHOLE_ADDRESS_SPACE: u32 = 2;

/// Reliable connections (RC).
pub const PINFOLD_TRANSPORT_RELIABLE: u32 = 0;
/// Unreliable connections (UC).
pub const PINFOLD_TRANSPORT_UNRELIABLE: u32 = 1;
/// Unreliable datagrams (UD).
pub const PINFOLD_TRANSPORT_DATAGRAM: u32 = 2;
/// Extended reliable connections (XRC).
pub const PINFOLD_TRANSPORT_EXTENDED_RELIABLE: u32 = 3;

/// Sends.
pub const PINFOLD_ODP_SEND: u32 = 1;
/// Receives.
pub const PINFOLD_ODP_RECEIVE: u32 = 2;
/// RDMA writes.
pub const PINFOLD_ODP_WRITE: u32 = 4;
/// RDMA reads.
pub const PINFOLD_ODP_READ: u32 = 8;
/// Remote atomics.
pub const PINFOLD_ODP_ATOMIC: u32 = 16;
/// Receives from a shared receive queue.
pub const PINFOLD_ODP_SHARED_RECEIVE: u32 = 32;

/// Map the pages for the NIC to write, and not only to read.
pub const PINFOLD_PREFETCH_WRITE: u32 = 1;
/// Return only when they are mapped.
pub const PINFOLD_PREFETCH_WAIT: u32 = 2;

const POLICIES: [(u32, OdpPolicy); 2] = [
    (PINFOLD_ODP_REQUIRE, OdpPolicy::Require),
    (PINFOLD_ODP_PREFER, OdpPolicy::Prefer),
];
const SCOPES: [(u32, OdpScope); 3] = [
    (PINFOLD_ODP_RANGE, OdpScope::Range),
    (PINFOLD_ODP_WHOLE_ADDRESS_SPACE, OdpScope::WholeAddressSpace),
    (
        PINFOLD_ODP_EXPOSE_WHOLE_ADDRESS_SPACE,
        OdpScope::ExposeWholeAddressSpace,
    ),
];
/// In rising order, as `pinfold_odp_capabilities` lists them.
const TRANSPORTS: [(u32, Transport); 4] = [
    (PINFOLD_TRANSPORT_RELIABLE, Transport::Reliable),
    (PINFOLD_TRANSPORT_UNRELIABLE, Transport::Unreliable),
    (PINFOLD_TRANSPORT_DATAGRAM, Transport::Datagram),
    (
        PINFOLD_TRANSPORT_EXTENDED_RELIABLE,
        Transport::ExtendedReliable,
    ),
];

const _: () = {
    assert!(PINFOLD_ODP_SEND == OdpOperations::SEND.bits());
    assert!(PINFOLD_ODP_RECEIVE == OdpOperations::RECEIVE.bits());
    assert!(PINFOLD_ODP_WRITE == OdpOperations::WRITE.bits());
    assert!(PINFOLD_ODP_READ == OdpOperations::READ.bits());
    assert!(PINFOLD_ODP_ATOMIC == OdpOperations::ATOMIC.bits());
    assert!(PINFOLD_ODP_SHARED_RECEIVE == OdpOperations::SHARED_RECEIVE.bits());
};

/// How to page on demand. Zeros require it, of a range, for reliable connections.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_odp_options {
    /// sizeof this struct.
    pub size: usize,
    /// `PINFOLD_ODP_REQUIRE` or `PINFOLD_ODP_PREFER`.
    pub policy: u32,
    /// `PINFOLD_ODP_RANGE`, or one of the two for the whole address space.
    pub scope: u32,
    /// The `PINFOLD_TRANSPORT_*` that will use the keys.
    pub transport: u32,
    /// What it will do with them, from `PINFOLD_ODP_SEND` on. If 0: the operation of each remote right,
    /// and else a receive with `PINFOLD_LOCAL_WRITE`, or a send without.
    pub operations: u32,
}

/// What a NIC can page on demand.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_odp_capabilities {
    /// sizeof this struct, set by the caller.
    pub size: usize,
    /// 1 if it can register a range on demand, else 0.
    pub ranges: u32,
    /// 1 if it can register the whole address space at once, else 0.
    pub whole_address_space: u32,
    /// The operations that may use such memory, by `PINFOLD_TRANSPORT_*`.
    pub operations: [u32; 4],
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for pinfold_odp_options {}
// SAFETY: as above.
unsafe impl Growable for pinfold_odp_capabilities {}

fn choice<T: Copy>(known: &[(u32, T)], number: u32, field: &str) -> Result<T> {
    let found = known.iter().find(|choice| choice.0 == number);
    found.map(|choice| choice.1).ok_or_else(|| {
        Error::invalid(format!("`options->{field}` is {number}"))
            .remedy("zero the struct first, and use the header's values")
    })
}

/// Gives what a NIC can page on demand. It is asked once. A NIC that is not a verbs one can do nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_odp_query(
    domain: *mut pinfold_domain,
    nic: u32,
    capabilities: *mut pinfold_odp_capabilities,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let found = borrow(domain)?.odp_capabilities(Nic::new(nic))?;
        let value = pinfold_odp_capabilities {
            size: 0,
            ranges: found.ranges.into(),
            whole_address_space: found.whole_address_space.into(),
            operations: TRANSPORTS.map(|(_, transport)| found.operations(transport).bits()),
        };
        write_sized(capabilities, "capabilities", &value)
    })
}

/// Leases keys that pin nothing, and follow the mapping when it changes. `options` may be NULL. For the
/// whole address space, `addr` and `len` name the bytes to pin if the NIC cannot, and may be NULL and 0.
/// The caller owns `*lease` until it releases it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_odp_acquire(
    domain: *mut pinfold_domain,
    nic: u32,
    addr: *const c_void,
    len: usize,
    access: u32,
    options: *const pinfold_odp_options,
    lease: *mut *mut pinfold_odp_lease,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (domain, lease) = (borrow(domain)?, output(lease, "lease")?);
        let given = read_optional(options, "options")?;
        let options = OdpOptions {
            policy: choice(&POLICIES, given.policy, "policy")?,
            scope: choice(&SCOPES, given.scope, "scope")?,
            transport: choice(&TRANSPORTS, given.transport, "transport")?,
            operations: OdpOperations::from_bits_retain(given.operations),
        };
        let made = domain.acquire_on_demand(
            Nic::new(nic),
            addr.cast(),
            len,
            Access::from_bits_retain(access),
            &options,
        )?;
        lease.write(boxed(pinfold_odp_lease(made)));
        Ok(())
    })
}

/// Gives the keys. Unless `pinned` is NULL, it gets 1 if they came from the pinning cache after all:
/// they then reach the pages that were mapped when they were leased.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_odp_keys(
    lease: *const pinfold_odp_lease,
    keys: *mut pinfold_keys,
    pinned: *mut u32,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let lease = &input(lease, "lease")?.0;
        output(keys, "keys")?.write(lease.keys().into());
        if !pinned.is_null() {
            pinned.write(lease.fallback().is_some().into());
        }
        Ok(())
    })
}

/// Has the NIC map pages of a lease ahead of their use. `flags` are `PINFOLD_PREFETCH_*`. Gives
/// -EOPNOTSUPP if the NIC cannot; the keys work all the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_odp_prefetch(
    lease: *const pinfold_odp_lease,
    addr: *const c_void,
    len: usize,
    flags: u32,
) -> c_int {
    call(|| {
        if flags & !(PINFOLD_PREFETCH_WRITE | PINFOLD_PREFETCH_WAIT) != 0 {
            return Err(Error::invalid(format!("{flags:#x} has unknown flags"))
                .remedy("use PINFOLD_PREFETCH_*"));
        }
        let how = Prefetch {
            write: flags & PINFOLD_PREFETCH_WRITE != 0,
            wait: flags & PINFOLD_PREFETCH_WAIT != 0,
        };
        // SAFETY: the header's contract.
        unsafe { input(lease, "lease") }?
            .0
            .prefetch(addr.cast(), len, how)
    })
}

/// Ends a lease, and frees it. NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_odp_release(lease: *mut pinfold_odp_lease) {
    // SAFETY: the header's contract.
    unsafe { unbox(lease) }
}

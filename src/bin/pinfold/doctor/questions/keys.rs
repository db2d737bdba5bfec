//! Questions about a NIC's keys.

use std::os::fd::AsFd;

use pinfold::hmem::{self, Driver};
use pinfold::{
    Access, Domain, Lease, Nic, NicInfo, NicOptions, OdpLease, OdpOperations, OdpOptions, OdpScope,
    Prefetch, Result,
};

use super::super::watches;
use super::answer::{NOT_OFFERED, require};
use super::pages::{LEN, Pages, new_bytes};
use crate::kit::loopback::Loopback;

const WRITE: Access = Access::REMOTE_WRITE;

type Question = (&'static str, fn(&mut Rig) -> Result<String>);

pub(super) const QUESTIONS: [Question; 7] = [
    ("who registers?", registration),
    ("does a key with relaxed ordering work?", relaxed_ordering),
    ("does a freed key come back?", key_reuse),
    ("does the CPU copy a small receive?", small_receive),
    ("does a window's key end at its release?", window),
    ("does an on-demand key follow a remap?", |rig| {
        on_demand(rig, OdpScope::Range)
    }),
    (
        "does a key for the whole address space follow a remap?",
        |rig| on_demand(rig, OdpScope::WholeAddressSpace),
    ),
];

/// Each question has one of its own, so that none depends on what another left.
pub(super) struct Rig {
    /// Dropped before the protection domain that it is on.
    wire: Loopback,
    domain: Domain,
    nic: Nic,
    pages: Pages,
}

impl Rig {
    pub fn new(name: &str) -> Result<Self> {
        let (domain, pages) = (watches::open(None)?, Pages::new()?);
        let nic = domain.add_device(name, &NicOptions::default())?;
        // SAFETY: the domain outlives the connection.
        let wire = unsafe { Loopback::new(domain.raw_pd(nic)?) }?;
        Ok(Self {
            wire,
            domain,
            nic,
            pages,
        })
    }

    pub fn info(&self) -> Result<NicInfo> {
        self.domain.nic_info(self.nic)
    }

    fn lease(&self, access: Access) -> Result<Lease> {
        // SAFETY: no reference points into the pages, and the only peer is this process.
        unsafe {
            self.domain
                .acquire_raw(self.nic, self.pages.start(), LEN, access)
        }
    }

    /// Writes new bytes through a remote key, and finds them in the pages.
    fn prove(&mut self, rkey: u64, offset: usize, len: usize) -> Result<()> {
        let bytes = new_bytes(len);
        // SAFETY: no reference points into the pages.
        unsafe {
            self.wire
                .write_with_rkey(self.pages.addr() + offset, rkey, &bytes)
        }?;
        require(
            self.pages.bytes()[offset..offset + len] == bytes,
            "the bytes did not arrive",
        )
    }
}

fn registration(rig: &mut Rig) -> Result<String> {
    let lease = rig.lease(WRITE)?;
    rig.prove(lease.keys().rkey, 0, LEN)?;
    let who = match rig.domain.stats().kernel_registrations {
        0 => "`ibv_reg_mr`",
        _ => "the module",
    };
    Ok(format!("{who}, under the `{}` watch", rig.domain.watch()))
}

fn relaxed_ordering(rig: &mut Rig) -> Result<String> {
    let lease = rig.lease(WRITE | Access::RELAXED_ORDERING)?;
    rig.prove(lease.keys().rkey, 0, LEN)?;
    drop(rig.lease(WRITE)?);
    Ok(match rig.info()?.relaxed_ordering {
        true => "yes, and every key has it".into(),
        false => "yes".into(),
    })
}

fn key_reuse(rig: &mut Rig) -> Result<String> {
    const LEASES: usize = 32;
    // SAFETY: as in `Rig::lease`.
    let exact = |rig: &Rig| unsafe {
        rig.domain
            .acquire_exact(rig.nic, rig.pages.start(), LEN, WRITE)
    };
    let old = exact(rig)?.keys().rkey;
    require(
        rig.prove(old, 0, 8).is_err(),
        "a key works after its release",
    )?;
    for later in 1..=LEASES {
        let next = exact(rig)?;
        if next.keys().rkey == old && rig.prove(old, 0, 8).is_ok() {
            return Ok(format!("yes, with exact lease number {later} after it"));
        }
    }
    Ok(format!("no, not in {LEASES} exact leases"))
}

/// The key keeps the old pages, so only the CPU can put bytes in the new ones.
fn small_receive(rig: &mut Rig) -> Result<String> {
    let (lease, bytes) = (rig.lease(Access::LOCAL_WRITE)?, new_bytes(8));
    let (addr, lkey) = (rig.pages.addr(), lease.keys().lkey);
    rig.pages.replace()?;
    // SAFETY: no reference points into the pages, old or new.
    unsafe { rig.wire.receive_with_lkey(addr, lkey, &bytes) }?;
    if rig.pages.bytes().starts_with(&bytes) {
        return Ok("yes, so one into device memory needs `MLX5_SCATTER_TO_CQE=0`".into());
    }
    require(
        rig.wire.read_with_lkey(addr, bytes.len(), lkey)? == bytes,
        "the bytes did not arrive",
    )?;
    Ok("no".into())
}

fn window(rig: &mut Rig) -> Result<String> {
    const BYTES: usize = 100;
    if !rig.domain.has_windows(rig.nic)? {
        return Ok(NOT_OFFERED.into());
    }
    // SAFETY: as in `Rig::lease`.
    let revocable = |rig: &Rig| unsafe {
        rig.domain
            .acquire_revocable(rig.nic, rig.pages.start(), BYTES, WRITE)
    };
    let lease = revocable(rig)?;
    let rkey = lease.keys().rkey;
    rig.prove(rkey, 0, BYTES)?;
    require(
        rig.prove(rkey, BYTES, 8).is_err(),
        "the key reaches past its bytes",
    )?;
    drop(lease);
    require(
        rig.prove(rkey, 0, 8).is_err(),
        "the key works after its release",
    )?;
    Ok("yes, and reaches only its own bytes".into())
}

fn on_demand(rig: &mut Rig, scope: OdpScope) -> Result<String> {
    // The loopback writes through a local key by reading its peer.
    let options = OdpOptions::default()
        .scope(scope)
        .operations(OdpOperations::READ);
    // SAFETY: no remote right is asked for.
    let lease = unsafe {
        rig.domain.acquire_on_demand(
            rig.nic,
            rig.pages.start(),
            LEN,
            Access::LOCAL_WRITE,
            &options,
        )
    };
    let lease: OdpLease = match lease {
        Err(error) if error.errno() == libc::EOPNOTSUPP => return Ok(NOT_OFFERED.into()),
        lease => lease?,
    };
    for _ in 0..2 {
        let bytes = new_bytes(LEN);
        // SAFETY: no reference points into the pages.
        unsafe {
            rig.wire
                .write_with_lkey(rig.pages.addr(), lease.keys().lkey, &bytes)
        }?;
        require(rig.pages.bytes() == bytes, "the key reaches other pages")?;
        rig.pages.replace()?;
    }
    match lease.prefetch(
        rig.pages.start(),
        LEN,
        Prefetch::default().write(true).wait(true),
    ) {
        Err(error) if error.kind() == pinfold::ErrorKind::Unavailable => {
            Ok(format!("yes; prefetch is {NOT_OFFERED}"))
        }
        outcome => outcome.map(|()| "yes; prefetch works".into()),
    }
}

pub(super) fn dmabuf(rig: &mut Rig, driver: &Driver) -> Result<String> {
    // Large enough that no driver takes it from a shared block.
    let memory = driver.allocate(0, 2 << 20)?;
    let leased = memory.ptr().export().and_then(|export| {
        let (fd, offset) = (export.fd.as_fd(), export.offset as usize);
        // SAFETY: nothing else uses the memory, and the only peer is this process.
        Ok((
            unsafe {
                rig.domain
                    .acquire_dmabuf(rig.nic, fd, offset, LEN, WRITE | Access::REMOTE_READ)
            }?,
            offset,
        ))
    });
    let (lease, offset) = match leased {
        Err(error) if error.kind() == pinfold::ErrorKind::Unavailable => {
            return Ok(format!("{NOT_OFFERED}: {}", error.cause()));
        }
        leased => leased?,
    };
    let (rkey, bytes, mut on_gpu) = (lease.keys().rkey, new_bytes(LEN), vec![0; LEN]);
    // SAFETY: no reference can point into the device's memory.
    unsafe { rig.wire.write_with_rkey(offset, rkey, &bytes) }?;
    // Reading back also makes the write visible to the GPU.
    let through_nic = rig.wire.read_with_rkey(offset, LEN, rkey)?;
    hmem::copy(&mut on_gpu, memory.ptr().slice(..LEN)?)?;
    require(
        through_nic == bytes && on_gpu == bytes,
        "the bytes did not arrive",
    )?;
    Ok("yes".into())
}

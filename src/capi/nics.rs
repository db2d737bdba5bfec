//! RDMA devices: finding them, and asking about them.

use std::ffi::{c_char, c_int};

use super::boundary::{call, output, text, write_bytes};
use super::domain::{borrow, ibv_pd, pinfold_domain};
use super::sized::{Growable, read_optional, write_sized};
use crate::sys::text::to_field;
use crate::{Error, LinkLayer, Nic, NicOptions, Result, rdma_devices};

/// `struct ibv_context` of libibverbs.
pub struct ibv_context;

/// Registrations ask for PCIe relaxed ordering. Only a completion then shows that data has arrived.
pub const PINFOLD_NIC_RELAXED_ORDERING: u32 = 1;
/// The NIC has remote atomics.
pub const PINFOLD_NIC_ATOMICS: u32 = 2;
/// The NIC can register a dma-buf.
pub const PINFOLD_NIC_DMABUF: u32 = 4;
/// The module makes the NIC's MRs, rather than `ibv_reg_mr`.
pub const PINFOLD_NIC_KERNEL_REGISTRATION: u32 = 8;

/// Neither of the two below, such as EFA's.
pub const PINFOLD_LINK_OTHER: u32 = 0;
/// InfiniBand or Omni-Path.
pub const PINFOLD_LINK_INFINIBAND: u32 = 1;
/// RoCE or iWARP.
pub const PINFOLD_LINK_ETHERNET: u32 = 2;

/// How a verbs NIC registers memory.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_nic_options {
    /// sizeof this struct.
    pub size: usize,
    /// 0 or `PINFOLD_NIC_RELAXED_ORDERING`.
    pub flags: u32,
    /// Zero.
    pub reserved: u32,
}

/// A verbs NIC's place in the machine, its limits and its capabilities.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_nic_info {
    /// sizeof this struct, set by the caller.
    pub size: usize,
    /// The device's name, such as "mlx5_0".
    pub name: [c_char; 64],
    /// Its firmware version.
    pub firmware: [c_char; 64],
    /// Such as "0000:3b:00.0". Empty for a software NIC.
    pub pci_address: [c_char; 20],
    /// Its NUMA node, or -1 if that is not known.
    pub numa_node: i32,
    /// Its node GUID, in the host's byte order.
    pub guid: u64,
    /// The longest range that one registration can cover.
    pub max_registration_size: u64,
    /// How many registrations it can hold, for all processes together.
    pub max_registrations: u32,
    /// How many queue pairs it can hold, for all processes together.
    pub max_queue_pairs: u32,
    /// How many ports it has.
    pub ports: u32,
    /// `PINFOLD_NIC_*`.
    pub flags: u32,
}

/// One port of a NIC.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_port_info {
    /// sizeof this struct, set by the caller.
    pub size: usize,
    /// 1 if it can carry traffic, else 0.
    pub active: u32,
    /// A `PINFOLD_LINK_*`.
    pub link: u32,
    /// Its InfiniBand LID, or 0.
    pub lid: u32,
    /// The longest packet payload, in bytes.
    pub mtu: u32,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// Its nominal rate, or 0 if that is not known.
    pub megabits_per_second: u32,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for pinfold_nic_options {}
// SAFETY: as above.
unsafe impl Growable for pinfold_nic_info {}
// SAFETY: as above.
unsafe impl Growable for pinfold_port_info {}

/// # Safety
/// `options` is null, or as long as its `size` says.
unsafe fn read_options(options: *const pinfold_nic_options) -> Result<NicOptions> {
    // SAFETY: the caller's promise.
    let pinfold_nic_options {
        flags, reserved, ..
    } = unsafe { read_optional(options, "options") }?;
    if flags & !PINFOLD_NIC_RELAXED_ORDERING != 0 || reserved != 0 {
        return Err(Error::invalid(format!(
            "`options` has flags {flags:#x} and reserved {reserved}"
        ))
        .remedy("zero the struct first; the only flag is PINFOLD_NIC_RELAXED_ORDERING"));
    }
    Ok(NicOptions::default().relaxed_ordering(flags != 0))
}

/// Gives the names of the machine's RDMA devices as one string, with commas between. `*len` is the
/// room in `names`, and becomes the string's length with its NUL, also when -ENOBUFS says that it
/// does not fit. With `names` NULL, only the length is given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_rdma_devices(names: *mut c_char, len: *mut usize) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        write_bytes(
            (rdma_devices()?.join(",") + "\0").as_bytes(),
            names.cast(),
            len,
        )
    })
}

/// Opens an RDMA device by name, and adds it with a protection domain of its own. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_add_device(
    domain: *mut pinfold_domain,
    name: *const c_char,
    options: *const pinfold_nic_options,
    nic: *mut u32,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let nic = output(nic, "nic")?;
        nic.write(
            borrow(domain)?
                .add_device(&text(name, "name")?, &read_options(options)?)?
                .index(),
        );
        Ok(())
    })
}

/// Adds the devices of a list such as "mlx5_0,mlx5_2" in its order, or none if one cannot be opened.
/// With `names` NULL or "all", adds every device that can be. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_add_devices(
    domain: *mut pinfold_domain,
    names: *const c_char,
    options: *const pinfold_nic_options,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (domain, options) = (borrow(domain)?, read_options(options)?);
        let list = text(names, "names").unwrap_or("all".into());
        let names: Vec<_> = list
            .split([',', ' ', '\t', '\n'])
            .filter(|name| !name.is_empty())
            .collect();
        match names[..] {
            [] => Err(Error::invalid("the list of devices is empty")
                .remedy("name one, or pass NULL for all")),
            [only] if only.eq_ignore_ascii_case("all") => {
                domain.add_all_devices(&options).map(drop)
            }
            _ => domain.add_devices(&names, &options).map(drop),
        }
    })
}

/// As `pinfold_domain_add_pd`, with options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_add_pd_with(
    domain: *mut pinfold_domain,
    pd: *mut ibv_pd,
    options: *const pinfold_nic_options,
    nic: *mut u32,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        output(nic, "nic")?.write(
            borrow(domain)?
                .add_pd(pd.cast(), &read_options(options)?)?
                .index(),
        );
        Ok(())
    })
}

/// Gives a NIC back, or fails with -EBUSY while a lease, a region or a team has its keys. Nothing of
/// pinfold's is then left on it, so `ibv_dealloc_pd` succeeds. A later NIC may get its number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_remove_nic(domain: *mut pinfold_domain, nic: u32) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { borrow(domain) }?.remove_nic(Nic::new(nic)))
}

/// Gives how many NICs a domain has. Each got the lowest number that was free, from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_nic_count(
    domain: *mut pinfold_domain,
    count: *mut u32,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        output(count, "count")?.write(borrow(domain)?.nics().len() as u32);
        Ok(())
    })
}

/// Describes a verbs NIC. Gives -EOPNOTSUPP for any other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_nic_query(
    domain: *mut pinfold_domain,
    nic: u32,
    info: *mut pinfold_nic_info,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (domain, nic) = (unsafe { borrow(domain) }?, Nic::new(nic));
        let found = domain.nic_info(nic)?;
        let flags = [
            (found.relaxed_ordering, PINFOLD_NIC_RELAXED_ORDERING),
            (found.atomics, PINFOLD_NIC_ATOMICS),
            (found.dmabuf, PINFOLD_NIC_DMABUF),
            (
                domain.registers_in_kernel(nic)?,
                PINFOLD_NIC_KERNEL_REGISTRATION,
            ),
        ];
        let value = pinfold_nic_info {
            size: 0,
            name: to_field(&found.name),
            firmware: to_field(&found.firmware),
            pci_address: to_field(&found.pci_address.unwrap_or_default()),
            numa_node: found.numa_node.map_or(-1, |node| node as i32),
            guid: found.guid,
            max_registration_size: found.max_registration_size as u64,
            max_registrations: found.max_registrations,
            max_queue_pairs: found.max_queue_pairs,
            ports: found.ports.len() as u32,
            flags: flags
                .iter()
                .filter_map(|&(on, flag)| on.then_some(flag))
                .sum(),
        };
        // SAFETY: the header's contract.
        unsafe { write_sized(info, "info", &value) }
    })
}

/// Describes a port of a verbs NIC as it is now. Ports are numbered from 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_nic_query_port(
    domain: *mut pinfold_domain,
    nic: u32,
    port: u32,
    info: *mut pinfold_port_info,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let ports = unsafe { borrow(domain) }?.nic_info(Nic::new(nic))?.ports;
        let found = ports
            .iter()
            .find(|found| u32::from(found.number) == port)
            .ok_or_else(|| {
                Error::invalid(format!("NIC {nic} has no port {port}"))
                    .remedy(format!("its ports are numbered 1 to {}", ports.len()))
            })?;
        let value = pinfold_port_info {
            size: 0,
            active: found.active.into(),
            link: match found.link {
                LinkLayer::InfiniBand => PINFOLD_LINK_INFINIBAND,
                LinkLayer::Ethernet => PINFOLD_LINK_ETHERNET,
                LinkLayer::Other => PINFOLD_LINK_OTHER,
            },
            lid: found.lid.into(),
            mtu: found.mtu,
            max_message: found.max_message,
            megabits_per_second: found.megabits_per_second,
        };
        // SAFETY: the header's contract.
        unsafe { write_sized(info, "info", &value) }
    })
}

/// Gives a verbs NIC's context and protection domain, on which to make queue pairs that use its keys.
/// The caller does not own them, and destroys what it makes on them before it closes the domain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_nic_verbs(
    domain: *mut pinfold_domain,
    nic: u32,
    context: *mut *mut ibv_context,
    pd: *mut *mut ibv_pd,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (context, pd) = (output(context, "context")?, output(pd, "pd")?);
        let verbs = borrow(domain)?.verbs(Nic::new(nic))?;
        context.write(verbs.context().cast());
        pd.write(verbs.as_ptr().cast());
        Ok(())
    })
}

//! How the kernel knows a protection domain.

use std::io;

use super::Pd;
use crate::error::errno_of;
use crate::sys::verbs::ffi::*;
use crate::sys::verbs::{Verbs, netlink};
use crate::{Error, ErrorKind, Result};

/// What `PINFOLD_IOC_ADD_NIC` needs to find a protection domain and check whose it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KernelIdentity {
    pub uverbs_fd: i32,
    pub pd_handle: u32,
    pub pdn: u32,
    pub device_index: u32,
}

impl Pd {
    /// Needs no privilege, and never waits.
    pub(crate) fn kernel_identity(&self) -> Result<KernelIdentity> {
        let index_of = self.verbs().ibv_get_device_index;
        let index_of = index_of.ok_or_else(|| Verbs::lacks("ibv_get_device_index"))?;
        // SAFETY: the protection domain is live, and with it its context and device.
        let (index, uverbs_fd, pd_handle) = unsafe {
            let context = self.context();
            (
                index_of((*context).device),
                (*context).cmd_fd,
                (*self.as_ptr()).handle,
            )
        };
        let unknown = |errno| {
            let cause = format!("RDMA netlink cannot identify a PD of {}", self.name());
            Error::new(ErrorKind::Unavailable, errno, cause)
        };
        let device_index = u32::try_from(index).map_err(|_| unknown(libc::EOPNOTSUPP))?;
        // iWARP has no datagrams, and EFA no connections.
        let pdn = self
            .pd_number(device_index, IBV_QPT_RC, IBV_QP_ACCESS_FLAGS)
            .or_else(|first| {
                self.pd_number(device_index, IBV_QPT_UD, IBV_QP_QKEY)
                    .or(Err(first))
            })
            .map_err(|error| unknown(errno_of(&error)))?;
        Ok(KernelIdentity {
            uverbs_fd,
            pd_handle,
            pdn,
            device_index,
        })
    }

    /// Netlink lists protection domains without their handles, so a list cannot tell two of one
    /// process apart. It does name the domain of a queue pair, whose number is unique on the
    /// device: so make one for a moment. No process id is compared, and namespaces do not matter.
    fn pd_number(
        &self,
        device_index: u32,
        transport: ibv_qp_type,
        required: ibv_qp_attr_mask,
    ) -> io::Result<u32> {
        const PORT: u8 = 1;
        let mut sizes = ibv_qp_cap {
            max_send_wr: 1,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        // SAFETY: both are dropped on return, the pair first.
        let cq = unsafe { self.create_cq(1, std::ptr::null_mut()) }?;
        // SAFETY: as above.
        let qp = unsafe { self.create_qp(transport, [&cq, &cq], &mut sizes) }?;
        // The lookup is by port, which a pair gets with its first state, link up or not.
        let attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: PORT,
            ..Default::default()
        };
        self.modify_qp(&qp, attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | required)?;
        netlink::pd_of_queue_pair(device_index, PORT, qp.number())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Access, NicOptions, Registrar, Request};

    #[test]
    #[ignore = "skipped: needs the guest (tools/guest-tests)"]
    fn each_of_several_contexts_finds_its_own_protection_domain() {
        let pds = [(); 3].map(|()| Pd::open("rxe1", &NicOptions::default()).unwrap());
        // Each is told apart in `rdma`'s list by the length of a region on it.
        let bytes = [0u8; 8];
        for (len, pd) in (1..).zip(&pds) {
            let request = Request::host(bytes.as_ptr().addr(), len, Access::LOCAL_READ);
            // SAFETY: the NIC may only read the bytes, and is never asked to.
            unsafe { pd.register(&request) }.unwrap();
        }
        let mut rdma = std::process::Command::new("rdma");
        let listed = rdma
            .args(["resource", "show", "mr", "dev", "rxe1"])
            .output()
            .unwrap();
        let listed = String::from_utf8(listed.stdout).unwrap();
        for (len, pd) in (1..).zip(&pds) {
            // SAFETY: `pd` outlives the borrower.
            let borrowed = unsafe { Pd::borrow(pd.as_ptr().cast(), &NicOptions::default()) };
            let identity = borrowed.unwrap().kernel_identity().unwrap();
            let expected = format!("mrlen {len} pdn {} ", identity.pdn);
            assert!(listed.contains(&expected), "no {expected:?} in {listed}");
        }
    }
}

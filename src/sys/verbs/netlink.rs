//! The one question that pinfold asks of RDMA netlink.

use std::io;
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, recvfrom, sendto,
    socket,
};

use super::ffi::*;

const HEADER: usize = size_of::<libc::nlmsghdr>();
const ATTRIBUTE_HEADER: usize = size_of::<libc::nlattr>();
const QP_GET: u16 = ((RDMA_NL_NLDEV << 10) + RDMA_NLDEV_CMD_RES_QP_GET) as u16;

/// The kernel's number for the protection domain of a queue pair that is bound to `port`.
pub(crate) fn pd_of_queue_pair(device_index: u32, port: u8, qp_number: u32) -> io::Result<u32> {
    let link = socket(
        AddressFamily::Netlink,
        SockType::Raw,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkRDMA,
    )?;
    let question = request(&[
        (RDMA_NLDEV_ATTR_DEV_INDEX, device_index),
        (RDMA_NLDEV_ATTR_PORT_INDEX, port.into()),
        (RDMA_NLDEV_ATTR_RES_LQPN, qp_number),
    ]);
    let kernel = NetlinkAddr::new(0, 0);
    sendto(link.as_raw_fd(), &question, &kernel, MsgFlags::empty())?;

    // The kernel answers within `sendto`, so there is nothing to wait for.
    nix::fcntl::fcntl(&link, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK))?;
    let mut reply = vec![0; 32 << 10];
    match recvfrom::<NetlinkAddr>(link.as_raw_fd(), &mut reply)? {
        (len, Some(sender)) if sender.pid() == 0 => answer(&reply[..len], RDMA_NLDEV_ATTR_RES_PDN),
        _ => Err(io::Error::from_raw_os_error(libc::EPROTO)),
    }
}

fn request(attributes: &[(u32, u32)]) -> Vec<u8> {
    let each = ATTRIBUTE_HEADER + size_of::<u32>();
    let mut message = Vec::new();
    message.extend(((HEADER + attributes.len() * each) as u32).to_ne_bytes());
    message.extend(QP_GET.to_ne_bytes());
    message.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    message.resize(HEADER, 0);
    for &(name, value) in attributes {
        message.extend((each as u16).to_ne_bytes());
        message.extend((name as u16).to_ne_bytes());
        message.extend(value.to_ne_bytes());
    }
    message
}

/// The value of a top-level attribute of a reply, or the error that the reply carries.
fn answer(reply: &[u8], wanted: u32) -> io::Result<u32> {
    let missing = || io::Error::from_raw_os_error(libc::ENODATA);
    let from = |at: usize| reply.get(at..).unwrap_or_default();
    let half = |at| from(at).first_chunk().map(|raw| u16::from_ne_bytes(*raw));
    let word = |at| from(at).first_chunk().map(|raw| u32::from_ne_bytes(*raw));

    if half(4) == Some(libc::NLMSG_ERROR as u16) {
        let code = word(HEADER).ok_or_else(missing)? as i32;
        return Err(io::Error::from_raw_os_error(code.saturating_neg()));
    }
    let mut at = HEADER;
    while let (Some(len), Some(name)) = (half(at), half(at + 2)) {
        if u32::from(name) == wanted {
            return word(at + ATTRIBUTE_HEADER).ok_or_else(missing);
        }
        at += usize::from(len).max(ATTRIBUTE_HEADER).next_multiple_of(4);
    }
    Err(missing())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_yields_its_attribute_and_a_cut_one_an_error() {
        let reply = request(&[(RDMA_NLDEV_ATTR_RES_LQPN, 17), (RDMA_NLDEV_ATTR_RES_PDN, 5)]);
        assert_eq!(answer(&reply, RDMA_NLDEV_ATTR_RES_PDN).unwrap(), 5);
        for len in 0..reply.len() {
            assert!(answer(&reply[..len], RDMA_NLDEV_ATTR_RES_PDN).is_err());
        }
    }

    #[test]
    fn a_refusal_keeps_its_errno() {
        let mut reply = request(&[]);
        reply[4..6].copy_from_slice(&(libc::NLMSG_ERROR as u16).to_ne_bytes());
        reply.extend((-libc::EINVAL).to_ne_bytes());
        let error = answer(&reply, RDMA_NLDEV_ATTR_RES_PDN).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EINVAL));
    }
}

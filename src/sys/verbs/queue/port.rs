//! Choosing the port and the source address to send from.

use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::sync::Arc;

use pinfold::{Config, Error, ErrorKind, Result};

use super::super::RawPd;
use super::super::ffi::*;
use super::Address;
use super::partition::pkey_index;

/// DSCP 26 with ECN, which RoCE fabrics usually make lossless. It is UCX's default too.
const LOSSLESS_CLASS: u8 = 106;

/// Overrides for [`Port::pick`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PortChoice {
    /// The port's number, from 1. By default the first that is active.
    pub port: Option<u8>,
    /// The index in its GID table. On InfiniBand, naming one turns global routing on.
    pub gid_index: Option<u8>,
    /// These three are as in [`Config`].
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    pub pkey: Option<u16>,
}

impl PortChoice {
    /// What the settings say, with the port and its address left open.
    pub(crate) fn of(config: &Config) -> Self {
        Self {
            traffic_class: config.traffic_class,
            service_level: config.service_level,
            pkey: config.pkey,
            ..Self::default()
        }
    }
}

/// An active port of a NIC, with one of its addresses.
#[derive(Clone)]
pub(crate) struct Port {
    pub(super) pd: Arc<RawPd>,
    pub number: u8,
    pub gid_index: u8,
    gid: [u8; 16],
    global: bool,
    pub(super) pkey_index: u16,
    traffic_class: u8,
    service_level: u8,
    attr: ibv_port_attr,
}

impl Port {
    pub(crate) fn pick(pd: &Arc<RawPd>, choice: PortChoice) -> Result<Self> {
        let (name, count) = (pd.name(), pd.limits().phys_port_cnt);
        let numbers = match choice.port {
            Some(number) if !(1..=count).contains(&number) => {
                return Err(Error::invalid(format!("{name} has no port {number}"))
                    .remedy(format!("its ports are numbered 1 to {count}")));
            }
            Some(number) => number..=number,
            None => 1..=count,
        };
        if let Some(level @ 16..) = choice.service_level {
            return Err(
                Error::invalid(format!("there is no service level {level}")).remedy("use 0 to 15")
            );
        }
        pd.check_connections()?;
        for number in numbers {
            let attr = pd.port(number)?;
            if attr.state == IBV_PORT_ACTIVE {
                return Self::on(pd, number, attr, choice);
            }
        }
        let cause = match choice.port {
            Some(number) => format!("port {number} of {name} is not active"),
            None => format!("{name} has no active port"),
        };
        Err(Error::new(ErrorKind::Unavailable, libc::ENETDOWN, cause)
            .remedy("see `rdma link`; check the cable, and the subnet manager or network device"))
    }

    fn on(pd: &Arc<RawPd>, number: u8, attr: ibv_port_attr, choice: PortChoice) -> Result<Self> {
        let named = choice.gid_index;
        let ethernet = u32::from(attr.link_layer) == IBV_LINK_LAYER_ETHERNET;
        let entry = |index| gid_entry(pd, number, index).map(|(gid, kind)| (index, gid, kind));
        let found = match named {
            None if ethernet => {
                let indices = (0..=u8::MAX).take(usize::try_from(attr.gid_tbl_len).unwrap_or(0));
                best_gid(indices.filter_map(entry))
            }
            _ => entry(named.unwrap_or(0)),
        };
        let (gid_index, gid, kind) = found.ok_or_else(|| {
            let at = named
                .map(|index| format!(" at index {index}"))
                .unwrap_or_default();
            let cause = format!("port {number} of {} has no GID{at}", pd.name());
            Error::new(ErrorKind::Unavailable, libc::EADDRNOTAVAIL, cause)
                .remedy("see `ibv_devinfo -v`; a RoCE port needs an IP address")
        })?;
        let required = u32::from(attr.flags) & IB_UVERBS_QPF_GRH_REQUIRED != 0;
        Ok(Self {
            pd: Arc::clone(pd),
            number,
            gid_index,
            gid,
            global: ethernet || required || named.is_some(),
            pkey_index: match ethernet {
                true => 0,
                false => pkey_index(pd, number, attr.pkey_tbl_len, choice.pkey)?,
            },
            traffic_class: choice.traffic_class.unwrap_or_else(|| {
                match ethernet && kind != Some(IBV_GID_TYPE_ROCE_V1) {
                    true => ports_own_class(pd, number).unwrap_or(LOSSLESS_CLASS),
                    false => 0,
                }
            }),
            service_level: choice.service_level.unwrap_or(0),
            attr,
        })
    }

    pub(crate) fn pd(&self) -> &Arc<RawPd> {
        &self.pd
    }

    /// The longest send, write or read.
    pub(crate) fn max_message(&self) -> usize {
        self.attr.max_msg_sz as usize
    }

    /// The longest packet payload, and so the longest datagram.
    pub(crate) fn mtu(&self) -> usize {
        128 << self.attr.active_mtu
    }

    pub(super) fn address(&self, number: u32, first_packet: u32) -> Address {
        Address {
            gid: self.gid,
            number,
            first_packet,
            lid: self.attr.lid,
            mtu: self.attr.active_mtu as u8,
            reads: self.pd.limits().max_qp_rd_atom.clamp(0, 128) as u8,
            global: self.global,
            ethernet: u32::from(self.attr.link_layer) == IBV_LINK_LAYER_ETHERNET,
        }
    }

    pub(super) fn route_to(&self, peer: &Address) -> Result<ibv_ah_attr> {
        if peer.ethernet != self.address(0, 0).ethernet {
            let cause = format!(
                "{} and its peer are not both InfiniBand or both RoCE",
                self.pd.name()
            );
            return Err(Error::new(ErrorKind::Peer, libc::ENETUNREACH, cause)
                .remedy("name the NICs in the same order on both sides"));
        }
        let other_subnet = self.gid[..8] != peer.gid[..8];
        Ok(ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: peer.gid },
                sgid_index: self.gid_index,
                hop_limit: 64,
                traffic_class: self.traffic_class,
                ..Default::default()
            },
            dlid: peer.lid,
            sl: self.service_level,
            is_global: u8::from(self.global || peer.global || other_subnet),
            port_num: self.number,
            ..Default::default()
        })
    }
}

/// The traffic class that an administrator has given the whole port, which only OFED allows.
fn ports_own_class(pd: &RawPd, port: u8) -> Option<u8> {
    // SAFETY: libibverbs ends the path with a NUL.
    let device = unsafe { CStr::from_ptr(pd.device().ibdev_path.as_ptr()) }
        .to_str()
        .ok();
    let device = device.filter(|path| !path.is_empty())?;
    let text = std::fs::read_to_string(format!("{device}/tc/{port}/traffic_class")).ok()?;
    text.strip_prefix("Global tclass=")?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

/// A used entry of a GID table, and its type where the library can tell.
fn gid_entry(pd: &RawPd, port: u8, index: u8) -> Option<([u8; 16], Option<ibv_gid_type>)> {
    let (verbs, mut entry) = (pd.verbs(), ibv_gid_entry::default());
    let size = size_of_val(&entry);
    // SAFETY: the context is open, `entry` is writable, and any bytes are a GID.
    let (code, gid) = unsafe {
        let code = match verbs._ibv_query_gid_ex {
            Some(query) => query(pd.context(), port.into(), index.into(), &mut entry, 0, size),
            None => (verbs.ibv_query_gid)(pd.context(), port, index.into(), &mut entry.gid),
        };
        (code, entry.gid.raw)
    };
    let kind = verbs._ibv_query_gid_ex.map(|_| entry.gid_type);
    (code == 0 && gid != [0; 16]).then_some((gid, kind))
}

type Entry = (u8, [u8; 16], Option<ibv_gid_type>);

/// The entry most likely to be routable: RoCE v2 before v1, then IPv4, IPv6 and link-local.
fn best_gid(entries: impl Iterator<Item = Entry>) -> Option<Entry> {
    let rank = |&(_, gid, kind): &Entry| {
        let ip = Ipv6Addr::from(gid);
        let ipv4 = ip.to_ipv4_mapped();
        let link_local = ipv4.map_or(ip.is_unicast_link_local(), |ip| ip.is_link_local());
        (
            kind == Some(IBV_GID_TYPE_ROCE_V1),
            link_local,
            ipv4.is_none(),
        )
    };
    let mut best: Option<Entry> = None;
    for entry in entries {
        if best.is_none_or(|best| rank(&entry) < rank(&best)) {
            best = Some(entry);
        }
        // Each further entry would cost a system call.
        if rank(&entry) == (false, false, false) {
            break;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routable_addresses_are_preferred() {
        let (v1, v2) = (Some(IBV_GID_TYPE_ROCE_V1), Some(IBV_GID_TYPE_ROCE_V2));
        let worst_first = [
            ("::ffff:10.0.0.1", v1),
            ("fe80::1", v2),
            ("::ffff:169.254.0.1", v2),
            ("2001:db8::1", v2),
            ("::ffff:10.0.0.1", v2),
        ];
        let table = (0..).zip(worst_first);
        let table =
            table.map(|(at, (ip, kind))| (at, ip.parse::<Ipv6Addr>().unwrap().octets(), kind));
        let table: Vec<Entry> = table.collect();
        for len in 1..=table.len() {
            assert_eq!(best_gid(table[..len].iter().copied()), Some(table[len - 1]));
            assert_eq!(
                best_gid(table[..len].iter().rev().copied()),
                Some(table[len - 1])
            );
        }
    }
}

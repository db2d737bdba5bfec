//! Choosing among a provider's domains. Those that are network interfaces are used only by name.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::registrar::FabricNic;
use crate::libfabric::{Info, Provider};
use crate::{Error, ErrorKind, Result};

/// What `PINFOLD_LISTEN` names, or else loopback; or all the devices of a provider that has them.
pub(crate) fn open_all(provider: &Provider, listen: Option<&str>) -> Result<Vec<FabricNic>> {
    if provider.uses_sockets() {
        let providers_own = std::env::var("FI_TCP_IFACE").ok();
        let list = listen.or(providers_own.as_deref()).unwrap_or_default();
        let names: Vec<_> = list
            .split([',', ' ', '\t'])
            .filter(|name| !name.is_empty())
            .collect();
        if !names.is_empty() {
            return open_named(provider, &names);
        }
        let is_loopback = |info: &Info| info.source().is_some_and(|own| own.ip().is_loopback());
        return Ok(vec![FabricNic::open(
            provider,
            pick(provider, "lo", is_loopback)?,
            None,
        )?]);
    }
    let (mut nics, mut first_failure) = (Vec::<FabricNic>::new(), None);
    for info in offers(provider)? {
        if nics.iter().all(|nic| nic.name() != info.name()) {
            match FabricNic::open(provider, info, None) {
                Ok(nic) => nics.push(nic),
                Err(error) => {
                    log::warn!("leaving out a domain of {provider}: {error}");
                    first_failure.get_or_insert(error);
                }
            }
        }
    }
    first_failure
        .filter(|_| nics.is_empty())
        .map_or(Ok(nics), Err)
}

pub(crate) fn open_named(provider: &Provider, names: &[&str]) -> Result<Vec<FabricNic>> {
    let mut nics = Vec::<FabricNic>::new();
    for name in names.iter().map(|name| name.trim()) {
        let nic = match provider.uses_sockets() {
            true => open_interface(provider, name)?,
            false => {
                let info = pick(provider, name, |info| {
                    info.name().eq_ignore_ascii_case(name)
                })?;
                FabricNic::open(provider, info, None)?
            }
        };
        if nics
            .iter()
            .any(|other| (other.name(), other.place()) == (nic.name(), nic.place()))
        {
            return Err(Error::invalid(format!("{name:?} is named twice")).remedy("name each once"));
        }
        nics.push(nic);
    }
    Ok(nics)
}

/// `place` is an interface or an address, with or without a port.
fn open_interface(provider: &Provider, place: &str) -> Result<FabricNic> {
    let (host, port) = split_port(place)?;
    let localhost = host
        .eq_ignore_ascii_case("localhost")
        .then_some(Ipv4Addr::LOCALHOST.into());
    let ip = host.parse::<IpAddr>().ok().or(localhost);
    let is_named = |info: &Info| {
        info.source().is_some_and(|own| match ip {
            Some(IpAddr::V4(ip)) if ip.is_loopback() => own.is_ipv4() && own.ip().is_loopback(),
            Some(ip) => own.ip() == ip,
            None => info.name().eq_ignore_ascii_case(host),
        })
    };
    let info = pick(provider, host, is_named)?;
    let place = info.source().map(|mut own| {
        own.set_ip(ip.unwrap_or(own.ip()));
        own.set_port(port);
        own
    });
    FabricNic::open(provider, info, place)
}

fn split_port(place: &str) -> Result<(&str, u16)> {
    let (host, port) = match place.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, port),
        _ => (place, "0"),
    };
    let port = port.parse().map_err(|_| {
        Error::invalid(format!("{place:?} has no port number after its colon"))
            .remedy("write such as eth0, eth0:7000, 10.0.0.1:7000 or [fd00::1]:7000")
    })?;
    Ok((host.trim_matches(['[', ']']), port))
}

/// Those with the addresses most likely to be routable come first.
fn offers(provider: &Provider) -> Result<Vec<Info>> {
    let mut offers = Info::find(provider)?;
    offers.sort_by_key(|info| match info.source() {
        Some(SocketAddr::V6(own)) => 1 + u8::from(own.ip().is_unicast_link_local()),
        _ => 0,
    });
    Ok(offers)
}

fn pick(provider: &Provider, name: &str, matches: impl Fn(&Info) -> bool) -> Result<Info> {
    let mut offers = offers(provider)?;
    if let Some(at) = offers.iter().position(matches) {
        return Ok(offers.swap_remove(at));
    }
    let describe = |info: &Info| match info.source() {
        Some(own) => format!("{} ({})", info.name(), own.ip()),
        None => info.name(),
    };
    let mut offered: Vec<_> = offers.iter().map(describe).collect();
    offered.dedup();
    let cause = format!("the fabric {provider} has no device, interface or address {name:?}");
    Err(Error::new(ErrorKind::Unavailable, libc::ENODEV, cause)
        .remedy(format!("it has {}", offered.join(", "))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_told_from_the_colons_of_an_address() {
        for (place, expected) in [
            ("eth0", ("eth0", 0)),
            ("eth0:7000", ("eth0", 7000)),
            ("10.0.0.1:7", ("10.0.0.1", 7)),
            ("fd00::1", ("fd00::1", 0)),
            ("[fd00::1]", ("fd00::1", 0)),
            ("[fd00::1]:80", ("fd00::1", 80)),
        ] {
            assert_eq!(split_port(place).unwrap(), expected);
        }
        assert!(split_port("eth0:70000").is_err() && split_port("eth0:").is_err());
    }
}

//! Choosing the NICs that a team runs on.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::connected::ConnectedRail;
use super::fabric::BOOT;
use super::interface::Rail;
use super::mailbox::MailboxRail;
use super::unconnected::Unconnected;
use super::verbs::Verbs;
use crate::nic::fabric::Provider;
use crate::rma::options::TeamOptions;
use crate::rma::queue::PortChoice;
use crate::rma::settings::Settings;
use crate::{Domain, Error, ErrorKind, Nic, Result};

pub(in crate::rma) type Rails = BTreeMap<Nic, Arc<dyn Rail>>;

/// With no `provider`, they are verbs NICs. One that was not named, and cannot serve, is left out.
pub(in crate::rma) fn open_rails(
    domain: &Domain,
    provider: Option<&Provider>,
    options: &TeamOptions,
) -> Result<Rails> {
    if !options.nics.is_empty() {
        let open = |&nic: &Nic| Ok((nic, open_rail(domain, nic, provider, options)?));
        return options.nics.iter().map(open).collect();
    }
    let mut nics: Vec<_> = (domain.nics())
        .filter(|&nic| match provider {
            Some(_) => domain
                .fabric(nic)
                .is_some_and(|nic| Some(nic.provider()) == provider),
            None => domain.verbs(nic).is_ok(),
        })
        .collect();
    if let Some(provider) = provider.filter(|_| nics.is_empty()) {
        nics = domain.add_provider(provider)?;
    }
    let (mut rails, mut first_failure) = (Rails::new(), None);
    for nic in nics {
        match open_rail(domain, nic, provider, options) {
            Ok(rail) => drop(rails.insert(nic, rail)),
            // A device that has been removed answers every call with `EIO`.
            Err(error) if error.kind() == ErrorKind::Unavailable || error.errno() == libc::EIO => {
                log::info!("leaving {nic} out of the team: {error}");
                first_failure.get_or_insert(error);
            }
            Err(error) => return Err(error),
        }
    }
    first_failure
        .filter(|_| rails.is_empty())
        .map_or(Ok(rails), Err)
}

fn open_rail(
    domain: &Domain,
    nic: Nic,
    provider: Option<&Provider>,
    options: &TeamOptions,
) -> Result<Arc<dyn Rail>> {
    let Some(provider) = provider else {
        let choice = PortChoice {
            port: options.port,
            gid_index: options.gid_index,
            ..PortChoice::of(domain.config())
        };
        let (pd, timeout) = (
            domain.verbs(nic)?,
            Settings::resolve(domain.config()).peer_timeout,
        );
        return MailboxRail::open(domain, nic, Verbs::new(&pd, choice, timeout)?);
    };
    let fabric = domain.fabric(nic).filter(|nic| nic.provider() == provider);
    let fabric = fabric.ok_or_else(|| {
        Error::invalid(format!("{nic} is not a domain of the fabric {provider}"))
            .remedy("name no NICs, or add them with PINFOLD_FABRIC set")
    })?;
    LazyLock::force(&BOOT);
    match fabric.domain().info().is_connected() {
        true => ConnectedRail::open(fabric),
        false => MailboxRail::open(domain, nic, Unconnected::new(fabric)?),
    }
}

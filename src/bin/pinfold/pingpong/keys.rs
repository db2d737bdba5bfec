//! Where a message's keys come from.

use pinfold::{
    Access, Domain, Keys, Lease, Nic, OdpLease, OdpOperations, OdpOptions, OdpPolicy, OdpScope,
    Result,
};

use super::buffer::{Buffer, Half};
use super::options::{OdpMode, OdpScope as Scope, Options, Verb};

/// The least rights that a half of the buffer needs.
pub(super) fn rights(verb: Verb, half: Half) -> Access {
    match (verb, half) {
        (Verb::Read, Half::Outgoing) => Access::REMOTE_READ,
        (Verb::Write, Half::Incoming) => Access::REMOTE_WRITE,
        (_, Half::Outgoing) => Access::LOCAL_READ,
        (_, Half::Incoming) => Access::LOCAL_WRITE,
    }
}

/// Keys for one buffer and one operation.
pub(super) struct KeySource {
    pub domain: Domain,
    /// By NIC and half, where the NIC pages on demand. These outlast the buffer's remaps.
    on_demand: Vec<(Nic, Half, OdpLease)>,
    /// A lease on the whole buffer that serves every message, in place of one each.
    region: Option<Lease>,
}

impl KeySource {
    /// A lease for each message.
    pub(super) fn leases(domain: &Domain) -> Self {
        Self {
            domain: domain.clone(),
            on_demand: Vec::new(),
            region: None,
        }
    }

    pub(super) fn one_lease(domain: &Domain, first: Nic, buffer: &Buffer) -> Result<Self> {
        let ((addr, len), access) = (buffer.whole(), Access::REMOTE_READ | Access::REMOTE_WRITE);
        // SAFETY: the peer touches the buffer only when it is told to.
        let region = Some(unsafe { domain.acquire_raw(first, addr, len, access) }?);
        Ok(Self {
            region,
            ..Self::leases(domain)
        })
    }

    /// Uses on-demand keys on those NICs that give them. Returns why the others do not.
    pub(super) fn page_on_demand(
        &mut self,
        options: &Options,
        nics: &[Nic],
        verb: Verb,
        buffer: &Buffer,
    ) -> Result<Vec<String>> {
        let policy = match options.odp {
            OdpMode::Off => return Ok(Vec::new()),
            OdpMode::Prefer => OdpPolicy::Prefer,
            OdpMode::Require => OdpPolicy::Require,
        };
        self.on_demand.clear();
        let mut fallbacks = Vec::new();
        for (&nic, half) in nics
            .iter()
            .flat_map(|nic| [(nic, Half::Outgoing), (nic, Half::Incoming)])
        {
            let access = rights(verb, half);
            let scope = match options.odp_scope {
                Scope::ExposeWhole => OdpScope::ExposeWholeAddressSpace,
                Scope::Whole if Access::LOCAL_WRITE.contains(access) => OdpScope::WholeAddressSpace,
                Scope::Whole | Scope::Range => OdpScope::Range,
            };
            let operations = match verb {
                Verb::Send => OdpOperations::SEND | OdpOperations::RECEIVE,
                Verb::Write => OdpOperations::WRITE,
                Verb::Read => OdpOperations::READ,
            };
            let how = OdpOptions::default()
                .policy(policy)
                .scope(scope)
                .operations(operations);
            // SAFETY: the peer touches the buffer only when it is told to.
            let lease = unsafe {
                self.domain
                    .acquire_on_demand(nic, buffer.addr(half), buffer.size, access, &how)
            }?;
            match lease.fallback() {
                Some(why) => fallbacks.push(format!("using the cache, since {}", why.cause())),
                None => self.on_demand.push((nic, half, lease)),
            }
        }
        // A fallback leaves a region cached, which would make the first message a hit.
        self.domain.flush()?;
        Ok(fallbacks)
    }

    pub(super) fn is_on_demand(&self, nic: Nic) -> bool {
        self.on_demand.iter().any(|(known, ..)| *known == nic)
    }

    /// The keys for one message, and the lease to hold until it is done.
    pub(super) fn take(
        &self,
        nic: Nic,
        verb: Verb,
        buffer: &Buffer,
        half: Half,
    ) -> Result<(Keys, Option<Lease>)> {
        if let Some(region) = &self.region {
            return Ok((region.keys_for(nic)?, None));
        }
        if let Some((.., lease)) = self
            .on_demand
            .iter()
            .find(|known| (known.0, known.1) == (nic, half))
        {
            return Ok((lease.keys(), None));
        }
        // SAFETY: the peer touches the buffer only when it is told to.
        let lease = unsafe {
            self.domain
                .acquire_raw(nic, buffer.addr(half), buffer.size, rights(verb, half))
        }?;
        Ok((lease.keys(), Some(lease)))
    }
}

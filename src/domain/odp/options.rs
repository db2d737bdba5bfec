//! What a caller asks of on-demand paging, and whether a NIC offers it.

use crate::{Access, Error, ErrorKind, OdpCapabilities, OdpOperations, Result, Transport};

/// What to do on a NIC that cannot page on demand as asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OdpPolicy {
    /// Fail with `EOPNOTSUPP`, naming what it lacks.
    #[default]
    Require,
    /// Take an ordinary lease from the pinning cache.
    Prefer,
}

/// What on-demand keys cover.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OdpScope {
    /// Exactly the bytes asked for, until the lease is dropped.
    #[default]
    Range,
    /// Every address of the process, until the domain is closed. Remote rights are refused.
    WholeAddressSpace,
    /// The same with remote rights allowed: **a peer with the key reaches all of the process's
    /// memory**, its stacks and secrets included.
    ExposeWholeAddressSpace,
}

/// How to page on demand. The default requires it, of a range, for reliable connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OdpOptions {
    /// What to do if the NIC cannot.
    pub policy: OdpPolicy,
    /// What the keys cover.
    pub scope: OdpScope,
    /// The kind of queue pair that will use the keys.
    pub transport: Transport,
    /// What it will do with them. If empty: the operation of each remote right, and else a
    /// receive if [`Access::LOCAL_WRITE`] is asked for, or a send if it is not.
    pub operations: OdpOperations,
}

impl OdpOptions {
    /// Sets [`policy`](field@Self::policy).
    #[must_use]
    pub fn policy(self, policy: OdpPolicy) -> Self {
        Self { policy, ..self }
    }

    /// Sets [`scope`](field@Self::scope).
    #[must_use]
    pub fn scope(self, scope: OdpScope) -> Self {
        Self { scope, ..self }
    }

    /// Sets [`transport`](field@Self::transport).
    #[must_use]
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Sets [`operations`](field@Self::operations).
    #[must_use]
    pub fn operations(self, operations: OdpOperations) -> Self {
        Self { operations, ..self }
    }

    fn needed(&self, access: Access) -> OdpOperations {
        let mut remote = OdpOperations::empty();
        remote.set(OdpOperations::WRITE, access.contains(Access::REMOTE_WRITE));
        remote.set(OdpOperations::READ, access.contains(Access::REMOTE_READ));
        remote.set(
            OdpOperations::ATOMIC,
            access.contains(Access::REMOTE_ATOMIC),
        );
        match (self.operations.is_empty(), remote.is_empty()) {
            (false, _) => self.operations,
            (true, false) => remote,
            (true, true) if access.contains(Access::LOCAL_WRITE) => OdpOperations::RECEIVE,
            (true, true) => OdpOperations::SEND,
        }
    }

    /// What the NIC lacks, as the end of a sentence.
    pub(super) fn missing(&self, offered: &OdpCapabilities, access: Access) -> Option<String> {
        let lacking = self.needed(access) - offered.operations(self.transport);
        let names: Vec<_> = lacking
            .iter_names()
            .map(|(name, _)| name.to_lowercase().replace('_', " "))
            .collect();
        if !offered.ranges {
            Some(String::new())
        } else if self.scope != OdpScope::Range && !offered.whole_address_space {
            Some(" of the whole address space".into())
        } else {
            (!names.is_empty()).then(|| format!(" for {} on {}", names.join(", "), self.transport))
        }
    }

    pub(super) fn check(&self, addr: usize, len: usize, access: Access) -> Result<()> {
        let wrong = |what: &str, remedy| Err(Error::invalid(what).remedy(remedy));
        if !Access::all().contains(access) || !OdpOperations::all().contains(self.operations) {
            return wrong(
                "unknown flags are set",
                "use only the named rights and operations",
            );
        }
        if len > 0 && (addr == 0 || addr.checked_add(len).is_none()) {
            return wrong(
                "the range is null or wraps",
                "for all memory, use the scope of the whole address space",
            );
        }
        if self.scope == OdpScope::WholeAddressSpace && !Access::LOCAL_WRITE.contains(access) {
            let cause = "remote rights on the whole address space would expose all of this process's memory";
            return Err(Error::new(ErrorKind::InvalidInput, libc::EACCES, cause)
                .remedy("use the scope of a range, or opt in with the scope that exposes it"));
        }
        Ok(())
    }
}

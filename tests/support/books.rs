//! A NIC that pins nothing and keeps books, for tests of policy.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use pinfold::{
    Access, Domain, Error, ErrorKind, Keys, Nic, Registrar, Registration, Request, Result,
};

type Hook = dyn Fn(&Request<'_>) -> Result<()> + Send + Sync;

#[derive(Default)]
struct Ledger {
    live: BTreeMap<u64, (Range<usize>, Access)>,
    made: u64,
    bytes: usize,
}

#[derive(Clone, Default)]
pub struct Books {
    ledger: Arc<Mutex<Ledger>>,
    hook: Option<Arc<Hook>>,
    max_len: Option<usize>,
    max_keys: Option<usize>,
}

impl Books {
    pub fn add_to(self, domain: &Domain) -> (Self, Nic) {
        (self.clone(), domain.add_registrar(self).unwrap())
    }

    /// Runs `hook` ahead of each registration, which fails if it does.
    pub fn hook(self, hook: impl Fn(&Request<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        Self {
            hook: Some(Arc::new(hook)),
            ..self
        }
    }

    pub fn max_len(self, max_len: usize) -> Self {
        Self {
            max_len: Some(max_len),
            ..self
        }
    }

    pub fn max_keys(self, max_keys: usize) -> Self {
        Self {
            max_keys: Some(max_keys),
            ..self
        }
    }

    /// What a key was registered for, unless it is dead.
    pub fn lookup(&self, keys: Keys) -> Option<(Range<usize>, Access)> {
        self.ledger.lock().unwrap().live.get(&keys.lkey).cloned()
    }

    pub fn live(&self) -> Vec<(Range<usize>, Access)> {
        self.ledger.lock().unwrap().live.values().cloned().collect()
    }

    /// How many registrations were ever made. It is also the newest key.
    pub fn made(&self) -> u64 {
        self.ledger.lock().unwrap().made
    }

    pub fn bytes_registered(&self) -> usize {
        self.ledger.lock().unwrap().bytes
    }
}

impl Registrar for Books {
    unsafe fn register(&self, request: &Request<'_>) -> Result<Registration> {
        self.hook.iter().try_for_each(|hook| hook(request))?;
        let mut ledger = self.ledger.lock().unwrap();
        assert!(request.len <= Registrar::max_len(self));
        if Some(ledger.live.len()) == self.max_keys {
            return Err(Error::new(ErrorKind::Limit, libc::ENOSPC, "out of keys"));
        }
        ledger.made += 1;
        ledger.bytes += request.len;
        let key = ledger.made;
        ledger.live.insert(
            key,
            (request.addr..request.addr + request.len, request.access),
        );
        Ok(Registration::new(
            Keys {
                lkey: key,
                rkey: !key,
            },
            key as usize,
        ))
    }

    unsafe fn deregister(&self, registration: Registration) {
        if self
            .ledger
            .lock()
            .unwrap()
            .live
            .remove(&(registration.cookie as u64))
            .is_none()
        {
            // The domain would swallow a panic.
            eprintln!("deregistered twice: {registration:?}");
            std::process::abort();
        }
    }

    fn max_len(&self) -> usize {
        self.max_len.unwrap_or(usize::MAX)
    }
}

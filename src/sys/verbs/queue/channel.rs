//! A descriptor that wakes a thread when completion queues have something.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::{io, ptr};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use pinfold::{Error, Result};

use super::super::ffi::*;
use super::super::{Owned, RawPd, created};

pub(crate) struct CompletionChannel {
    pub(super) channel: Owned<ibv_comp_channel>,
    pub(super) pd: Arc<RawPd>,
}

impl CompletionChannel {
    pub(crate) fn new(pd: &Arc<RawPd>) -> Result<Arc<Self>> {
        let verbs = pd.verbs();
        // SAFETY: the new channel is ours, and its field is dropped before the protection domain's.
        let open = || unsafe {
            let channel = created((verbs.ibv_create_comp_channel)(pd.context()))?;
            let channel = Owned::new(channel, verbs.ibv_destroy_comp_channel);
            let fd = BorrowedFd::borrow_raw((*channel.as_ptr()).fd);
            fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            io::Result::Ok(channel)
        };
        let failed = |error| Error::system(error, format!("cannot get events from {}", pd.name()));
        Ok(Arc::new(Self {
            channel: open().map_err(failed)?,
            pd: Arc::clone(pd),
        }))
    }

    pub(crate) fn fd(&self) -> RawFd {
        // SAFETY: the channel is live, and its descriptor never changes.
        unsafe { (*self.channel.as_ptr()).fd }
    }

    /// Takes the events that have come, and says whether there were any. It fails once the device
    /// has been removed.
    pub(crate) fn take_events(&self) -> Result<bool> {
        let (verbs, mut any) = (self.pd.verbs(), false);
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and a queue is not destroyed until its events are acknowledged.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.channel.as_ptr(), &mut queue, &mut context) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
                any = true;
            }
        }
        match io::Error::last_os_error() {
            error if error.kind() == io::ErrorKind::WouldBlock => Ok(any),
            error => Err(Error::system(error, format!("{} has gone", self.pd.name()))),
        }
    }
}

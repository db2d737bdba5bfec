//! Completion queues and queue pairs.
//!
//! Make a [`Port`] and a [`CompletionQueue`] on a protection domain, then an [`RcQueue`] or a
//! [`UdQueue`] on those. Peers swap [`Address`]es by other means, and connect. Every object keeps
//! alive what it was made from, and may be used from several threads.

mod address;
mod channel;
mod completion;
mod datagram;
mod pair;
mod partition;
mod port;
mod reliable;
mod wait;
mod work;

pub(crate) use address::Address;
pub(crate) use channel::CompletionChannel;
pub(crate) use completion::{Completion, CompletionQueue};
pub(crate) use datagram::{AddressHandle, UdQueue};
pub(crate) use pair::QueueOptions;
pub(crate) use port::{Port, PortChoice};
pub(crate) use reliable::RcQueue;
pub(crate) use work::{Local, Operation, Refused, Remote, Work};

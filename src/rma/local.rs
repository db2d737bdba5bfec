//! This process's side of a put or a get.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr;

use super::segment::Segment;
use crate::Result;
use crate::hmem::DevicePtr;
use crate::space::{Bytes, Slot};

/// The bytes of a source or a sink, and the slots that it keeps alive and busy.
#[derive(Debug)]
pub(crate) struct LocalMemory {
    bytes: Bytes,
    /// The slot that holds the bytes, whose keys they have.
    slot: Option<Slot>,
    /// The allocated slot within which `slot` was registered.
    _owner: Option<Slot>,
    is_promised: bool,
}

impl LocalMemory {
    /// For safe callers, who may have broken the promise of a watch such as `manual`.
    fn verified(bytes: Bytes, slot: Option<Slot>) -> Self {
        Self {
            bytes,
            slot,
            _owner: None,
            is_promised: false,
        }
    }

    /// # Safety
    /// As for [`Source::from_raw`].
    pub(crate) unsafe fn promised(bytes: Bytes, slot: Option<Slot>, owner: Option<Slot>) -> Self {
        Self {
            bytes,
            slot,
            _owner: owner,
            is_promised: true,
        }
    }

    pub(super) fn bytes(&self) -> Bytes {
        self.bytes
    }

    pub(super) fn slot(&self) -> Option<&Slot> {
        self.slot.as_ref()
    }

    /// Whether its caller answers for the promise of the domain's watch, so that any hit will do.
    pub(super) fn is_promised(&self) -> bool {
        self.is_promised
    }
}

macro_rules! side {
    ($(#[$doc:meta])* $name:ident, $pointer:ty) => {
        $(#[$doc])*
        ///
        /// One made from a slot or a segment keeps that alive, and so may be `'static`.
        #[derive(Debug)]
        pub struct $name<'a>(pub(super) LocalMemory, PhantomData<&'a mut ()>);

        impl $name<'_> {
            pub(crate) fn new(memory: LocalMemory) -> Self {
                Self(memory, PhantomData)
            }

            /// Any host or device memory. Which it is, is found out.
            ///
            /// # Safety
            /// Until the transfer has ended, the bytes stay valid, and it may use them without
            /// breaking Rust's aliasing rules. If the domain's watch rests on a promise, as
            /// [`Watch::Manual`](crate::Watch::Manual) does, that has been kept for their pages.
            pub unsafe fn from_raw(addr: $pointer, len: usize) -> Result<Self> {
                let bytes = Bytes::locate(addr.expose_provenance(), len)?;
                // SAFETY: the caller's promise.
                Ok(Self::new(unsafe { LocalMemory::promised(bytes, None, None) }))
            }

            /// A part of it.
            pub fn slice(mut self, range: impl RangeBounds<usize>) -> Result<Self> {
                self.0.bytes = self.0.bytes.slice(range)?;
                Ok(self)
            }
        }

        impl<'a> From<DevicePtr<'a>> for $name<'a> {
            fn from(pointer: DevicePtr<'a>) -> Self {
                Self::new(LocalMemory::verified(Bytes::of_device(pointer), None))
            }
        }

        impl From<&Slot> for $name<'_> {
            fn from(slot: &Slot) -> Self {
                Self::new(LocalMemory::verified(slot.bytes(), Some(slot.share())))
            }
        }

        impl From<&Segment> for $name<'_> {
            fn from(segment: &Segment) -> Self {
                Self::from(&**segment)
            }
        }
    };
}

side! {
    /// What a put reads: borrowed bytes, a [`DevicePtr`], a [`Slot`] or a [`Segment`].
    Source, *const u8
}
side! {
    /// What a get writes: mutably borrowed bytes, a [`DevicePtr`], a [`Slot`] or a [`Segment`].
    Sink, *mut u8
}

macro_rules! borrowed {
    ($($bytes:ty $(where $len:ident)?),*) => {$(
        impl<'a $(, const $len: usize)?> From<&'a $bytes> for Source<'a> {
            fn from(bytes: &'a $bytes) -> Self {
                Self::new(LocalMemory::verified(Bytes::of_slice(&bytes[..]), None))
            }
        }

        impl<'a $(, const $len: usize)?> From<&'a mut $bytes> for Sink<'a> {
            fn from(bytes: &'a mut $bytes) -> Self {
                let bytes = Bytes::of_slice(ptr::from_mut(&mut bytes[..]));
                Self::new(LocalMemory::verified(bytes, None))
            }
        }
    )*};
}
borrowed!([u8], Vec<u8>, [u8; N] where N);

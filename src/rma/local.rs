//! This process's side of a put or a get.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr;

use super::Segment;
use crate::Result;
use crate::hmem::DevicePtr;
use crate::space::{Bytes, Slot};

#[derive(Debug)]
pub(crate) struct Memory {
    pub bytes: Bytes,
    /// The slot that holds them, which this keeps alive and busy.
    pub slot: Option<Slot>,
}

impl From<Bytes> for Memory {
    fn from(bytes: Bytes) -> Self {
        Self { bytes, slot: None }
    }
}

macro_rules! side {
    ($(#[$doc:meta])* $name:ident, $pointer:ty) => {
        $(#[$doc])*
        ///
        /// One made from a slot or a segment keeps that alive, and so may be `'static`.
        #[derive(Debug)]
        pub struct $name<'a>(pub(super) Memory, PhantomData<&'a mut ()>);

        impl $name<'_> {
            pub(crate) fn new(memory: impl Into<Memory>) -> Self {
                Self(memory.into(), PhantomData)
            }

            /// Any host or device memory. Which it is, is found out.
            ///
            /// # Safety
            /// Until the transfer has ended, the bytes stay valid, and it may use them without
            /// breaking Rust's aliasing rules.
            pub unsafe fn from_raw(addr: $pointer, len: usize) -> Result<Self> {
                Bytes::locate(addr.expose_provenance(), len).map(Self::new)
            }

            /// A part of it.
            pub fn slice(mut self, range: impl RangeBounds<usize>) -> Result<Self> {
                self.0.bytes = self.0.bytes.slice(range)?;
                Ok(self)
            }
        }

        impl<'a> From<DevicePtr<'a>> for $name<'a> {
            fn from(pointer: DevicePtr<'a>) -> Self {
                Self::new(Bytes::of_device(pointer))
            }
        }

        impl From<&Slot> for $name<'_> {
            fn from(slot: &Slot) -> Self {
                Self::new(Memory { bytes: slot.bytes(), slot: Some(slot.share()) })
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
                Self::new(Bytes::of_slice(&bytes[..]))
            }
        }

        impl<'a $(, const $len: usize)?> From<&'a mut $bytes> for Sink<'a> {
            fn from(bytes: &'a mut $bytes) -> Self {
                Self::new(Bytes::of_slice(ptr::from_mut(&mut bytes[..])))
            }
        }
    )*};
}
borrowed!([u8], Vec<u8>, [u8; N] where N);

//! Copying and filling, wherever the bytes are.

use super::kind::Kind;
use super::pointer::{DevicePtr, HostPtr, PeerPtr, Place, Span};
use crate::{Error, Result};

/// The most host memory that a copy between two vendors' devices borrows.
const STAGE_BYTES: usize = 4 << 20;

mod sealed {
    /// Keeps the [`Place`](super::Place) of a shared slice from callers, who could write to it.
    pub struct Located<'a>(pub(super) super::Place<'a>);

    pub trait Locate<'a> {
        fn locate(self) -> Located<'a>;
    }

    /// Keeps another crate from making a shared reference a [`Destination`](super::Destination).
    pub trait Writable {}
}
use sealed::{Locate, Located, Writable};

/// Memory that can be read: any pointer of this module, or a borrow of bytes.
pub trait Source<'a>: Locate<'a> {}
/// Memory that can be written: any pointer of this module, or a mutable borrow of bytes.
pub trait Destination<'a>: Locate<'a> + Writable {}

impl<'a, T: Locate<'a>> Source<'a> for T {}

macro_rules! places {
    ($($pointer:ident => $variant:ident),*) => {$(
        impl<'a> Locate<'a> for $pointer<'a> {
            fn locate(self) -> Located<'a> {
                Located(Place::$variant(self).with(self.0))
            }
        }
        impl Writable for $pointer<'_> {}
        impl<'a> Destination<'a> for $pointer<'a> {}
    )*};
}
places!(HostPtr => Host, DevicePtr => Device, PeerPtr => Peer);

impl<'a> Locate<'a> for Place<'a> {
    fn locate(self) -> Located<'a> {
        Located(self.with(self.span()))
    }
}
impl Writable for Place<'_> {}
impl<'a> Destination<'a> for Place<'a> {}

impl<'a, T: AsRef<[u8]> + ?Sized> Locate<'a> for &'a T {
    fn locate(self) -> Located<'a> {
        let bytes = self.as_ref();
        let span = Span::host(bytes.as_ptr().expose_provenance(), bytes.len());
        HostPtr::new(span).locate()
    }
}

impl<'a, T: AsMut<[u8]> + ?Sized> Locate<'a> for &'a mut T {
    fn locate(self) -> Located<'a> {
        HostPtr::from(self.as_mut()).locate()
    }
}
impl<T: AsMut<[u8]> + ?Sized> Writable for &mut T {}
impl<'a, T: AsMut<[u8]> + ?Sized> Destination<'a> for &'a mut T {}

/// Copies between any two of host memory, device memory and a peer's mapping, and waits until the
/// bytes have arrived. The two must be of one length, and must not overlap.
///
/// It does not wait for kernels on the caller's own streams: synchronise those first.
///
/// Other threads, NICs and peers may use the same memory meanwhile. Each byte is then some value
/// that was written to it, and nothing orders one byte against another.
pub fn copy<'t, 'f>(to: impl Destination<'t>, from: impl Source<'f>) -> Result<()> {
    let (to, from) = (to.locate().0, from.locate().0);
    let (target, origin) = (to.span(), from.span());
    if target.len != origin.len {
        let cause = format!("cannot copy {} bytes to {} bytes", origin.len, target.len);
        return Err(Error::invalid(cause).remedy("slice the longer one"));
    }
    if target.len == 0 {
        return Ok(());
    }
    if target.addr.abs_diff(origin.addr) < target.len {
        return Err(Error::invalid("the two sides of the copy overlap")
            .remedy("copy through a third buffer"));
    }
    let mover = match (target.kind, origin.kind) {
        (Kind::System, _) => origin,
        (_, Kind::System) => target,
        (ours, theirs) if ours != theirs => return stage(to, from),
        // A peer's mapping is sure to be reachable only from the device that opened it.
        _ if matches!(from, Place::Peer(_)) => origin,
        _ => target,
    };
    mover.kind.backend().copy(mover.device, to, from)
}

/// No driver reads another vendor's memory.
fn stage(to: Place<'_>, from: Place<'_>) -> Result<()> {
    let mut stage = vec![0; to.len().min(STAGE_BYTES)];
    for start in (0..to.len()).step_by(STAGE_BYTES) {
        let piece = start..to.len().min(start + STAGE_BYTES);
        let stage = &mut stage[..piece.len()];
        copy(&mut *stage, from.with(from.span().slice(piece.clone())?))?;
        copy(to.with(to.span().slice(piece)?), &*stage)?;
    }
    Ok(())
}

/// Sets every byte, like `memset`, and waits until it is done. It may race, as [`copy`] may.
pub fn fill<'t>(to: impl Destination<'t>, byte: u8) -> Result<()> {
    let to = to.locate().0;
    let span = to.span();
    match span.len {
        0 => Ok(()),
        _ => span.kind.backend().fill(span.device, to, byte),
    }
}

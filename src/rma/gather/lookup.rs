//! Looking up rank 0's name, within a time limit.

use std::any::TypeId;
use std::io;
use std::marker::PhantomData;
use std::net::{SocketAddr, ToSocketAddrs};

use super::within::within;
use crate::rma::deadline::Deadline;
use crate::{Error, ErrorKind, Result};

/// `TypeId::of`, for a type that may borrow. It ignores lifetimes.
fn type_id<T>() -> TypeId {
    trait Identified {
        fn id(&self) -> TypeId
        where
            Self: 'static;
    }
    impl<T> Identified for PhantomData<T> {
        fn id(&self) -> TypeId
        where
            Self: 'static,
        {
            TypeId::of::<T>()
        }
    }
    // SAFETY: the object holds nothing, so nothing outlives its lifetime.
    unsafe {
        std::mem::transmute::<&dyn Identified, &(dyn Identified + 'static)>(&PhantomData::<T>)
    }
    .id()
}

/// The host, and any port apart from it, if `address` is of a standard type that can hold a name.
/// Only a copy can be left to another thread, and `ToSocketAddrs` offers no way to make one.
fn spelling<A>(address: &A) -> Option<(String, Option<u16>)> {
    macro_rules! if_it_is {
        ($($kind:ty),+ => |$value:ident| $copy:expr) => {$(
            if type_id::<A>() == type_id::<$kind>() {
                // SAFETY: it is of that type, and what it borrows is only read here.
                let $value = unsafe { &*std::ptr::from_ref(address).cast::<$kind>() };
                return Some($copy);
            }
        )+};
    }
    if_it_is!(&str, &&str, String, &String => |text| (text.to_string(), None));
    if_it_is!((&str, u16), &(&str, u16), (String, u16), &(String, u16) =>
        |pair| (pair.0.to_string(), Some(pair.1)));
    None
}

pub(super) fn look_up(address: impl ToSocketAddrs, deadline: Deadline) -> Result<Vec<SocketAddr>> {
    fn list(address: impl ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
        Ok(address.to_socket_addrs()?.collect())
    }
    let found = match spelling(&address) {
        Some((name, port)) if name.parse::<SocketAddr>().is_err() => {
            let cause = format!("cannot look up {name} in {:?}", deadline.limit());
            let ask = move || port.map_or_else(|| list(&name), |port| list((&*name, port)));
            within(deadline, c"pinfold-lookup", ask).map_err(|error| {
                Error::new(ErrorKind::System, crate::error::errno_of(&error), cause)
                    .remedy("check the name server, or give rank 0's IP address")
            })?
        }
        _ => list(address),
    };
    found.map_err(|error| {
        Error::invalid(format!("cannot use that address for rank 0 ({error})"))
            .remedy("write it as host:port")
    })
}

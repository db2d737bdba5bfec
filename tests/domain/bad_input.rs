use pinfold::{Access, ErrorKind, Nic};

use crate::support::*;

#[test]
fn each_bad_request_is_named_and_pins_nothing() {
    for watch in ["auto", "manual", "none"] {
        let domain = open(&format!("watch={watch}"));
        let (ring, pages) = (Ring::add(&domain, 4), Pages::new(4));
        pages.replace(1..2, libc::PROT_READ);
        pages.replace(3..4, libc::PROT_NONE);
        let (good, write, low) = (pages.at(0), Access::LOCAL_WRITE, 16 * page());
        let read_only = format!("{:#x} is read-only", pages.at(1));
        let no_access = format!("{:#x} is mapped with no access", pages.at(3));
        for (nic, addr, len, access, errno, cause) in [
            (0, 0, 8, write, libc::EINVAL, "the address is null"),
            (0, usize::MAX - 3, 8, write, libc::EINVAL, "wraps"),
            (0, good, usize::MAX, write, libc::EINVAL, "wraps"),
            (
                0,
                good,
                8,
                Access::from_bits_retain(16),
                libc::EINVAL,
                "0x10 is not an access flag",
            ),
            (
                0,
                good,
                0,
                Access::from_bits_retain(1 << 31),
                libc::EINVAL,
                "not an access flag",
            ),
            (1, good, 8, write, libc::EINVAL, "there is no NIC 1"),
            (u32::MAX, good, 0, write, libc::EINVAL, "there is no NIC"),
            (0, low, 8, write, libc::EFAULT, "is not mapped"),
            (0, good, 2 * page(), write, libc::EFAULT, &read_only),
            (0, pages.at(2), 2 * page(), write, libc::EFAULT, &no_access),
            (
                0,
                good,
                2 << 30,
                write,
                libc::E2BIG,
                "at most 1073741824 bytes",
            ),
        ] {
            // With the first page cached, a bad request must not pass for a hit.
            drop(acquire(&domain, ring.nic, pages.span(0..1), write).unwrap());
            let before = domain.stats().pinned_bytes;
            // SAFETY: no remote right is asked for.
            let error =
                unsafe { domain.acquire_raw(Nic::new(nic), addr as _, len, access) }.unwrap_err();
            let text = error.to_string();
            assert_eq!(error.errno(), errno, "{text}");
            for part in [cause, &format!("{len} bytes at {addr:#x}"), ": E", "; "] {
                assert!(text.contains(part), "{part:?} is not in {text:?}");
            }
            assert_eq!(domain.stats().pinned_bytes, before, "{text}");
        }
    }
}

#[test]
fn an_empty_range_succeeds_and_pins_nothing() {
    let domain = open("watch=manual");
    let ((books, nic), (_, other)) = (
        Books::default().add_to(&domain),
        Books::default().add_to(&domain),
    );
    for lease in [
        domain.acquire_slice(nic, &[0u8; 0]),
        acquire(&domain, nic, 0..0, Access::all()),
    ] {
        let lease = lease.unwrap();
        assert_eq!(
            (lease.range(), lease.keys_for(other).unwrap()),
            (0..0, lease.keys())
        );
    }
    assert_eq!(books.made(), 0);
}

#[test]
fn a_closed_domain_says_so() {
    let domain = open("watch=manual");
    let (_, nic) = Books::default().add_to(&domain);
    drop(domain.acquire_slice(nic, &[1u8]).unwrap());
    let clone = domain.clone();
    assert_eq!(domain.close().unwrap_err().kind(), ErrorKind::Busy);
    drop(clone);
    domain.close().unwrap();
    assert_eq!(
        domain.acquire_slice(nic, &[1u8]).unwrap_err().errno(),
        libc::EBADF
    );
}

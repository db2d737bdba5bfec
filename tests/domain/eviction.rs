use pinfold::{Access, Domain, ErrorKind, Lease, Nic};

use crate::support::*;

fn lease_page(domain: &Domain, nic: Nic, pages: &Pages, index: usize) -> Lease {
    acquire(
        domain,
        nic,
        pages.span(index..index + 1),
        Access::LOCAL_WRITE,
    )
    .unwrap()
}

#[test]
fn limits_hold_and_a_hot_region_stays() {
    for limit in ["max_regions=8".into(), format!("max_bytes={}", 8 * page())] {
        let domain = open(&format!("watch=manual {limit}"));
        let ((books, nic), pages) = (Books::default().add_to(&domain), Pages::new(200));
        for index in 1..200 {
            assert_eq!(lease_page(&domain, nic, &pages, 0).keys().lkey, 1);
            drop(lease_page(&domain, nic, &pages, index));
            assert_eq!(books.live().len(), 8.min(index + 1));
        }
        assert_eq!(domain.stats().evictions, 192);
    }
}

#[test]
fn held_regions_pass_a_limit_still_hit_and_go_at_release() {
    let domain = open("watch=manual max_regions=2");
    let ((books, nic), pages) = (Books::default().add_to(&domain), Pages::new(10));
    let held: Vec<_> = (0..10)
        .map(|index| lease_page(&domain, nic, &pages, index))
        .collect();
    for (index, lease) in held.iter().enumerate() {
        assert_eq!(lease_page(&domain, nic, &pages, index).keys(), lease.keys());
    }
    assert_eq!(books.live().len(), 10);
    drop(held);
    assert_eq!(books.live().len(), 2);
}

#[test]
fn a_range_above_the_byte_limit_is_served_and_not_kept() {
    let domain = open(&format!("watch=manual max_bytes={}", 4 * page()));
    let ((books, nic), pages) = (Books::default().add_to(&domain), Pages::new(10));
    drop(lease_page(&domain, nic, &pages, 0));
    drop(acquire(&domain, nic, pages.span(2..10), Access::LOCAL_WRITE).unwrap());
    assert_eq!(books.live(), [(pages.span(0..1), Access::LOCAL_WRITE)]);
}

#[test]
fn a_nic_out_of_keys_evicts_and_then_names_the_limit() {
    let domain = open("watch=manual");
    let (ring, pages) = (Ring::add(&domain, 4), Pages::new(50));
    for index in 0..50 {
        pages.fill(index..index + 1, index as u8);
        let lease = lease_page(&domain, ring.nic, &pages, index);
        ring.assert_sees(lease.keys(), pages.span(index..index + 1), index as u8);
    }
    let _held: Vec<_> = (0..4)
        .map(|index| lease_page(&domain, ring.nic, &pages, index))
        .collect();
    let error = acquire(&domain, ring.nic, pages.span(9..10), Access::LOCAL_WRITE).unwrap_err();
    assert_eq!(
        (error.kind(), error.errno()),
        (ErrorKind::Limit, libc::ENOSPC)
    );
    assert!(error.to_string().contains("4 regions"), "{error}");
}

#[test]
fn every_region_is_found_as_the_index_grows() {
    let domain = open("watch=manual max_bytes=unlimited");
    let ((books, nic), pages) = (Books::default().add_to(&domain), Pages::new(40_000 * 8));
    let span = |index: usize| pages.span(index * 8..index * 8 + 1 + index % 8);
    for _ in 0..2 {
        for index in 0..40_000 {
            let lease = acquire(&domain, nic, span(index), Access::LOCAL_READ).unwrap();
            assert_eq!(lease.keys().lkey, index as u64 + 1);
        }
    }
    domain.invalidate(std::ptr::null(), usize::MAX).unwrap();
    assert_eq!(
        (books.live(), domain.stats().invalidations),
        (vec![], 40_000)
    );
}

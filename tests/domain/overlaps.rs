use pinfold::Access;

use crate::support::*;

const WRITE: Access = Access::LOCAL_WRITE;

#[test]
fn a_sliding_window_stays_bounded_and_is_registered_in_one_pass() {
    const WINDOW: usize = 16;
    const LEN: usize = 1024;
    for (step, most_pinned, most_registered) in [(1, 2, 25), (8, 2, 2), (15, 2, 2), (16, 1, 1)] {
        let domain = open("watch=manual max_bytes=unlimited");
        let ((books, nic), pages) = (Books::default().add_to(&domain), Pages::new(LEN));
        let pass = || {
            for start in (0..=LEN - WINDOW).step_by(step) {
                let lease =
                    acquire(&domain, nic, pages.span(start..start + WINDOW), WRITE).unwrap();
                assert!(lease.range().len() <= 2 * WINDOW * page());
            }
            books.bytes_registered()
        };
        assert_eq!(pass(), pass());
        assert!(
            pass() <= most_registered * LEN * page(),
            "step {step}: {}",
            pass()
        );
        assert!(
            domain.stats().pinned_bytes as usize <= most_pinned * LEN * page(),
            "step {step}"
        );
    }
}

#[test]
fn rights_never_spread_to_a_key_or_a_page() {
    let domain = open("watch=manual");
    let ((books, nic), pages) = (Books::default().add_to(&domain), Pages::new(8));
    let local = acquire(&domain, nic, pages.span(0..6), WRITE).unwrap();
    let remote = acquire(&domain, nic, pages.span(1..7), Access::REMOTE_WRITE).unwrap();
    let read = acquire(&domain, nic, pages.span(2..8), Access::LOCAL_READ).unwrap();
    assert_eq!(books.lookup(local.keys()), Some((pages.span(0..6), WRITE)));
    assert_eq!(
        books.lookup(remote.keys()),
        Some((pages.span(1..7), WRITE | Access::REMOTE_WRITE))
    );
    assert_eq!(
        books.lookup(read.keys()),
        Some((pages.span(2..8), Access::LOCAL_READ))
    );
}

#[test]
fn a_neighbour_that_changes_during_a_merge_is_left_out() {
    let domain = open("watch=uffd");
    let pages = std::sync::Arc::new(Pages::new(8));
    let changed = pages.clone();
    let (_, nic) = Books::default()
        .hook(move |request| {
            if request.len == 7 * page() {
                changed.renew(0..1, 0);
            }
            Ok(())
        })
        .add_to(&domain);
    drop(acquire(&domain, nic, pages.span(0..6), Access::REMOTE_READ).unwrap());
    let lease = acquire(&domain, nic, pages.span(1..7), Access::REMOTE_READ).unwrap();
    assert_eq!(
        (lease.range(), domain.stats().registrations),
        (pages.span(1..7), 3)
    );
}

//! `PINFOLD_STATS`.

use crate::assert_has;
use crate::job::Job;

const WORK: &str = "lease 2 buffers 5 times";

fn errors(stats: &str, orders: &[&str]) -> String {
    Job::start(
        &[
            ("PINFOLD_WATCH", "manual"),
            ("PINFOLD_KEEP_ON_FORK", "on"),
            ("PINFOLD_STATS", stats),
        ],
        orders,
    )
    .finish()
}

#[test]
fn a_domain_is_summed_up_once_however_it_ends() {
    for orders in [
        &["open", WORK, "close"][..],
        &["open", WORK],
        &["open", WORK, "fork and exit"],
        &["close at exit", "open", WORK],
        &["open", "close at exit", WORK],
    ] {
        let text = errors("1", orders);
        assert_eq!(text.lines().count(), 1, "{orders:?}: {text}");
        assert_has(&text, " domain=0 watch=manual hits=8 misses=2 ");
        assert_has(&text, " pinned_bytes=131072 ");
    }
}

#[test]
fn each_domain_has_its_line() {
    let text = errors(" Yes", &["open", "open", WORK]);
    assert_has(&text, " domain=0 watch=manual hits=0 ");
    assert_has(&text, " domain=1 watch=manual hits=8 ");
}

#[test]
fn nothing_is_printed_unasked() {
    for stats in ["", "0", "off"] {
        assert_eq!(errors(stats, &["open", WORK]), "");
    }
}

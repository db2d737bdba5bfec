//! A user's back end may call back in, and may panic.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};

use pinfold::Result;
use pinfold::hmem::*;

use crate::harness::refused;

static KIND: OnceLock<Kind> = OnceLock::new();
static REFUSAL: AtomicI32 = AtomicI32::new(0);
static CLEANUPS: AtomicUsize = AtomicUsize::new(0);

struct Reentrant;

unsafe impl Backend for Reentrant {
    fn name(&self) -> &'static str {
        "reentrant"
    }

    fn init(&self) -> Result<()> {
        let again = Driver::open(*KIND.wait());
        REFUSAL.store(again.unwrap_err().errno(), SeqCst);
        Ok(())
    }

    fn cleanup(&self) {
        close_idle_mappings();
        drop(Driver::open(Kind::System).unwrap());
        CLEANUPS.fetch_add(1, SeqCst);
    }

    fn is_active(&self) -> bool {
        false
    }

    fn device_count(&self) -> Result<u32> {
        Driver::open(*KIND.wait()).map(|_| 1)
    }

    fn device_info(&self, _: u32) -> Result<DeviceInfo> {
        panic!("on purpose")
    }

    fn allocate(&self, _: u32, _: usize) -> Result<usize> {
        unreachable!()
    }

    unsafe fn free(&self, _: BasePtr<'_>) -> Result<()> {
        unreachable!()
    }

    fn query(&self, _: usize) -> Result<Option<AllocationInfo>> {
        Ok(None)
    }

    fn copy(&self, _: u32, _: Place<'_>, _: Place<'_>) -> Result<()> {
        unreachable!()
    }

    fn fill(&self, _: u32, _: Place<'_>, _: u8) -> Result<()> {
        unreachable!()
    }
}

#[test]
fn a_back_end_never_waits_for_itself_and_its_panic_is_an_error() {
    let kind = *KIND.get_or_init(|| Kind::add(Reentrant).unwrap());
    for round in 1..3 {
        let driver = Driver::open(kind).unwrap();
        assert_eq!(REFUSAL.swap(0, SeqCst), libc::EDEADLK);
        assert_eq!(driver.device_count().unwrap(), 1);
        refused(driver.device_info(0), libc::EIO, "panicked");
        drop(driver);
        assert_eq!(CLEANUPS.load(SeqCst), round);
    }
}

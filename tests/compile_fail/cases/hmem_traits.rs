use pinfold::hmem::*;

struct Text(String);

impl AsRef<[u8]> for Text {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

// It would let `fill` write through a shared reference.
impl<'a> Destination<'a> for &'a Text {} //~ E0277 Writable

struct Own;

// Safe code trusts the addresses that a back end gives.
impl Backend for Own { //~ E0200 Backend
    fn name(&self) -> &'static str { todo!() }
    fn device_count(&self) -> pinfold::Result<u32> { todo!() }
    fn device_info(&self, _: u32) -> pinfold::Result<DeviceInfo> { todo!() }
    fn allocate(&self, _: u32, _: usize) -> pinfold::Result<usize> { todo!() }
    unsafe fn free(&self, _: BasePtr<'_>) -> pinfold::Result<()> { todo!() }
    fn query(&self, _: usize) -> pinfold::Result<Option<AllocationInfo>> { todo!() }
    fn copy(&self, _: u32, _: Place<'_>, _: Place<'_>) -> pinfold::Result<()> { todo!() }
    fn fill(&self, _: u32, _: Place<'_>, _: u8) -> pinfold::Result<()> { todo!() }
}

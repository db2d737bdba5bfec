//! The probe that other tests prove keys with.

use pinfold::Access;

use crate::kit::loopback::Device;
use crate::rig::{Memory, pattern};

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn good_keys_move_bytes_and_each_refusal_is_survived() {
    let device = Device::open(" RXE2 ").unwrap();
    let mut wire = device.loopback().unwrap();
    let memory = Memory::new(70_001);
    let (addr, len) = (memory.addr, memory.len);
    // SAFETY: the memory is only used through raw pointers.
    unsafe {
        let full = device.register(addr, len, Access::all()).unwrap();
        let local = device.register(addr, len, Access::LOCAL_READ).unwrap();
        let (good, weak) = (full.keys(), local.keys());

        let expected = memory.fill(1);
        assert!(wire.read_with_rkey(addr, len, weak.rkey).is_err());
        assert_eq!(wire.read_with_rkey(addr, len, good.rkey).unwrap(), expected);
        assert!(wire.read_with_lkey(addr + len, 1, weak.lkey).is_err());
        assert_eq!(wire.read_with_lkey(addr, len, weak.lkey).unwrap(), expected);

        assert!(wire.write_with_rkey(addr, weak.rkey, b"refused").is_err());
        assert!(wire.write_with_lkey(addr, weak.lkey, b"refused").is_err());
        assert_eq!(memory.bytes(), expected);
        wire.write_with_rkey(addr, good.rkey, &pattern(2, len))
            .unwrap();
        assert_eq!(memory.bytes(), pattern(2, len));
        wire.write_with_lkey(addr, good.lkey, &pattern(3, len))
            .unwrap();
        assert_eq!(memory.bytes(), pattern(3, len));

        drop(full);
        assert!(wire.read_with_rkey(addr, len, good.rkey).is_err());
    }
}

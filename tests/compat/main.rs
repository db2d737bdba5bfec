//! Bytes that the released library wrote are read, and written again the same. `formats.c` made them.

use pinfold::hmem::{IpcHandle, Kind};
use pinfold::{Descriptor, DescriptorTable};

fn first_line_as_bytes(saved: &str) -> Vec<u8> {
    let hex = saved.lines().next().unwrap();
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}

#[test]
fn a_released_descriptor_keeps_its_meaning() {
    let bytes = first_line_as_bytes(include_str!("saved/descriptor.txt"));
    let descriptor = Descriptor::from_bytes(&bytes).unwrap();
    assert_eq!(descriptor.to_bytes(), bytes);

    let mut table = DescriptorTable::default();
    table.insert(descriptor).unwrap();
    let target = table
        .resolve(0x1122_3344_5566_7788, 1, 0x2_0008, 8)
        .unwrap();
    assert_eq!((target.addr, target.rkey), (0x2002_0008, 0x2002_0002));
}

#[test]
fn a_released_ipc_handle_keeps_its_meaning() {
    let bytes = first_line_as_bytes(include_str!("saved/handle.txt"));
    // SAFETY: the library wrote these bytes, and the handle is never opened.
    let handle = unsafe { IpcHandle::from_bytes(&bytes) }.unwrap();
    assert_eq!((handle.kind(), handle.range()), (Kind::System, 500..504));
    assert_eq!(handle.to_bytes()[..], bytes);
}

//! `cargo +nightly fuzz run descriptor -- -max_total_time=60`

#![no_main]

use pinfold::Descriptor;

fn check(bytes: &[u8]) {
    let Ok(descriptor) = Descriptor::from_bytes(bytes) else {
        return;
    };
    assert_eq!(descriptor.to_bytes(), bytes);
    for nic in descriptor.nics() {
        let mut offset = 0;
        while offset < descriptor.size() {
            let found = descriptor.resolve(nic, offset, 1).unwrap();
            assert_eq!(found.addr, descriptor.addr() + offset);
            assert!(descriptor.resolve(nic, offset, found.reach).is_ok());
            offset += found.reach;
        }
        assert_eq!(offset, descriptor.size());
        assert!(descriptor.resolve(nic, offset, 1).is_err());
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check(input);

    // Again as the body of a true frame, since the fuzzer cannot guess a checksum.
    let total = input.len() as u32 + 16;
    let mut framed = [b"PFKD\x01\0\0\0", &total.to_le_bytes()[..], input].concat();
    framed.extend(crc32fast::hash(&framed).to_le_bytes());
    check(&framed);
});

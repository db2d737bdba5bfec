//! The C ABI, from a C program.

use std::process::Command;

use crate::harness::{only_real, tell, test_drivers};
use crate::support::cc;

#[test]
fn a_c_program_passes_on_every_built_in_kind() {
    if only_real() {
        return tell("skipped: the C program runs on the test drivers");
    }
    let program = cc::program("tests/hmem/c_abi.c");
    for device in ["system", "cuda:1", "ze:1", "hip:1"] {
        let status = Command::new(&program)
            .arg(device)
            .env("LD_LIBRARY_PATH", test_drivers())
            .status();
        assert!(status.unwrap().success(), "{device}");
    }
}

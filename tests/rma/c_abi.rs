//! The C ABI, as far as it goes with no verbs device.

use std::process::Command;

use crate::support::cc;

#[test]
fn a_c_program_is_told_of_each_missing_step() {
    let program = cc::program("tests/rma/c_abi.c");
    assert!(Command::new(program).status().unwrap().success());
}

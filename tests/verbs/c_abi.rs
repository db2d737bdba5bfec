//! Discovery, descriptors and on-demand paging, from C.

use crate::double;
use crate::support::cc;

#[test]
fn a_c_program_passes_on_the_double() {
    let program = cc::program("tests/verbs/c_abi.c");
    let devices =
        "a,odp=3,rc=0x3f,ud=1,prefetch=1,dmabuf=1,windows=1 b,infiniband=1,max_mr_size=0x10000";
    let output = double::command(program, devices).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

//! The C example, as a user starts it on a machine with no RDMA device.

use std::process::Command;

use crate::support::cc;

#[test]
fn the_c_example_greets_under_mpirun_with_nothing_but_the_fabric_set() {
    let mut mpirun = Command::new("mpirun");
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "-n", "3"]);
    let output = mpirun
        .arg(cc::program("examples/put_get.c"))
        .env("PINFOLD_FABRIC", " TCP ")
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let mut said: Vec<_> = str::from_utf8(&output.stdout).unwrap().lines().collect();
    said.sort();
    assert_eq!(
        said,
        [(0, 2), (1, 0), (2, 1)]
            .map(|(rank, from)| format!("rank {rank} has: hello from rank {from}"))
    );
}

//! The C ABI, from a C program.

use std::process::Command;

use crate::harness::{only_real, tell, test_drivers};

#[test]
fn a_c_program_passes_on_every_built_in_kind() {
    if only_real() {
        return tell("skipped: the C program runs on the test drivers");
    }
    let (test, folder) = (
        std::env::current_exe().unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let (libraries, program) = (test.parent().unwrap(), folder.path().join("c_abi"));
    let mut compile = Command::new("cc");
    compile.current_dir(env!("CARGO_MANIFEST_DIR"));
    compile.args([
        "-Wall",
        "-Werror",
        "-Iuapi",
        "tests/hmem/c_abi.c",
        "-lpinfold",
        "-L",
    ]);
    assert!(
        compile
            .arg(libraries)
            .arg("-o")
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );

    let path = std::env::join_paths([test_drivers(), libraries]).unwrap();
    for device in ["system", "cuda:1", "ze:1", "hip:1"] {
        let status = Command::new(&program)
            .arg(device)
            .env("LD_LIBRARY_PATH", &path)
            .status();
        assert!(status.unwrap().success(), "{device}");
    }
}

//! The C ABI, as far as it goes with no verbs device.

use std::env;
use std::process::Command;

#[test]
fn a_c_program_is_told_of_each_missing_step() {
    let library = env::current_exe().unwrap().with_file_name("libpinfold.so");
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("c_abi");
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    cc.current_dir(env!("CARGO_MANIFEST_DIR")).args([
        "-Wall",
        "-Wextra",
        "-Werror",
        "-Iuapi",
        "tests/rma/c_abi.c",
    ]);
    assert!(
        cc.arg(library)
            .arg("-o")
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    assert!(Command::new(program).status().unwrap().success());
}

//! That each misuse in `src/hmem/misuse.rs` fails to compile for the reason it states.

use std::process::Command;

use crate::harness::{only_real, tell};

#[test]
fn each_misuse_gets_its_own_compiler_error() {
    if only_real() {
        return tell("skipped: it needs a compiler");
    }
    let test = std::env::current_exe().unwrap();
    let folder = test.parent().unwrap().display();
    let output = Command::new("rustdoc")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        // A stable rustdoc accepts any error, whatever the code asked for.
        .env("RUSTC_BOOTSTRAP", "1")
        .args(["--test", "--edition=2024", "src/hmem/misuse.rs"])
        .arg(format!("-Ldependency={folder}"))
        .arg(format!("--extern=pinfold={folder}/libpinfold.rlib"))
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success(),
        "{report}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(report.contains("compile fail ... ok"), "{report}");
}

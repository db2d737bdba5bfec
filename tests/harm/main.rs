//! Do no harm: what works with no cache works with one. The tests are the C programs in this folder.
//!
//! `cases/` has one case for each way of doing harm, and `differential/` runs random programs.
//! `tests/guest/harm.sh` runs both with the module, and `tools/test harm` runs many more seeds.

use std::process::Command;
use std::sync::Once;

fn run(program: &str, arguments: &[&str]) {
    static BUILT: Once = Once::new();
    let test = std::env::current_exe().unwrap();
    let libraries = test.parent().unwrap();
    BUILT.call_once(|| {
        let mut make = Command::new("make");
        make.args([
            "-sj2",
            "-C",
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/harm"),
        ]);
        let status = make
            .arg(format!("LIB={}", libraries.display()))
            .status()
            .unwrap();
        assert!(
            status.success(),
            "cannot compile: tools/test installs what it needs"
        );
    });
    let output = Command::new(libraries.join("harm").join(program))
        .args(arguments)
        .output()
        .unwrap();
    print!(
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(output.status.success());
}

macro_rules! cases {
    ($($file:ident),*) => {$(
        #[test]
        fn $file() {
            run("cases", &[concat!(stringify!($file), ".c")]);
        }
    )*};
}

cases!(
    callbacks, fork, hits, mappings, memory, mremap, process, reader, scans, starved
);

#[test]
fn random_programs_end_as_with_no_cache() {
    run("differential", &["0", "4", "200"]);
}

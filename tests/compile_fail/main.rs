//! Misuses that must not compile, each for its own reason.
//!
//! Each file of `cases/` is compiled as a downstream crate. A line that must be refused ends in
//! `//~ CODE NAME...`: the error's code, and names from the program or from pinfold that the
//! message must mention. Every other line must compile. The compiler's own wording is not compared,
//! since it changes between versions. A denied lint's code is its name, such as `deprecated`.
//!
//! An error of one phase can hide those of the next, so keep type and borrow errors in separate files.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

struct Refusal {
    line: usize,
    code: String,
    message: String,
}

/// The newest build of the library beside this test.
fn library(folder: &Path) -> PathBuf {
    let is_library = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name == "libpinfold.rlib" || name.starts_with("libpinfold-") && name.ends_with(".rlib")
    };
    let files = fs::read_dir(folder).unwrap();
    (files.map(|file| file.unwrap().path()).filter(is_library))
        .max_by_key(|path| path.metadata().unwrap().modified().unwrap())
        .expect("cargo builds the library before its tests")
}

fn compile(case: &Path) -> Vec<Refusal> {
    let (test, out) = (env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let folder = test.parent().unwrap();
    let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--crate-type=lib", "--emit=metadata"])
        .arg("--error-format=json")
        .arg(format!("-Ldependency={}", folder.display()))
        .arg(format!("--extern=pinfold={}", library(folder).display()))
        .arg("--out-dir")
        .args([out.path(), case])
        .output()
        .unwrap();
    let refusal = |line: &str| {
        let report: Value = serde_json::from_str(line).expect(line);
        let mut spans = report["spans"].as_array()?.iter();
        // The closing count of errors has no place in the file.
        let span = spans.find(|span| span["is_primary"] == true)?;
        (report["level"] == "error").then(|| Refusal {
            line: span["line_start"].as_u64().unwrap() as usize,
            code: report["code"]["code"].as_str().unwrap_or("none").into(),
            // Not the rendered text, which quotes the marker too.
            message: format!("{} {}", report["message"], span["label"]),
        })
    };
    let reports = String::from_utf8_lossy(&output.stderr);
    reports.lines().filter_map(refusal).collect()
}

/// How the compiler's verdict on a file differs from its markers.
fn differences(case: &Path) -> Vec<String> {
    let (mut refusals, mut found) = (compile(case), Vec::new());
    let source = fs::read_to_string(case).unwrap();
    for (text, line) in source.lines().zip(1..) {
        let Some((_, marker)) = text.split_once("//~") else {
            continue;
        };
        let mut words = marker.split_whitespace();
        let (code, before) = (words.next().unwrap(), refusals.len());
        refusals.retain(|refusal| {
            let is_named = words.clone().all(|name| refusal.message.contains(name));
            !(refusal.line == line && refusal.code == code && is_named)
        });
        if refusals.len() == before {
            found.push(format!("line {line} was not refused with{marker}"));
        }
    }
    found.extend(refusals.iter().map(|refusal| {
        let (line, code) = (refusal.line, &refusal.code);
        format!("line {line} was refused with {code}: {}", refusal.message)
    }));
    found
}

#[test]
fn each_misuse_is_refused_for_its_own_reason() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compile_fail/cases");
    let mut wrong = Vec::new();
    for case in fs::read_dir(folder).unwrap() {
        let case = case.unwrap().path();
        let name = case.display();
        let is_marked = fs::read_to_string(&case).unwrap().contains("//~");
        assert!(is_marked, "{name} marks no line");
        wrong.extend((differences(&case).iter()).map(|what| format!("{name}: {what}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_wrong_line_code_or_name_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let case = folder.path().join("case.rs");
    let source = "pub struct Own;
        fn right(own: Own) { own.absent() } //~ E0599 absent Own
        fn accepted() {} //~ E0599
        fn other_code(own: Own) { own.absent() } //~ E0308
        fn other_name(own: Own) { own.absent() } //~ E0599 missing
        fn unmarked(own: Own) { own.absent() }";
    fs::write(&case, source).unwrap();
    let found = differences(&case);
    let lines: Vec<_> = found.iter().map(|what| &what[5..6]).collect();
    assert_eq!(lines, ["3", "4", "5", "4", "5", "6"], "{found:?}");
}

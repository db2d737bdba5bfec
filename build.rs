//! Link options of the shared library.

fn main() {
    // The userfaultfd reader lasts as long as the process, so its code must too.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}

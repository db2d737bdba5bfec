//! Link options of the preload library.

fn main() {
    // Exported, this copy of pinfold's C ABI would take the place of a program's own libpinfold.so.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-Bsymbolic-functions");
    println!("cargo::rerun-if-changed=build.rs");
}

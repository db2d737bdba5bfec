//! The C ABI. `tools/header` generates `uapi/pinfold.h` from this folder, doc comments included.
//!
//! One file serves each C object. Every function runs inside [`boundary::call`], writes its outputs
//! only on success, and reads structs that can grow through [`sized::read_sized`].

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

// The header lists its functions in this order, which blank lines keep from rustfmt.
mod boundary;
mod sized;
mod version;

mod config;
mod domain;
mod lease;
mod registrar;

mod key_death;
mod log;
mod nics;
mod preregister;

mod descriptor;
mod odp;

mod hmem;
mod rma;

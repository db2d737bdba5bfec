//! The C ABI. `tools/header` generates `uapi/pinfold.h` from this folder, doc comments included.
//!
//! One file serves each C object. Every function runs inside [`boundary::call`], writes its outputs
//! only on success, and reads structs that can grow through [`boundary::read_sized`].

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod boundary;
mod descriptor;
mod domain;
mod hmem;
mod lease;
mod log;
mod nics;
mod odp;
mod preregister;
mod registrar;
mod rma;
mod version;

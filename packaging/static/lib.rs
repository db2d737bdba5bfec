//! Links the library, and so its C ABI, into `libpinfold.a`.

extern crate library;

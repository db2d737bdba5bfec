//! The release, as the header and as the library know it.

use std::ffi::c_char;

/// This header's release.
pub const PINFOLD_VERSION_MAJOR: u32 = 0;
pub const PINFOLD_VERSION_MINOR: u32 = 1;
pub const PINFOLD_VERSION_PATCH: u32 = 0;

/// This header's release as one number, which `#if` can compare: 1.2.3 is 1002003.
pub const PINFOLD_VERSION: u32 =
    PINFOLD_VERSION_MAJOR * 1_000_000 + PINFOLD_VERSION_MINOR * 1_000 + PINFOLD_VERSION_PATCH;

// The header's generator reads only literals, so hold them to Cargo.toml here.
const _: () = assert!(
    is(env!("CARGO_PKG_VERSION_MAJOR"), PINFOLD_VERSION_MAJOR)
        && is(env!("CARGO_PKG_VERSION_MINOR"), PINFOLD_VERSION_MINOR)
        && is(env!("CARGO_PKG_VERSION_PATCH"), PINFOLD_VERSION_PATCH),
    "the version in this file differs from the one in Cargo.toml"
);

const fn is(text: &str, number: u32) -> bool {
    matches!(u32::from_str_radix(text, 10), Ok(parsed) if parsed == number)
}

/// The `PINFOLD_VERSION` of the library that is running.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_version() -> u32 {
    PINFOLD_VERSION
}

/// The running library's release as text, such as "1.2.3". The string lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_version_string() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

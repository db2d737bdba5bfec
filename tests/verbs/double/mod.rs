//! Running on the double of libibverbs. double.h says how its devices are described.

use std::env;
use std::ffi::{CString, c_char, c_ulong};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;

use crate::support::cc::compile;

pub static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = || {
        compile(
            "verbs-double/libibverbs.so.1",
            &[
                "-shared",
                "-fPIC",
                "-Wl,-Bsymbolic,--version-script=tests/verbs/double/versions.map",
                "tests/verbs/double/device.c",
                "tests/verbs/double/memory.c",
                "tests/verbs/double/pages.c",
                "tests/verbs/double/queue.c",
                "tests/verbs/double/windows.c",
            ],
        )
    };
    env::var_os("VERBS_DOUBLE_LIBRARY").map_or_else(built, PathBuf::from)
});

/// A command whose libibverbs is the double, with these devices.
pub fn command(program: impl AsRef<Path>, devices: &str) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env("LD_LIBRARY_PATH", LIBRARY.parent().unwrap());
    command
        .env("VERBS_DOUBLE_LIBRARY", &*LIBRARY)
        .env("VERBS_DOUBLE", devices);
    command
}

/// Runs the calling test again in a process of its own, where it runs `body`.
pub fn on_double(devices: &str, body: impl FnOnce()) {
    if env::var_os("VERBS_DOUBLE").is_some() {
        body();
        assert_eq!((count("live_mrs"), count("live_pds")), (0, 0), "leaked");
        return;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut child = command(env::current_exe().unwrap(), devices);
    let output = child.args(["--exact", &test]).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && text.contains("1 passed"),
        "{}\n{text}",
        output.status
    );
}

pub fn count_in(library: &Library, name: &str) -> c_ulong {
    // SAFETY: that is the function's signature.
    unsafe {
        let count =
            library.get::<unsafe extern "C" fn(*const c_char) -> c_ulong>("verbs_double_count");
        count.unwrap()(CString::new(name).unwrap().as_ptr())
    }
}

// SAFETY: its constructor only reads the environment.
static LOADED: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new(&*LIBRARY) }.unwrap());

/// One of the double's counters.
pub fn count(name: &str) -> c_ulong {
    count_in(&LOADED, name)
}

/// While this lives, posted requests stay in flight: they move no byte and do not complete.
pub struct Pause(());

impl Pause {
    pub fn start() -> Self {
        Self::set(true);
        Self(())
    }

    fn set(paused: bool) {
        // SAFETY: that is the function's signature.
        unsafe {
            LOADED
                .get::<unsafe extern "C" fn(bool)>("verbs_double_pause")
                .unwrap()(paused)
        }
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        Self::set(false);
    }
}

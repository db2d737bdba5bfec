//! Where the library's messages go. tests/installed has the C callback at work.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Mutex;

use log::{LevelFilter, Log, Metadata, Record};

use crate::{assert_has, double, run};

unsafe extern "C" {
    fn pinfold_log_add(
        level: u32,
        callback: extern "C" fn(*mut c_void, u32, *const c_char),
        ctx: *mut c_void,
    ) -> c_int;
}

struct Diary(Mutex<String>);

impl Log for Diary {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        *self.0.lock().unwrap() += &format!("{}\n", record.args());
    }

    fn flush(&self) {}
}

#[test]
fn a_rust_program_keeps_its_logger() {
    extern "C" fn ignore(_: *mut c_void, _: u32, _: *const c_char) {}
    static DIARY: Diary = Diary(Mutex::new(String::new()));
    log::set_logger(&DIARY).unwrap();
    log::set_max_level(LevelFilter::Debug);
    let _domain = pinfold::Domain::open(&pinfold::Config::default()).unwrap();

    // SAFETY: the callback does nothing.
    let added = unsafe { pinfold_log_add(1, ignore, ptr::null_mut()) };
    assert_eq!(added, -libc::EBUSY);
    assert_eq!(log::max_level(), LevelFilter::Debug);
    assert_has(&DIARY.0.lock().unwrap(), "has a logger");
}

#[test]
fn the_command_shows_each_warning_once() {
    let mut command = double::command(crate::PINFOLD, "a");
    command
        .args(["pingpong", "--sizes", "8", "--rounds", "2"])
        .env("PINFOLD_CACHE_SIZE", "1G");
    let (_, errors) = run(&mut command, 0);
    assert_has(&errors, "warning: ignoring a variable");
    assert_eq!(errors.matches("PINFOLD_CACHE_SIZE").count(), 1);
}

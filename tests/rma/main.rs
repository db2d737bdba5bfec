//! Spaces, segments, and put and get. Those that need a verbs device run in the guest.

#[path = "../support/mod.rs"]
mod support;

mod c_abi;
mod callbacks;
mod devices;
mod failures;
mod gather;
mod launchers;
mod ranks;
mod slots;
mod steps;
mod transfers;
mod wire;

/// Asserts that a call failed with this errno, and that its message has these words.
#[track_caller]
fn assert_fails<T, E: Into<pinfold::Error>>(outcome: Result<T, E>, errno: i32, words: &str) {
    let error = outcome.err().expect("it should have failed").into();
    assert!(
        error.errno() == errno && error.to_string().contains(words),
        "{error}"
    );
}

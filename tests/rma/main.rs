//! Spaces, segments, and put and get. They run over `tcp` here, and over verbs in the guest.

#[path = "../support/mod.rs"]
mod support;

mod c_abi;
mod callbacks;
mod devices;
mod examples;
mod fabric;
mod failures;
mod gather;
mod launchers;
mod namespaces;
mod notices;
mod peers;
mod process;
mod ranks;
mod scale;
mod slots;
mod steps;
mod stopped;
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

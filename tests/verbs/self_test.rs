//! What `pinfold doctor` says of hardware, and the questions of its self-test.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::double;
use crate::pingpong::with_gpus;

fn doctor(devices: &str, sysfs: &Path) -> Command {
    let mut command = double::command(env!("CARGO_BIN_EXE_pinfold"), devices);
    command.arg("doctor").env("SYSFS_PATH", sysfs);
    command
}

#[track_caller]
fn assert_says(command: &mut Command, status: i32, parts: &[&str]) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(status), "{text}");
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

fn sysfs_with(path: &str, text: &str) -> tempfile::TempDir {
    let sysfs = tempfile::tempdir().unwrap();
    let path = sysfs.path().join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
    sysfs
}

fn questions(devices: &str) -> Command {
    let mut command = doctor(devices, Path::new("/dev/null"));
    command.args(["--self-test", "--only", "hardware"]);
    command
}

#[test]
fn the_doctor_says_why_userfaultfd_is_not_used_beside_hmm() {
    let sysfs = sysfs_with("module/nvidia_uvm/parameters/uvm_disable_hmm", "N\n");
    fs::create_dir(sysfs.path().join("module/nvidia")).unwrap();
    assert_says(
        &mut doctor("a", sysfs.path()),
        0,
        &["NVIDIA's HMM", "uvm_disable_hmm=1"],
    );
}

#[test]
fn the_doctor_warns_of_small_receives_into_a_gpu_on_connectx() {
    let sysfs = sysfs_with("class/infiniband/a/device/vendor", "0x15b3\n");
    let mut command = doctor("a,dmabuf=1", sysfs.path());
    assert_says(
        command.env("LD_LIBRARY_PATH", with_gpus()),
        0,
        &["needs MLX5_SCATTER_TO_CQE=0"],
    );
}

#[test]
fn the_doctor_says_where_relaxed_ordering_helps() {
    for (cpu, devices, words) in [
        ("ven0002fam0019mod0011", "a", "AMD's Zen"),
        ("ven0000fam0006mod00CF", "a", "Emerald Rapids"),
        ("ven0000fam0006mod008F", "a", "no gain is known"),
        (
            "ven0000fam0006mod008F",
            "a b,relaxed_only=1",
            "every key of b is relaxed",
        ),
    ] {
        let sysfs = sysfs_with(
            "devices/system/cpu/modalias",
            &format!("cpu:type:x86,{cpu}:feature:,0000\n"),
        );
        assert_says(&mut doctor(devices, sysfs.path()), 0, &[words]);
    }
}

#[test]
fn the_self_test_answers_for_a_nic_like_connectx_and_says_that_it_was_a_double() {
    let mut command = questions("a,mlx5=1,windows=1,dmabuf=1,odp=3,rc=0x3f,prefetch=1");
    command
        .env("LD_LIBRARY_PATH", with_gpus())
        .env("TEST_DRIVER_DEVICES", "1");
    assert_says(
        &mut command,
        0,
        &[
            "| a (**a double**) | does a freed key come back? | yes, with exact lease number 5 after it",
            "| does the CPU copy a small receive? | yes",
            "| does a window's key end at its release? | yes",
            "| does a key for the whole address space follow a remap? | yes; prefetch works |",
            "| does a put to a destroyed segment stay out of its successor? | yes |",
            "| a (**a double**) with cuda:0, CUDA test driver (**a double**) | does the pingpong move every byte? | yes",
            "ze:0",
            "| does a program under `pinfold run` get fresh keys? | ",
            "| do put and get reach a segment on the GPU? | yes, directly |",
        ],
    );
}

#[test]
fn the_self_test_tells_a_missing_feature_from_a_fault() {
    let plain = [
        "come back? | no",
        "small receive? | no",
        "its release? | not offered",
        "a remap? | not offered",
    ];
    assert_says(&mut questions("a"), 0, &plain);
    assert_says(
        &mut questions("a,max_mr_size=0x20000"),
        1,
        &["**FAILED**", "FAIL  hardware"],
    );
    assert_says(&mut questions("a,relaxed_only=1"), 0, &["every key has it"]);
    let mut efa = doctor("a,efa=1", Path::new("/dev/null"));
    efa.args(["--self-test", "--only", "private: munmap"]);
    assert_says(
        &mut efa,
        0,
        &["a has no reliable connections", " on io_uring: "],
    );
}

#[test]
fn the_doctor_says_when_a_port_is_not_in_the_partition() {
    let mut command = doctor("a,infiniband=1,partitioned=1", Path::new("/dev/null"));
    assert_says(
        command.env("PINFOLD_PKEY", "0x44"),
        0,
        &["teams and the pingpong cannot use it"],
    );
}

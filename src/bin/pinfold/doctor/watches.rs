//! The module, userfaultfd and seccomp, and the watch that they come to.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{Gid, Group};
use pinfold::{Config, Domain, Result, Watch};

use super::container::Container;
use super::files::{read, sysfs};
use super::finding::{Finding, Status, quoted};
use super::system::{System, is_ofed_loaded};
use crate::output::rounded_size;
use crate::verbs_config::verbs_config;

const DEVICE: &str = "/dev/pinfold";
const MODULE: &str = "/sys/module/pinfold";

/// Opens a domain that prints no counters. With no watch named, it chooses as a program's would.
pub(super) fn open(watch: Option<Watch>) -> Result<Domain> {
    let mut config = verbs_config();
    (config.watch, config.stats) = (watch, Some(false));
    Domain::open(&config)
}

/// The module, and its device.
pub(super) fn module(container: Container) -> Vec<Finding> {
    let path = DEVICE;
    let outcome = open(Some(Watch::Module));
    if outcome.is_err() && !Path::new(MODULE).exists() {
        return vec![absent_module(container)];
    }
    let device = match outcome {
        Ok(_) => Finding::ok("device", format!("this user can use {path}")),
        Err(error) => match error.errno() {
            libc::ENOENT | libc::ENODEV | libc::ENXIO => {
                let text = format!("the module is loaded, but its {path} is not here");
                Finding::warn("device", text, &[&container.pass_device(path)])
            }
            libc::EACCES | libc::EPERM => {
                let text = format!("this user may not open {path}");
                Finding::warn("device", text, &[&permit(path, error.errno(), container)])
            }
            _ => {
                let upgrade = &format!("sudo rmmod pinfold && {}", System::host().install_module());
                Finding::warn("device", error, &[&container.on_host(upgrade)])
            }
        },
    };
    vec![loaded_module(), device]
}

/// What is wrong between a loaded module and the RDMA stack. It pins and watches all the same.
pub(super) fn module_beside_rdma(container: Container) -> Option<Finding> {
    // A stack that is part of the kernel has no holders, and is there before any module.
    let holders = PathBuf::from(sysfs("module/ib_uverbs/holders"));
    if !Path::new(&sysfs("module/pinfold")).exists() || !holders.exists() {
        return None;
    }
    let host = System::host();
    let (text, between) = if host.has_ofed() && !is_ofed_loaded() {
        (
            "OFED is installed, and the module was loaded beside the kernel's own RDMA stack: it \
             must be built again, or will not load beside OFED's",
            host.load("ib_uverbs") + " && ",
        )
    } else if !holders.join("pinfold").exists() {
        (
            "it makes no MRs, since it was loaded before ib_uverbs, or else built without the \
             RDMA stack's headers",
            String::new(),
        )
    } else {
        return None;
    };
    let mend = format!("sudo rmmod pinfold && {between}{}", host.load_module());
    Some(Finding::warn("module", text, &[&container.on_host(&mend)]))
}

/// The command that lets this user open a device.
pub(super) fn permit(path: &str, errno: i32, container: Container) -> String {
    // EPERM comes from the device cgroup; the file's mode gives EACCES.
    if errno == libc::EPERM && container != Container::None {
        return container.pass_device(path);
    }
    let file = std::fs::metadata(path).ok();
    let shared = file.filter(|file| file.gid() != 0 && file.mode() & 0o060 == 0o060);
    match shared.and_then(|file| Group::from_gid(Gid::from_raw(file.gid())).ok()?) {
        Some(group) if container == Container::None => {
            format!(
                "sudo usermod -aG {} \"$USER\"  # then log in again",
                quoted(&group.name)
            )
        }
        _ => container.on_host(&format!("sudo chmod 666 {}", quoted(path))),
    }
}

fn loaded_module() -> Finding {
    let mut text = match read(format!("{MODULE}/version")) {
        Some(version) => format!("version {version} is loaded"),
        None => "loaded".into(),
    };
    let cap = read(format!("{MODULE}/parameters/max_pinned_bytes"));
    if let Some(cap @ 1..) = cap.and_then(|cap| cap.parse().ok()) {
        text += &format!(", and lets each process pin {}", rounded_size(cap));
    }
    Finding::ok("module", text)
}

fn absent_module(container: Container) -> Finding {
    let host = System::host();
    let is_installed = host.has_module("pinfold");
    let mut mend = vec![match is_installed {
        true => host.load_module().into(),
        false => host.install_module(),
    }];
    let mut text = String::from(match (is_installed, container) {
        (false, Container::None) => "not installed; build it in pinfold's source folder",
        (false, _) => "not loaded; build it in pinfold's source folder",
        (true, _) if host.has_ofed() => {
            "installed, but not loaded; if OFED was installed or upgraded since, it must be built again"
        }
        (true, _) => "installed, but not loaded",
    });
    let lockdown =
        read("/sys/kernel/security/lockdown").is_some_and(|modes| !modes.contains("[none]"));
    if lockdown || read("/sys/module/module/parameters/sig_enforce").as_deref() == Some("Y") {
        text += "; this kernel loads only signed modules";
        mend.push(host.enrol_key());
    }
    let mut mend: Vec<_> = mend.iter().map(|line| container.on_host(line)).collect();
    if matches!(container, Container::Engine(_) | Container::Kubernetes) {
        mend.push(container.pass_device(DEVICE));
    }
    Finding {
        mend,
        ..Finding::warn("module", text, &[])
    }
}

fn has_seccomp_filter() -> bool {
    let status = read("/proc/self/status").unwrap_or_default();
    let mode = status
        .lines()
        .find_map(|line| line.strip_prefix("Seccomp:"));
    mode.is_some_and(|mode| mode.trim() != "0")
}

pub(super) fn userfaultfd(container: Container, has_module: bool) -> Finding {
    let Err(error) = open(Some(Watch::Uffd)) else {
        return Finding::ok("userfaultfd", "works");
    };
    let errno = Errno::from_raw(error.errno());
    let is_denied = matches!(errno, Errno::EPERM | Errno::EACCES | Errno::ENOSYS);
    let (text, mend) = if is_denied && has_seccomp_filter() {
        let text = format!("denied with {errno:?}, most likely by the seccomp filter");
        (text, container.allow_system_call("userfaultfd"))
    } else if read("/proc/self/status").is_none() {
        ("needs /proc".into(), "sudo mount -t proc proc /proc".into())
    } else {
        let mend = System::host().load_module();
        (error.to_string(), container.on_host(mend))
    };
    match has_module {
        true => Finding::note("userfaultfd", text + "; the module takes its place"),
        false => Finding::warn("userfaultfd", text, &[&mend]),
    }
}

fn has_membarrier() -> bool {
    let command = libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED;
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

pub(super) fn seccomp(container: Container) -> Finding {
    match (has_seccomp_filter(), has_membarrier()) {
        (false, true) => Finding::ok("seccomp", "no filter"),
        (false, false) => Finding::note(
            "seccomp",
            "no filter, but no membarrier: each hit pays a fence",
        ),
        (true, true) => Finding::note("seccomp", "a filter is in force"),
        (true, false) => Finding::warn(
            "seccomp",
            "a filter denies membarrier, so each hit pays a fence",
            &[&container.allow_system_call("membarrier")],
        ),
    }
}

/// Which watch a domain gets, and why. `earlier` has the findings on the module and userfaultfd.
pub(super) fn chosen(domain: &Result<Domain>, earlier: &[Finding]) -> Finding {
    let domain = match domain {
        Ok(domain) => domain,
        Err(error) => {
            let text = format!("no domain can open: {error}");
            let mend = match is_named() {
                true => "unset PINFOLD_WATCH",
                false => "ulimit -S -n hard -u hard -v hard",
            };
            return Finding::fail("watch", text, &[mend]);
        }
    };
    let watch = domain.watch();
    let why = match watch {
        _ if is_named() => "PINFOLD_WATCH names it",
        Watch::Module => "it is the first choice",
        Watch::Uffd => "the module cannot be used",
        _ => "neither the module nor userfaultfd can be used",
    };
    let effect = match watch {
        Watch::Module => "all memory is cached, and a hit makes no system call",
        Watch::Uffd => "private anonymous memory is cached, and a hit makes one system call",
        Watch::Hooks => "private anonymous memory is cached, and a hit makes no system call",
        Watch::Manual => "keys go stale unless the program reports every change",
        _ => "host memory is registered for every transfer, unless it is pre-registered",
    };
    let text = format!("{watch}, since {why}: {effect}");
    match watch {
        Watch::Module | Watch::Uffd => Finding::ok("watch", text),
        Watch::Hooks => Finding::ok("watch", format!("{text}; {}", hooks_exceptions(domain))),
        _ if is_named() => Finding::warn("watch", text, &["unset PINFOLD_WATCH"]),
        _ => {
            let is_cause = |finding: &&Finding| {
                finding.status == Status::Warn && finding.check == "userfaultfd"
            };
            let mend = earlier
                .iter()
                .filter(is_cause)
                .flat_map(|cause| &cause.mend);
            Finding::warn("watch", text, &mend.map(String::as_str).collect::<Vec<_>>())
        }
    }
}

/// What a domain under `hooks` can miss.
pub(super) fn hooks_exceptions(domain: &Domain) -> &'static str {
    match domain.watches_passed_over() {
        [] => "userfaultfd catches the calls that pass libc, unless another thread races with them",
        _ => {
            "a key goes stale if memory is unmapped or discarded past libc, as by a raw system call \
             or io_uring"
        }
    }
}

pub(super) fn is_named() -> bool {
    Config::from_environment()
        .is_ok_and(|config| config.watch.is_some_and(|watch| watch != Watch::Auto))
}

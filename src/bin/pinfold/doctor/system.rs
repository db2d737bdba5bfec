//! The distribution and the RDMA stack, and the commands that differ with them.
//!
//! In a container there are two systems: libraries are the image's, and modules the host's.

use std::path::Path;

use pinfold::hmem::Kind;

use super::container::Container;
use super::distribution::Distribution::{self, Debian, Enterprise, Fedora, Suse, Ubuntu, Unknown};
use super::distribution::field;
use super::files::{read, sysfs};
use super::finding::Finding;

pub(super) struct System {
    distribution: Distribution,
    /// Whether NVIDIA's OFED has replaced the kernel's RDMA stack.
    has_ofed: bool,
    /// The kernel's `modules.dep`, where it can be seen.
    modules: Option<String>,
}

fn os_release() -> String {
    let text = read("/etc/os-release").or_else(|| read("/usr/lib/os-release"));
    text.unwrap_or_default()
}

/// Each of OFED's modules depends on this one.
pub(super) fn is_ofed_loaded() -> bool {
    Path::new(&sysfs("module/mlx_compat")).exists()
}

pub(super) fn finding() -> Finding {
    let (os_release, host) = (os_release(), System::host());
    let mut text = String::from(field(&os_release, "PRETTY_NAME").unwrap_or("Linux"));
    if host.distribution != System::here().distribution {
        text += &match host.distribution {
            Debian => ", on a Debian host".into(),
            Ubuntu => ", on an Ubuntu host".into(),
            Enterprise(major) => format!(", on a host like RHEL {major}"),
            Fedora => ", on a host like Fedora".into(),
            Suse => ", on a SUSE host".into(),
            Unknown => String::from(", on an unknown host"),
        };
    }
    let version = read(sysfs("module/mlx5_core/version"));
    let stack = match (is_ofed_loaded(), version) {
        (true, Some(version)) => format!("OFED {version}"),
        (true, None) => "OFED".into(),
        _ if host.has_ofed => "OFED installed but not loaded".into(),
        _ => "the kernel's own RDMA stack".into(),
    };
    Finding::ok("system", format!("{text}, with {stack}"))
}

impl System {
    /// The one whose libraries this process loads.
    pub fn here() -> Self {
        Self::of(Distribution::of_system(&os_release()))
    }

    /// The one whose kernel runs.
    pub fn host() -> Self {
        if Container::detect() == Container::None {
            return Self::here();
        }
        Self::of(match read("/run/host/os-release") {
            Some(os_release) => Distribution::of_system(&os_release),
            None => Distribution::of_kernel(&read("/proc/version").unwrap_or_default()),
        })
    }

    fn of(distribution: Distribution) -> Self {
        let release = read("/proc/sys/kernel/osrelease").unwrap_or_default();
        let modules = read(format!("/lib/modules/{release}/modules.dep"));
        let mut this = Self {
            distribution,
            has_ofed: false,
            modules,
        };
        this.has_ofed = is_ofed_loaded() || this.has_module("mlx_compat");
        this
    }

    pub fn has_ofed(&self) -> bool {
        self.has_ofed
    }

    pub fn has_module(&self, name: &str) -> bool {
        let modules = self.modules.as_deref().unwrap_or_default();
        modules.contains(&format!("/{name}.ko"))
    }

    /// Where the package manager is unknown, a comment.
    fn install(&self, packages: &str) -> String {
        match self.distribution {
            Debian | Ubuntu => format!("sudo apt install {packages}"),
            Enterprise(_) | Fedora => format!("sudo dnf install {packages}"),
            Suse => format!("sudo zypper install {packages}"),
            Unknown => format!("# install your distribution's {packages}"),
        }
    }

    pub fn install_verbs(&self) -> String {
        let command = self.install(match self.distribution {
            Debian | Ubuntu => "libibverbs1 ibverbs-providers",
            Enterprise(_) | Fedora => "libibverbs",
            Suse => "libibverbs1 libibverbs",
            Unknown => "rdma-core",
        });
        match self.has_ofed {
            true => command + "  # from OFED's repository",
            false => command,
        }
    }

    /// Loads a module of the RDMA stack. Some distributions package those apart from the kernel.
    pub fn load(&self, module: &str) -> String {
        let load = format!("sudo modprobe {module}");
        let is_missing = self.modules.is_some() && !self.has_module(module);
        let packages = match self.distribution {
            _ if self.has_ofed => return "sudo systemctl restart openibd".into(),
            Ubuntu if is_missing => "linux-modules-extra-$(uname -r)",
            Enterprise(_) | Fedora if is_missing => "kernel-modules{,-extra}-$(uname -r)",
            _ => return load,
        };
        format!("{} && {load}", self.install(packages))
    }

    pub fn add_soft_roce(&self) -> String {
        let add = "sudo rdma link add rxe0 type rxe netdev eth0";
        match self.has_ofed {
            true => "tools/run --guest  # in pinfold's source folder: OFED has no Soft-RoCE".into(),
            false => format!("{} && {add}", self.load("rdma_rxe")),
        }
    }

    /// Builds pinfold's module in its source folder, and installs it.
    pub fn install_module(&self) -> String {
        let (format, headers) = match self.distribution {
            Debian | Ubuntu => ("deb", "linux-headers-$(uname -r)"),
            // The package's name differs for kernels with 64 KiB pages, and for real-time ones.
            Enterprise(_) | Fedora => ("rpm", "\"kernel-devel-uname-r = $(uname -r)\""),
            Suse => ("rpm", "--allow-unsigned-rpm kernel-default-devel"),
            Unknown => {
                return "make -C kmod && sudo make -C kmod modules_install && sudo depmod \
                        && sudo modprobe pinfold"
                    .into();
            }
        };
        let ofed_headers = match (self.has_ofed, format) {
            (false, _) => "",
            (true, "deb") => " mlnx-ofed-kernel-dkms",
            (true, _) => " mlnx-ofa_kernel-devel",
        };
        let install = self.install(&format!(
            "{headers}{ofed_headers} ./target/{format}s/pinfold-dkms*.{format}"
        ));
        let command = format!("tools/install --{format}s --dkms-only && {install}");
        match self.distribution {
            Enterprise(_) => command + "  # dkms is in EPEL",
            _ => command,
        }
    }

    /// Loads pinfold's module, which is installed. If that was before OFED, it does not fit.
    pub fn load_module(&self) -> &'static str {
        match self.has_ofed {
            false => "sudo modprobe pinfold",
            true => {
                "{ sudo modprobe pinfold || { m=pinfold/$(modinfo -F version pinfold); \
                 sudo dkms remove $m -k $(uname -r) && sudo dkms install $m && sudo modprobe pinfold; }; }"
            }
        }
    }

    /// Has the firmware trust the key that DKMS signs with.
    pub fn enrol_key(&self) -> String {
        let key = match self.distribution {
            Ubuntu => "/var/lib/shim-signed/mok/MOK.der",
            _ => "/var/lib/dkms/mok.pub",
        };
        format!("sudo mokutil --import {key} && sudo reboot")
    }

    pub fn install_gpu_driver(&self, kind: Kind) -> String {
        let from =
            |vendor, packages| format!("{}  # from {vendor}'s repository", self.install(packages));
        match (kind, self.distribution) {
            (Kind::Cuda, Debian) => self.install("nvidia-open-kernel-dkms libcuda1"),
            (Kind::Cuda, Enterprise(..=9)) => {
                "sudo dnf module install nvidia-driver:open-dkms  # from NVIDIA's repository".into()
            }
            (Kind::Cuda, _) => from("NVIDIA", "nvidia-open"),
            (Kind::Hip, Debian | Ubuntu) => self.install("libamdhip64-dev"),
            (Kind::Hip, _) => from("AMD", "rocm-hip-runtime"),
            (_, Debian) => self.install("libze1 intel-opencl-icd"),
            (_, Ubuntu) => self.install("libze1 libze-intel-gpu1"),
            (_, _) => from("Intel", "level-zero intel-level-zero-gpu"),
        }
    }

    /// Lets NICs register a kind of GPU's memory.
    pub fn let_nics_in(&self, kind: Kind) -> String {
        match (kind, self.has_ofed) {
            (Kind::Cuda, true) => {
                "sudo modprobe nvidia-peermem  # if it is refused, reinstall the GPU driver, \
                 which must be built after OFED"
                    .into()
            }
            // The open driver exports dma-bufs, which need no peer-memory module.
            (Kind::Cuda, false) if self.distribution != Unknown => {
                format!(
                    "sudo modprobe nvidia-peermem || {}",
                    self.install_gpu_driver(kind)
                )
            }
            (Kind::Cuda, false) => {
                "sudo modprobe nvidia-peermem  # or install NVIDIA's open driver".into()
            }
            _ => "grep -E 'PCI_P2PDMA|DMABUF_MOVE_NOTIFY' /boot/config-$(uname -r)".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn commands(distribution: Distribution, has_ofed: bool) -> String {
        let system = System {
            distribution,
            has_ofed,
            modules: Some("kernel/ib_uverbs.ko.xz:".into()),
        };
        let mut lines = vec![
            system.install_verbs(),
            system.load("ib_uverbs"),
            system.add_soft_roce(),
            system.install_module(),
            system.load_module().into(),
            system.enrol_key(),
        ];
        for kind in [Kind::Cuda, Kind::Hip, Kind::Ze] {
            lines.extend([system.install_gpu_driver(kind), system.let_nics_in(kind)]);
        }
        lines.join("\n")
    }

    #[test]
    fn every_command_parses_and_names_only_the_systems_own_tools() {
        for (distribution, own) in [
            (Debian, "apt"),
            (Ubuntu, "apt"),
            (Enterprise(9), "dnf"),
            (Enterprise(10), "dnf"),
            (Fedora, "dnf"),
            (Suse, "zypper"),
            (Unknown, ""),
        ] {
            for text in [false, true].map(|has_ofed| commands(distribution, has_ofed)) {
                for tool in ["apt", "dnf", "zypper"] {
                    assert_eq!(text.contains(tool), tool == own, "{text}");
                }
                // In braces, so that no line can run on into the next.
                let script = format!("{{ :\n{}\n}}", text.replace('\n', "\n}\n{ :\n"));
                let parsed = Command::new("bash").args(["-nc", &script]).status();
                assert!(parsed.unwrap().success(), "{text}");
            }
        }
    }

    #[test]
    fn a_module_is_installed_only_if_it_is_missing() {
        let text = commands(Ubuntu, false);
        assert!(text.contains("\nsudo modprobe ib_uverbs\n"), "{text}");
        assert!(text.contains("extra-$(uname -r) && sudo modprobe rdma_rxe"));
        assert!(!commands(Ubuntu, true).contains("rdma_rxe"));
    }
}

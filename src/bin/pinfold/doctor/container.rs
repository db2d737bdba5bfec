//! The container that this runs in, which decides how most findings are mended.

use std::env;
use std::path::Path;

use super::finding::Finding;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Container {
    None,
    /// Docker, or another that takes its flags, by the name of its command.
    Engine(&'static str),
    Kubernetes,
    Apptainer,
}

impl Container {
    pub fn detect() -> Self {
        let is_set = |name| env::var_os(name).is_some();
        let exists = |path| Path::new(path).exists();
        // An image that Apptainer converted may still hold Docker's mark.
        if is_set("APPTAINER_CONTAINER") || is_set("SINGULARITY_CONTAINER") {
            Self::Apptainer
        } else if is_set("KUBERNETES_SERVICE_HOST") {
            Self::Kubernetes
        } else if exists("/run/.containerenv") {
            Self::Engine("podman")
        } else if exists("/.dockerenv") {
            Self::Engine("docker")
        } else {
            Self::None
        }
    }

    pub fn finding(self) -> Finding {
        let name = match self {
            Self::None => return Finding::ok("container", "none found"),
            Self::Engine(name) => name,
            Self::Kubernetes => "Kubernetes",
            Self::Apptainer => "Apptainer",
        };
        Finding::note(
            "container",
            format!("{name}: modules, devices and limits come from the host"),
        )
    }

    /// Marks a command that is of no use inside.
    pub fn on_host(self, command: &str) -> String {
        match self {
            Self::None => command.into(),
            _ => format!("{command}  # on the host"),
        }
    }

    /// How to get a device in. Outside a container, udev makes it.
    pub fn pass_device(self, path: &str) -> String {
        match self {
            Self::None => "sudo udevadm trigger".into(),
            Self::Engine(engine) => format!("{engine} run --device {path} ..."),
            Self::Kubernetes => {
                format!(
                    "kubectl edit ...  # add the resource of a device plugin that offers {path}"
                )
            }
            Self::Apptainer => format!("apptainer exec --bind {path} ..."),
        }
    }

    pub fn allow_system_call(self, name: &str) -> String {
        let profile = format!("with {name} added to the runtime's default profile");
        match self {
            Self::None => format!("sudo systemctl edit SERVICE  # add SystemCallFilter={name}"),
            Self::Engine(engine) => {
                format!("{engine} run --security-opt seccomp=PROFILE.json ...  # {profile}")
            }
            Self::Kubernetes => {
                format!("kubectl edit ...  # set a Localhost seccompProfile, {profile}")
            }
            Self::Apptainer => "apptainer exec ...  # without --security seccomp:...".into(),
        }
    }

    pub fn lift_memlock(self) -> String {
        match self {
            Self::Engine(engine) => format!("{engine} run --ulimit memlock=-1 ..."),
            Self::Kubernetes => {
                "sudo systemctl edit containerd  # on the node: add LimitMEMLOCK=infinity".into()
            }
            Self::None | Self::Apptainer => {
                "echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/rdma.conf  \
                 # then log in again; for slurmd, LimitMEMLOCK=infinity"
                    .into()
            }
        }
    }
}

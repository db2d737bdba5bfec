//! Which NICs are nearest to a device, from the PCI tree in sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Error, ErrorKind, Result};

/// What lies between two PCI devices. Nearer sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Distance {
    /// Only PCIe switches.
    Switch,
    /// One host bridge.
    HostBridge,
    /// Two host bridges of one NUMA node.
    NumaNode,
    /// The link between NUMA nodes.
    Machine,
    /// The NIC is not on the PCI bus, as with Soft-RoCE.
    Unknown,
}

/// An RDMA NIC, and how far it is from a device.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct NearNic {
    /// What lies between them.
    pub distance: Distance,
    /// The edges of the PCI tree between them, which tells nested switches apart.
    pub hops: u32,
    /// Its verbs name, such as `mlx5_0`.
    pub name: String,
}

/// Lists the machine's RDMA NICs, nearest first, for the device at a PCI address such as
/// [`DeviceInfo::pci`](super::DeviceInfo::pci).
pub fn nearest_nics(pci: &str) -> Result<Vec<NearNic>> {
    nearest_under(Path::new("/sys"), pci)
}

fn nearest_under(sysfs: &Path, pci: &str) -> Result<Vec<NearNic>> {
    let address = normalise(pci).ok_or_else(|| {
        Error::invalid(format!("{pci:?} is not a PCI address")).remedy("write it as 0000:3b:00.0")
    })?;
    let device = Node::at(&sysfs.join("bus/pci/devices").join(&address)).ok_or_else(|| {
        let cause = format!("{} has no PCI device {address}", sysfs.display());
        Error::new(ErrorKind::Unavailable, libc::ENODEV, cause)
    })?;
    // The folder is absent until an RDMA driver is loaded.
    let entries = fs::read_dir(sysfs.join("class/infiniband"));
    let mut nics: Vec<_> = (entries.into_iter().flatten().flatten())
        .map(|entry| {
            let (distance, hops) = Node::at(&entry.path().join("device"))
                .map_or((Distance::Unknown, 0), |nic| device.distance_to(&nic));
            let name = entry.file_name().to_string_lossy().into_owned();
            NearNic {
                distance,
                hops,
                name,
            }
        })
        .collect();
    nics.sort();
    Ok(nics)
}

/// Writes an address as sysfs does. Drivers differ in case, and in the width of the domain.
pub(super) fn normalise(pci: &str) -> Option<String> {
    let (slot, function) = pci.trim().rsplit_once('.')?;
    let hex = |text| u32::from_str_radix(text, 16).ok();
    let parts: Vec<_> = slot.split(':').map(hex).collect::<Option<_>>()?;
    let (domain, bus, device) = match parts[..] {
        [bus, device] => (0, bus, device),
        [domain, bus, device] => (domain, bus, device),
        _ => return None,
    };
    let function = hex(function)?;
    Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
}

struct Node {
    /// The host bridge, then each bridge below it, then the device.
    chain: Vec<PathBuf>,
    numa_node: Option<i32>,
}

impl Node {
    fn at(link: &Path) -> Option<Self> {
        let path = link.canonicalize().ok()?;
        let on_bus = |folder: &&Path| {
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            normalise(&name).is_some() || (name.starts_with("pci") && name.contains(':'))
        };
        let mut chain: Vec<_> = path
            .ancestors()
            .filter(on_bus)
            .map(Path::to_owned)
            .collect();
        chain.reverse();
        let numa_node = fs::read_to_string(chain.last()?.join("numa_node")).ok();
        let numa_node = numa_node.and_then(|text| text.trim().parse().ok());
        Some(Self { chain, numa_node })
    }

    fn distance_to(&self, other: &Self) -> (Distance, u32) {
        let pairs = self.chain.iter().zip(&other.chain);
        let shared = pairs.take_while(|(ours, theirs)| ours == theirs).count();
        let distance = match shared {
            0 if self.numa_node == other.numa_node => Distance::NumaNode,
            0 => Distance::Machine,
            1 => Distance::HostBridge,
            _ => Distance::Switch,
        };
        let hops = self.chain.len() + other.chain.len() - 2 * shared;
        (distance, hops as u32)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    const SWITCH: &str = "pci0000:10/0000:10:01.0/0000:11:00.0";

    fn machine() -> tempfile::TempDir {
        let sysfs = tempfile::tempdir().unwrap();
        let folder = |path: &str| {
            let path = sysfs.path().join(path);
            fs::create_dir_all(&path).unwrap();
            path
        };
        let device = |path: &str, node: u8| {
            let path = folder(&format!("devices/{path}"));
            fs::write(path.join("numa_node"), format!("{node}\n")).unwrap();
            path
        };
        let gpu = device(&format!("{SWITCH}/0000:12:00.0/0000:1b:00.0"), 0);
        symlink(gpu, folder("bus/pci/devices").join("0000:1b:00.0")).unwrap();
        let nested = "0000:12:02.0/0000:15:00.0/0000:16:00.0/0000:17:00.0";
        for (name, path, node) in [
            ("a_far", "pci0000:80/0000:80:01.0/0000:81:00.0", 1),
            ("b_node", "pci0000:40/0000:40:01.0/0000:41:00.0", 0),
            ("c_bridge", "pci0000:10/0000:10:02.0/0000:20:00.0", 0),
            ("d_nested", &format!("{SWITCH}/{nested}"), 0),
            ("e_near", &format!("{SWITCH}/0000:12:01.0/0000:14:00.0"), 0),
        ] {
            let link = folder(&format!("class/infiniband/{name}")).join("device");
            symlink(device(path, node), link).unwrap();
        }
        folder("class/infiniband/rxe0");
        sysfs
    }

    #[test]
    fn nics_are_ranked_by_what_lies_between() {
        let sysfs = machine();
        for spelling in ["0000:1b:00.0", "00000000:1B:00.0", " 1b:00.0"] {
            let nics = nearest_under(sysfs.path(), spelling).unwrap();
            let ranked: Vec<_> = nics
                .iter()
                .map(|n| (&*n.name, n.distance, n.hops))
                .collect();
            let expected = [
                ("e_near", Distance::Switch, 4),
                ("d_nested", Distance::Switch, 6),
                ("c_bridge", Distance::HostBridge, 6),
                ("b_node", Distance::NumaNode, 8),
                ("a_far", Distance::Machine, 8),
                ("rxe0", Distance::Unknown, 0),
            ];
            assert_eq!(ranked, expected);
        }
    }

    #[test]
    fn a_wrong_address_is_an_error_and_no_nics_is_not() {
        let sysfs = machine();
        let errno = |pci| nearest_under(sysfs.path(), pci).unwrap_err().errno();
        assert_eq!(errno("0000:99:00.0"), libc::ENODEV);
        assert_eq!(errno("../../class"), libc::EINVAL);
        fs::remove_dir_all(sysfs.path().join("class")).unwrap();
        assert_eq!(nearest_under(sysfs.path(), "1b:00.0").unwrap(), []);
    }
}

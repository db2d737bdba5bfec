//! Naming a space.

use std::fmt;
use std::str::FromStr;

use crate::hmem::{Device, Kind};
use crate::{Error, Result, spelling};

/// Where memory lies. It prints and parses as `host`, `numa:1`, `huge:2M` or `cuda:0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Space {
    /// Host memory, wherever the process's policy puts it.
    Host,
    /// The memory of the NUMA node with this number.
    Numa(u32),
    /// The kernel's reserved pool of huge pages of this many bytes.
    HugePages(usize),
    /// A device's memory.
    Device(Device),
}

impl Space {
    /// The device, unless this is the host's memory.
    pub(crate) fn device(self) -> Option<Device> {
        match self {
            Self::Device(device) if device.kind != Kind::System => Some(device),
            _ => None,
        }
    }
}

impl From<Device> for Space {
    fn from(device: Device) -> Self {
        match (device.kind, device.index) {
            (Kind::System, 0) => Self::Host,
            _ => Self::Device(device),
        }
    }
}

impl fmt::Display for Space {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&match *self {
            Self::Host => "host".into(),
            Self::Numa(node) => format!("numa:{node}"),
            Self::HugePages(size) => {
                let units = [(30, "G"), (20, "M"), (10, "K")];
                let exact = units
                    .iter()
                    .find(|(shift, _)| size.trailing_zeros() >= *shift);
                let (shift, unit) = exact.unwrap_or(&(0, ""));
                format!("huge:{}{unit}", size >> shift)
            }
            Self::Device(device) => device.to_string(),
        })
    }
}

impl FromStr for Space {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, number) = text.split_once(':').unwrap_or((text, ""));
        let number = number.trim();
        let wrong = || {
            Error::invalid(format!("{:?} is not a memory space", text.trim()))
                .remedy("write it as in host, numa:0, huge:2M or cuda:0")
        };
        match name.trim().to_ascii_lowercase().as_str() {
            "numa" => number.parse().map(Self::Numa).map_err(|_| wrong()),
            "huge" => (spelling::size(number).ok())
                .and_then(|size| size.try_into().ok())
                .map(Self::HugePages)
                .ok_or_else(wrong),
            _ => text.parse::<Device>().map(Self::from).map_err(|_| wrong()),
        }
    }
}

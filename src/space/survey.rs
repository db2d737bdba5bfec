//! Which spaces the machine has, and how full they are.

use std::fs;

use super::name::Space;
use crate::hmem::{Device, Driver, Kind};
use crate::{Error, ErrorKind, Result};

const NODES: &str = "/sys/devices/system/node";
const HUGE_PAGES: &str = "/sys/kernel/mm/hugepages";

/// One space's size and use, in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SpaceInfo {
    /// The space.
    pub space: Space,
    /// All that it has.
    pub capacity: u64,
    /// What no process uses, where that is known.
    pub free: Option<u64>,
    /// What this allocator's slots take.
    pub used: u64,
    /// What this allocator's arenas take, `used` included.
    pub reserved: u64,
}

/// The numbers in a folder's names of the form `{before}N{after}`, in order.
fn numbered<T: Ord + std::str::FromStr>(folder: &str, before: &str, after: &str) -> Vec<T> {
    let number = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        name.strip_prefix(before)?.strip_suffix(after)?.parse().ok()
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut numbers: Vec<_> = entries.filter_map(number).collect();
    numbers.sort_unstable();
    numbers
}

pub(super) fn candidates() -> impl Iterator<Item = Space> {
    let nodes = numbered(NODES, "node", "").into_iter().map(Space::Numa);
    let sizes = numbered::<usize>(HUGE_PAGES, "hugepages-", "kB").into_iter();
    let drivers = Kind::all()
        .filter(|&kind| kind != Kind::System)
        .flat_map(Driver::open);
    // Each closure keeps its driver open while its devices are asked.
    let devices = drivers.flat_map(|driver| {
        (0..driver.device_count().unwrap_or(0)).map(move |index| {
            let kind = driver.kind();
            Space::Device(Device { kind, index })
        })
    });
    let huge = sizes.map(|kib| Space::HugePages(kib << 10));
    [Space::Host]
        .into_iter()
        .chain(nodes)
        .chain(huge)
        .chain(devices)
}

/// Describes a space, or says that the machine lacks it.
pub(crate) fn survey(space: Space) -> Result<SpaceInfo> {
    let of_device = |kind, index| {
        let info = Driver::open(kind)?.device_info(index)?;
        Ok::<_, Error>(Some((info.capacity, info.free)))
    };
    let sizes = match space {
        Space::Host => of_device(Kind::System, 0)?,
        Space::Numa(node) => of_node(node),
        Space::HugePages(size) => of_huge_pages(size),
        Space::Device(device) => of_device(device.kind, device.index)?,
    };
    let (capacity, free) = sizes.ok_or_else(|| {
        Error::new(
            ErrorKind::Unavailable,
            libc::ENODEV,
            format!("this machine has no space {space}"),
        )
        .remedy("list the spaces, and choose one of those")
    })?;
    Ok(SpaceInfo {
        space,
        capacity,
        free,
        used: 0,
        reserved: 0,
    })
}

fn of_node(node: u32) -> Option<(u64, Option<u64>)> {
    let text = fs::read_to_string(format!("{NODES}/node{node}/meminfo")).ok()?;
    let bytes = |field| {
        let mut from_field = text.split_whitespace().skip_while(|&word| word != field);
        Some(from_field.nth(1)?.parse::<u64>().ok()? << 10)
    };
    Some((bytes("MemTotal:")?, bytes("MemFree:")))
}

fn of_huge_pages(size: usize) -> Option<(u64, Option<u64>)> {
    let bytes = |count| {
        let path = format!("{HUGE_PAGES}/hugepages-{}kB/{count}_hugepages", size >> 10);
        Some(fs::read_to_string(path).ok()?.trim().parse::<u64>().ok()? * size as u64)
    };
    let capacity = bytes("nr").filter(|_| size.is_power_of_two())?;
    Some((
        capacity,
        Some(bytes("free")?.saturating_sub(bytes("resv")?)),
    ))
}

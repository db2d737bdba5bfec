//! What bounds this process's memory: its cgroups, its resource limits, and the pools of huge pages.
//!
//! Only [`Cgroups::find`] allocates, since the rest is asked when memory may be short.

use std::ffi::{CStr, OsStr};
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, open};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::Mode;

use super::text::format_into;

/// The start of a file of the kernel's.
fn read<'a>(path: fmt::Arguments<'_>, buffer: &'a mut [u8]) -> Option<&'a str> {
    let mut name = [0; 1024];
    let name = CStr::from_bytes_with_nul(format_into(&mut name, format_args!("{path}\0"))).ok()?;
    let file = open(name, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
    let len = nix::unistd::read(&file, buffer).ok()?;
    str::from_utf8(&buffer[..len]).ok()
}

fn number(path: fmt::Arguments<'_>) -> Option<u64> {
    read(path, &mut [0; 32])?.trim().parse().ok()
}

/// The pages of a pool that nobody uses or has reserved.
pub(crate) fn free_huge_pages(size: usize) -> u64 {
    let count = |name| {
        number(format_args!(
            "/sys/kernel/mm/hugepages/hugepages-{}kB/{name}_hugepages",
            size >> 10
        ))
        .unwrap_or(0)
    };
    (count("free") + count("nr_overcommit")).saturating_sub(count("resv") + count("surplus"))
}

/// None if transparent huge pages are off.
pub(crate) fn transparent_huge_page_size() -> Option<usize> {
    const FOLDER: &str = "/sys/kernel/mm/transparent_hugepage";
    read(format_args!("{FOLDER}/enabled"), &mut [0; 64])
        .filter(|modes| !modes.contains("[never]"))?;
    Some(number(format_args!("{FOLDER}/hpage_pmd_size"))? as usize)
}

/// The lower of `ulimit -v` and `ulimit -d`.
pub(crate) fn address_space() -> u64 {
    let soft = |resource| getrlimit(resource).map_or(u64::MAX, |(soft, _)| soft);
    soft(Resource::RLIMIT_AS).min(soft(Resource::RLIMIT_DATA))
}

const CONTROLLERS: [&str; 2] = ["memory", "rdma"];

/// A mount of one of the [`CONTROLLERS`].
struct Mount {
    /// None in version 2, where one mount has them all.
    controller: Option<&'static str>,
    /// The cgroup that it shows as its top, and where.
    root: PathBuf,
    point: PathBuf,
}

/// The tightest limit of a cgroup and its ancestors.
pub(crate) struct CgroupLimit {
    pub(crate) bytes: u64,
    /// How much of the limited cgroup's memory is files' pages that are mapped.
    pub(crate) mapped_file_bytes: u64,
    /// How many processes are in this process's own cgroup.
    pub(crate) processes: u64,
}

pub(crate) struct Cgroups(Vec<Mount>);

impl Cgroups {
    pub(crate) fn find() -> Self {
        let Ok(file) = File::open("/proc/self/mountinfo") else {
            return Self(Vec::new());
        };
        let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
        Self(lines.filter_map(|line| Mount::parse(&line)).collect())
    }

    pub(crate) fn limit(&self) -> Option<CgroupLimit> {
        self.limit_of(read(format_args!("/proc/self/cgroup"), &mut [0; 4096])?)
    }

    /// This process's share of the tightest limit on any RDMA device's objects, such as MRs.
    pub(crate) fn rdma_objects(&self) -> Option<u64> {
        self.rdma_objects_of(read(format_args!("/proc/self/cgroup"), &mut [0; 4096])?)
    }

    fn limit_of(&self, membership: &str) -> Option<CgroupLimit> {
        self.own(membership, "memory")
            .filter_map(|(mount, own)| mount.limit(own))
            .min_by_key(|limit| limit.bytes)
    }

    fn rdma_objects_of(&self, membership: &str) -> Option<u64> {
        self.own(membership, "rdma")
            .filter_map(|(mount, own)| mount.rdma_objects(own))
            .min()
    }

    /// A controller's mounts, each with this process's cgroup in it. `membership` is the text of
    /// `/proc/self/cgroup`.
    fn own<'a>(
        &'a self,
        membership: &'a str,
        controller: &'a str,
    ) -> impl Iterator<Item = (&'a Mount, &'a Path)> {
        let lines = membership
            .lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(':'));
        lines.flat_map(move |(controllers, path)| {
            self.0
                .iter()
                .filter(move |mount| match mount.controller {
                    None => controllers.is_empty(),
                    Some(own) => {
                        own == controller && controllers.split(',').any(|name| name == own)
                    }
                })
                .filter_map(|mount| Some((mount, Path::new(path).strip_prefix(&mount.root).ok()?)))
        })
    }
}

impl Mount {
    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let controller = match fields[fields.iter().position(|&field| field == b"-")? + 1..] {
            [b"cgroup2", ..] => None,
            [b"cgroup", _, options] => Some(CONTROLLERS.into_iter().find(|controller| {
                options
                    .split(|&byte| byte == b',')
                    .any(|name| name == controller.as_bytes())
            })?),
            _ => return None,
        };
        let path = |field: &[u8]| {
            PathBuf::from(
                OsStr::from_bytes(field)
                    .to_string_lossy()
                    .replace("\\040", " "),
            )
        };
        Some(Self {
            controller,
            root: path(fields.get(3)?),
            point: path(fields.get(4)?),
        })
    }

    fn processes(&self, own: &Path) -> u64 {
        let (point, own) = (self.point.display(), own.display());
        read(format_args!("{point}/{own}/cgroup.procs"), &mut [0; 4096])
            .map_or(1, |members| members.lines().count().max(1) as u64)
    }

    fn rdma_objects(&self, own: &Path) -> Option<u64> {
        let least_at = |level: &Path| {
            let (point, level) = (self.point.display(), level.display());
            read(format_args!("{point}/{level}/rdma.max"), &mut [0; 4096])?
                .split_whitespace()
                .filter_map(|word| word.strip_prefix("hca_object=")?.parse::<u64>().ok())
                .min()
        };
        Some(own.ancestors().filter_map(least_at).min()? / self.processes(own))
    }

    fn limit(&self, own: &Path) -> Option<CgroupLimit> {
        let point = self.point.display();
        let (files, mapped): (&[&str], _) = match self.controller.is_none() {
            true => (&["memory.max", "memory.high"], "file_mapped "),
            false => (&["memory.limit_in_bytes"], "total_mapped_file "),
        };
        let limit_at = |level: &Path| {
            files
                .iter()
                .filter_map(|file| number(format_args!("{point}/{}/{file}", level.display())))
                .min()
        };
        let (bytes, level) = own
            .ancestors()
            .filter_map(|level| Some((limit_at(level)?, level)))
            .min()?;
        let mut buffer = [0; 4096];
        let stat = read(
            format_args!("{point}/{}/memory.stat", level.display()),
            &mut buffer,
        )
        .unwrap_or_default();
        let mapped_file_bytes = stat
            .lines()
            .find_map(|line| line.strip_prefix(mapped)?.parse().ok())
            .unwrap_or(0);
        Some(CgroupLimit {
            bytes,
            mapped_file_bytes,
            processes: self.processes(own),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_tightest_ancestor_counts_in_either_version() {
        let top = tempfile::Builder::new()
            .prefix("a cgroup")
            .tempdir()
            .unwrap();
        for (file, text) in [
            ("v2/job/memory.max", "1000\n"),
            ("v2/job/memory.stat", "anon 1\nfile_mapped 70\n"),
            (
                "v2/job/rdma.max",
                "a hca_handle=1 hca_object=max\nb hca_handle=max hca_object=60\n",
            ),
            ("v2/job/step/memory.max", "max\n"),
            ("v2/job/step/memory.high", "3000\n"),
            ("v2/job/step/cgroup.procs", "7\n8\n9\n"),
            ("v1/memory.limit_in_bytes", "500\n"),
            ("v1/memory.stat", "mapped_file 1\ntotal_mapped_file 20\n"),
            ("v1/inner/memory.limit_in_bytes", "9223372036854771712\n"),
        ] {
            let path = top.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let top = top.path().to_str().unwrap().replace(' ', "\\040");
        let mounts = [
            format!("30 24 0:26 / {top}/v2 rw shared:4 - cgroup2 cgroup2 rw"),
            format!("31 24 0:27 /docker/x {top}/v1 rw - cgroup cgroup rw,memory"),
            format!("32 24 0:28 / {top}/v1 rw - cgroup cgroup rw,cpu"),
        ];
        let cgroups = Cgroups(
            mounts
                .iter()
                .filter_map(|line| Mount::parse(line.as_bytes()))
                .collect(),
        );
        let found = |text| {
            cgroups
                .limit_of(text)
                .map(|limit| (limit.bytes, limit.mapped_file_bytes, limit.processes))
        };
        assert_eq!(found("0::/job/step\n"), Some((1000, 70, 3)));
        assert_eq!(
            found("4:memory:/docker/x/inner\n3:cpu:/\n0::/job/step\n"),
            Some((500, 20, 1))
        );
        assert_eq!(found("3:cpu:/\n0::/other\n"), None);
        assert_eq!(cgroups.rdma_objects_of("0::/job/step\n"), Some(20));
        assert_eq!(
            cgroups.rdma_objects_of("4:memory:/docker/x\n0::/other\n"),
            None
        );
    }
}

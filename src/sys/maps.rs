//! What is mapped at an address.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::AsRawFd;

use linux_raw_sys::general::procmap_query_flags::{self, *};
use linux_raw_sys::general::{PROCFS_IOCTL_MAGIC, procmap_query};
use nix::errno::Errno;

nix::ioctl_readwrite!(query_mapping, PROCFS_IOCTL_MAGIC, 17, procmap_query);

/// One line of `/proc/self/maps`.
pub(crate) struct Mapping {
    pub(crate) range: Range<usize>,
    pub(crate) readable: bool,
    pub(crate) writable: bool,
    pub(crate) executable: bool,
    pub(crate) shared: bool,
    /// The device's two numbers and the inode, if it has a file.
    pub(crate) file: Option<[u64; 3]>,
}

impl Mapping {
    pub(crate) fn is_private_anonymous(&self) -> bool {
        !self.shared && self.file.is_none()
    }
}

/// This process's mappings.
pub(crate) struct Maps(File);

impl Maps {
    pub(crate) fn open() -> io::Result<Self> {
        // Unlike `self`, `thread-self` still works once the main thread has exited.
        File::open("/proc/thread-self/maps").map(Self)
    }

    /// The mapping that holds `addr`. Before Linux 6.11 this reads every line up to it.
    pub(crate) fn at(&self, addr: usize) -> io::Result<Option<Mapping>> {
        self.query(addr).or_else(|_| Self::read_up_to(addr, |_| {}))
    }

    /// As [`Self::at`], in one system call. It fails before Linux 6.11.
    pub(crate) fn query(&self, addr: usize) -> nix::Result<Option<Mapping>> {
        // SAFETY: the struct holds only numbers.
        let mut query: procmap_query = unsafe { std::mem::zeroed() };
        (query.size, query.query_addr) = (size_of::<procmap_query>() as u64, addr as u64);
        // SAFETY: the kernel reads and writes no more than `size` bytes of the struct.
        match unsafe { query_mapping(self.0.as_raw_fd(), &mut query) } {
            Err(Errno::ENOENT) => return Ok(None),
            outcome => outcome?,
        };
        let has = |flag: procmap_query_flags| query.vma_flags & flag as u64 != 0;
        let file = [query.dev_major.into(), query.dev_minor.into(), query.inode];
        Ok(Some(Mapping {
            range: query.vma_start as usize..query.vma_end as usize,
            readable: has(PROCMAP_QUERY_VMA_READABLE),
            writable: has(PROCMAP_QUERY_VMA_WRITABLE),
            executable: has(PROCMAP_QUERY_VMA_EXECUTABLE),
            shared: has(PROCMAP_QUERY_VMA_SHARED),
            file: (file != [0; 3]).then_some(file),
        }))
    }

    /// Shows `visit` each mapping below `addr`, and gives the one that holds it. It allocates nothing.
    pub(crate) fn read_up_to(
        addr: usize,
        mut visit: impl FnMut(&Mapping),
    ) -> io::Result<Option<Mapping>> {
        let (mut file, mut chunk) = (Self::open()?.0, [0; 2048]);
        // All but the path.
        let (mut line, mut len) = ([0; 96], 0);
        loop {
            let bytes = match file.read(&mut chunk)? {
                0 => return Ok(None),
                read => &chunk[..read],
            };
            for &byte in bytes {
                if byte != b'\n' {
                    line[len] = byte & 0x7f;
                    len = (len + 1).min(line.len() - 1);
                    continue;
                }
                match str::from_utf8(&line[..std::mem::take(&mut len)])
                    .ok()
                    .and_then(parse)
                {
                    Some(mapping) if mapping.range.end > addr => {
                        return Ok((mapping.range.start <= addr).then_some(mapping));
                    }
                    mapping => mapping.iter().for_each(&mut visit),
                }
            }
        }
    }
}

fn parse(line: &str) -> Option<Mapping> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let rights = fields.next()?;
    let (major, minor) = fields.nth(1)?.split_once(':')?;
    let file = [hex(major)?, hex(minor)?, fields.next()?.parse().ok()?];
    Some(Mapping {
        range: hex(start)? as usize..hex(end)? as usize,
        readable: rights.contains('r'),
        writable: rights.contains('w'),
        executable: rights.contains('x'),
        shared: rights.contains('s'),
        file: (file != [0; 3]).then_some(file),
    })
}

/// `vm.max_map_count`: how many mappings the process may have.
pub(crate) fn most_mappings() -> usize {
    let text = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    text.trim().parse().unwrap_or(65_530)
}

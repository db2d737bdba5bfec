//! What is mapped at an address.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

/// One line of `/proc/self/maps`.
pub(crate) struct Mapping {
    pub(crate) range: Range<usize>,
    pub(crate) readable: bool,
    pub(crate) writable: bool,
    pub(crate) private_anonymous: bool,
}

/// `struct procmap_query` of Linux 6.11, up to the last field that is read here.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    addr: u64,
    start: u64,
    end: u64,
    vma_flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
}

nix::ioctl_readwrite_bad!(
    procmap_query,
    nix::request_code_readwrite!(b'f', 17, 104),
    Query
);

/// This process's mappings.
pub(crate) struct Maps(File);

impl Maps {
    pub(crate) fn open() -> io::Result<Self> {
        // Unlike `self`, `thread-self` still works once the main thread has exited.
        File::open("/proc/thread-self/maps").map(Self)
    }

    /// The mapping that holds `addr`.
    pub(crate) fn at(&self, addr: usize) -> io::Result<Option<Mapping>> {
        let mut query = Query {
            size: size_of::<Query>() as u64,
            addr: addr as u64,
            ..Query::default()
        };
        // SAFETY: the kernel reads and writes no more than `size` bytes of the struct.
        match unsafe { procmap_query(self.0.as_raw_fd(), &mut query) } {
            Ok(_) => Ok(Some(Mapping {
                range: query.start as usize..query.end as usize,
                readable: query.vma_flags & 1 != 0,
                writable: query.vma_flags & 2 != 0,
                private_anonymous: query.vma_flags & 8 == 0
                    && query.inode == 0
                    && query.device == [0, 0],
            })),
            Err(Errno::ENOENT) => Ok(None),
            Err(_) => Self::open()?.read_up_to(addr),
        }
    }

    fn read_up_to(self, addr: usize) -> io::Result<Option<Mapping>> {
        for line in BufReader::new(self.0).split(b'\n') {
            let mapping = parse(&String::from_utf8_lossy(&line?));
            if let Some(mapping) = mapping.filter(|mapping| mapping.range.end > addr) {
                return Ok((mapping.range.start <= addr).then_some(mapping));
            }
        }
        Ok(None)
    }
}

fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let rights = fields.next()?;
    let (device, inode) = (fields.nth(1)?, fields.next()?);
    Some(Mapping {
        range: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
        readable: rights.contains('r'),
        writable: rights.contains('w'),
        private_anonymous: rights.contains('p') && device == "00:00" && inode == "0",
    })
}

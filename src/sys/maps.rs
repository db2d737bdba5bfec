//! What is mapped at an address.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use nix::errno::Errno;

use super::page::page_size;

/// One line of `/proc/self/maps`.
pub(crate) struct Mapping {
    pub(crate) range: Range<usize>,
    pub(crate) readable: bool,
    pub(crate) writable: bool,
    pub(crate) private_anonymous: bool,
}

/// `struct procmap_query` of Linux 6.11.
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
    name_and_build_id: [u64; 3],
}

const _: () = assert!(size_of::<Query>() == 104);
nix::ioctl_readwrite!(procmap_query, b'f', 17, Query);

/// This process's mappings.
pub(crate) struct Maps {
    maps: File,
    /// Opened when the kernel turns out to have no `PROCMAP_QUERY`.
    pagemap: OnceLock<Option<File>>,
}

impl Maps {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self {
            // Unlike `self`, `thread-self` still works once the main thread has exited.
            maps: File::open("/proc/thread-self/maps")?,
            pagemap: OnceLock::new(),
        })
    }

    /// The mapping that holds `addr`.
    pub(crate) fn at(&self, addr: usize) -> io::Result<Option<Mapping>> {
        self.query(addr).or_else(|_| Self::open()?.read_up_to(addr))
    }

    /// Whether the page at `addr` is anonymous and private, or would be once touched.
    ///
    /// Before Linux 6.11 this is far cheaper than [`Self::at`], if the page is present.
    pub(crate) fn is_anonymous(&self, addr: usize) -> bool {
        let known = self.pagemap.get().is_none().then(|| self.query(addr));
        let mapping = match known {
            Some(Ok(mapping)) => mapping,
            _ if self.has_anonymous_page(addr) => return true,
            _ => self.at(addr).unwrap_or(None),
        };
        mapping.is_some_and(|mapping| mapping.private_anonymous)
    }

    fn has_anonymous_page(&self, addr: usize) -> bool {
        const PRESENT: u64 = 1 << 63;
        const FILE_OR_SHARED: u64 = 1 << 61;
        let pagemap = self
            .pagemap
            .get_or_init(|| File::open("/proc/thread-self/pagemap").ok());
        let mut entry = [0; size_of::<u64>()];
        let offset = (addr / page_size() * entry.len()) as u64;
        pagemap
            .as_ref()
            .is_some_and(|file| file.read_exact_at(&mut entry, offset).is_ok())
            && u64::from_ne_bytes(entry) & (PRESENT | FILE_OR_SHARED) == PRESENT
    }

    fn query(&self, addr: usize) -> nix::Result<Option<Mapping>> {
        let mut query = Query {
            size: size_of::<Query>() as u64,
            addr: addr as u64,
            ..Query::default()
        };
        // SAFETY: the kernel reads and writes no more than `size` bytes of the struct.
        match unsafe { procmap_query(self.maps.as_raw_fd(), &mut query) } {
            Ok(_) => Ok(Some(Mapping {
                range: query.start as usize..query.end as usize,
                readable: query.vma_flags & 1 != 0,
                writable: query.vma_flags & 2 != 0,
                private_anonymous: query.vma_flags & 8 == 0
                    && query.inode == 0
                    && query.device == [0, 0],
            })),
            Err(Errno::ENOENT) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    fn read_up_to(self, addr: usize) -> io::Result<Option<Mapping>> {
        for line in BufReader::new(self.maps).split(b'\n') {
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

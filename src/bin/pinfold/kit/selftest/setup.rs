//! Making a scene of each kind of memory.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use libc::{
    MAP_ANONYMOUS, MAP_FIXED, MAP_HUGETLB, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE,
    PROT_READ,
};
use nix::sys::memfd::{MFdFlags, memfd_create};
use pinfold::{Domain, Nic};

use super::actors::{Child, Sleeper};
use super::calls::{ANONYMOUS, READ_WRITE};
use super::foreign::ForeignUffd;
use super::memory::Memory::{self, *};
use super::scene::{PAGES, Scene};
use super::step::{Step, refused, skip};
use crate::kit::page_size;

/// Above any threshold at which glibc maps a block of its own.
const LARGE_BLOCK: usize = 40 << 20;

fn huge_page_size(memory: Memory) -> Step<usize> {
    let size = if matches!(memory, Hugetlb | HugetlbFile) {
        let info = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let line = info
            .lines()
            .find_map(|line| line.strip_prefix("Hugepagesize:"));
        line.and_then(|size| size.trim_end_matches("kB").trim().parse::<usize>().ok())
            .map(|size| size << 10)
    } else {
        let setting =
            |name| fs::read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{name}"));
        let enabled = setting("enabled").is_ok_and(|modes| !modes.contains("[never]"));
        let size = setting("hpage_pmd_size").ok().filter(|_| enabled);
        size.and_then(|size| size.trim().parse().ok())
    };
    size.map_or_else(|| skip("such huge pages are turned off"), Ok)
}

pub(super) fn memfd(flags: MFdFlags, len: usize) -> Step<File> {
    let file = memfd_create(c"self-test", flags | MFdFlags::MFD_CLOEXEC);
    let file = File::from(file.map_err(|errno| refused("memfd_create", errno))?);
    call!(ftruncate(file.as_raw_fd(), len))?;
    Ok(file)
}

/// A file with no name in `TMPDIR`, with its bytes on the disk.
fn disk_file(len: usize) -> Step<File> {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .mode(0o600)
        .custom_flags(libc::O_TMPFILE);
    let file = options.open(std::env::temp_dir()).and_then(|file| {
        file.write_all_at(&vec![0x5a; len], 0)?;
        file.sync_data().map(|()| file)
    });
    file.map_err(|error| refused("a temporary file", error))
}

impl Scene {
    pub(super) fn new(memory: Memory, domain: &Domain, nic: Nic) -> Step<Self> {
        let len = PAGES * page_size();
        let mapped = if memory.is_huge() {
            huge_page_size(memory)?
        } else {
            len
        };
        // Far from where the kernel puts mappings, so that no other lands in a hole of the case's.
        let (hint, size) = ((&raw const len).addr() / 2, 8 * mapped);
        let reserved = call!(mmap(
            hint,
            size,
            PROT_NONE,
            ANONYMOUS | MAP_NORESERVE,
            -1,
            0
        ))?;
        let mut scene = Self {
            addr: (reserved + 2 * mapped).next_multiple_of(mapped),
            len,
            mapped,
            block: 0..0,
            file: None,
            child: None,
            sleeper: None,
            foreign: None,
            cache: (domain.clone(), nic),
            memory,
            flags: match memory {
                GrowsDown => ANONYMOUS | libc::MAP_GROWSDOWN,
                Hugetlb => ANONYMOUS | MAP_HUGETLB,
                Shared => MAP_SHARED | MAP_ANONYMOUS,
                Memfd | HugetlbFile | ReadSharedFile => MAP_SHARED,
                PrivateFile | ReadPrivateFile => MAP_PRIVATE,
                _ => ANONYMOUS,
            },
            reserved: reserved..reserved + size,
        };
        scene.obtain()?;
        scene.prepare()?;
        Ok(scene)
    }

    fn obtain(&mut self) -> Step {
        let (page, len) = (page_size(), self.len);
        match self.memory {
            Memfd => self.file = Some(memfd(MFdFlags::empty(), 2 * len)?),
            HugetlbFile => self.file = Some(memfd(MFdFlags::MFD_HUGETLB, self.mapped)?),
            PrivateFile | ReadPrivateFile | ReadSharedFile => self.file = Some(disk_file(2 * len)?),
            _ => {}
        }
        self.addr = match self.memory {
            LargeBlock | Heap => {
                let size = if self.memory == Heap {
                    len + 3 * page
                } else {
                    LARGE_BLOCK
                };
                self.block = Self::allocate(size)?;
                if self.memory == Heap {
                    // Left in place above it, since `malloc_trim` spares the top of a thread's heap.
                    Self::allocate(size)?;
                }
                self.block.start + page
            }
            Break => {
                Self::make_room_in_heap(len);
                call!(sbrk(len + page))?
            }
            ThreadStack => self.sleeper.insert(Sleeper::start(len + page)?).deep,
            SystemV => return self.attach(0..PAGES, libc::SHM_REMAP),
            _ => {
                let protection = if self.memory == ReadSharedFile {
                    PROT_READ
                } else {
                    READ_WRITE
                };
                let (flags, fd) = (self.flags | MAP_FIXED, self.fd());
                call!(mmap(self.addr, self.mapped, protection, flags, fd, 0)).or_else(
                    |verdict| match self.memory {
                        Hugetlb | HugetlbFile => skip("no huge page is free"),
                        _ => Err(verdict),
                    },
                )?
            }
        }
        .next_multiple_of(page);
        Ok(())
    }

    fn prepare(&mut self) -> Step {
        match self.memory {
            Locked => drop(call!(mlock(self.addr, self.len))?),
            Split => self.advise_on(3..PAGES, libc::MADV_DONTDUMP)?,
            Mergeable => self.advise(libc::MADV_MERGEABLE)?,
            Collapsible => self.advise(libc::MADV_NOHUGEPAGE)?,
            Thp | ReadHugeZeros => self.advise(libc::MADV_HUGEPAGE)?,
            Foreign => self.foreign = Some(ForeignUffd::on(self.addr, self.len)?),
            ReadForked => {
                self.write(0x5a)?;
                self.child = Some(Child::idle()?);
            }
            ReadProtected => self.protect(0..PAGES, PROT_READ)?,
            _ => {}
        }
        // Reading maps the pages that a write would have to copy.
        std::hint::black_box(self.memory.is_only_read().then(|| self.bytes()));
        Ok(())
    }

    /// Keeps `malloc` from moving the break while a case does.
    fn make_room_in_heap(len: usize) {
        #[cfg(target_env = "gnu")]
        let _ = call!(mallopt(libc::M_TRIM_THRESHOLD, i32::MAX));
        std::hint::black_box(vec![vec![1u8; len]; 16]);
    }
}

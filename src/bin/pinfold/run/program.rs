//! Whether a program's loader will take the preload library.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, fmt, ptr};

use elf::ElfStream;
use elf::abi::{PT_DYNAMIC, PT_INTERP};
use elf::endian::AnyEndian;
use elf::file::Class;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access, getgid, getuid};

/// The kernel's limits on a script's first line, and on scripts that interpret scripts.
const FIRST_LINE: usize = 256;
const MOST_SCRIPTS: usize = 5;

/// Why a file cannot be preloaded.
pub(super) struct Obstacle {
    file: PathBuf,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Static,
    Privileged,
    OtherMachine,
    OtherLibc,
}

impl Obstacle {
    /// Whether its loader would try the library, and fail.
    pub(super) fn refuses_library(&self) -> bool {
        matches!(self.kind, Kind::OtherMachine | Kind::OtherLibc)
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self.kind {
            Kind::Static => "is statically linked; link it dynamically",
            Kind::Privileged => {
                "is setuid or setgid or has file capabilities, so the loader ignores LD_PRELOAD; \
                 run a copy without them"
            }
            Kind::OtherMachine => "is for another architecture; use a pinfold built for that",
            Kind::OtherLibc => "uses another C library; use a pinfold built for that",
        };
        write!(formatter, "{:?} {why}", self.file)
    }
}

/// The file that `execvp` would run.
pub(super) fn locate(name: &OsStr) -> Option<PathBuf> {
    let can_run = |path: &PathBuf| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    if name.as_bytes().contains(&b'/') {
        return Some(name.into()).filter(can_run);
    }
    let folders = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    env::split_paths(&folders)
        .map(|folder| folder.join(name))
        .find(can_run)
}

/// None if nothing is known to be in the way. A script is judged by its interpreter.
pub(super) fn obstacle(program: &Path) -> Option<Obstacle> {
    let files = std::iter::successors(Some(program.to_owned()), |file| interpreter(file));
    let file = files.take(MOST_SCRIPTS + 1).last()?;
    let kind = gains_privilege(&file).then_some(Kind::Privileged);
    let kind = kind.or_else(|| Binary::read(&file)?.differs_from_this_command())?;
    Some(Obstacle { file, kind })
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = [0; FIRST_LINE];
    let len = File::open(script).ok()?.read_at(&mut start, 0).ok()?;
    let line = start[..len]
        .strip_prefix(b"#!")?
        .split(|&byte| byte == b'\n')
        .next()?;
    let word = line
        .split(u8::is_ascii_whitespace)
        .find(|word| !word.is_empty())?;
    Some(OsStr::from_bytes(word).into())
}

fn gains_privilege(file: &Path) -> bool {
    let (Ok(status), Ok(path)) = (
        fs::metadata(file),
        CString::new(file.as_os_str().as_bytes()),
    ) else {
        return false;
    };
    let has = |bits| status.mode() & bits == bits;
    let changes_id = has(libc::S_ISUID) && status.uid() != getuid().as_raw()
        || has(libc::S_ISGID | libc::S_IXGRP) && status.gid() != getgid().as_raw();
    let capabilities = c"security.capability".as_ptr();
    // SAFETY: both are C strings, and no value is asked for.
    let has_capabilities =
        unsafe { libc::getxattr(path.as_ptr(), capabilities, ptr::null_mut(), 0) } > 0;
    let is_ignored = statvfs(file).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOSUID));
    !is_ignored && (changes_id || has_capabilities && !getuid().is_root())
}

struct Binary {
    machine: (Class, u16),
    /// The path of its loader.
    loader: Option<Vec<u8>>,
    /// The loader has no loader of its own, but does preload.
    is_loader: bool,
}

impl Binary {
    fn read(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let elf = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
        let segment = |kind| elf.segments().iter().find(|segment| segment.p_type == kind);
        let loader = segment(PT_INTERP).map(|segment| {
            let mut path = vec![0; segment.p_filesz.min(libc::PATH_MAX as u64) as usize];
            let _ = file.read_exact_at(&mut path, segment.p_offset);
            path
        });
        let name = fs::canonicalize(path).ok()?.file_name()?.to_owned();
        let is_named_so = [b"ld-", b"ld.", b"ld6"]
            .iter()
            .any(|start| name.as_bytes().starts_with(*start));
        Some(Self {
            machine: (elf.ehdr.class, elf.ehdr.e_machine),
            loader,
            is_loader: is_named_so && segment(PT_DYNAMIC).is_some(),
        })
    }

    fn is_for_musl(&self) -> bool {
        let loader = self.loader.as_deref().unwrap_or_default();
        String::from_utf8_lossy(loader).contains("ld-musl")
    }

    fn differs_from_this_command(&self) -> Option<Kind> {
        let ours = Self::read(Path::new("/proc/self/exe"))?;
        if self.machine != ours.machine {
            Some(Kind::OtherMachine)
        } else if self.loader.is_none() {
            (!self.is_loader).then_some(Kind::Static)
        } else {
            (self.is_for_musl() != ours.is_for_musl()).then_some(Kind::OtherLibc)
        }
    }
}

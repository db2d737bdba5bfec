//! Finding other processes' boards in `/proc`, asking for a posting, and reading it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use pinfold::{Error, ErrorKind, Result};

use crate::kit::errno_of;

// The format is fixed, since commands and libraries of different releases meet here.
/// How a board's memfd is named. The process id, the domain's number, and the descriptor and inode
/// of its pipe follow.
const NAME: &str = "pinfold-stat";
/// Written to the pipe, it asks for new counters.
const ASK: u8 = 1;
const LONGEST_POSTING: u64 = 64 << 10;

/// One domain's board.
pub(super) struct Board {
    pub pid: u32,
    pub number: u64,
    pub command: String,
    pub is_stopped: bool,
    file: ProcFd,
    pipe: ProcFd,
}

/// Another process's file descriptor, and what `/proc` calls the file that should be behind it.
struct ProcFd {
    path: PathBuf,
    target: PathBuf,
}

impl ProcFd {
    /// The number may stand for another file by now, and merely opening that could disturb it.
    fn open(&self, write: bool) -> io::Result<File> {
        let mut options = File::options();
        let handle = options
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(&self.path)?;
        let own = format!("/proc/self/fd/{}", handle.as_raw_fd());
        if fs::read_link(&own)? != self.target {
            return Err(io::ErrorKind::NotFound.into());
        }
        let options = options.read(!write).write(write);
        options.custom_flags(libc::O_NONBLOCK).open(own)
    }
}

impl Board {
    /// Wakes the domain's thread, which then posts.
    pub fn ask(&self) -> io::Result<()> {
        self.pipe.open(true)?.write_all(&[ASK])
    }

    /// The lines of the last posting, unless there is none or it is being written.
    pub fn read(&self) -> io::Result<Option<String>> {
        let mut bytes = Vec::new();
        let file = self.file.open(false)?;
        file.take(LONGEST_POSTING).read_to_end(&mut bytes)?;
        Ok(checked(&String::from_utf8_lossy(&bytes)).map(str::to_owned))
    }
}

fn checked(posting: &str) -> Option<&str> {
    let (crc, lines) = posting.split_once('\0')?.0.split_once(' ')?;
    (crc.parse() == Ok(crc32fast::hash(lines.as_bytes()))).then_some(lines)
}

/// The boards of these processes, or with none named of all that this user may look at.
pub(super) fn boards(pids: &[u32]) -> Result<Vec<Board>> {
    let mut pids = pids.to_vec();
    if pids.is_empty() {
        // An empty /proc would pass for a machine with no jobs.
        let entries = fs::read_link("/proc/self").and_then(|_| fs::read_dir("/proc"));
        let entries = entries.map_err(|error| {
            Error::system(error, "cannot list the processes").remedy("mount /proc")
        })?;
        let pid = |entry: fs::DirEntry| entry.file_name().to_str()?.parse::<u32>().ok();
        pids.extend(entries.flatten().filter_map(pid));
    }
    let found = pids.into_iter().filter_map(|pid| boards_of(pid).ok());
    let mut boards: Vec<_> = found.flatten().collect();
    boards.sort_by_key(|board| (board.pid, board.number));
    boards.dedup_by(|a, b| a.file.target == b.file.target);
    Ok(boards)
}

/// Says why a process that was named has nothing to show.
pub(super) fn insist_on(pid: u32) -> Result<()> {
    let refuse = |errno, cause: String, remedy| {
        Err(Error::new(ErrorKind::InvalidInput, errno, cause).remedy(remedy))
    };
    match boards_of(pid).map_err(|error| errno_of(&error)) {
        Ok(boards) if !boards.is_empty() => Ok(()),
        Ok(_) => refuse(
            libc::ENOENT,
            format!("process {pid} has no pinfold domain open"),
            "leave out the number to see those that have",
        ),
        Err(libc::ENOENT | libc::ESRCH) => refuse(
            libc::ESRCH,
            format!("there is no process {pid}"),
            "leave out the number to see those that use pinfold",
        ),
        Err(errno) => refuse(
            errno,
            format!("cannot look at process {pid}"),
            "run this as its user, or as root",
        ),
    }
}

fn boards_of(pid: u32) -> io::Result<Vec<Board>> {
    let folder = PathBuf::from(format!("/proc/{pid}"));
    let mut boards = Vec::new();
    for entry in fs::read_dir(folder.join("fd"))? {
        let path = entry?.path();
        match fs::read_link(&path) {
            Ok(target) => boards.extend(board_at(pid, &folder, ProcFd { path, target })),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            // The file has just been closed.
            Err(_) => {}
        }
    }
    Ok(boards)
}

fn board_at(pid: u32, folder: &Path, file: ProcFd) -> Option<Board> {
    let name = file.target.to_str()?.strip_prefix("/memfd:")?;
    let mut words = name.strip_prefix(NAME)?.split_whitespace();
    let mut next = || words.next()?.parse::<u64>().ok();
    let (owner, number, pipe, inode) = (next()?, next()?, next()?, next()?);

    let text =
        |name| Some(String::from_utf8_lossy(&fs::read(folder.join(name)).ok()?).into_owned());
    let (status, command) = (text("status")?, text("comm")?);
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    // A forked child has its parent's boards too. In a container, a process knows its last id.
    let ids = field("NSpid:").or_else(|| field("Pid:"))?;
    (ids.split_whitespace().last()?.parse() == Ok(owner)).then_some(())?;
    Some(Board {
        pid,
        number,
        command: command.strip_suffix('\n')?.to_owned(),
        is_stopped: field("State:")?.trim_start().starts_with('T'),
        file,
        pipe: ProcFd {
            path: folder.join(format!("fd/{pipe}")),
            target: format!("pipe:[{inode}]").into(),
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_posting_is_not_believed() {
        let whole = format!(
            "{} counter hits 19\n\0",
            crc32fast::hash(b"counter hits 19\n")
        );
        assert_eq!(
            checked(&(whole.clone() + "older")),
            Some("counter hits 19\n")
        );
        assert_eq!(checked(&whole.replace("hits 19", "hits 29")), None);
        assert_eq!(checked(whole.trim_end_matches('\0')), None);
    }

    #[test]
    fn a_descriptor_that_was_reused_is_left_alone() {
        let file = tempfile::tempfile().unwrap();
        let pipe = ProcFd {
            path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(),
            target: "pipe:[1]".into(),
        };
        assert_eq!(pipe.open(true).unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}

//! The `module` watch: the kernel module pins a region's pages, and keeps a status word for it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

use super::check::{Check, Verdict};
use crate::cache::RegionId;
use crate::error::errno_of;
use crate::sys::module::{self, CHANGED, DEAD, Module};
use crate::sys::page::whole_pages;
use crate::{Error, ErrorKind, Result};

/// How often a comparison of pages is repeated while the mapping keeps changing.
const COMPARISONS: usize = 16;

pub(super) fn check(module: &Module, id: RegionId, range: &Range<usize>, check: &Check) -> Verdict {
    let word = module
        .status()
        .get(id as usize)
        .map_or(0, |word| word.load(Relaxed));
    let pages_agree = |bytes: &Range<usize>| {
        let mut answers = (0..COMPARISONS).map(|_| module.check(id, bytes, true));
        answers.find(|answer| *answer != Err(Errno::EAGAIN)) == Some(Ok(()))
    };
    Verdict::valid_if(
        word == 0
            || match check {
                Check::Reported | Check::Hit(_) => return Verdict::Unknown,
                // Comparing all of it clears the word.
                Check::Reuse(..) | Check::Registered => {
                    word & DEAD == 0 && pages_agree(&whole_pages(range))
                }
                Check::Leased(bytes) => pages_agree(bytes),
                Check::Idle { .. } if word & DEAD != 0 => false,
                // A page that is merely absent fails this comparison, which must not end a pre-registration.
                Check::Idle { preregistered } => {
                    word & CHANGED == 0
                        || *preregistered
                        || module.check(id, &whole_pages(range), false).is_ok()
                }
            },
    )
}

/// Has pages watched, and not pinned.
pub(super) fn watch(module: &Module, number: u32, pages: &Range<usize>) -> Result<()> {
    module.watch(number, pages).map_err(|errno| {
        let (kind, cause, remedy) = match errno {
            Errno::EOPNOTSUPP => (
                ErrorKind::Unavailable,
                "the loaded module cannot watch without pinning",
                "upgrade the module, or use the uffd watch",
            ),
            Errno::EFAULT => (
                ErrorKind::BadMemory,
                "some of it is not mapped, or is mapped with no access",
                "check the address and the length",
            ),
            Errno::EDQUOT => (
                ErrorKind::Limit,
                "the process has as many regions as the module allows",
                "drop some watched ranges, or raise the module's max_regions",
            ),
            _ => return Error::system(errno, "the module refused"),
        };
        Error::new(kind, errno as i32, cause).remedy(remedy)
    })
}

/// The regions, of those below `bound`, whose pages may have gone.
pub(super) fn suspects(module: &Module, bound: RegionId) -> impl Iterator<Item = RegionId> {
    let _ = module.acknowledge();
    let words = (0..bound).zip(module.status());
    words.filter_map(|(id, word)| (word.load(Relaxed) & (CHANGED | DEAD) != 0).then_some(id))
}

pub(super) fn open() -> Result<Module> {
    let path = module::PATH;
    let module = Module::open().map_err(|error| {
        let errno = errno_of(&error);
        Error::new(ErrorKind::Unavailable, errno, format!("cannot use {path}")).remedy(match errno {
            libc::ENOENT | libc::ENODEV | libc::ENXIO => {
                "load the module (`sudo modprobe pinfold`), and pass the device into any container"
            }
            libc::EACCES | libc::EPERM => "let this user, and any container, read and write it",
            _ => "load a pinfold module as new as this library",
        })
    })?;
    check_abi(module.abi()).map(|()| module)
}

/// A newer module only adds to its ABI, so only an older one is refused.
fn check_abi(abi: u32) -> Result<()> {
    let needed = module::ABI_VERSION;
    if abi >= needed {
        return Ok(());
    }
    let cause = format!("the loaded module has ABI {abi}, and this library needs {needed}");
    Err(Error::new(ErrorKind::Unavailable, libc::EPROTO, cause).remedy("upgrade the module"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_older_module_is_refused() {
        assert!(check_abi(module::ABI_VERSION + 1).is_ok());
        let error = check_abi(module::ABI_VERSION - 1).unwrap_err();
        assert!(error.to_string().contains("upgrade the module"), "{error}");
    }
}

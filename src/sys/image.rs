//! The program or shared library that pinfold is linked into.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

#[cfg(target_pointer_width = "32")]
use libc::{Elf32_Ehdr as Header, Elf32_Phdr as Segment};
#[cfg(target_pointer_width = "64")]
use libc::{Elf64_Ehdr as Header, Elf64_Phdr as Segment};

const DT_FLAGS_1: usize = 0x6fff_fffb;
const DF_1_NODELETE: usize = 8;

unsafe extern "C" {
    /// Defined by the linker.
    static __ehdr_start: Header;
}

/// Keeps `dlclose` from unmapping this code, which threads and their destructors go on using.
///
/// Only a plug-in that was linked without `-z nodelete` needs the dynamic loader for it.
pub(crate) fn stay_loaded() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if DONE.swap(true, Relaxed) || !can_be_unloaded() {
        return;
    }
    let mut found = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `found` when it succeeds, and with NOLOAD no code is run.
    unsafe {
        if libc::dladdr((&raw const __ehdr_start).cast(), found.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(found.assume_init().dli_fname, flags);
        }
    }
}

fn can_be_unloaded() -> bool {
    // SAFETY: the header, the segments' table and the dynamic section are mapped with the code.
    // The last is pairs of words, and ends with a tag of zero.
    unsafe {
        let header = &raw const __ehdr_start;
        let base = std::ptr::with_exposed_provenance::<u8>(header.addr());
        let table = base.add((*header).e_phoff as usize).cast::<Segment>();
        if table.addr() == libc::getauxval(libc::AT_PHDR) as usize {
            return false;
        }
        let segments = std::slice::from_raw_parts(table, (*header).e_phnum.into());
        let Some(dynamic) = segments
            .iter()
            .find(|segment| segment.p_type == libc::PT_DYNAMIC)
        else {
            return false;
        };
        let first = base.add(dynamic.p_vaddr as usize).cast::<[usize; 2]>();
        let mut entries = (0..)
            .map(|index| *first.add(index))
            .take_while(|&[tag, _]| tag != 0);
        !entries.any(|[tag, flags]| tag == DT_FLAGS_1 && flags & DF_1_NODELETE != 0)
    }
}

//! Raw system calls and foreign functions.

pub(crate) mod bounds;
pub(crate) mod cow;
pub(crate) mod fork;
pub(crate) mod gpu;
pub(crate) mod heap;
pub(crate) mod image;
pub(crate) mod loader;
pub(crate) mod maps;
pub(crate) mod membarrier;
pub(crate) mod memlock;
pub(crate) mod memory_limits;
pub(crate) mod module;
pub(crate) mod numa;
pub(crate) mod page;
pub(crate) mod pagemap;
pub(crate) mod platform;
pub(crate) mod pmix;
pub(crate) mod populate;
pub(crate) mod sync;
pub(crate) mod text;
pub(crate) mod thread;
pub(crate) mod ucm;
pub(crate) mod uffd;
pub(crate) mod uring;
pub(crate) mod verbs;

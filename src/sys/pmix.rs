//! The client's side of libpmix, opened at run time. What is used here is the same in PMIx 3 to 6.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;
use std::{fs, ptr, slice};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::sync::{lock, wait};

const SONAME: &str = "libpmix.so.2";
const SCOPE_GLOBAL: u8 = 3;
const RANK_WILDCARD: u32 = u32::MAX - 1;
const TYPE_BOOL: u16 = 1;
const TYPE_UINT32: u16 = 14;
const TYPE_BYTE_OBJECT: u16 = 27;
const JOB_SIZE: &CStr = c"pmix.job.size";
const COLLECT_DATA: &CStr = c"pmix.collect";
const IMMEDIATE: &CStr = c"pmix.immediate";

/// `pmix_proc_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    nspace: [u8; 256],
    rank: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
union Data {
    flag: bool,
    uint32: u32,
    bytes: ByteObject,
    /// As large as `pmix_envar_t`, the largest member.
    whole: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ByteObject {
    start: *const u8,
    len: usize,
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

impl Value {
    fn borrowing(bytes: &[u8]) -> Self {
        let mut data = Data { whole: [0; 3] };
        data.bytes = ByteObject {
            start: bytes.as_ptr(),
            len: bytes.len(),
        };
        Self {
            kind: TYPE_BYTE_OBJECT,
            data,
        }
    }
}

/// `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn flag(name: &CStr, flag: bool) -> Self {
        let (mut key, mut data) = ([0; 512], Data { whole: [0; 3] });
        key[..name.count_bytes()].copy_from_slice(name.to_bytes());
        data.flag = flag;
        let value = Value {
            kind: TYPE_BOOL,
            data,
        };
        Self {
            key,
            flags: 0,
            value,
        }
    }
}

type ValueCallback = unsafe extern "C" fn(c_int, *mut Value, *mut c_void);

struct Api {
    init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    get_nb: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        ValueCallback,
        *mut c_void,
    ) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// The libpmix of the nearest ancestor that has one. Open MPI keeps its own off the search path.
fn launchers_library() -> Option<PathBuf> {
    // SAFETY: it takes no pointers.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return None;
    }
    let mut pid = std::os::unix::process::parent_id();
    while pid != 0 {
        let maps = fs::read(format!("/proc/{pid}/maps")).ok()?;
        let library = String::from_utf8_lossy(&maps).lines().find_map(|line| {
            let path = &line[line.find('/')?..];
            let name = path.rsplit('/').next()?;
            name.starts_with(SONAME).then(|| PathBuf::from(path))
        });
        if library.is_some() {
            return library;
        }
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        pid = parent.trim().parse().ok()?;
    }
    None
}

impl Api {
    /// A library that is loaded already comes first, since MPI and pinfold must share one client.
    fn open() -> Result<Self, libloading::Error> {
        // Old releases' plug-ins look for libpmix's symbols among the global ones.
        const FLAGS: c_int = RTLD_NOW | RTLD_GLOBAL;
        // SAFETY: libpmix may be loaded at any time, and these are the signatures in pmix.h. It is
        // never unloaded.
        unsafe {
            let library = Library::open(Some(SONAME), FLAGS | libc::RTLD_NOLOAD)
                .ok()
                .or_else(|| Library::open(Some(launchers_library()?), FLAGS).ok())
                .map_or_else(|| Library::open(Some(SONAME), FLAGS), Ok)?;
            let library = std::mem::ManuallyDrop::new(library);
            Ok(Self {
                init: *library.get(c"PMIx_Init")?,
                finalize: *library.get(c"PMIx_Finalize")?,
                put: *library.get(c"PMIx_Put")?,
                commit: *library.get(c"PMIx_Commit")?,
                fence: *library.get(c"PMIx_Fence")?,
                get: *library.get(c"PMIx_Get")?,
                get_nb: *library.get(c"PMIx_Get_nb")?,
                error_string: *library.get(c"PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, call: &str, status: c_int) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(format!("{call} gave {}", name.to_string_lossy()))
    }
}

/// Why there is no [`Client`], in the words of the loader or of PMIx.
pub(crate) enum StartError {
    NoLibrary(String),
    NoServer(String),
}

/// This process's connection to its launcher. Any thread may use it, and any call may block. An error
/// names the call and its status.
pub(crate) struct Client {
    api: Api,
    me: Proc,
}

impl Client {
    /// PMIx counts its users, so this and MPI do not end each other's connection.
    pub(crate) fn start() -> Result<Self, StartError> {
        let api = Api::open().map_err(|error| {
            let reason = std::error::Error::source(&error).unwrap_or(&error);
            StartError::NoLibrary(reason.to_string())
        })?;
        let mut me = Proc {
            nspace: [0; 256],
            rank: 0,
        };
        // SAFETY: it writes only `me`.
        let status = unsafe { (api.init)(&mut me, ptr::null_mut(), 0) };
        api.check("PMIx_Init", status)
            .map_err(StartError::NoServer)?;
        Ok(Self { api, me })
    }

    /// # Safety
    /// No other call is under way, and none follows.
    pub(crate) unsafe fn finalize(&self) {
        // SAFETY: the caller's promise.
        unsafe { (self.api.finalize)(ptr::null(), 0) };
    }

    pub(crate) fn rank(&self) -> u32 {
        self.me.rank
    }

    pub(crate) fn job_size(&self) -> Result<u32, String> {
        let (job, mut value) = (
            Proc {
                rank: RANK_WILDCARD,
                ..self.me
            },
            ptr::null_mut(),
        );
        // SAFETY: the arguments outlive the call.
        let status = unsafe { (self.api.get)(&job, JOB_SIZE.as_ptr(), ptr::null(), 0, &mut value) };
        self.api.check("PMIx_Get", status)?;
        // SAFETY: the value is null or ours, from `malloc`, and its type names its member.
        let size = unsafe {
            let size = value
                .as_ref()
                .filter(|value| value.kind == TYPE_UINT32)
                .map(|value| value.data.uint32);
            libc::free(value.cast());
            size
        };
        size.ok_or_else(|| "PMIx_Get gave no size for the job".into())
    }

    pub(crate) fn put(&self, key: &CStr, bytes: &[u8]) -> Result<(), String> {
        let mut value = Value::borrowing(bytes);
        // SAFETY: it copies the key and the bytes, and changes neither.
        let status = unsafe { (self.api.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value) };
        self.api.check("PMIx_Put", status)
    }

    /// Commits what was put, and waits for the job. With `collect`, all values come to this node.
    pub(crate) fn commit_and_fence(&self, collect: bool) -> Result<(), String> {
        // SAFETY: it takes no pointers.
        let status = unsafe { (self.api.commit)() };
        self.api.check("PMIx_Commit", status)?;
        let info = Info::flag(COLLECT_DATA, collect);
        // SAFETY: no list of processes means the whole job, and `info` outlives the call.
        let status = unsafe { (self.api.fence)(ptr::null(), 0, &info, 1) };
        self.api.check("PMIx_Fence", status)
    }

    /// What a rank has put. If it was `collected`, other nodes are not asked.
    pub(crate) fn get(&self, rank: u32, key: &CStr, collected: bool) -> Result<Vec<u8>, String> {
        let info = collected.then(|| Info::flag(IMMEDIATE, true));
        let first = info.as_ref().map_or(ptr::null(), ptr::from_ref);
        let (owner, answer) = (Proc { rank, ..self.me }, Arc::new(Answer::default()));
        let theirs = Arc::into_raw(Arc::clone(&answer)).cast_mut().cast();
        // Not `PMIx_Get`, which leaks a copy of each value in PMIx 5 and 6.
        // SAFETY: the arguments stay until the callback has run, and that takes `theirs`.
        let status = unsafe {
            (self.api.get_nb)(
                &owner,
                key.as_ptr(),
                first,
                info.iter().len(),
                take_answer,
                theirs,
            )
        };
        self.api.check("PMIx_Get_nb", status)?;
        let mut slot = lock(&answer.0);
        loop {
            if let Some((status, bytes)) = slot.take() {
                return self.api.check("PMIx_Get_nb", status).map(|()| bytes);
            }
            slot = wait(&answer.1, slot, Duration::from_secs(3600));
        }
    }
}

/// A status, and the value if that is bytes.
type Answer = (Mutex<Option<(c_int, Vec<u8>)>>, Condvar);

/// # Safety
/// `value` is null or a copy made for this call, and `answer` is from `Arc::into_raw`.
unsafe extern "C" fn take_answer(status: c_int, value: *mut Value, answer: *mut c_void) {
    let mut bytes = Vec::new();
    // SAFETY: the caller's promise. PMIx 3 frees the value afterwards and later ones do not, so its
    // bytes are freed here, and it is left valid and empty.
    let answer = unsafe {
        if status == 0
            && let Some(value) = value
                .as_mut()
                .filter(|value| value.kind == TYPE_BYTE_OBJECT)
            && !value.data.bytes.start.is_null()
        {
            let ByteObject { start, len } = value.data.bytes;
            bytes.extend_from_slice(slice::from_raw_parts(start, len));
            value.data.whole = [0; 3];
            libc::free(start.cast_mut().cast());
        }
        Arc::from_raw(answer.cast::<Answer>())
    };
    *lock(&answer.0) = Some((status, bytes));
    answer.1.notify_one();
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;

    /// `PKG_CONFIG_PATH` chooses the header.
    #[test]
    fn layouts_and_constants_are_those_of_the_installed_header() {
        let flags = Command::new("pkg-config")
            .args(["--cflags", "pmix"])
            .output();
        let Some(flags) = flags.ok().filter(|flags| flags.status.success()) else {
            return eprintln!("skipped: PMIx's header is not installed");
        };
        let numbers = [
            ("sizeof(pmix_proc_t)", size_of::<Proc>()),
            ("offsetof(pmix_proc_t, rank)", offset_of!(Proc, rank)),
            ("sizeof(pmix_value_t)", size_of::<Value>()),
            ("sizeof(pmix_data_type_t)", size_of::<u16>()),
            ("offsetof(pmix_value_t, data)", offset_of!(Value, data)),
            (
                "offsetof(pmix_byte_object_t, size)",
                offset_of!(ByteObject, len),
            ),
            ("sizeof(pmix_info_t)", size_of::<Info>()),
            ("offsetof(pmix_info_t, flags)", offset_of!(Info, flags)),
            ("offsetof(pmix_info_t, value)", offset_of!(Info, value)),
            ("sizeof(pmix_scope_t)", size_of_val(&SCOPE_GLOBAL)),
            ("PMIX_GLOBAL", SCOPE_GLOBAL.into()),
            ("PMIX_RANK_WILDCARD", RANK_WILDCARD as usize),
            ("PMIX_BOOL", TYPE_BOOL.into()),
            ("PMIX_UINT32", TYPE_UINT32.into()),
            ("PMIX_BYTE_OBJECT", TYPE_BYTE_OBJECT.into()),
        ];
        let names = [
            ("PMIX_JOB_SIZE", JOB_SIZE),
            ("PMIX_COLLECT_DATA", COLLECT_DATA),
            ("PMIX_IMMEDIATE", IMMEDIATE),
        ];
        let facts = (numbers
            .iter()
            .map(|(theirs, ours)| format!("({theirs}) == {ours}")))
        .chain(names.map(|(theirs, ours)| format!("!__builtin_strcmp({theirs}, {ours:?})")));
        let mut cc = Command::new("cc")
            .args([
                "-fsyntax-only",
                "-include",
                "stddef.h",
                "-include",
                "pmix.h",
                "-xc",
                "-",
            ])
            .args(String::from_utf8_lossy(&flags.stdout).split_whitespace())
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        for fact in facts {
            writeln!(
                cc.stdin.as_mut().unwrap(),
                "_Static_assert({fact}, {fact:?});"
            )
            .unwrap();
        }
        assert!(cc.wait().unwrap().success());
    }
}

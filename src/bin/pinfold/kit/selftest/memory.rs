//! The kinds of memory that a case can start from.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Memory {
    Private,
    Split,
    Locked,
    GrowsDown,
    Mergeable,
    Collapsible,
    Thp,
    Hugetlb,
    HugetlbFile,
    LargeBlock,
    Heap,
    Break,
    ThreadStack,
    Foreign,
    Shared,
    SystemV,
    Memfd,
    PrivateFile,
    ReadZeros,
    ReadHugeZeros,
    ReadForked,
    ReadProtected,
    ReadPrivateFile,
    ReadSharedFile,
}

use Memory::*;

impl Memory {
    pub(super) fn name(self) -> &'static str {
        match self {
            Private => "private",
            Split => "two mappings",
            Locked => "locked",
            GrowsDown => "growing stack",
            Mergeable => "mergeable",
            Collapsible => "small pages",
            Thp => "THP",
            Hugetlb => "hugetlb",
            HugetlbFile => "hugetlb file",
            LargeBlock => "large malloc",
            Heap => "small malloc",
            Break => "brk",
            ThreadStack => "thread stack",
            Foreign => "another userfaultfd's",
            Shared => "shared",
            SystemV => "System V",
            Memfd => "memfd",
            PrivateFile => "private file",
            ReadZeros => "read-only key, zero page",
            ReadHugeZeros => "read-only key, huge zero page",
            ReadForked => "read-only key, shared with a child",
            ReadProtected => "read-only key, read-only mapping",
            ReadPrivateFile => "read-only key, private file",
            ReadSharedFile => "read-only key, shared file",
        }
    }

    /// Whether it is leased without write access, and left as it is until the change.
    pub(super) fn is_only_read(self) -> bool {
        self.name().starts_with("read-only key")
    }

    pub(super) fn suits_uffd(self) -> bool {
        let shared = matches!(
            self,
            Shared | SystemV | Memfd | HugetlbFile | ReadSharedFile
        );
        !shared && !matches!(self, Hugetlb | PrivateFile | ReadPrivateFile | Foreign)
    }

    pub(super) fn is_huge(self) -> bool {
        matches!(
            self,
            Collapsible | Thp | Hugetlb | HugetlbFile | ReadHugeZeros
        )
    }
}

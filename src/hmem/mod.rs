//! Host and device memory behind one typed interface.

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// Host memory.
    System,
    /// NVIDIA device memory.
    Cuda,
    /// Level Zero device memory.
    Ze,
    /// AMD device memory.
    Hip,
}

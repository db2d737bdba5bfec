//! The built-in kinds.

mod cuda;
mod hip;
mod system;
mod vendor;
mod ze;

pub(super) use {cuda::Cuda, hip::Hip, system::System, ze::Ze};

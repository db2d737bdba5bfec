//! The all-gather that publishing runs over.

mod exchange;
mod tcp;

pub use self::exchange::AllGather;
pub(super) use self::exchange::Exchange;
pub use self::tcp::TcpGather;

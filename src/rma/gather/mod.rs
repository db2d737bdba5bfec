//! The all-gather that publishing runs over.

mod exchange;
mod lobby;
mod lookup;
mod tcp;
mod within;

pub use self::exchange::AllGather;
pub(super) use self::exchange::Exchange;
pub use self::tcp::TcpGather;
#[allow(unused_imports)]
pub(super) use self::tcp::meeting_address;

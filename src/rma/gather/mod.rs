//! The all-gather that publishing runs over.

mod exchange;
mod lobby;
mod lookup;
mod pmix;
mod rounds;
mod shape;
mod tcp;
mod within;

pub use self::exchange::AllGather;
pub(super) use self::exchange::Exchange;
pub use self::pmix::PmixGather;
pub use self::tcp::TcpGather;
pub(super) use self::tcp::meeting_address;

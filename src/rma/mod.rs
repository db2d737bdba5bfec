//! Segments, and put and get between processes.
//!
//! | step | call | gives |
//! |---|---|---|
//! | join | [`Team::new`], [`Team::endpoint`] | an [`Endpoint`] |
//! | create | [`MemoryKind::allocate`], [`MemoryKind::at`] | a [`Segment`] |
//! | bind | [`Endpoint::bind`] | a [`Binding`] |
//! | publish, on every rank | [`Team::publish`], then [`Team::remote`] | a [`RemoteSegment`] |
//! | or with no collective call | [`Team::export`], [`Team::add_peer`], then [`Team::remote`] | the same |
//! | transfer | [`Endpoint::put`], [`Endpoint::get`], [`Endpoint::start`] | |
//! | say that it has arrived | [`Batch::notify`], [`Team::receive_notice`] | a [`Notice`] |
//!
//! [`Endpoint::attach`] creates, binds and publishes in one call.
//!
//! ```
//! use std::time::Duration;
//! use pinfold::rma::{MemoryKind, TcpGather, Team, TeamOptions};
//! use pinfold::space::Space;
//!
//! let (rank, size) = (0, 1);
//! let domain = pinfold::Domain::open(&pinfold::Config::default())?;
//! if size > 1 {
//!     domain.add_all_devices(&pinfold::NicOptions::default())?;
//! }
//! let mut gather = TcpGather::join("127.0.0.1:7471", rank, size, Duration::from_secs(60))?;
//! let team = Team::new(&domain, rank, size, &TeamOptions::default())?;
//! let endpoint = team.endpoint(&[])?;
//! let _segment = endpoint.attach(&MemoryKind::new(&domain, Space::Host)?, 1000, &mut gather)?;
//!
//! let next = team.remote((rank + 1) % size, 0)?;
//! endpoint.put(&next, 10, b"hello")?;
//! let mut back = [0; 5];
//! endpoint.get(&next, 10, &mut back)?;
//! assert_eq!(&back, b"hello");
//! gather.barrier()?;
//! # Ok::<(), pinfold::Error>(())
//! ```

mod announcement;
mod area;
mod atomic;
mod batch;
mod bindings;
mod deadline;
mod describe;
mod directory;
mod endpoint;
mod engine;
mod errors;
mod gather;
mod kind;
mod local;
mod member;
mod nic_set;
mod notice;
mod options;
mod peer;
mod prepare;
mod publish;
pub(crate) mod queue;
mod remote;
mod segment;
mod settings;
mod stats;
mod status;
mod team;
mod transfer;
mod transport;
mod turn;

pub use self::batch::Batch;
pub use self::endpoint::{Binding, Endpoint};
pub use self::gather::{AllGather, PmixGather, TcpGather};
pub use self::kind::MemoryKind;
pub(crate) use self::local::LocalMemory;
pub use self::local::{Sink, Source};
pub use self::notice::Notice;
pub use self::options::TeamOptions;
pub use self::remote::RemoteSegment;
pub use self::segment::Segment;
pub use self::stats::TeamStats;
pub use self::team::Team;
pub use self::transfer::Transfer;

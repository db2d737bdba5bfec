//! Word that a batch has arrived.

/// What a peer gave to [`Batch::notify`](super::Batch::notify).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notice {
    /// The sender's rank in this team. One that has not been added gets a rank too, which stays
    /// its own if it is added later.
    pub rank: u32,
    /// The sender's bytes.
    pub bytes: Vec<u8>,
}

impl Notice {
    /// The most bytes that one carries.
    pub const MAX_LEN: usize = 4096;
}

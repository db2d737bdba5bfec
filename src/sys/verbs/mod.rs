//! libibverbs, loaded on first use, and RDMA netlink.

//! GPU drivers, loaded on first use.

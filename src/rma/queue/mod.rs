//! Completion queues and queue pairs.

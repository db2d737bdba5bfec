//! A verbs protection domain as a NIC.

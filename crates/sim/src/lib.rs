//! Deterministic simulation of metasrv (internal).

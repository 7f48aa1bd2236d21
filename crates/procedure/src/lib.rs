//! Durable procedures with locks, poison keys, rollback and recovery.

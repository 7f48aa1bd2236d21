//! A fenced key-value store with group commit and leader election.

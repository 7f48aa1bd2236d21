//! Lock keys: names that procedures hold, shared or exclusively.

mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
pub(crate) use table::{LockTable, Ticket};

/// The set of locks that a procedure needs. They are granted all at once, in submission order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct LockKey(BTreeMap<String, Mode>);

/// Ordered by strength: the stronger wins when a name is asked for twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    Shared,
    Yielding,
    Exclusive,
}

impl Mode {
    pub(crate) fn is_exclusive(self) -> bool {
        self != Self::Shared
    }
}

impl LockKey {
    /// No locks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `name`, which others may hold shared too.
    pub fn shared(self, name: impl Into<String>) -> Self {
        self.with(name.into(), Mode::Shared)
    }

    /// Adds `name`, held alone.
    pub fn exclusive(self, name: impl Into<String>) -> Self {
        self.with(name.into(), Mode::Exclusive)
    }

    /// Adds `name`, held alone. While a paused procedure blocks the wait, later ones may pass on this name. Use it
    /// for a name that much unrelated work holds shared, such as a whole database.
    pub fn exclusive_yielding(self, name: impl Into<String>) -> Self {
        self.with(name.into(), Mode::Yielding)
    }

    /// Each name, and whether it is exclusive.
    pub fn iter(&self) -> impl Iterator<Item = (&str, bool)> {
        self.0.iter().map(|(name, mode)| (name.as_str(), mode.is_exclusive()))
    }

    /// Whether it names nothing.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        other.iter().all(|(name, exclusive)| self.0.get(name).is_some_and(|held| held.is_exclusive() || !exclusive))
    }

    pub(crate) fn union(self, other: Self) -> Self {
        other.0.into_iter().fold(self, |all, (name, mode)| all.with(name, mode))
    }

    fn with(mut self, name: String, mode: Mode) -> Self {
        let held = self.0.entry(name).or_insert(mode);
        *held = mode.max(*held);
        self
    }
}

//! When each foreign key is checked, as its definition and the transaction's `SET CONSTRAINTS` say.

use std::collections::BTreeMap;

use metasrv_catalog::{ConstraintMode, Deferral};

/// Its keys are the names of constraints, and `None` for `ALL`.
#[derive(Default)]
pub(super) struct Deferrals {
    is_deferred: BTreeMap<Option<String>, bool>,
    /// The statements that an `IMMEDIATE` followed, in order.
    checked_after: BTreeMap<Option<String>, Vec<u32>>,
}

impl Deferrals {
    pub fn set(&mut self, ConstraintMode { name, deferred }: &ConstraintMode, after_statement: u32) {
        if name.is_none() {
            self.is_deferred.clear();
        }
        self.is_deferred.insert(name.clone(), *deferred);
        if !deferred {
            self.checked_after.entry(name.clone()).or_default().push(after_statement);
        }
    }

    pub fn is_deferred(&self, name: &str, declared: Deferral) -> bool {
        let set = self.is_deferred.get(&Some(name.to_owned())).or(self.is_deferred.get(&None));
        declared != Deferral::NotDeferrable && set.copied().unwrap_or(declared == Deferral::InitiallyDeferred)
    }

    /// The statement after which a check is due that this statement has deferred.
    pub fn due_after(&self, name: &str, statement: u32) -> u32 {
        let first_later = |key: Option<String>| {
            let all = self.checked_after.get(&key)?;
            all.get(all.partition_point(|earlier| *earlier < statement)).copied()
        };
        [None, Some(name.to_owned())].into_iter().filter_map(first_later).min().unwrap_or(u32::MAX)
    }
}

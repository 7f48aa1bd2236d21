//! Poison keys: stored marks on resources whose state is in doubt.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::ProcedureId;

/// A resource that a procedure may leave in doubt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoisonKey {
    /// The resource's name.
    pub key: String,
    /// What those who are refused should do.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub remedy: String,
    /// What a repair needs to know.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub detail: Value,
}

impl PoisonKey {
    /// Names the resource. The procedure should hold an exclusive lock on it.
    pub fn new(key: impl Into<String>) -> Self {
        Self { key: key.into(), remedy: String::new(), detail: Value::Null }
    }

    /// Tells those who are refused what to do.
    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: remedy.into(), ..self }
    }

    /// Keeps what a repair needs to know, such as the parts affected.
    pub fn detail(self, detail: Value) -> Self {
        Self { detail, ..self }
    }
}

/// A poison that is set. It keeps its procedure in history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Poison {
    /// The resource in doubt.
    pub key: String,
    /// The procedure that set it.
    pub procedure_id: ProcedureId,
    /// Why the resource is in doubt.
    pub cause: String,
    /// From [`PoisonKey::remedy`].
    pub remedy: String,
    /// From [`PoisonKey::detail`].
    pub detail: Value,
    /// The details of later procedures that also stopped on the resource, such as a repair that was abandoned.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_details: Vec<Value>,
    /// When it was set, in milliseconds since the Unix epoch.
    pub since_ms: u64,
}

impl Poison {
    pub(crate) fn new(key: PoisonKey, procedure_id: ProcedureId, cause: &str, since_ms: u64) -> Self {
        let PoisonKey { key, remedy, detail } = key;
        Self { key, procedure_id, cause: cause.to_owned(), remedy, detail, later_details: Vec::new(), since_ms }
    }
}

impl fmt::Display for Poison {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} is poisoned by procedure {}: {}", self.key, self.procedure_id, self.cause)?;
        if self.remedy.is_empty() { Ok(()) } else { write!(formatter, ". {}", self.remedy) }
    }
}

/// What one commit does to the poisons.
#[derive(Default)]
pub(crate) struct PoisonEdit {
    /// The cause to set on all the procedure's poison keys.
    pub(crate) set: Option<String>,
    pub(crate) clear_own: bool,
    pub(crate) lift: BTreeSet<String>,
}

/// The whole new list of each owner that an edit touches. An owner's list is one stored value, so that any number
/// of keys fits in a transaction.
pub(crate) type PoisonLists = BTreeMap<ProcedureId, Vec<Poison>>;

#[derive(Clone, Default)]
pub(crate) struct PoisonTable {
    by_owner: PoisonLists,
    owners: BTreeMap<String, ProcedureId>,
}

impl PoisonTable {
    pub(crate) fn get(&self, key: &str) -> Option<&Poison> {
        self.by_owner.get(self.owners.get(key)?)?.iter().find(|poison| poison.key == key)
    }

    pub(crate) fn all(&self) -> Vec<Poison> {
        self.by_owner.values().flatten().cloned().collect()
    }

    pub(crate) fn count(&self, of_owner: impl Fn(ProcedureId) -> bool) -> usize {
        self.by_owner.iter().filter(|(owner, _)| of_owner(**owner)).map(|(_, list)| list.len()).sum()
    }

    pub(crate) fn is_owner(&self, id: ProcedureId) -> bool {
        self.by_owner.contains_key(&id)
    }

    pub(crate) fn plan(&self, edit: &PoisonEdit, id: ProcedureId, keys: &[PoisonKey], now_ms: u64) -> PoisonLists {
        let mut lists = PoisonLists::new();
        for owner in edit.lift.iter().filter_map(|key| self.owners.get(key)) {
            let kept = self.by_owner[owner].iter().filter(|poison| !edit.lift.contains(&poison.key));
            lists.entry(*owner).or_insert_with(|| kept.cloned().collect());
        }
        if let Some(cause) = &edit.set {
            // An earlier procedure's poison says more than a later one's, so it stays.
            let is_free = |key: &str| self.owners.get(key).is_none_or(|o| *o == id) || edit.lift.contains(key);
            let (free, taken): (Vec<_>, Vec<_>) = keys.iter().partition(|key| is_free(&key.key));
            lists.insert(id, free.into_iter().map(|key| Poison::new(key.clone(), id, cause, now_ms)).collect());
            for PoisonKey { key, detail, .. } in taken.into_iter().filter(|key| !key.detail.is_null()) {
                let owner = self.owners[key];
                let list = lists.entry(owner).or_insert_with(|| self.by_owner[&owner].clone());
                let earlier = list.iter_mut().find(|it| it.key == *key && !it.later_details.contains(detail));
                earlier.into_iter().for_each(|poison| poison.later_details.push(detail.clone()));
            }
        }
        if edit.clear_own {
            lists.insert(id, Vec::new());
        }
        lists.retain(|owner, list| !list.is_empty() || self.is_owner(*owner));
        lists
    }

    pub(crate) fn apply(&mut self, lists: &PoisonLists) {
        for poison in lists.keys().filter_map(|owner| self.by_owner.remove(owner)).flatten() {
            self.owners.remove(&poison.key);
        }
        for (owner, list) in lists.iter().filter(|(_, list)| !list.is_empty()) {
            self.owners.extend(list.iter().map(|poison| (poison.key.clone(), *owner)));
            self.by_owner.insert(*owner, list.clone());
        }
    }
}

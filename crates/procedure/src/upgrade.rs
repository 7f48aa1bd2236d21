//! Rewriting stored procedures before a [`Manager`](crate::Manager) starts, for a change that a loader cannot make by
//! itself: one that moves state between a dump, its poisons and other keys.

use std::collections::BTreeMap;

use metasrv_kv::{Term, WriteBatch};

use crate::record::Record;
use crate::{Dump, Poison, Procedure, ProcedureId, Result, StepError, stored};

/// A procedure that is live, or that has ended and still owns poisons.
pub struct StoredProcedure {
    record: Record,
    /// The poisons that it owns.
    pub poisons: Vec<Poison>,
}

impl StoredProcedure {
    /// All of them, except those whose records cannot be read.
    pub async fn all(term: &Term) -> Result<Vec<Self>> {
        let mut poisons = BTreeMap::<ProcedureId, Vec<Poison>>::new();
        for (key, bytes) in term.scan(stored::POISONS).await? {
            poisons.insert(stored::id_in(&key)?, stored::decode(&key, &bytes)?);
        }
        let mut entries = term.scan(stored::LIVE).await?;
        for key in poisons.keys().copied().map(stored::finished_key) {
            entries.extend(term.get(&key).await?.map(|bytes| (key, bytes)));
        }
        let records = entries.iter().filter_map(|(key, bytes)| Record::decode(key, bytes).ok());
        Ok(records
            .map(|record| Self { poisons: poisons.remove(&record.header.id).unwrap_or_default(), record })
            .collect())
    }

    /// Empties the dump of each finished procedure that `is_private` picks by its type and its dump.
    pub async fn forget_dumps(term: &Term, is_private: impl Fn(&str, &Dump) -> bool) -> Result<()> {
        let mut pages = term.pages(stored::FINISHED);
        while let Some(page) = pages.next().await? {
            let mut commits = Vec::new();
            for (key, bytes) in page {
                let Ok(mut record) = Record::decode(&key, &bytes) else { continue };
                if !record.body.forgets_dump && is_private(&record.header.type_name, &record.body.dump) {
                    (record.body.dump, record.body.forgets_dump) = (record.body.dump.emptied(), true);
                    record.header.poison_keys.clear();
                    let mut batch = WriteBatch::new();
                    batch.put(key, record.encode());
                    commits.push(term.submit(batch)?);
                }
            }
            futures::future::try_join_all(commits).await?;
        }
        Ok(())
    }

    /// Its id.
    pub fn id(&self) -> ProcedureId {
        self.record.header.id
    }

    /// Whether it has yet to end.
    pub fn is_live(&self) -> bool {
        self.record.body.end.is_none()
    }

    /// Its type, and its state.
    pub fn dump(&self) -> (&str, &Dump) {
        (&self.record.header.type_name, &self.record.body.dump)
    }

    /// Gives it the state, the step and the poison keys of `procedure`.
    pub fn replace(&mut self, procedure: &dyn Procedure) -> Result<(), StepError> {
        self.record.replace(procedure)
    }

    /// The type and the state of each child that has yet to start.
    pub fn children(&mut self) -> impl Iterator<Item = (&str, &mut Dump)> {
        self.record.body.children.iter_mut().filter_map(|child| Some((child.type_name.as_str(), child.dump.as_mut()?)))
    }

    /// The writes that store it as it now is.
    pub fn writes(&self) -> WriteBatch {
        let (id, mut batch) = (self.id(), WriteBatch::new());
        batch.put(if self.is_live() { stored::live_key(id) } else { stored::finished_key(id) }, self.record.encode());
        match self.poisons.is_empty() {
            true => batch.delete(stored::poison_key(id)),
            false => batch.put(stored::poison_key(id), stored::encode(&self.poisons)),
        };
        batch
    }
}

//! Each database's log and, for a fleet, its shards: what is stored, and what was last seen of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use metasrv_catalog::fleet::{SchemaObject, ShardScript, Span};
use metasrv_catalog::job::Connection;
use metasrv_kv::{MAX_WRITE_KEYS, Term, WriteBatch};
use metasrv_plan::{PlanError, PlanErrorKind};
use metasrv_procedure::Context;
use metasrv_types::{DatabaseName, NodeId, ObjectId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{TermState, stored};
use crate::Result;
use crate::limits::MAX_KEPT_SCRIPT_BYTES;
use crate::migration::{Entry, Log, Script};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Shard {
    pub id: u64,
    pub database: ObjectId,
    pub name: String,
    pub connection: Connection,
    /// Empty for a whole database.
    pub schema: String,
}

/// A database at one moment. A managed one has no shards.
#[derive(Clone, Default)]
pub(crate) struct Fleet {
    pub id: ObjectId,
    pub name: String,
    /// In the order in which they joined.
    pub shards: Vec<Arc<Shard>>,
    pub log: Log,
}

/// While a shard has this stamp, its schema is what it was when the stamp was read.
#[derive(Clone)]
pub(crate) struct Seen {
    pub stamp: String,
    /// Absent if the stamp was read just after a change, whose result is taken on trust.
    pub digest: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Current,
    /// It lacks a change, or has one that is staged and not ended.
    Behind,
    /// It has a change that the store does not know, as after a restore.
    Ahead,
    /// Its record is missing, or is another shard's.
    Unknown,
    Drifted,
    Unreachable(String),
}

#[derive(Clone, Debug)]
pub struct ShardStatus {
    pub name: String,
    pub url: String,
    pub schema: Option<String>,
    pub standing: Standing,
    pub position: Option<u64>,
    /// Of the newest migration that it has.
    pub version: Option<String>,
    /// What is wrong, and the way out.
    pub detail: Option<String>,
}

#[derive(Clone, Debug)]
pub struct FleetStatus {
    pub database: String,
    pub shards: Vec<ShardStatus>,
    /// The position of a shard that has every change.
    pub head: u64,
    pub seen_ms: u64,
}

impl Standing {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Behind => "behind",
            Self::Ahead | Self::Unknown | Self::Drifted => "drifted",
            Self::Unreachable(_) => "unreachable",
        }
    }
}

#[derive(Default)]
pub(crate) struct Fleets {
    stored: Mutex<BTreeMap<ObjectId, Fleet>>,
    /// By shard.
    pub seen: Mutex<BTreeMap<u64, Seen>>,
    /// The node that last served each site, and so has a connection to it.
    pub hosts: Mutex<BTreeMap<(ObjectId, Connection), NodeId>>,
    pub statuses: Mutex<BTreeMap<ObjectId, Arc<FleetStatus>>>,
    /// Until when the next file of a `migrate` goes on from the last one, without a look at the schemas.
    pub sequels: Mutex<BTreeMap<ObjectId, Instant>>,
}

impl Fleets {
    pub(super) async fn load(term: &Term) -> Result<Self> {
        let (shards, entries) = (stored::scan::<Shard>(term, stored::SHARDS), stored::scan(term, stored::LOG_ENTRIES));
        let (mut shards, mut entries): (_, Vec<(_, Entry)>) = futures::future::try_join(shards, entries).await?;
        shards.sort_unstable_by_key(|(id, _)| *id);
        entries.sort_unstable_by_key(|(_, entry)| entry.from);
        let mut fleets = BTreeMap::<_, Fleet>::new();
        shards.into_iter().for_each(|(_, shard)| fleets.entry(shard.database).or_default().shards.push(shard.into()));
        entries.into_iter().for_each(|(_, entry)| fleets.entry(entry.database).or_default().log.put(entry.into()));
        Ok(Self { stored: Mutex::new(fleets), ..Self::default() })
    }

    pub(crate) fn with_shards(&self) -> Vec<ObjectId> {
        self.stored.lock().iter().filter(|(_, fleet)| !fleet.shards.is_empty()).map(|(id, _)| *id).collect()
    }
}

fn script_key(database: ObjectId, script: u64) -> String {
    format!("{}{database}/{script}", stored::FLEET_FILES)
}

fn objects_key(database: ObjectId) -> String {
    format!("{}{database}/objects", stored::FLEET_FILES)
}

/// The newest scripts, as many as the limit allows.
fn kept_scripts<'a>(newest_first: impl Iterator<Item = &'a Entry>) -> BTreeSet<u64> {
    let (mut kept, mut bytes) = (BTreeSet::new(), 0);
    for script in newest_first.filter_map(|entry| entry.script) {
        bytes += if kept.contains(&script.id) { 0 } else { script.bytes };
        if bytes > MAX_KEPT_SCRIPT_BYTES && !kept.is_empty() {
            break;
        }
        kept.insert(script.id);
    }
    kept
}

impl TermState {
    /// Any database, with its log.
    pub(crate) fn logged(&self, name: &str) -> Result<Fleet, PlanError> {
        let missing =
            || PlanError::new(PlanErrorKind::NotFound, format!("database {} does not exist", DatabaseName(name)));
        let id = self.catalog.read().catalog.database(name).ok_or_else(missing)?.id;
        Ok(Fleet { id, name: name.to_owned(), ..self.fleets.stored.lock().get(&id).cloned().unwrap_or_default() })
    }

    pub(crate) fn is_fleet(&self, name: &str) -> bool {
        self.catalog.read().catalog.database(name).is_some_and(|database| database.fleet)
    }

    pub(crate) fn fleet(&self, name: &str) -> Result<Fleet, PlanError> {
        self.logged(name).ok().filter(|_| self.is_fleet(name)).ok_or_else(|| {
            let (kind, what) = match self.logged(name) {
                Ok(_) => (PlanErrorKind::Invalid, "is managed, and no fleet"),
                Err(_) => (PlanErrorKind::NotFound, "does not exist"),
            };
            let name = DatabaseName(name);
            let fix = "Name a fleet with --db, or create one with: CREATE DATABASE name WITH (fleet = true)";
            PlanError::new(kind, format!("database {name} {what}. {fix}"))
        })
    }

    /// The next entry of a database's log, of one span.
    pub(crate) fn next_entry(&self, context: &Context, fleet: &Fleet, by: &str) -> Entry {
        Entry {
            id: self.catalog.next_id(),
            database: fleet.id,
            from: fleet.log.head(),
            spans: vec![Span::default()],
            procedure: context.procedure_id(),
            by: by.to_owned(),
            at_ms: self.now_micros().unsigned_abs() / 1_000,
            migration: None,
            done: None,
            script: None,
            rolling: None,
            withdraws: false,
            digest: None,
        }
    }

    fn stage_edit(
        self: &Arc<Self>,
        context: &mut Context,
        mut batch: WriteBatch,
        database: ObjectId,
        edit: impl FnOnce(&mut Fleet) + Send + 'static,
    ) {
        let state = self.clone();
        batch.on_applied(move || edit(state.fleets.stored.lock().entry(database).or_default()));
        context.stage(batch);
        self.stage_ids(context);
    }

    pub(crate) fn stage_shard(self: &Arc<Self>, context: &mut Context, shard: Arc<Shard>, is_member: bool) {
        let (mut batch, key, state) = (WriteBatch::new(), stored::key(stored::SHARDS, shard.id), self.clone());
        if is_member {
            batch.put(key, stored::encode(&shard))
        } else {
            batch.delete(key)
        };
        self.stage_edit(context, batch, shard.database, move |fleet| {
            fleet.shards.retain(|other| other.id != shard.id);
            if is_member {
                fleet.shards.push(shard);
            } else {
                state.fleets.seen.lock().remove(&shard.id);
                state.fleets.hosts.lock().remove(&(shard.database, shard.connection.clone()));
                state.fleets.statuses.lock().remove(&shard.database);
                state.fleets.sequels.lock().remove(&shard.database);
            }
        });
    }

    /// Adds an entry to `fleet`'s log, or rewrites one, and lets the oldest scripts go.
    pub(crate) fn stage_entry(self: &Arc<Self>, context: &mut Context, fleet: &mut Fleet, entry: Entry) {
        let kept = |log: &Log| kept_scripts(log.0.iter().rev().map(Arc::as_ref));
        let (mut batch, entry, kept_before) = (WriteBatch::new(), Arc::new(entry), kept(&fleet.log));
        batch.put(stored::key(stored::LOG_ENTRIES, entry.id), stored::encode(&entry));
        fleet.log.put(entry.clone());
        let outdated: Vec<_> = kept_before.difference(&kept(&fleet.log)).map(|id| script_key(fleet.id, *id)).collect();
        let term = self.term.clone();
        self.stage_edit(context, batch, fleet.id, move |fleet| {
            fleet.log.put(entry);
            delete(&term, outdated);
        });
    }

    /// For the last entry, which no shard has.
    pub(crate) fn stage_withdrawal(self: &Arc<Self>, context: &mut Context, fleet: &mut Fleet) {
        let (Some(entry), mut batch) = (fleet.log.0.pop(), WriteBatch::new()) else { return };
        batch.delete(stored::key(stored::LOG_ENTRIES, entry.id));
        self.stage_edit(context, batch, fleet.id, |fleet| drop(fleet.log.0.pop()));
    }

    pub(crate) fn stage_script(self: &Arc<Self>, context: &mut Context, fleet: &Fleet, script: &ShardScript) -> Script {
        let (mut batch, id, bytes) = (WriteBatch::new(), self.catalog.next_id(), stored::encode(script));
        let script = Script { id, bytes: bytes.len() };
        batch.put(script_key(fleet.id, id), bytes);
        self.stage_edit(context, batch, fleet.id, |_| {});
        script
    }

    /// Deletes a script, unless the log has some of it.
    pub(crate) fn stage_script_removal(&self, context: &mut Context, fleet: &Fleet, script: Script) {
        if !fleet.log.0.iter().any(|entry| entry.script == Some(script)) {
            let mut batch = WriteBatch::new();
            batch.delete(script_key(fleet.id, script.id));
            context.stage(batch);
        }
    }

    /// Deletes the scripts that abandoned changes have left. The caller holds the fleet's lock.
    pub(crate) async fn sweep_scripts(&self, fleet: &Fleet) -> Result<()> {
        let kept = kept_scripts(fleet.log.0.iter().rev().map(Arc::as_ref));
        let kept: BTreeSet<_> =
            kept.iter().map(|id| script_key(fleet.id, *id)).chain([objects_key(fleet.id)]).collect();
        let mut pages = self.term.pages(format!("{}{}/", stored::FLEET_FILES, fleet.id));
        while let Some(page) = pages.next().await? {
            delete(&self.term, page.into_iter().map(|(key, _)| key).filter(|key| !kept.contains(key)).collect());
        }
        Ok(())
    }

    pub(crate) async fn script(&self, database: ObjectId, script: Script) -> Result<Option<ShardScript>> {
        stored::get(&self.term, &script_key(database, script.id)).await
    }

    pub(crate) fn stage_objects(&self, context: &mut Context, fleet: &Fleet, digest: &str, objects: &[SchemaObject]) {
        let mut batch = WriteBatch::new();
        batch.put(objects_key(fleet.id), stored::encode(&(digest, objects)));
        context.stage(batch);
    }

    /// The objects that were last recorded, if they have this digest.
    pub(crate) async fn objects(&self, database: ObjectId, digest: &str) -> Result<Option<Vec<SchemaObject>>> {
        let stored: Option<(String, _)> = stored::get(&self.term, &objects_key(database)).await?;
        Ok(stored.filter(|(own, _)| own == digest).map(|(_, objects)| objects))
    }

    /// Nobody waits for the deletes. The entries go last, so the next leader finds whatever is left.
    pub(super) fn forget_dropped_logs(self: &Arc<Self>) {
        let catalog = self.catalog.snapshot();
        let mut stored = self.fleets.stored.lock();
        let dropped: Vec<_> = stored.keys().copied().filter(|id| catalog.object(*id).is_none()).collect();
        for (id, fleet) in dropped.into_iter().filter_map(|id| stored.remove_entry(&id)) {
            let state = self.clone();
            tokio::spawn(async move {
                if state.sweep_scripts(&Fleet { id, ..Fleet::default() }).await.is_ok() {
                    let entries = fleet.log.0.iter().map(|entry| stored::key(stored::LOG_ENTRIES, entry.id));
                    delete(&state.term, [objects_key(id)].into_iter().chain(entries).collect());
                }
            });
        }
    }
}

fn delete(term: &Term, keys: Vec<String>) {
    for keys in keys.chunks(MAX_WRITE_KEYS) {
        let mut batch = WriteBatch::new();
        keys.iter().for_each(|key| _ = batch.delete(key));
        drop(term.submit(batch));
    }
}

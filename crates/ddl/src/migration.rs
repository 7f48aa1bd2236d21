//! A database's log of changes, and which migration may come next.
//!
//! A fleet's log has every change, since it brings shards forward. A managed database's has only migrations. An entry is
//! written in the commit of its transaction, so a file of several transactions has several.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::fleet::{Span, change_id};
use metasrv_procedure::ProcedureId;
use metasrv_types::ObjectId;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::limits::MAX_MIGRATION_TEXT_BYTES;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Migration {
    pub version: String,
    /// With the checksum, that of the up file, whatever the direction.
    pub file: String,
    pub checksum: String,
    pub direction: Direction,
    /// The version that must be the newest applied, since only the client knows how versions are ordered.
    pub after: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Up,
    /// It is recorded as applied, and nothing runs.
    Baseline,
    Down,
    /// It has no place in the order, and runs again whenever its checksum changes.
    Repeat,
}

impl Migration {
    pub(crate) fn summary(&self) -> String {
        let verb = match self.direction {
            Direction::Up | Direction::Repeat => "migration",
            Direction::Baseline => "baseline",
            Direction::Down => "undo",
        };
        format!("{verb} {}", self.file)
    }
}

/// A migration that is applied, or on its way up or down.
#[derive(Clone, Debug)]
pub struct MigrationInfo {
    pub migration: Migration,
    /// `applied`, `baseline`, `partial`, `rolling` or `undoing`.
    pub state: &'static str,
    pub at_ms: u64,
    pub by: String,
    pub procedure: ProcedureId,
    /// Where its last entry leads.
    position: u64,
}

impl MigrationInfo {
    /// Whether a shard at this position has all of it.
    pub fn is_at(&self, position: u64) -> bool {
        self.state != "partial" && (position >= self.position) != (self.state == "undoing")
    }
}

/// How much of a file has committed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Done {
    pub statements: usize,
    /// Of those statements, so that the rest of the file may be mended and run.
    digest: String,
}

impl Done {
    pub fn then(&self, statement: &str) -> Self {
        Self { statements: self.statements + 1, digest: digest([self.digest.as_str(), statement]) }
    }
}

pub(crate) fn digest<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    let hash = texts.into_iter().fold(Sha256::new(), |hash, text| hash.chain_update(text).chain_update([0]));
    hash.finalize().iter().take(16).map(|byte| format!("{byte:02x}")).collect()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub id: u64,
    pub database: ObjectId,
    /// The position before it. Each span adds one.
    pub from: u64,
    /// Only a rollout has several.
    pub spans: Vec<Span>,
    pub procedure: ProcedureId,
    pub by: String,
    pub at_ms: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub migration: Option<Migration>,
    /// Present if more of the file is to come.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub done: Option<Done>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<Script>,
    /// Until every shard has it, the digest of its statements, by which a repeat is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rolling: Option<String>,
    /// It takes back the rollout before it. A shard that has none of that skips both.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub withdraws: bool,
    /// Of the schema that it left. While `migrate` goes from file to file, that is not read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
}

/// The statements that the spans are of, which are stored apart.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Script {
    pub id: u64,
    pub bytes: usize,
}

impl Entry {
    pub fn to(&self) -> u64 {
        self.from + self.spans.len() as u64
    }

    pub fn changes(&self) -> Vec<String> {
        (self.from + 1..=self.to()).map(|position| change_id(self.procedure, position)).collect()
    }

    fn is_complete(&self) -> bool {
        self.done.is_none() && self.rolling.is_none()
    }
}

#[derive(Clone, Default)]
pub(crate) struct Log(pub Vec<Arc<Entry>>);

pub(crate) enum Admitted {
    /// There is nothing to do.
    Already,
    After(Done),
}

impl Log {
    pub fn head(&self) -> u64 {
        self.0.last().map_or(0, |entry| entry.to())
    }

    /// The index of the entry that leads to this position.
    pub fn index_of(&self, position: u64) -> Option<usize> {
        let index = self.0.partition_point(|entry| entry.to() < position);
        self.0.get(index).filter(|entry| entry.from < position).map(|_| index)
    }

    pub fn at(&self, position: u64) -> Option<&Arc<Entry>> {
        self.index_of(position).map(|index| &self.0[index])
    }

    pub fn has(&self, change: &str) -> bool {
        let position = change.rsplit_once(':').and_then(|(_, position)| position.parse().ok());
        position.is_some_and(|to| self.at(to).is_some_and(|entry| change_id(entry.procedure, to) == change))
    }

    pub fn digest_at(&self, position: u64) -> Option<&String> {
        self.at(position).filter(|entry| entry.to() == position)?.digest.as_ref()
    }

    /// The rollout that some shards lack.
    pub fn rollout(&self) -> Option<&Arc<Entry>> {
        self.0.last().filter(|entry| entry.rolling.is_some())
    }

    /// Takes the place of any entry that starts where this one does.
    pub fn put(&mut self, entry: Arc<Entry>) {
        match self.0.binary_search_by_key(&entry.from, |it| it.from) {
            Ok(index) => self.0[index] = entry,
            Err(index) => self.0.insert(index, entry),
        }
    }

    /// The last entry of each migration, in the order in which they were applied.
    fn standing(&self) -> Vec<(&Entry, &Migration)> {
        let mut found = BTreeMap::<&str, (usize, &Entry, &Migration)>::new();
        for (index, entry) in self.0.iter().enumerate() {
            let is_forgotten = self.0.get(index + 1).is_some_and(|next| next.withdraws && next.migration.is_none());
            let Some(migration) = entry.migration.as_ref().filter(|_| !is_forgotten) else { continue };
            let first = found.remove(migration.version.as_str()).map_or(index, |(first, ..)| first);
            if migration.direction != Direction::Down || !entry.is_complete() {
                found.insert(&migration.version, (first, entry, migration));
            }
        }
        let mut found: Vec<_> = found.into_values().collect();
        found.sort_unstable_by_key(|(first, ..)| *first);
        found.into_iter().map(|(_, entry, migration)| (entry, migration)).collect()
    }

    pub fn migrations(&self) -> Vec<MigrationInfo> {
        let describe = |(entry, migration): (&Entry, &Migration)| MigrationInfo {
            migration: migration.clone(),
            state: match migration.direction {
                Direction::Down => "undoing",
                _ if entry.rolling.is_some() => "rolling",
                _ if entry.done.is_some() => "partial",
                Direction::Baseline => "baseline",
                Direction::Up | Direction::Repeat => "applied",
            },
            at_ms: entry.at_ms,
            by: entry.by.clone(),
            procedure: entry.procedure,
            position: entry.to(),
        };
        self.standing().into_iter().map(describe).collect()
    }

    pub fn admit(&self, migration: &Migration) -> Result<Admitted, String> {
        let Migration { version, file, checksum, direction, after } = migration;
        if [version, file, checksum].iter().any(|text| text.is_empty() || text.len() > MAX_MIGRATION_TEXT_BYTES) {
            return Err(format!(
                "a migration needs a version, a file and a checksum of up to {MAX_MIGRATION_TEXT_BYTES} bytes"
            ));
        }
        let standing = self.standing();
        let own = standing.iter().find(|(_, it)| it.version == *version);
        let newest = standing.iter().rfind(|(_, it)| it.direction != Direction::Repeat);
        let afresh = Ok(Admitted::After(Done::default()));
        let resumed = |entry: &Entry| Ok(Admitted::After(entry.done.clone().unwrap_or_default()));
        match (direction, own, newest) {
            (Direction::Down, None, _) => Ok(Admitted::Already),
            (Direction::Down, Some(_), Some((_, newest))) if newest.version != *version => {
                Err(format!("{file} cannot be undone before {}, which is newer", newest.file))
            }
            (Direction::Down, Some((entry, last)), _) if last.direction == Direction::Down => resumed(entry),
            (Direction::Down, Some(_), _) | (Direction::Repeat, None, _) => afresh,
            (_, Some((_, last)), _) if last.direction == Direction::Down => {
                Err(format!("{file} is partly undone. Finish that first, with --down-to"))
            }
            (Direction::Baseline, Some((entry, _)), _) if !entry.is_complete() => afresh,
            (_, Some((entry, _)), _) if !entry.is_complete() => resumed(entry),
            (_, Some((_, last)), _) if last.checksum == *checksum => Ok(Admitted::Already),
            (Direction::Repeat, Some(_), _) => afresh,
            (_, Some(_), _) => Err(format!("{file} was edited after version {version} was applied")),
            (_, None, Some((entry, newest))) if !entry.is_complete() => {
                Err(format!("{file} must wait for {}, which is unfinished", newest.file))
            }
            (_, None, newest) if newest.map(|(_, it)| &it.version) == after.as_ref() => afresh,
            (_, None, newest) => Err(format!(
                "{file} follows version {}, and the newest applied is {}",
                after.as_deref().unwrap_or("none"),
                newest.map_or("none", |(_, it)| &it.version)
            )),
        }
    }
}

/// For a file whose start no longer matches what is done of it.
pub(crate) fn edited_start(file: &str, done: &Done) -> String {
    format!(
        "the first {} statements of {file} have committed, and were edited since. Put them back as they were, or finish \
         the file by hand and record it with --baseline",
        done.statements
    )
}

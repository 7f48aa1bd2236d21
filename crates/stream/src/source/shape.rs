//! What a source table looked like when it was last copied.
//!
//! The log does not tell of rows that a change of type rewrote, of an enum label that was renamed, of a partition that
//! came or went, or of changes that the publication held back. Each of those rewrites some row of PostgreSQL's catalog.
//! So a reader stores the versions of those rows, and copies the table again when one differs.

use std::collections::BTreeMap;

use metasrv_catalog::job::EventColumn;
use metasrv_types::quote_identifier;
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::{Feed, TableFacts};
use crate::postgres::Session;
use crate::{Error, Result, postgres};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shape {
    oid: u32,
    membership: u32,
    /// For each column in use: its number, its type and its type's modifier.
    columns: BTreeMap<String, (i16, u32, i32)>,
    /// By the words for each part of the table.
    #[serde(default)]
    versions: BTreeMap<String, String>,
}

impl Shape {
    /// Refuses a table that cannot feed the job at all.
    pub async fn load(client: &Session, feed: Feed<'_>) -> Result<(Self, TableFacts)> {
        let facts = TableFacts::load(client, &feed.source.table, Some(feed.slot()?)).await?;
        facts.check_feeds(feed)?;
        let mut versions = BTreeMap::from([("a partition".to_owned(), facts.partitions_version.clone())]);
        versions.extend(facts.primary_key.iter().map(|key| ("the primary key".to_owned(), key.oid.to_string())));
        versions.extend(facts.publication.iter().map(|it| ("the publication".to_owned(), it.version.clone())));
        let mut columns = BTreeMap::new();
        for it in feed.table.columns.iter().filter_map(|column| facts.column(&column.name)) {
            columns.insert(it.name.clone(), (it.number, it.type_oid, modifier(it.type_oid, it.type_modifier)));
            versions.insert(column(&it.name), format!("{} {}", it.version, it.type_version));
        }
        Ok((Self { oid: facts.oid, membership: facts.membership(feed)?, columns, versions }, facts))
    }

    /// The shape that the table had when its slot was made.
    pub fn first(facts: &TableFacts) -> Option<Self> {
        serde_json::from_str(facts.publication.as_ref()?.first_shape.as_ref()?).ok()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a shape has only string keys")
    }

    /// Fails if the source no longer has this shape. The next attempt then starts a snapshot.
    pub async fn verify(&self, client: &Session, feed: Feed<'_>) -> Result<()> {
        let Some(cause) = self.difference(&Self::load(client, feed).await?.0, feed) else { return Ok(()) };
        Err(Error::passing(cause).with_fix("Wait: the table is copied again"))
    }

    /// Only what both shapes know of is compared, since the streamed table may have gained or lost columns.
    pub fn difference(&self, now: &Self, feed: Feed<'_>) -> Option<String> {
        fn first_changed<'a, T: PartialEq>(old: &BTreeMap<String, T>, new: &'a BTreeMap<String, T>) -> Option<&'a str> {
            new.iter().find(|(name, new)| old.get(*name).is_some_and(|old| old != *new)).map(|(name, _)| name.as_str())
        }
        let table = postgres::quoted(&feed.source.table);
        if now.oid != self.oid || now.membership != self.membership {
            return Some(format!("source table {table} was replaced, or left its publication for a time"));
        }
        let part = first_changed(&self.columns, &now.columns).map(column);
        let part = part.or_else(|| first_changed(&self.versions, &now.versions).map(str::to_owned))?;
        Some(format!("{part} of source table {table} has changed"))
    }

    /// Whether a column in the log has the type that it has now.
    pub fn has_type_of(&self, column: &EventColumn) -> bool {
        let logged = (column.type_oid, modifier(column.type_oid, column.type_modifier));
        self.columns.get(&column.name).is_none_or(|&(_, type_oid, modifier)| (type_oid, modifier) == logged)
    }
}

fn column(name: &str) -> String {
    format!("column {}", quote_identifier(name))
}

/// A `varchar` of another length is read alike.
fn modifier(type_oid: u32, modifier: i32) -> i32 {
    if type_oid == Type::VARCHAR.oid() { -1 } else { modifier }
}

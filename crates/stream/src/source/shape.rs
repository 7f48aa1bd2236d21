//! What a source table looked like when it was copied. The log does not tell of a table or a column that was replaced
//! by another of the same name, nor of rows that a change of type rewrote, so a reader stores this and compares.

use std::collections::BTreeMap;

use metasrv_catalog::job::EventColumn;
use metasrv_types::quote_identifier;
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::{Feed, TableFacts};
use crate::{Result, postgres};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub oid: u32,
    membership: u32,
    key: Vec<String>,
    /// For each column in use: its number, its type and its type's modifier.
    columns: BTreeMap<String, (i16, u32, i32)>,
}

impl Shape {
    /// Refuses a table that cannot feed the job at all.
    pub async fn load(client: &Client, feed: Feed<'_>) -> Result<(Self, TableFacts)> {
        let slot = feed.slot()?;
        let facts = TableFacts::load(client, &feed.source.table, Some(slot)).await?;
        facts.check_feeds(feed)?;
        let used = feed.table.columns.iter().filter_map(|column| facts.column(&column.name));
        let columns = used.map(|column| {
            (column.name.clone(), (column.number, column.type_oid, modifier(column.type_oid, column.type_modifier)))
        });
        let key = facts.key().into_iter().map(str::to_owned).collect();
        Ok((Self { oid: facts.oid, membership: facts.membership(feed)?, key, columns: columns.collect() }, facts))
    }

    /// Checks that the source still has this shape.
    pub async fn verify(&self, client: &Client, feed: Feed<'_>) -> Result<()> {
        self.check_same(&Self::load(client, feed).await?.0, feed)
    }

    pub fn check_same(&self, now: &Self, feed: Feed<'_>) -> Result<()> {
        let table = postgres::quoted(&feed.source.table);
        let changed_column = now.columns.iter().find_map(|(name, new)| {
            let old = self.columns.get(name).filter(|old| *old != new)?;
            let change = if old.0 == new.0 { "changed its type" } else { "was dropped and added again" };
            Some(format!("column {} of source table {table} {change}", quote_identifier(name)))
        });
        let cause = match changed_column {
            _ if now.oid != self.oid => format!("source table {table} was replaced by another of the same name"),
            _ if now.membership != self.membership => format!("source table {table} left its publication for a time"),
            _ if now.key != self.key => format!("the primary key of source table {table} changed"),
            Some(cause) => cause,
            None => return Ok(()),
        };
        Err(feed.outdated(cause))
    }

    /// Whether a column in the log has the type that it had when the table was copied.
    pub fn has_type_of(&self, column: &EventColumn) -> bool {
        let logged = (column.type_oid, modifier(column.type_oid, column.type_modifier));
        self.columns.get(&column.name).is_none_or(|&(_, type_oid, modifier)| (type_oid, modifier) == logged)
    }
}

/// A new length for a `varchar` changes no value.
fn modifier(type_oid: u32, modifier: i32) -> i32 {
    if type_oid == Type::VARCHAR.oid() { -1 } else { modifier }
}

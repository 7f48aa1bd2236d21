//! A sink's table as PostgreSQL has it. It may be one that the user made, with other types and further keys.

use std::collections::BTreeMap;

use metasrv_types::{DataType, quote_identifier};
use tokio_postgres::GenericClient;

use super::statements::Layout;
use crate::error::{Error, Result};
use crate::postgres::{builtin, counts_cents};

const COLUMNS: &str = "
    SELECT attname::text, format_type(atttypid, -1), format_type(type, modifier), is_built_in,
           NOT (is_built_in OR is_enum) OR coalesce(NOT collisdeterministic, false),
           attnotnull AND NOT atthasdef AND attidentity = ''
      FROM pg_attribute a LEFT JOIN pg_collation c ON c.oid = attcollation, LATERAL (
               WITH RECURSIVE chain (type, modifier) AS (
                   SELECT atttypid, atttypmod
                   UNION ALL
                   SELECT typbasetype, typtypmod FROM chain JOIN pg_type t ON t.oid = type AND typtype = 'd')
               SELECT type, modifier, typnamespace = 'pg_catalog'::regnamespace, typtype = 'e'
                 FROM chain JOIN pg_type t ON t.oid = type WHERE typtype <> 'd'
           ) base (type, modifier, is_built_in, is_enum)
     WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped";

/// A foreign key, at either end, has triggers.
const MINDS_ORDER: &str = "
    SELECT relhastriggers OR relkind = 'p'
           OR (SELECT count(*) FROM pg_index WHERE indrelid = c.oid AND (indisunique OR indisexclusion)) > 1
      FROM pg_class c WHERE oid = to_regclass($1)";

const VERSION: &str =
    "SELECT string_agg(xmin::text, ' ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = to_regclass($1)";

pub(super) struct TargetFacts {
    /// One for each column that the sink writes.
    pub columns: Vec<TargetColumn>,
    /// Whether a row's earlier versions, or the order of rows, can decide whether a write succeeds.
    pub minds_order: bool,
    pub version: Option<String>,
}

pub(super) struct TargetColumn {
    /// As SQL, without a modifier.
    pub cast_type: String,
    /// `None` unless it is built in.
    pub data_type: Option<DataType>,
    /// Two different texts may be equal in it, as in `citext`.
    pub is_loose: bool,
}

impl TargetFacts {
    pub async fn load(client: &(impl GenericClient + Sync), layout: &Layout<'_>) -> Result<Self> {
        let (table, mut found) = (layout.table, BTreeMap::<String, (TargetColumn, bool)>::new());
        let version = Self::version(client, table).await?;
        for row in client.query(COLUMNS, &[&table]).await? {
            let data_type = if row.try_get(3)? { builtin(row.try_get(2)?) } else { None };
            let column = TargetColumn { cast_type: row.try_get(1)?, data_type, is_loose: row.try_get(4)? };
            found.insert(row.try_get(0)?, (column, row.try_get(5)?));
        }
        let mut columns = Vec::new();
        for column in layout.columns {
            let name = quote_identifier(&column.name);
            let Some((target, _)) = found.remove(&column.name) else {
                let fix = format!("In PostgreSQL, run: ALTER TABLE {table} ADD COLUMN {name} {}", column.data_type);
                return Err(Error::refused(format!("PostgreSQL table {table} has no column {name}"), fix));
            };
            let is_money = target.data_type.as_ref().is_some_and(|it| *it.element() == DataType::Money);
            if is_money && !counts_cents(client).await? {
                let cause = format!("column {name} of PostgreSQL table {table} is money that is not counted in cents");
                return Err(Error::refused(cause, "Leave the column out of the sink, or make it numeric there"));
            }
            columns.push(target);
        }
        if let Some((name, _)) = found.iter().find(|(_, (_, is_required))| *is_required) {
            let name = quote_identifier(name);
            let cause = format!("PostgreSQL table {table} requires column {name}, which the sink does not write");
            let fix = format!("In PostgreSQL, run: ALTER TABLE {table} ALTER COLUMN {name} DROP NOT NULL");
            return Err(Error::refused(cause, fix));
        }
        Ok(Self { columns, minds_order: client.query_one(MINDS_ORDER, &[&table]).await?.try_get(0)?, version })
    }

    /// Changes whenever a column of the table does.
    pub async fn version(client: &(impl GenericClient + Sync), table: &str) -> Result<Option<String>> {
        Ok(client.query_one(VERSION, &[&table]).await?.try_get(0)?)
    }
}

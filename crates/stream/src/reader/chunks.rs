//! Reads a source table in chunks of its primary key. Keys go back to the source as text, and only it compares them,
//! because only it knows their collation and operator class.

use std::pin::pin;

use futures::TryStreamExt;
use metasrv_catalog::job::{Lsn, SnapshotAssignment, SnapshotSplit};
use metasrv_types::{quote_identifier, quote_literal};
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::types::{PgLsn, Type};

use super::writer::{column_indexes, row_bytes};
use crate::Result;
use crate::limits::{
    FIRST_CHUNK_ROWS, MAX_SNAPSHOT_SPLITS, MIN_SPLIT_PAGES, POLL_BYTES, POLL_ROWS, SPLIT_SAMPLE_PAGES,
};
use crate::postgres::Session;
use crate::regions::TextRow;
use crate::source::{Feed, Shape, TableFacts};

pub(super) struct ChunkSource<'a> {
    client: &'a Session,
    feed: Feed<'a>,
    shape: &'a Shape,
    /// The tables that hold the rows.
    oids: Vec<u32>,
    /// This and the next four are SQL.
    search_path: String,
    table: String,
    columns: String,
    key: String,
    key_types: Vec<String>,
    /// Where a row has the source's key.
    pub key_indexes: Vec<usize>,
    limit: usize,
}

impl<'a> ChunkSource<'a> {
    pub fn new(client: &'a Session, feed: Feed<'a>, shape: &'a Shape, facts: &TableFacts) -> Self {
        let key = facts.key();
        Self {
            client,
            feed,
            shape,
            oids: facts.partitions.iter().map(|partition| partition.oid).chain([facts.oid]).collect(),
            search_path: facts.search_path(),
            table: format!("{}{}", if facts.is_partitioned() { "" } else { "ONLY " }, facts.name),
            key_types: key.iter().filter_map(|name| Some(facts.column(name)?.cast_type.clone())).collect(),
            columns: list(feed.table.columns.iter().map(|column| quote_identifier(&column.name))),
            key: list(key.iter().map(|name| quote_identifier(name))),
            key_indexes: column_indexes(feed.table, &key),
            limit: FIRST_CHUNK_ROWS,
        }
    }

    /// Cuts the table into key ranges of about equal size, going by a sample of its pages.
    pub async fn divide(&self, snapshot: &mut SnapshotAssignment, request: u64) -> Result<()> {
        let Self { table, key, .. } = self;
        let size = "SELECT coalesce(sum(pg_relation_size(id)), 0)::int8 / current_setting('block_size')::int8
                      FROM unnest($1) id";
        let pages: i64 = self.client.query_typed_one(size, &[(&self.oids, Type::OID_ARRAY)]).await?.try_get(0)?;
        let wanted = (pages.unsigned_abs() / MIN_SPLIT_PAGES).min(MAX_SNAPSHOT_SPLITS) as usize;
        let mut bounds = Vec::new();
        if wanted > 1 {
            let percent = 100.0 * SPLIT_SAMPLE_PAGES as f64 / pages as f64;
            let query = format!("SELECT {key} FROM {table} TABLESAMPLE SYSTEM ({percent}) ORDER BY {key}");
            let (sample, _) = self.fetch(&query, usize::MAX).await?;
            let step = sample.len().div_ceil(wanted).max(1);
            bounds
                .extend(sample.into_iter().step_by(step).skip(1).map(|key| Some(key.into_iter().flatten().collect())));
        }
        let lower = std::iter::once(None).chain(bounds.clone());
        let splits: Vec<_> = lower
            .zip(bounds.into_iter().chain([None]))
            .map(|(after, through)| SnapshotSplit { after, through })
            .collect();
        let splits_total = splits.len() as u64;
        *snapshot = SnapshotAssignment { request, splits, splits_total, rows_copied: 0, ready: snapshot.ready };
        Ok(())
    }

    /// The next rows of the first unfinished split, whose cursor moves past them.
    pub async fn next(&mut self, snapshot: &mut SnapshotAssignment) -> Result<Vec<TextRow>> {
        let Some(split) = snapshot.splits.first_mut() else { return Ok(Vec::new()) };
        let Self { table, columns, key, key_types, limit, .. } = &*self;
        let typed = |(value, data_type): (&String, &String)| format!("{}::{data_type}", quote_literal(value));
        let bound = |operator, values: &Option<Vec<String>>| match values {
            Some(values) => format!("({key}) {operator} ({})", list(values.iter().zip(key_types).map(typed))),
            None => "true".to_owned(),
        };
        let (lower, upper) = (bound(">", &split.after), bound("<=", &split.through));
        let query = format!("SELECT {columns} FROM {table} WHERE {lower} AND {upper} ORDER BY {key} LIMIT {limit}");
        let fetched = self.fetch(&query, POLL_BYTES).await;
        // A column may just have been widened, and the regions would round its values.
        self.shape.verify(self.client, self.feed).await?;
        let (rows, bytes) = fetched?;
        match rows.last() {
            Some(last) if rows.len() == self.limit || bytes >= POLL_BYTES => {
                split.after = Some(self.key_of(last));
                self.limit = (rows.len() * POLL_BYTES / bytes).clamp(1, POLL_ROWS);
            }
            _ => drop(snapshot.splits.remove(0)),
        }
        snapshot.rows_copied += rows.len() as u64;
        Ok(rows)
    }

    /// Commits a message to the log, and returns its position.
    pub async fn send_marker(&self) -> Result<Lsn> {
        let query = "SELECT pg_logical_emit_message(true, 'metasrv', $1)";
        let lsn: PgLsn = self.client.query_typed_one(query, &[(&self.feed.slot()?, Type::TEXT)]).await?.try_get(0)?;
        Ok(Lsn(lsn.into()))
    }

    pub fn key_of(&self, row: &TextRow) -> Vec<String> {
        self.key_indexes.iter().filter_map(|index| row[*index].clone()).collect()
    }

    /// Keeps rows until they take `max_bytes`, and says how much they take.
    async fn fetch(&self, query: &str, max_bytes: usize) -> Result<(Vec<TextRow>, usize)> {
        let query = format!("SET LOCAL search_path = {}; {query}", self.search_path);
        let mut messages = pin!(self.client.simple_query_raw(&query).await?);
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while let Some(message) = messages.try_next().await? {
            if let SimpleQueryMessage::Row(row) = message
                && bytes < max_bytes
            {
                let texts = (0..row.len()).map(|index| Ok(row.try_get(index)?.map(str::to_owned)));
                let row = texts.collect::<Result<TextRow>>()?;
                bytes += row_bytes(&row);
                rows.push(row);
            }
        }
        Ok((rows, bytes))
    }
}

fn list(items: impl Iterator<Item = impl Into<String>>) -> String {
    items.map(Into::into).collect::<Vec<String>>().join(", ")
}

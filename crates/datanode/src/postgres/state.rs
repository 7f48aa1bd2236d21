//! A region's state tables: a column of its manifest row, and its share of the node's `chunks` and `marks`.
//!
//! Rows travel as one array for each column, so a statement costs the same to plan however many it writes.

use metasrv_catalog::region::{RegionColumn, RegionState};
use metasrv_stream::regions::TextRow;
use metasrv_stream::regions::limits::{MARKS_AT_ONCE, PAGE_BYTES, PAGE_CHUNKS};
use metasrv_stream::regions::state::{Chunk, Log, Mark, StateTables, Storage};
use metasrv_types::{StateTableId, Value, quote_identifier};
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};

use super::objects::Table;
use super::rows;
use super::site::Site;
use crate::fault::{Fault, Result};
use crate::limits::POSTGRES_ROWS_PER_STATEMENT;

type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

/// A region within an open transaction that has locked its manifest row.
pub(super) struct Held<'a> {
    site: &'a Site<'a>,
    state: &'a RegionState,
}

pub(super) type Tables<'a> = StateTables<'a, Held<'a>>;

pub(super) fn create_tables(namespace: &str) -> String {
    // A chunk is read about once, so compressing it would cost more than it saves.
    format!(
        "CREATE TABLE {namespace}.chunks (
             region bigint, log bigint, last bigint, start_bytes bigint NOT NULL, body text NOT NULL,
             PRIMARY KEY (region, log, last));
         ALTER TABLE {namespace}.chunks ALTER body SET STORAGE EXTERNAL;
         CREATE TABLE {namespace}.marks (
             region bigint, input bigint, key bytea, body text NOT NULL, PRIMARY KEY (region, input, key))"
    )
}

pub(super) fn load<'a>(site: &'a Site<'a>, state: &'a RegionState, ledger: Option<&str>) -> Result<Tables<'a>> {
    StateTables::load(Held::new(site, state), site.region, state, ledger)
}

pub(super) async fn remove(site: &Site<'_>) -> Result<()> {
    let (Site { namespace, region, .. }, number) = (site, site.region.0.cast_signed());
    site.run(&format!(
        "UPDATE {namespace}.regions SET ledger = NULL WHERE id = {region};
         DELETE FROM {namespace}.chunks WHERE region = {number};
         DELETE FROM {namespace}.marks WHERE region = {number}"
    ))
    .await
}

impl<'a> Held<'a> {
    pub fn new(site: &'a Site<'a>, state: &'a RegionState) -> Self {
        Self { site, state }
    }

    async fn query(&self, sql: &str, parameters: &[Parameter<'_>]) -> Result<Vec<Row>> {
        let answer = self.site.session.client.query_typed(sql, parameters).await;
        answer
            .map_err(|error| Table::rows(self.site, &self.state.schema).explain(&error).unwrap_or_else(|| error.into()))
    }

    /// Runs a statement that reads `rows` through [`unnest`].
    async fn query_rows(&self, sql: &str, rows: &[Vec<Value>]) -> Result<Vec<Row>> {
        let mut columns = vec![TextRow::new(); rows.first().map_or(0, Vec::len)];
        for row in rows {
            columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value.to_text()));
        }
        let mut parameters = Vec::<Parameter>::new();
        for column in &columns {
            parameters.push((column, Type::TEXT_ARRAY));
        }
        self.query(sql, &parameters).await
    }

    fn cast(&self, position: usize, column: &RegionColumn) -> String {
        format!("given.c{position}::{}", self.site.data_type(&column.data_type))
    }

    /// The keys as a relation, and the condition that joins it to the region's table, `held`.
    fn by_key(&self) -> (String, String) {
        let schema = &self.state.schema;
        let key = schema.primary_key.iter().flat_map(|key| &key.columns).filter_map(|id| schema.column(*id));
        let test = |(position, column): (usize, &RegionColumn)| {
            format!("held.{} = {}", quote_identifier(&column.name), self.cast(position, column))
        };
        let tests: Vec<_> = key.enumerate().map(test).collect();
        (unnest(tests.len()), tests.join(" AND "))
    }

    fn log(&self, log: Log) -> String {
        format!("{}.chunks WHERE region = {} AND log = {}", self.site.namespace, self.number(), log.number())
    }

    fn marks_of(&self, input: StateTableId) -> String {
        format!("{}.marks WHERE region = {} AND input = {}", self.site.namespace, self.number(), input.0.cast_signed())
    }

    fn number(&self) -> i64 {
        self.site.region.0.cast_signed()
    }
}

/// The parameters as the relation `given`, with columns `c0`, `c1`, ... and `place`, from 1.
fn unnest(columns: usize) -> String {
    let arrays: Vec<_> = (1..=columns).map(|number| format!("unnest(${number})")).collect();
    let names: String = (0..columns).map(|position| format!("c{position}, ")).collect();
    format!("ROWS FROM ({}) WITH ORDINALITY AS given ({names}place)", arrays.join(", "))
}

impl Storage for Held<'_> {
    type Error = Fault;

    async fn save(&mut self, ledger: Option<String>) -> Result<()> {
        let sql = format!("UPDATE {}.regions SET ledger = $1 WHERE id = {}", self.site.namespace, self.site.region);
        self.query(&sql, &[(&ledger, Type::TEXT)]).await.map(drop)
    }

    async fn fetch(&mut self, keys: &[Vec<Value>]) -> Result<Vec<Option<TextRow>>> {
        // A cast to text spells some types differently from their output function, which `concat` uses.
        let text = |column: &RegionColumn| {
            format!(", CASE WHEN held.{0} IS NOT NULL THEN concat(held.{0}) END", quote_identifier(&column.name))
        };
        let texts: String = self.state.schema.columns.iter().map(text).collect();
        let (given, condition) = self.by_key();
        let sql = format!("SELECT given.place{texts} FROM {given} JOIN {} held ON {condition}", self.site.table());
        let mut found = vec![None; keys.len()];
        for row in self.query_rows(&sql, keys).await? {
            let texts = (1..row.len()).map(|position| row.try_get(position)).collect::<Result<TextRow, _>>()?;
            found[row.try_get::<_, i64>(0)? as usize - 1] = Some(texts);
        }
        Ok(found)
    }

    async fn delete(&mut self, keys: &[Vec<Value>]) -> Result<()> {
        let (given, condition) = self.by_key();
        let sql = format!("DELETE FROM {} held USING {given} WHERE {condition}", self.site.table());
        self.query_rows(&sql, keys).await?;
        rows::Writer::new(self.site, self.state).await?.try_inserts().await
    }

    async fn upsert(&mut self, written: &[Vec<Value>]) -> Result<()> {
        let schema = &*self.state.schema;
        if self.state.prepared.is_some() || schema.columns.is_empty() {
            return rows::put(self.site, self.state, written).await;
        }
        let values: Vec<_> = schema.columns.iter().enumerate().map(|(position, it)| self.cast(position, it)).collect();
        let (table, names, given) = (self.site.table(), rows::names(schema), unnest(values.len()));
        let insert = format!("INSERT INTO {table} ({names}) SELECT {} FROM {given}", values.join(", "));
        self.query_rows(&rows::replacing(Table::rows(self.site, schema), insert), written).await.map(drop)
    }

    /// TRUNCATE would wait for every reader of the table.
    async fn truncate(&mut self) -> Result<()> {
        self.site.run(&format!("DELETE FROM {}", self.site.table())).await?;
        rows::Writer::new(self.site, self.state).await?.try_inserts().await
    }

    async fn scan(&mut self, from: Option<i64>) -> Result<(Vec<TextRow>, Option<i64>)> {
        if from.is_none() {
            let (names, table) = (rows::names(&self.state.schema), self.site.table());
            self.site.run(&format!("DECLARE every_row NO SCROLL CURSOR FOR SELECT {names} FROM {table}")).await?;
        }
        let rows = self.site.session.rows(&format!("FETCH {POSTGRES_ROWS_PER_STATEMENT} FROM every_row")).await?;
        if rows.len() == POSTGRES_ROWS_PER_STATEMENT {
            return Ok((rows, Some(0)));
        }
        self.site.run("CLOSE every_row").await.map(|()| (rows, None))
    }

    async fn append(&mut self, log: Log, Chunk { last, start_bytes, body }: Chunk) -> Result<()> {
        let (namespace, region, log) = (self.site.namespace, self.number(), log.number());
        let sql = format!("INSERT INTO {namespace}.chunks VALUES ({region}, {log}, {last}, {start_bytes}, $1)");
        self.query(&sql, &[(&body, Type::TEXT)]).await.map(drop)
    }

    async fn chunks(&mut self, log: Log, after: u64) -> Result<Vec<Chunk>> {
        let sql = format!(
            "WITH next AS (SELECT * FROM {} AND last > {after} ORDER BY last LIMIT {PAGE_CHUNKS})
             SELECT last, start_bytes, body FROM next
              WHERE start_bytes < (SELECT min(start_bytes) FROM next) + {PAGE_BYTES} ORDER BY last",
            self.log(log)
        );
        let chunk = |row: &Row| {
            let number = |position: usize| row.try_get(position).map(i64::cast_unsigned);
            Ok(Chunk { last: number(0)?, start_bytes: number(1)?, body: row.try_get(2)? })
        };
        self.query(&sql, &[]).await?.iter().map(chunk).collect()
    }

    async fn trim(&mut self, log: Log, through: u64) -> Result<u64> {
        let sql = format!(
            "WITH gone AS (DELETE FROM {} AND last <= {through} RETURNING octet_length(body) AS bytes)
             SELECT coalesce(sum(bytes), 0) FROM gone",
            self.log(log)
        );
        self.site.session.number(&sql).await
    }

    async fn mark(&mut self, input: StateTableId, marks: Vec<Mark>) -> Result<()> {
        let (keys, bodies): (Vec<_>, Vec<_>) = marks.into_iter().map(|mark| (mark.key, mark.body)).unzip();
        let (namespace, region, input) = (self.site.namespace, self.number(), input.0.cast_signed());
        let sql = format!("INSERT INTO {namespace}.marks SELECT {region}, {input}, * FROM unnest($1, $2)");
        self.query(&sql, &[(&keys, Type::BYTEA_ARRAY), (&bodies, Type::TEXT_ARRAY)]).await.map(drop)
    }

    async fn unmark(&mut self, input: StateTableId, keys: &[&[u8]]) -> Result<()> {
        // One lookup for each key: the marks are too new for statistics, and a planner that guesses may scan them all.
        let sql = format!(
            "DELETE FROM {}.marks WHERE ctid = ANY (ARRAY(
                 SELECT (SELECT ctid FROM {} AND key = given) FROM unnest($1) given))",
            self.site.namespace,
            self.marks_of(input)
        );
        self.query(&sql, &[(&keys, Type::BYTEA_ARRAY)]).await.map(drop)
    }

    async fn marks(&mut self, input: StateTableId, after: &[u8]) -> Result<Vec<Mark>> {
        let sql =
            format!("SELECT key, body FROM {} AND key > $1 ORDER BY key LIMIT {MARKS_AT_ONCE}", self.marks_of(input));
        let rows = self.query(&sql, &[(&after, Type::BYTEA)]).await?;
        rows.iter().map(|row| Ok(Mark { key: row.try_get(0)?, body: row.try_get(1)? })).collect()
    }

    async fn clear_marks(&mut self, input: StateTableId) -> Result<()> {
        self.site.run(&format!("DELETE FROM {}", self.marks_of(input))).await
    }
}

//! Reads a region for a client, in one short transaction for each page.
//!
//! Between pages a scan holds no connection, lock or snapshot, so a reader that stalls keeps nobody waiting. It goes on
//! from the last primary key. A table without a key is only ever appended to, so there it goes on from the last `ctid`.

use std::pin::pin;

use futures::TryStreamExt;
use metasrv_catalog::region::RegionSchema;
use metasrv_pg::text_row;
use metasrv_types::{quote_identifier, quote_literal};
use tokio_postgres::SimpleQueryMessage;

use super::manifest;
use super::site::Site;
use crate::engine::{Page, TextRow, state_at};
use crate::fault::{Fault, Result};
use crate::limits::{PAGE_ROWS, POSTGRES_FIRST_PAGE_ROWS};

/// These leave the planner only the primary key's index, or a range of `ctid`s, which it reads in order.
const PLANNER_SETTINGS: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off; SET LOCAL jit = off;
    SET LOCAL enable_indexscan = on; SET LOCAL enable_tidscan = on; SET LOCAL max_parallel_workers_per_gather = 0";

pub(super) struct Scan {
    version: u64,
    /// What must stay the same from the first page on: the last change, and the file that the `ctid`s point into.
    basis: Option<(Option<String>, Option<String>)>,
    /// The key of the last row sent, or its `ctid`.
    after: Option<TextRow>,
    /// How many rows to ask for. It follows their width, since those that do not fit the page are read in vain.
    limit: usize,
    is_done: bool,
}

impl Scan {
    pub fn new(version: u64) -> Self {
        Self { version, basis: None, after: None, limit: POSTGRES_FIRST_PAGE_ROWS, is_done: false }
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// Begins a transaction, which the caller ends.
    pub async fn next_page(&mut self, site: &Site<'_>) -> Result<Page> {
        state_at(manifest::begin_read(site).await?.as_ref(), self.version)?;
        let (table, oid) = (site.table(), site.oid());
        let lock = format!("{PLANNER_SETTINGS}; LOCK {table} IN ACCESS SHARE MODE; SELECT pg_relation_filenode({oid})");
        let file = site.session.text(&lock).await?;
        let entry = manifest::read(site).await?;
        let state = state_at(entry.as_ref(), self.version)?;
        let basis = (state.applied.clone(), file.filter(|_| state.schema.primary_key.is_none()));
        if *self.basis.get_or_insert_with(|| basis.clone()) != basis {
            return Err(Fault::Stale("it was changed or rewritten during the scan".to_owned()));
        }
        self.read(site, &state.schema).await
    }

    async fn read(&mut self, site: &Site<'_>, schema: &RegionSchema) -> Result<Page> {
        let mut messages = pin!(site.session.client.simple_query_raw(&self.query(site, schema)).await?);
        let (mut page, mut received) = (Page::default(), 0);
        while let Some(message) = messages.try_next().await? {
            let SimpleQueryMessage::Row(row) = message else { continue };
            received += 1;
            if !page.is_full() {
                let mut texts = text_row(&row)?;
                self.after = Some(texts.split_off(schema.columns.len()));
                page.push(texts);
            }
        }
        self.is_done = received < self.limit && received == page.rows.len();
        self.limit = if page.is_full() { page.rows.len() } else { PAGE_ROWS.min(4 * self.limit) };
        Ok(page)
    }

    /// Selects the schema's columns, and then those of the position.
    fn query(&self, site: &Site, schema: &RegionSchema) -> String {
        let key = schema.primary_key.iter().flat_map(|key| &key.columns).filter_map(|id| schema.column(*id));
        let (mut position, mut types): (Vec<_>, Vec<_>) =
            key.map(|it| (format!("held.{}", quote_identifier(&it.name)), site.data_type(&it.data_type))).unzip();
        let (order, start) = if position.is_empty() {
            position.push("held.ctid".to_owned());
            types.push("tid".to_owned());
            (String::new(), "held.ctid > '(0,0)'")
        } else {
            (format!("ORDER BY {}", position.join(", ")), "true")
        };
        let position = position.join(", ");
        let condition = self.after.as_ref().map_or(start.to_owned(), |after| {
            let cast = |(text, data_type): (&Option<String>, &String)| {
                format!("{}::{data_type}", quote_literal(text.as_deref().unwrap_or_default()))
            };
            format!("({position}) > ({})", after.iter().zip(&types).map(cast).collect::<Vec<_>>().join(", "))
        });
        let columns: String = schema.columns.iter().map(|it| format!("{}, ", quote_identifier(&it.name))).collect();
        format!("SELECT {columns}{position} FROM {} held WHERE {condition} {order} LIMIT {}", site.table(), self.limit)
    }
}

//! The tables that a query can read. A row is made from the JSON line that the matching command prints.

use metasrv_catalog::Table as UserTable;
use metasrv_client::v1::catalog_edit::Edit;
use metasrv_client::v1::catalog_object::Object;
use metasrv_client::v1::{CatalogObject, ExportProceduresRequest, Procedure};
use metasrv_query::Kind::{self, Boolean, Integer, List, Text, Time};
use metasrv_query::{Column, Query, Row, Table};
use metasrv_types::QualifiedName;
use serde::Serialize;
use serde_json::{Value, json};

use crate::commands::procedure_view::{Brief, event_line};
use crate::commands::table::ColumnLine;
use crate::commands::{Context, catalog, cluster, fleet, job, migrate, procedure, table};
use crate::error::{Error, Result};

pub(super) struct Definition {
    pub(super) name: &'static str,
    source: Source,
    pub(super) columns: &'static [(&'static str, Kind)],
}

#[derive(Clone, Copy)]
enum Source {
    Procedures,
    Events,
    Locks,
    Poisons,
    Nodes,
    Tables,
    Columns,
    Regions,
    Jobs,
    Shards,
    Migrations,
}

#[rustfmt::skip]
pub(super) const TABLES: [Definition; 11] = [
    Definition { name: "procedures", source: Source::Procedures, columns: &[
        ("id", Text), ("type", Text), ("state", Text), ("step", Text), ("attempts", Integer), ("error", Text),
        ("blocked_by", List), ("summary", Text), ("tables", List), ("parent_id", Text), ("progress", Text),
        ("requester", Text), ("request_id", Text), ("submitted_at", Time), ("step_since", Time),
        ("next_attempt_at", Time), ("finished_at", Time), ("waiting_for", Text), ("cancellable", Boolean),
        ("undoing", Boolean), ("past_point_of_no_return", Boolean), ("warnings", List), ("activity", Text),
        ("sql", Text), ("step_progress", Text),
    ] },
    Definition { name: "events", source: Source::Events, columns: &[
        ("procedure_id", Text), ("position", Integer), ("time", Time), ("kind", Text), ("step", Text),
        ("detail", Text), ("user_metadata", Text),
    ] },
    Definition { name: "locks", source: Source::Locks, columns: &[
        ("key", Text), ("procedure_id", Text), ("exclusive", Boolean), ("held", Boolean),
    ] },
    Definition { name: "poisons", source: Source::Poisons, columns: &[
        ("key", Text), ("procedure_id", Text), ("cause", Text), ("remedy", Text),
    ] },
    Definition { name: "nodes", source: Source::Nodes, columns: &[
        ("id", Integer), ("address", Text), ("alive", Boolean), ("regions", Integer), ("engine", Text),
        ("drained", Boolean), ("condition", Text), ("bytes", Integer), ("version", Text),
    ] },
    Definition { name: "tables", source: Source::Tables, columns: &[
        ("database", Text), ("schema", Text), ("name", Text), ("id", Integer), ("version", Integer),
        ("region_count", Integer), ("physical_table", Text), ("table", Text),
    ] },
    Definition { name: "columns", source: Source::Columns, columns: &[
        ("table_id", Integer), ("table", Text), ("table_name", Text), ("position", Integer), ("name", Text),
        ("type", Text), ("nullable", Boolean), ("default", Text), ("identity", Text), ("comment", Text),
        ("primary_key", Boolean),
    ] },
    Definition { name: "regions", source: Source::Regions, columns: &[
        ("id", Integer), ("table", Text), ("node", Integer), ("location", Text), ("physical_region", Integer),
        ("bytes", Integer),
    ] },
    Definition { name: "jobs", source: Source::Jobs, columns: &[
        ("database", Text), ("schema", Text), ("name", Text), ("id", Integer), ("kind", Text), ("state", Text),
        ("version", Integer), ("node", Integer), ("from", Text), ("to", Text), ("lag_bytes", Integer),
        ("retained_wal_bytes", Integer), ("snapshot", Text), ("error", Text), ("fix", Text),
    ] },
    Definition { name: "shards", source: Source::Shards, columns: &[
        ("database", Text), ("name", Text), ("url", Text), ("schema", Text), ("state", Text), ("version", Text),
        ("position", Integer), ("detail", Text),
    ] },
    Definition { name: "migrations", source: Source::Migrations, columns: &[
        ("database", Text), ("version", Text), ("file", Text), ("checksum", Text), ("state", Text),
        ("applied_at", Time), ("by", Text), ("procedure_id", Text),
    ] },
];

impl Definition {
    /// Keeps only the columns that the query may read.
    pub(super) async fn fetch(&self, context: &Context, query: &Query) -> Result<Table> {
        let all: Vec<_> = self.columns.iter().map(|&(name, kind)| Column { name, kind }).collect();
        let columns = query.columns_read(&all);
        let rows = match self.source {
            Source::Procedures => export(context, false, |procedure| rows(&columns, [Brief::new(procedure)])).await?,
            Source::Events => export(context, true, |procedure| event_rows(&columns, procedure)).await?,
            Source::Locks => rows(&columns, procedure::lock_lines(context).await?),
            Source::Poisons => rows(&columns, procedure::poison_lines(context).await?),
            Source::Nodes => rows(&columns, cluster::node_lines(context).await?),
            Source::Tables => rows(&columns, table::table_lines(context).await?.iter().map(with_full_name)),
            Source::Columns => column_rows(context, &columns).await?,
            Source::Regions => rows(&columns, catalog::region_lines(context, None).await?),
            Source::Jobs => rows(&columns, job::job_lines(context).await?),
            Source::Shards if context.db.is_some() && !fleet::is_fleet(context).await? => Vec::new(),
            Source::Shards => rows(&columns, fleet::shard_lines(context).await?),
            Source::Migrations => rows(&columns, migrate::migration_lines(context, context.db.as_deref()).await?),
        };
        Ok(Table { name: self.name, columns, rows })
    }
}

fn rows(columns: &[Column], lines: impl IntoIterator<Item = impl Serialize>) -> Vec<Row> {
    let objects = lines.into_iter().map(|line| json!(line));
    objects.map(|mut object| columns.iter().map(|column| column.take_from(&mut object)).collect()).collect()
}

/// Adds the name by which regions, columns and procedures refer to a table.
fn with_full_name(table: &impl Serialize) -> Value {
    let mut line = json!(table);
    let [database, schema, name] = ["database", "schema", "name"].map(|part| line[part].as_str().unwrap_or_default());
    line["table"] = json!(QualifiedName::new(database, schema, name).to_string());
    line
}

async fn export(context: &Context, events: bool, rows_of: impl Fn(&Procedure) -> Vec<Row>) -> Result<Vec<Row>> {
    let reduce = |page: Vec<Procedure>| page.iter().flat_map(&rows_of).collect::<Vec<_>>();
    let pages = context.read(context.client.export_procedures(ExportProceduresRequest { events }, reduce)).await?;
    Ok(pages.into_iter().flatten().collect())
}

fn event_rows(columns: &[Column], procedure: &Procedure) -> Vec<Row> {
    let lines = procedure.events.iter().zip(1..).map(|(event, position)| {
        let mut line = event_line(event);
        (line["procedure_id"], line["position"]) = (json!(procedure.id), json!(position));
        line
    });
    rows(columns, lines)
}

/// From one snapshot of the catalog, where `table show` would take a call for each table.
async fn column_rows(context: &Context, columns: &[Column]) -> Result<Vec<Row>> {
    let mut found = Vec::new();
    for edit in context.read(context.client.watch_catalog(None).next()).await?.edits {
        let Some(Edit::Put(CatalogObject { object: Some(Object::Table(table)) })) = edit.edit else { continue };
        let table = UserTable::try_from(table).map_err(Error::failed)?;
        if context.db.as_ref().is_some_and(|database| *database != table.name.database) {
            continue;
        }
        let lines = table.columns.iter().zip(1..).map(|(column, position)| {
            let mut line = json!(ColumnLine::new(column));
            (line["table_id"], line["position"]) = (json!(table.id.0), json!(position));
            (line["table"], line["table_name"]) = (json!(table.name.to_string()), json!(table.name.name));
            line["primary_key"] = json!(table.primary_key().is_some_and(|key| key.columns.contains(&column.name)));
            line
        });
        found.extend(rows(columns, lines));
    }
    Ok(found)
}

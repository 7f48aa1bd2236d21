//! `table list` and `table show`.

use metasrv_catalog::{CheckSupport, Column, Index, Table};
use metasrv_client::v1::{self, JobSummary, ListTablesRequest, Name, Node};
use metasrv_explain::{constraint_text, identity_text, index_text};
use metasrv_types::NodeId;
use serde::Serialize;

use super::cluster::engine_name;
use super::{Context, qualified};
use crate::error::{Error, Result};
use crate::output::{Listed, fields, indent, join, listing, one_line, size};

#[derive(Serialize)]
struct TableLine {
    database: String,
    schema: String,
    name: String,
    id: u64,
    version: u64,
    region_count: u32,
    physical_table: Option<String>,
}

impl Listed for TableLine {
    const HEADER: &'static [&'static str] = &["DATABASE", "SCHEMA", "NAME", "ID", "VERSION", "REGIONS"];

    fn cells(&self) -> Vec<String> {
        let names = [&self.database, &self.schema, &self.name].map(String::clone);
        names.into_iter().chain([self.id, self.version, self.region_count.into()].map(|n| n.to_string())).collect()
    }
}

pub(super) async fn list(context: &Context) -> Result {
    context.output.list(&table_lines(context).await?, "no tables")
}

pub(super) async fn table_lines(context: &Context) -> Result<Vec<impl Listed>> {
    let request = ListTablesRequest { database: context.db.clone().unwrap_or_default(), ..Default::default() };
    let tables = context.read(context.client.tables(request)).await?.into_iter().map(|table| {
        let Name { database, schema, name } = table.name.unwrap_or_default();
        let (id, version, region_count) = (table.id, table.version, table.regions);
        let physical_table = table.physical_table.map(|physical| qualified(Some(&physical)));
        TableLine { database, schema, name, id, version, region_count, physical_table }
    });
    Ok(tables.collect())
}

#[derive(Serialize)]
struct DroppedLine {
    database: String,
    schema: String,
    name: String,
    id: u64,
    kept_as: String,
    dropped_at: String,
    kept_until: String,
    bytes: Option<u64>,
    nodes: Vec<u64>,
}

impl Listed for DroppedLine {
    const HEADER: &'static [&'static str] =
        &["DATABASE", "SCHEMA", "NAME", "KEPT AS", "DROPPED", "KEPT UNTIL", "BYTES", "NODES"];

    fn cells(&self) -> Vec<String> {
        let texts = [&self.database, &self.schema, &self.name, &self.kept_as, &self.dropped_at, &self.kept_until];
        texts.into_iter().cloned().chain([size(self.bytes), join(&self.nodes)]).collect()
    }
}

pub(super) async fn list_dropped(context: &Context) -> Result {
    let request =
        ListTablesRequest { database: context.db.clone().unwrap_or_default(), dropped: true, ..Default::default() };
    let lines = context.read(context.client.tables(request)).await?.into_iter().map(|table| {
        let Name { database, schema, name } = table.name.unwrap_or_default();
        let v1::DroppedTable { kept_as, dropped_at, kept_until, bytes, node_ids } = table.dropped.unwrap_or_default();
        let [dropped_at, kept_until] = [dropped_at, kept_until].map(|time| {
            let mut time = time.unwrap_or_default();
            time.nanos = 0;
            time.to_string()
        });
        DroppedLine { database, schema, name, id: table.id, kept_as, dropped_at, kept_until, bytes, nodes: node_ids }
    });
    context.output.list(&Vec::from_iter(lines), "no dropped table is kept")
}

#[derive(Serialize)]
struct Shown<'a> {
    database: &'a str,
    schema: &'a str,
    name: &'a str,
    id: u64,
    version: u64,
    columns: Vec<ColumnLine<'a>>,
    primary_key: &'a [String],
    constraints: Vec<Definition<'a>>,
    indexes: Vec<Definition<'a>>,
    not_enforced: Vec<String>,
    partition: Option<String>,
    physical_table: Option<String>,
    time_index: Option<&'a str>,
    skip_wal: bool,
    regions: Vec<RouteLine<'a>>,
    jobs: Vec<JobLine<'a>>,
    comment: Option<&'a str>,
}

#[derive(Serialize)]
pub(super) struct ColumnLine<'a> {
    name: &'a str,
    r#type: String,
    nullable: bool,
    default: Option<String>,
    identity: Option<&'static str>,
    comment: Option<&'a str>,
}

impl<'a> ColumnLine<'a> {
    pub(super) fn new(column: &'a Column) -> Self {
        Self {
            name: &column.name,
            r#type: column.data_type.to_string(),
            nullable: !column.not_null,
            default: column.default.as_ref().map(ToString::to_string),
            identity: column.identity.map(identity_text),
            comment: column.comment.as_deref(),
        }
    }
}

impl Listed for ColumnLine<'_> {
    const HEADER: &'static [&'static str] = &["COLUMN", "TYPE", "NULLABLE", "DEFAULT", "COMMENT"];

    fn cells(&self) -> Vec<String> {
        let default =
            self.identity.map(|when| format!("generated {when} as identity")).or_else(|| self.default.clone());
        let nullable = if self.nullable { "yes" } else { "no" };
        let comment = self.comment.unwrap_or_default();
        vec![self.name.into(), self.r#type.clone(), nullable.into(), default.unwrap_or_default(), comment.into()]
    }
}

/// A constraint or an index.
#[derive(Serialize)]
struct Definition<'a> {
    name: &'a str,
    definition: String,
    enforced: bool,
}

#[derive(Serialize)]
struct RouteLine<'a> {
    id: u64,
    node: u64,
    address: Option<&'a str>,
    engine: Option<&'static str>,
}

impl Listed for RouteLine<'_> {
    const HEADER: &'static [&'static str] = &["REGION", "NODE", "ADDRESS", "ENGINE"];

    fn cells(&self) -> Vec<String> {
        let (address, engine) = (self.address.unwrap_or("(removed)"), self.engine.unwrap_or_default());
        vec![self.id.to_string(), self.node.to_string(), address.into(), engine.into()]
    }
}

#[derive(Serialize)]
struct JobLine<'a> {
    name: String,
    from: &'a str,
    to: &'a str,
}

impl Listed for JobLine<'_> {
    const HEADER: &'static [&'static str] = &["JOB", "FROM", "TO"];

    fn cells(&self) -> Vec<String> {
        vec![self.name.clone(), self.from.into(), self.to.into()]
    }
}

pub(super) async fn show(context: &Context, name: &str) -> Result {
    let response = context.read(context.client.table(Name::from(&context.table_name(name)?))).await?;
    let table = Table::try_from(response.table.unwrap_or_default()).map_err(Error::failed)?;
    let shown = describe(&table, &response.nodes, &response.jobs);
    context.output.item(&shown, screen(&table, &shown))
}

fn describe<'a>(table: &'a Table, nodes: &'a [Node], jobs: &'a [JobSummary]) -> Shown<'a> {
    let node = |id: NodeId| nodes.iter().find(|node| node.id == id.0);
    let is_on = |engine| table.routes.iter().any(|route| node(route.node).is_some_and(|node| node.engine() == engine));
    // Only what an earlier release stored can be unenforced or not valid without saying so.
    let is_doubtful = |index: &Index| index.has_computed_key() && !index.validated;
    let mut unenforced = table.unenforceable(CheckSupport::Evaluator);
    unenforced.retain(|_| is_on(v1::EngineKind::Sqlite));
    if is_on(v1::EngineKind::Other) {
        let is_stored = |id| table.indexes.iter().any(|index| index.id == id && is_doubtful(index));
        unenforced.retain(|it| !is_stored(it.id));
        unenforced.extend(table.unenforceable(CheckSupport::None).into_iter().filter(|it| is_stored(it.id)));
    }
    let index_text = |index: &Index| {
        index_text(index) + if is_doubtful(index) && is_on(v1::EngineKind::Sqlite) { " NOT VALID" } else { "" }
    };
    let define = |id, name: &'a String, definition| Definition {
        name,
        definition,
        enforced: unenforced.iter().all(|u| u.id != id) && !table.constraint(name).is_some_and(|it| it.not_enforced),
    };
    let regions = table.routes.iter().map(|route| RouteLine {
        id: route.region.0,
        node: route.node.0,
        address: node(route.node).map(|node| node.address.as_str()),
        engine: node(route.node).map(|node| engine_name(node.engine())),
    });
    Shown {
        database: &table.name.database,
        schema: &table.name.schema,
        name: &table.name.name,
        id: table.id.0,
        version: table.version,
        columns: table.columns.iter().map(ColumnLine::new).collect(),
        primary_key: table.primary_key().map_or(&[], |key| &key.columns),
        constraints: table.constraints.iter().map(|c| define(c.id, &c.name, constraint_text(c))).collect(),
        indexes: table.indexes.iter().map(|index| define(index.id, &index.name, index_text(index))).collect(),
        not_enforced: unenforced.iter().map(|it| format!("{it} is recorded but not enforced")).collect(),
        partition: Some(table.partition.to_string()).filter(|clause| !clause.is_empty()),
        physical_table: table.physical.as_ref().map(|physical| physical.name.to_string()),
        time_index: table.time_index.as_deref(),
        skip_wal: table.wal.skip_wal,
        regions: regions.collect(),
        jobs: jobs
            .iter()
            .map(|job| JobLine { name: qualified(job.name.as_ref()), from: &job.from, to: &job.to })
            .collect(),
        comment: table.comment.as_deref(),
    }
}

fn screen(table: &Table, shown: &Shown) -> String {
    let facts = fields([
        ("Table", format!("{} (id {}, version {})", table.name, table.id, table.version)),
        ("Comment", shown.comment.unwrap_or_default().to_owned()),
        ("Physical table", shown.physical_table.clone().unwrap_or_default()),
        ("Partitions", shown.partition.clone().unwrap_or_default()),
        ("Time index", shown.time_index.unwrap_or_default().to_owned()),
        ("WAL", if shown.skip_wal { "skipped: a crash may lose rows".to_owned() } else { String::new() }),
    ]);
    let definitions = |items: &[Definition]| fields(items.iter().map(|item| (item.name, item.definition.clone())));
    let titled = [
        ("Constraints", definitions(&shown.constraints)),
        ("Indexes", definitions(&shown.indexes)),
        ("Not enforced", shown.not_enforced.iter().map(|line| one_line(line)).collect::<Vec<_>>().join("\n")),
    ];
    let mut sections = vec![facts, listing(&shown.columns)];
    sections.extend(
        titled.iter().filter(|(_, text)| !text.is_empty()).map(|(title, text)| format!("{title}\n{}", indent(text))),
    );
    sections.push(listing(&shown.regions));
    sections.extend((!shown.jobs.is_empty()).then(|| listing(&shown.jobs)));
    sections.join("\n\n")
}

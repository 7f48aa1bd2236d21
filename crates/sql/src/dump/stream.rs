//! Sources and sinks as SQL, and the clause that feeds a table.

use metasrv_catalog::Table;
use metasrv_catalog::job::{Connection, Job, SinkFragment, SinkSchema, Source};
use metasrv_types::{ColumnId, quote_literal};

use super::table::{names, when};
use super::{Dump, Section, list, local};

impl Dump<'_> {
    pub(super) fn source(&mut self, Source { id: _, name, connection }: &Source) {
        self.add(Section::Sources, &format!("CREATE SOURCE {} WITH ({})", local(name), postgres_options(connection)));
    }

    /// The `FROM` clause, after a space.
    pub(super) fn feed(&self, table: &Table) -> Option<String> {
        let reader = self.catalog.table_job(table.id)?.source()?;
        let source = local(&self.catalog.source_by_id(reader.source)?.name);
        let external = quote_literal(&reader.table.to_string());
        Some(format!(" FROM {source} TABLE {external}{}", when(reader.relation, " WITH (relation = true)")))
    }

    pub(super) fn sink(&mut self, job: &Job) {
        let (Some(merge), Some(sink)) = (job.merge(), job.sink()) else { return };
        let clauses = match sink {
            SinkFragment::Jsonl { path, schema } => {
                outside(&merge.table, schema, &format!("connector = 'jsonl', path = {}", quote_literal(path)))
            }
            SinkFragment::Postgres { connection, table, schema } => {
                let (options, table) = (postgres_options(connection), quote_literal(&table.to_string()));
                outside(&merge.table, schema, &format!("{options}, table = {table}"))
            }
            SinkFragment::Table { table, columns, .. } => {
                let Some(query) = job.project() else { return };
                let (target, columns) = (local(&table.name), column_list(table, columns));
                let outputs = list(query.outputs.iter().map(ToString::to_string));
                let filter = query.filter.as_ref().map(|filter| format!(" WHERE {filter}")).unwrap_or_default();
                format!("INTO {target}{columns} AS SELECT {outputs} FROM {}{filter}", local(&merge.table.name))
            }
        };
        self.add(Section::Sinks, &format!("CREATE SINK {} {clauses}", local(&job.name)));
    }
}

fn outside(from: &Table, schema: &SinkSchema, options: &str) -> String {
    let refreshes = schema.refresh_through.is_some();
    let is_whole = refreshes || from.columns.iter().map(|column| &column.id).eq(&schema.columns);
    let columns = when(!is_whole, &column_list(from, &schema.columns));
    format!("FROM {}{columns} WITH ({options}{})", local(&from.name), when(refreshes, ", auto_refresh_schema = true"))
}

fn column_list(table: &Table, ids: &[ColumnId]) -> String {
    let columns = ids.iter().filter_map(|id| table.column_by_id(*id));
    names(" ", &columns.map(|column| column.name.clone()).collect::<Vec<_>>())
}

fn postgres_options(Connection { url, password_secret }: &Connection) -> String {
    let secret = password_secret.as_ref().map(|name| format!(", password_secret = {}", quote_literal(name)));
    format!("connector = 'postgres', url = {}{}", quote_literal(url), secret.unwrap_or_default())
}

//! One region within an open transaction: the names of its objects, and its types and expressions as SQL.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use metasrv_catalog::region::{RegionColumn, RegionSchema};
use metasrv_pg::Locale;
use metasrv_types::{ColumnId, DataType, EnumId, EnumRef, Expr, RegionId, Scope, Substitutes, quote_identifier};

use super::enums;
use super::pool::Session;
use crate::drift::ColumnFacts;
use crate::fault::Result;

pub(super) struct Site<'a> {
    pub session: &'a Session,
    pub namespace: &'a str,
    pub region: RegionId,
    /// Versions of enums that are spelled as staged types, and not as the region's own.
    pub staged_enums: &'a [Arc<EnumRef>],
}

/// One of a region's tables.
#[derive(Clone, Copy)]
pub(super) enum Relation {
    Rows,
    /// The table that a rewrite fills, and that then replaces `Rows`.
    Next,
    /// The columns of one key, as they are midway through a rewrite.
    Witness(usize),
    /// How far a rewrite has come.
    Progress,
    /// Made only to see how PostgreSQL prints a definition, and never committed.
    Scratch,
}

/// What columns are called in some SQL.
#[derive(Clone, Copy)]
pub(super) enum Naming<'a> {
    As(&'a RegionSchema),
    /// `c7`, which no rename changes.
    ById,
    /// As this live schema has them, and the columns that it lacks by their staged names.
    Staged(&'a Site<'a>, &'a RegionSchema),
    /// By the PL/pgSQL variables that hold their values.
    Variables(&'a HashMap<ColumnId, String>),
}

impl Naming<'_> {
    /// Not quoted.
    pub fn name(self, id: ColumnId) -> String {
        match self {
            Self::As(schema) => schema.column(id).map(|column| column.name.clone()).unwrap_or_default(),
            Self::ById => format!("c{id}"),
            Self::Staged(site, live) => live.column(id).map_or_else(|| site.staged_column(id), |it| it.name.clone()),
            Self::Variables(variables) => variables.get(&id).cloned().unwrap_or_default(),
        }
    }
}

impl<'a> Site<'a> {
    pub fn new(session: &'a Session, namespace: &'a str, region: RegionId) -> Self {
        Self { session, namespace, region, staged_enums: &[] }
    }

    pub async fn run(&self, sql: &str) -> Result<()> {
        if !sql.is_empty() {
            self.session.client.batch_execute(sql).await?;
        }
        Ok(())
    }

    /// Runs the statements that a query returns.
    pub async fn run_generated(&self, query: &str) -> Result<()> {
        let statements = self.session.table(query).await?;
        self.run(&statements.into_iter().map(|[statement]| statement + ";").collect::<String>()).await
    }

    /// Locks the region's table. Readers and writers queue behind a session that waits for such a lock, so this fails
    /// at once if it would have to wait for a vacuum.
    pub fn lock(&self, mode: &str) -> String {
        format!("LOCK TABLE {0} IN SHARE UPDATE EXCLUSIVE MODE NOWAIT; LOCK TABLE {0} IN {mode} MODE", self.table())
    }

    /// About how many rows the region's table has, and how many bytes.
    pub async fn size(&self) -> Result<(u64, u64)> {
        let sql = format!(
            "SELECT greatest(reltuples::bigint, pg_stat_get_live_tuples(oid)), pg_table_size(oid)
               FROM pg_class WHERE oid = {}",
            self.oid()
        );
        let [rows, bytes] = self.session.table(&sql).await?.pop().unwrap_or_default();
        Ok((rows.parse().unwrap_or_default(), bytes.parse().unwrap_or_default()))
    }

    /// The name of something that a prepared change has staged. It needs no quotes.
    pub fn staged(&self, what: impl Display) -> String {
        format!("staged{}_{what}", self.region)
    }

    pub fn staged_column(&self, id: ColumnId) -> String {
        self.staged(format_args!("column{id}"))
    }

    /// Without the schema.
    pub fn bare(&self, relation: Relation) -> String {
        match relation {
            Relation::Rows => format!("r{}", self.region),
            Relation::Next => self.staged("next"),
            Relation::Witness(number) => self.staged(format_args!("witness{number}")),
            Relation::Progress => self.staged("progress"),
            Relation::Scratch => format!("s{}", self.region),
        }
    }

    pub fn qualified(&self, relation: Relation) -> String {
        format!("{}.{}", self.namespace, self.bare(relation))
    }

    pub fn table(&self) -> String {
        self.qualified(Relation::Rows)
    }

    /// An expression for the OID of the region's table.
    pub fn oid(&self) -> String {
        format!("'{}'::regclass", self.table())
    }

    pub fn data_type_of_enum(&self, reference: &EnumRef) -> String {
        match self.staged_enums.iter().position(|staged| enums::is_same(staged, reference)) {
            Some(number) => format!("{}.{}", self.namespace, self.staged(format_args!("enum{number}"))),
            None => self.enum_type(reference.id),
        }
    }

    pub fn enum_type(&self, id: EnumId) -> String {
        format!("{}.e{}_{id}", self.namespace, self.region)
    }

    /// As `format_type` prints it.
    pub fn data_type(&self, data_type: &DataType) -> String {
        match data_type {
            DataType::Enum(reference) => self.data_type_of_enum(reference),
            DataType::Array(element) => format!("{}[]", self.data_type(element)),
            other => other.to_string(),
        }
    }

    /// With its collation.
    pub fn column_type(&self, column: &RegionColumn) -> String {
        let collation = column.collation.as_deref().filter(|name| *name != "default");
        let collate = collation.map(|name| format!(" COLLATE {}", quote_identifier(name))).unwrap_or_default();
        self.data_type(&column.data_type) + &collate
    }

    pub fn column(&self, column: &RegionColumn) -> ColumnFacts {
        ColumnFacts { name: column.name.clone(), data_type: self.column_type(column), not_null: column.not_null }
    }

    /// An expression of `schema`, with its columns called as `naming` says. It means the same in every database.
    pub fn renamed(&self, expr: &Expr, schema: &RegionSchema, naming: Naming) -> String {
        let Locale { for_order, for_case } = self.session.locale();
        let substitutes = Substitutes { for_order: for_order.as_deref(), for_case: for_case.as_deref() };
        let scope: Scope =
            schema.columns.iter().map(|it| (&*it.name, &it.data_type, it.collation.as_deref())).collect();
        let mut expr = scope.substitute_collations(expr, substitutes);
        expr.walk_mut(&mut |node| {
            if let Expr::Column(name) = node
                && let Some(column) = schema.columns.iter().find(|column| column.name == *name)
            {
                *name = naming.name(column.id);
            }
        });
        expr.to_sql(&|data_type| self.data_type(data_type))
    }

    /// Says who holds a lock on the region's table, oldest transaction first.
    pub async fn blockers(&self) -> Option<String> {
        let sql = format!(
            "SELECT 'pid ' || coalesce(l.pid::text, 'none (a prepared transaction)')
                    || coalesce(' (' || nullif(concat_ws(', ', nullif(a.application_name, ''), a.state), '') || ')', '')
               FROM (SELECT DISTINCT pid FROM pg_locks
                      WHERE granted AND relation = to_regclass('{}')
                        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())) l
               LEFT JOIN pg_stat_activity a USING (pid)
              ORDER BY a.xact_start, l.pid LIMIT 5",
            self.table()
        );
        let holders: Vec<_> = self.session.table(&sql).await.ok()?.into_iter().map(|[holder]| holder).collect();
        let message = format!("table {} is locked by PostgreSQL {}", self.table(), holders.join(", "));
        (!holders.is_empty()).then_some(message)
    }
}

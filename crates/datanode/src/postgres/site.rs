//! One region within an open transaction: the names of its objects, and its types and expressions as SQL.

use metasrv_catalog::region::{RegionColumn, RegionSchema};
use metasrv_types::{ColumnId, DataType, EnumId, Expr, RegionId, quote_identifier};

use super::pool::Session;
use crate::drift::ColumnFacts;
use crate::fault::Result;

pub(super) struct Site<'a> {
    pub session: &'a Session,
    pub namespace: &'a str,
    pub region: RegionId,
}

/// One of a region's tables.
#[derive(Clone, Copy)]
pub(super) enum Relation {
    Rows,
    Guard,
    /// Made only to see how PostgreSQL prints a definition, and never committed.
    Scratch,
}

/// What columns are called in a piece of SQL.
#[derive(Clone, Copy)]
pub(super) enum Naming<'a> {
    As(&'a RegionSchema),
    /// `c7`, which no rename changes.
    ById,
}

impl Naming<'_> {
    /// Not quoted.
    pub fn name(self, id: ColumnId) -> String {
        match self {
            Self::As(schema) => schema.column(id).map(|column| column.name.clone()).unwrap_or_default(),
            Self::ById => format!("c{id}"),
        }
    }
}

impl Site<'_> {
    pub async fn run(&self, sql: &str) -> Result<()> {
        if !sql.is_empty() {
            self.session.client.batch_execute(sql).await?;
        }
        Ok(())
    }

    /// Without the schema.
    pub fn bare(&self, relation: Relation) -> String {
        let letter = match relation {
            Relation::Rows => 'r',
            Relation::Guard => 'g',
            Relation::Scratch => 's',
        };
        format!("{letter}{}", self.region)
    }

    pub fn qualified(&self, relation: Relation) -> String {
        format!("{}.{}", self.namespace, self.bare(relation))
    }

    pub fn table(&self) -> String {
        self.qualified(Relation::Rows)
    }

    pub fn enum_type(&self, id: EnumId) -> String {
        format!("{}.e{}_{id}", self.namespace, self.region)
    }

    /// As `format_type` prints it.
    pub fn data_type(&self, data_type: &DataType) -> String {
        match data_type {
            DataType::Enum(reference) => self.enum_type(reference.id),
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

    pub fn expr(&self, expr: &Expr) -> String {
        expr.to_sql(&|data_type| self.data_type(data_type))
    }

    /// An expression of `schema`, with its columns called as `naming` says.
    pub fn renamed(&self, expr: &Expr, schema: &RegionSchema, naming: Naming) -> String {
        let mut expr = expr.clone();
        expr.walk_mut(&mut |node| {
            if let Expr::Column(name) = node
                && let Some(column) = schema.columns.iter().find(|column| column.name == *name)
            {
                *name = naming.name(column.id);
            }
        });
        self.expr(&expr)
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

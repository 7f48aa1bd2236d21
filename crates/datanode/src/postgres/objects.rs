//! A schema's constraints and indexes as PostgreSQL DDL, and the errors that they raise in the user's terms.

use metasrv_catalog::region::{
    OnConflict, RegionCheck, RegionIndex, RegionIndexKey, RegionIndexTarget, RegionKey, RegionSchema,
};
use metasrv_types::{ColumnId, Expr, Value, quote_identifier, quote_literal, row_hash};
use tokio_postgres::error::SqlState;

use super::site::{Naming, Relation, Site};
use super::{enums, guard};
use crate::drift::ColumnFacts;
use crate::fault::{Fault, Result};
use crate::limits::POSTGRES_NAME_BYTES;

#[derive(Clone, Copy)]
pub(super) enum Object<'a> {
    Key { key: &'a RegionKey, is_primary: bool },
    Check(&'a RegionCheck),
    Index(&'a RegionIndex),
}

/// A schema as one of a region's tables holds it.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub site: &'a Site<'a>,
    pub schema: &'a RegionSchema,
    pub relation: Relation,
}

pub(super) fn objects(schema: &RegionSchema) -> impl Iterator<Item = Object<'_>> {
    let primary = schema.primary_key.iter().map(|key| Object::Key { key, is_primary: true });
    let unique = schema.unique_keys.iter().map(|key| Object::Key { key, is_primary: false });
    primary.chain(unique).chain(schema.checks.iter().map(Object::Check)).chain(schema.indexes.iter().map(Object::Index))
}

impl<'a> Object<'a> {
    /// Its name in the schema.
    pub fn label(self) -> &'a str {
        match self {
            Self::Key { key, .. } => &key.name,
            Self::Check(check) => &check.name,
            Self::Index(index) => &index.name,
        }
    }

    pub fn kind(self) -> &'static str {
        if matches!(self, Self::Index(_)) { "index" } else { "constraint" }
    }

    pub fn is_unique(self) -> bool {
        matches!(self, Self::Key { .. } | Self::Index(RegionIndex { unique: true, .. }))
    }

    pub fn is_not_valid(self) -> bool {
        matches!(self, Self::Check(check) if check.not_valid)
    }

    /// Whether it is a check that a row can pass today and fail tomorrow, such as `expires > now()`.
    pub fn can_expire(self) -> bool {
        matches!(self, Self::Check(check) if !check.expr.is_immutable())
    }

    /// Whether it is a check that stored rows may fail, so that a copy of them must not be held to it.
    pub fn exempts_rows(self) -> bool {
        self.is_not_valid() || self.can_expire()
    }

    /// Whether an insert skips the rows that conflict on it.
    pub fn arbitrates(self, on_conflict: &OnConflict) -> bool {
        let OnConflict::DoNothing(key) = on_conflict else { return false };
        let is_key =
            |own: Vec<ColumnId>| own.iter().all(|id| key.contains(id)) && key.iter().all(|id| own.contains(id));
        self.is_unique() && (key.is_empty() || self.index().plain_columns().is_some_and(is_key))
    }

    /// The index that it is, or that enforces it. That of a check has no keys.
    pub fn index(self) -> RegionIndex {
        match self {
            Self::Key { key, .. } => RegionIndex {
                unique: true,
                keys: key.columns.iter().map(|id| RegionIndexKey::new(RegionIndexTarget::Column(*id))).collect(),
                include: key.include.clone(),
                nulls_not_distinct: key.nulls_not_distinct,
                ..RegionIndex::default()
            },
            Self::Check(_) => RegionIndex::default(),
            Self::Index(index) => index.clone(),
        }
    }

    /// Whether it is a B-tree on columns alone, which any wider type suits.
    pub fn is_plain(self) -> bool {
        let is_default = |key: &RegionIndexKey| key.operator_class.is_none() && key.collation.is_none();
        match self {
            Self::Key { .. } => true,
            Self::Check(_) => false,
            Self::Index(index) => {
                index.method.is_none() && index.plain_columns().is_some() && index.keys.iter().all(is_default)
            }
        }
    }

    pub fn expressions(self) -> Vec<&'a Expr> {
        let expression = |key: &'a RegionIndexKey| match &key.target {
            RegionIndexTarget::Expr(expr) => Some(&**expr),
            RegionIndexTarget::Column(_) => None,
        };
        match self {
            Self::Key { .. } => Vec::new(),
            Self::Check(check) => vec![&check.expr],
            Self::Index(index) => index.keys.iter().filter_map(expression).chain(&index.predicate).collect(),
        }
    }

    /// Every column that it reads, key columns first.
    pub fn columns(self, schema: &RegionSchema) -> Vec<ColumnId> {
        let column =
            |key: &RegionIndexKey| if let RegionIndexTarget::Column(id) = key.target { Some(id) } else { None };
        let mut ids = match self {
            Self::Key { key, .. } => [&key.columns[..], &key.include].concat(),
            Self::Check(_) => Vec::new(),
            Self::Index(index) => index.keys.iter().filter_map(column).chain(index.include.iter().copied()).collect(),
        };
        for name in self.expressions().into_iter().flat_map(Expr::columns) {
            ids.extend(schema.columns.iter().find(|column| column.name == name).map(|column| column.id));
        }
        ids
    }
}

impl<'a> Table<'a> {
    pub fn rows(site: &'a Site<'a>, schema: &'a RegionSchema) -> Self {
        Self { site, schema, relation: Relation::Rows }
    }

    pub fn naming(self) -> Naming<'a> {
        if matches!(self.relation, Relation::Witness(_)) { Naming::ById } else { Naming::As(self.schema) }
    }

    pub fn create(self, columns: impl IntoIterator<Item = ColumnFacts>) -> String {
        self.create_with(columns, None)
    }

    fn create_with(self, columns: impl IntoIterator<Item = ColumnFacts>, key: Option<Object>) -> String {
        let unlogged = if self.schema.wal.skip_wal { "UNLOGGED " } else { "" };
        let key = key.map(|key| {
            format!("CONSTRAINT {} {}", quote_identifier(&self.name(key)), self.definition(key, self.naming()))
        });
        let parts: Vec<_> = columns.into_iter().map(|column| column_definition(&column)).chain(key).collect();
        format!("CREATE {unlogged}TABLE {} ({})", self.site.qualified(self.relation), parts.join(", "))
    }

    /// Creates the table with its guard, enums, constraints and indexes.
    pub async fn create_whole(self) -> Result<()> {
        enums::conform(self.site, &enums::of_schema(self.schema)).await?;
        // Only the first key saves its ALTER TABLE, since CREATE TABLE would merge two keys that are alike.
        let mut objects = objects(self.schema).peekable();
        let key = objects.next_if(|it| matches!(it, Object::Key { .. }) && self.free_name(&self.name(*it)).is_empty());
        let mut statements = vec![self.create_with(self.columns(), key), guard::create(self.site, self.relation)];
        statements.extend(objects.map(|object| self.add(object)));
        self.run(&statements.join(";")).await
    }

    pub fn columns(self) -> Vec<ColumnFacts> {
        self.schema.columns.iter().map(|column| self.site.column(column)).collect()
    }

    /// An index's name must be unique in the whole PostgreSQL schema, so it starts with its table's.
    pub fn name(self, object: Object) -> String {
        let name = match object {
            Object::Check(check) => check.name.clone(),
            _ => format!("{}_{}", self.site.bare(self.relation), object.label()),
        };
        if name.len() <= POSTGRES_NAME_BYTES {
            return name;
        }
        let suffix = format!("_{:016x}", row_hash([&Value::Text(object.label().to_owned())]));
        let end = (0..=POSTGRES_NAME_BYTES - suffix.len()).rfind(|end| name.is_char_boundary(*end)).unwrap_or(0);
        format!("{}{suffix}", &name[..end])
    }

    pub fn add(self, object: Object) -> String {
        let (table, name) = (self.site.qualified(self.relation), self.name(object));
        let free_name = self.free_name(&name);
        let (name, definition) = (quote_identifier(&name), self.definition(object, self.naming()));
        match (object, definition.strip_prefix("UNIQUE ")) {
            (Object::Index(_), Some(rest)) => format!("CREATE UNIQUE INDEX {name} ON {table} {rest}"),
            (Object::Index(_), None) => format!("CREATE INDEX {name} ON {table} {definition}"),
            _ => format!("{free_name}ALTER TABLE {table} ADD CONSTRAINT {name} {definition}"),
        }
    }

    /// Adds a check that binds only new writes.
    pub fn add_unverified(self, check: Object) -> String {
        self.add(check) + if check.is_not_valid() { "" } else { " NOT VALID" }
    }

    pub fn rename(self, object: Object, from: &str, to: &str) -> String {
        let (table, free_name) = (self.site.qualified(self.relation), self.free_name(to));
        let (from, to) = (quote_identifier(from), quote_identifier(to));
        match object {
            Object::Index(_) => format!("ALTER INDEX {}.{from} RENAME TO {to}", self.site.namespace),
            _ => format!("{free_name}ALTER TABLE {table} RENAME CONSTRAINT {from} TO {to}"),
        }
    }

    /// Since version 18, PostgreSQL keeps each NOT NULL as a constraint named `TABLE_COLUMN_not_null`. This statement
    /// renames the one that has taken `name`, if there is one.
    fn free_name(self, name: &str) -> String {
        if !name.contains("_not_null") {
            return String::new();
        }
        let block = format!(
            "DECLARE taken record; BEGIN
             FOR taken IN SELECT oid, conname FROM pg_constraint
                           WHERE conrelid = '{table}'::regclass AND contype = 'n' AND conname = {} LOOP
                 EXECUTE format('ALTER TABLE {table} RENAME CONSTRAINT %I TO %I',
                                taken.conname, taken.oid || '_not_null');
             END LOOP; END",
            quote_literal(name),
            table = self.site.qualified(self.relation),
        );
        format!("DO {};", quote_literal(&block))
    }

    /// Drops a constraint, index, trigger or column default by its name in PostgreSQL.
    pub fn drop(self, kind: &str, name: &str) -> String {
        let (table, name) = (self.site.qualified(self.relation), quote_identifier(name));
        match kind {
            "index" => format!("DROP INDEX IF EXISTS {}.{name}", self.site.namespace),
            "trigger" => format!("DROP TRIGGER IF EXISTS {name} ON {table}"),
            "constraint" => format!("ALTER TABLE {table} DROP CONSTRAINT IF EXISTS {name}"),
            _ => format!("ALTER TABLE {table} ALTER COLUMN {name} DROP DEFAULT"),
        }
    }

    /// All but the name. For the common kinds this is just what PostgreSQL prints back.
    pub fn definition(self, object: Object, naming: Naming) -> String {
        let list = |ids: &[ColumnId]| column_list(ids, naming);
        let include =
            |ids: &[ColumnId]| if ids.is_empty() { String::new() } else { format!(" INCLUDE ({})", list(ids)) };
        let nulls = |not_distinct: bool| if not_distinct { " NULLS NOT DISTINCT" } else { "" };
        let expr = |expr: &Expr| self.site.renamed(expr, self.schema, naming);
        match object {
            Object::Key { key, is_primary: true } => {
                format!("PRIMARY KEY ({}){}", list(&key.columns), include(&key.include))
            }
            Object::Key { key, is_primary: false } => {
                format!("UNIQUE{} ({}){}", nulls(key.nulls_not_distinct), list(&key.columns), include(&key.include))
            }
            Object::Check(check) => {
                format!("CHECK ({}){}", expr(&check.expr), if check.not_valid { " NOT VALID" } else { "" })
            }
            Object::Index(index) => {
                let keys: Vec<_> = index.keys.iter().map(|key| self.index_key(key, naming)).collect();
                format!(
                    "{}USING {} ({}){}{}{}",
                    if index.unique { "UNIQUE " } else { "" },
                    quote_identifier(index.method.as_deref().unwrap_or("btree")),
                    keys.join(", "),
                    include(&index.include),
                    nulls(index.nulls_not_distinct),
                    index
                        .predicate
                        .as_ref()
                        .map(|predicate| format!(" WHERE ({})", expr(predicate)))
                        .unwrap_or_default(),
                )
            }
        }
    }

    fn index_key(self, key: &RegionIndexKey, naming: Naming) -> String {
        let mut words = vec![match &key.target {
            RegionIndexTarget::Column(id) => column_list(&[*id], naming),
            RegionIndexTarget::Expr(expr) => format!("({})", self.site.renamed(expr, self.schema, naming)),
        }];
        words.extend(key.collation.iter().map(|name| format!("COLLATE {}", quote_identifier(name))));
        words.extend(key.operator_class.iter().map(|name| quote_identifier(name).into_owned()));
        words.extend(key.descending.then(|| "DESC".to_owned()));
        words.extend(key.nulls_first.map(|first| if first { "NULLS FIRST" } else { "NULLS LAST" }.to_owned()));
        words.join(" ")
    }

    /// Runs SQL that this table's constraints may refuse.
    pub async fn run(self, sql: &str) -> Result<()> {
        self.site
            .session
            .client
            .batch_execute(sql)
            .await
            .map_err(|error| self.explain(&error).unwrap_or_else(|| error.into()))
    }

    /// Words a violation by the schema's own names, as the SQLite engine does.
    pub fn explain(self, error: &tokio_postgres::Error) -> Option<Fault> {
        let error = error.as_db_error().filter(|error| error.table() == Some(&self.site.bare(self.relation)))?;
        let named = |object: &Object| error.constraint() == Some(&self.name(*object));
        match *error.code() {
            SqlState::NOT_NULL_VIOLATION => {
                let mut columns = self.schema.columns.iter();
                Some(Fault::null(&columns.find(|column| error.column() == Some(&self.naming().name(column.id)))?.name))
            }
            SqlState::UNIQUE_VIOLATION => {
                Some(violation(self.schema, objects(self.schema).filter(|object| object.is_unique()).find(named)?))
            }
            SqlState::CHECK_VIOLATION => {
                Some(violation(self.schema, self.schema.checks.iter().map(Object::Check).find(named)?))
            }
            _ => None,
        }
    }
}

/// The refusal of a row by a key, a unique index or a check.
pub(super) fn violation(schema: &RegionSchema, object: Object) -> Fault {
    if let Object::Check(check) = object {
        return Fault::violated_check(check);
    }
    let first = object.columns(schema).first().and_then(|id| schema.column(*id));
    Fault::duplicate(object.label(), first.map(|column| column.name.as_str()))
}

pub(super) fn set_nullability(column: &str, not_null: bool) -> String {
    format!("ALTER COLUMN {} {} NOT NULL", quote_identifier(column), if not_null { "SET" } else { "DROP" })
}

pub(super) fn column_list(ids: &[ColumnId], naming: Naming) -> String {
    ids.iter().map(|id| quote_identifier(&naming.name(*id)).into_owned()).collect::<Vec<_>>().join(", ")
}

pub(super) fn column_definition(column: &ColumnFacts) -> String {
    let not_null = if column.not_null { " NOT NULL" } else { "" };
    format!("{} {}{not_null}", quote_identifier(&column.name), column.data_type)
}

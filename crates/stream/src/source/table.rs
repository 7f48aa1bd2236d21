//! A source table as the source's catalog has it now, and the reasons for which it cannot feed a job.

use metasrv_catalog::job::{ExternalName, SourceColumn, SourceTable};
use metasrv_types::{DataType, TypeName, quote_identifier};
use serde::Deserialize;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::{Feed, RECREATE_FIX};
use crate::{Error, Result, postgres};

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct TableFacts {
    /// Quoted, with its schema.
    #[serde(skip)]
    pub name: String,
    pub oid: u32,
    pub columns: Vec<ColumnFacts>,
    pub publication: Option<Publication>,
    primary_key: Option<PrimaryKey>,
    foreign_keys: Vec<Vec<i16>>,
    kind: char,
    is_logged: bool,
    has_full_identity: bool,
    has_row_security: bool,
    user: String,
    database: String,
    may_use_schema: bool,
    may_read: bool,
    may_create: bool,
    is_owner: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct ColumnFacts {
    pub name: String,
    pub number: i16,
    pub type_oid: u32,
    pub type_modifier: i32,
    not_null: bool,
    is_generated: bool,
    /// Set if the type, or the type behind a domain, is built in.
    base_type: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
struct PrimaryKey {
    name: String,
    columns: Vec<i16>,
    is_deferrable: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Publication {
    has_every_action: bool,
    /// Set if it has the whole table. It is another number each time the table is added.
    membership: Option<u32>,
}

fn run_at_source(cause: String, statement: String) -> Error {
    Error::refused(cause, format!("Run at the source: {statement};"))
}

impl TableFacts {
    /// Refuses a table that no job could follow.
    pub async fn load(client: &Client, table: &ExternalName, publication: Option<&str>) -> Result<Self> {
        let name = postgres::quoted(table);
        let (schema, relation) = (&table.schema, &table.name);
        let parameters = [(schema as _, Type::TEXT), (relation as _, Type::TEXT), (&publication as _, Type::TEXT)];
        let Some(row) = client.query_typed_opt(include_str!("table.sql"), &parameters).await? else {
            let fix = match publication {
                None => "Check the name, which is folded to lower case unless it is in double quotes",
                Some(_) => {
                    "If it was renamed, rename it back; if it was dropped, drop the streamed table, or keep its rows \
                     with ALTER TABLE ... DROP CONNECTOR"
                }
            };
            return Err(Error::refused(format!("table {name} does not exist at the source"), fix));
        };
        let facts = serde_json::from_str(row.try_get(0)?).map_err(|error| {
            Error::refused(format!("the source's catalog cannot be read: {error}"), "Use stock PostgreSQL 14 or later")
        })?;
        let facts = Self { name, ..facts };
        facts.check_logging()?;
        facts.check_rights(schema)?;
        Ok(facts)
    }

    fn check_logging(&self) -> Result<()> {
        let name = &self.name;
        let alter = |problem: &str, action: &str| {
            Err(run_at_source(format!("source table {name} {problem}"), format!("ALTER TABLE {name} {action}")))
        };
        match &self.primary_key {
            _ if self.kind == 'p' => Err(Error::refused(
                format!(
                    "source table {name} is partitioned, and PostgreSQL does not publish the rows that come and go \
                     with a partition"
                ),
                "Stream each partition into a table of its own",
            )),
            _ if self.kind != 'r' => {
                Err(Error::refused(format!("{name} is not a table at the source"), "Name an ordinary table"))
            }
            _ if !self.is_logged => alter("is unlogged", "SET LOGGED"),
            None => alter("has no primary key", "ADD PRIMARY KEY (...)"),
            // Two rows may then share a key in mid-transaction, and one would overwrite the other.
            Some(key) if key.is_deferrable => {
                let columns: Vec<_> = self.key().into_iter().map(quote_identifier).collect();
                let (key, columns) = (quote_identifier(&key.name), columns.join(", "));
                alter("has a deferrable primary key", &format!("DROP CONSTRAINT {key}, ADD PRIMARY KEY ({columns})"))
            }
            _ if !self.has_full_identity => alter("does not log whole old rows", "REPLICA IDENTITY FULL"),
            _ => Ok(()),
        }
    }

    fn check_rights(&self, schema: &str) -> Result<()> {
        let (name, user) = (&self.name, quote_identifier(&self.user));
        let statement = match self {
            Self { may_use_schema: false, .. } => {
                format!("GRANT USAGE ON SCHEMA {} TO {user}", quote_identifier(schema))
            }
            Self { may_read: false, .. } => format!("GRANT SELECT ON {name} TO {user}"),
            Self { has_row_security: true, .. } => format!("ALTER ROLE {user} BYPASSRLS"),
            _ => return Ok(()),
        };
        Err(run_at_source(format!("user {user} may not read every row of source table {name}"), statement))
    }

    pub fn check_publishable(&self) -> Result<()> {
        let (name, user) = (&self.name, quote_identifier(&self.user));
        let statement = match self {
            Self { may_create: false, .. } => {
                format!("GRANT CREATE ON DATABASE {} TO {user}", quote_identifier(&self.database))
            }
            Self { is_owner: false, .. } => format!("ALTER TABLE {name} OWNER TO {user}"),
            _ => return Ok(()),
        };
        Err(run_at_source(format!("user {user} may not publish source table {name}"), statement))
    }

    /// Checks that the table has what the streamed table takes from it.
    pub fn check_feeds(&self, feed: Feed<'_>) -> Result<()> {
        let (name, streamed) = (&self.name, &feed.table.name);
        let (key, streamed_key) = (self.key(), feed.key());
        if key.len() != streamed_key.len() || !streamed_key.iter().all(|column| key.contains(&column.as_str())) {
            let (key, streamed_key) = (key.join(", "), streamed_key.join(", "));
            let cause = format!("the primary key of source table {name} is ({key}), not ({streamed_key})");
            return Err(Error::refused(cause, format!("The keys must have the same columns. {RECREATE_FIX}")));
        }
        for used in &feed.table.columns {
            let column = quote_identifier(&used.name);
            let (problem, fix) = match self.column(&used.name) {
                None => ("does not exist", format!("If it is gone, run: ALTER TABLE {streamed} DROP COLUMN {column};")),
                Some(ColumnFacts { is_generated: true, .. }) => (
                    "is generated, and PostgreSQL does not publish such columns",
                    format!(
                        "List the streamed table's columns without it, or run at the source: \
                         ALTER TABLE {name} ALTER COLUMN {column} DROP EXPRESSION;"
                    ),
                ),
                Some(_) => continue,
            };
            return Err(Error::refused(format!("column {column} of source table {name} {problem}"), fix));
        }
        if feed.source.relation {
            self.ends(feed)?;
        }
        Ok(())
    }

    /// The columns by which a join table refers to each of the two tables that it joins.
    pub fn ends(&self, feed: Feed<'_>) -> Result<[Vec<&str>; 2]> {
        let name = &self.name;
        let [from, to] = self.foreign_keys.as_slice() else {
            let cause = format!("a relation needs 2 foreign keys, and {name} has {}", self.foreign_keys.len());
            return Err(Error::refused(cause, "Add them at the source, or leave out relation = true"));
        };
        let ends = [from, to].map(|columns| self.column_names(columns));
        if let Some(missing) = ends.iter().flatten().find(|column| feed.table.column(column).is_none()) {
            let cause = format!("the relation lacks column {} of a foreign key of {name}", quote_identifier(missing));
            return Err(Error::refused(cause, "Give it that column, or leave out relation = true"));
        }
        Ok(ends)
    }

    /// The table's membership of the job's publication, which must send its every change.
    pub fn membership(&self, feed: Feed<'_>) -> Result<u32> {
        let (name, publication) = (&self.name, feed.slot()?);
        let statement = match self.publication {
            Some(Publication { has_every_action: true, membership: Some(membership) }) => return Ok(membership),
            Some(Publication { has_every_action: true, .. }) => format!("SET TABLE ONLY {name}"),
            Some(_) => "SET (publish = 'insert, update, delete, truncate')".to_owned(),
            None => {
                let cause = format!("publication {publication} is missing at the source");
                return Err(Error::refused(cause, RECREATE_FIX));
            }
        };
        Err(Error::refused(
            format!("publication {publication} does not send every change of source table {name}"),
            format!("Run at the source: ALTER PUBLICATION {publication} {statement}; {}", feed.snapshot_fix()),
        ))
    }

    pub fn column(&self, name: &str) -> Option<&ColumnFacts> {
        self.columns.iter().find(|column| column.name == name)
    }

    fn column_names(&self, numbers: &[i16]) -> Vec<&str> {
        let name = |number| self.columns.iter().find(|column| column.number == number).map(|column| &*column.name);
        numbers.iter().copied().filter_map(name).collect()
    }

    /// The primary key's columns, in the order of its index.
    pub fn key(&self) -> Vec<&str> {
        self.column_names(self.primary_key.as_ref().map_or(&[], |key| &key.columns))
    }

    pub fn describe(&self) -> SourceTable {
        let column = |column: &ColumnFacts| SourceColumn {
            name: column.name.clone(),
            data_type: column.base_type.as_deref().and_then(builtin).unwrap_or(DataType::Text).type_name(),
            not_null: column.not_null,
        };
        let primary_key = self.key().into_iter().map(str::to_owned).collect();
        SourceTable { columns: self.columns.iter().map(column).collect(), primary_key }
    }
}

/// Reads what `format_type` prints, such as `timestamp(3) with time zone[]`.
fn builtin(formatted: &str) -> Option<DataType> {
    let element = formatted.trim_end_matches("[]");
    let (head, rest) = element.split_once('(').unwrap_or((element, ")"));
    let (modifiers, tail) = rest.split_once(')')?;
    let name = TypeName {
        modifiers: modifiers.split_terminator(',').map(|number| number.parse().ok()).collect::<Option<_>>()?,
        array_dimensions: (element != formatted).into(),
        ..TypeName::new(format!("{head}{tail}"))
    };
    name.builtin().ok()?
}

//! A source table as the source's catalog has it now, and the reasons for which it cannot feed a job.

use metasrv_catalog::Column;
use metasrv_catalog::job::{ExternalName, SourceColumn, SourceTable};
use metasrv_types::{DataType, quote_identifier};
use serde::Deserialize;
use tokio_postgres::types::Type;

use super::Feed;
use super::publication::PUBLISHES_GENERATED;
use crate::postgres::Session;
use crate::{Error, Obstacle, Result, postgres};

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct TableFacts {
    /// Quoted, with its schema.
    #[serde(skip)]
    pub name: String,
    pub oid: u32,
    pub columns: Vec<ColumnFacts>,
    pub publication: Option<Publication>,
    pub primary_key: Option<PrimaryKey>,
    /// Those that hold rows.
    pub partitions: Vec<Partition>,
    pub partitions_version: String,
    search_path: Vec<String>,
    #[serde(skip)]
    counts_cents: bool,
    #[serde(skip)]
    publishes_generated: bool,
    foreign_keys: Vec<Vec<i16>>,
    kind: char,
    is_logged: bool,
    identity: char,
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
    /// `s` for stored, `v` for virtual, or empty.
    generated: String,
    /// The type, or the type behind a domain.
    base_type: String,
    /// The same without its modifier.
    pub cast_type: String,
    is_built_in: bool,
    has_money: bool,
    pub version: String,
    pub type_version: String,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Partition {
    pub oid: u32,
    pub name: String,
    is_logged: bool,
    pub identity: char,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct PrimaryKey {
    pub oid: u32,
    name: String,
    columns: Vec<i16>,
    is_deferrable: bool,
    /// The schemas and names of the operators by which its index tells "at most" and "greater".
    operators: Vec<(String, String)>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Publication {
    pub version: String,
    /// Its comment.
    pub first_shape: Option<String>,
    has_every_action: bool,
    /// Set if it has the whole table. It is another number each time the table is added.
    membership: Option<u32>,
}

pub(crate) fn run_at_source(cause: String, statement: String) -> Error {
    Error::refused(cause, format!("Run at the source: {statement};"))
}

impl TableFacts {
    /// Refuses a table that no job could follow.
    pub async fn load(client: &Session, table: &ExternalName, publication: Option<&str>) -> Result<Self> {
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
        let mut facts = Self { name, publishes_generated: client.version() >= PUBLISHES_GENERATED, ..facts };
        facts.counts_cents = !facts.columns.iter().any(|it| it.has_money) || postgres::counts_cents(&**client).await?;
        facts.check_logging()?;
        facts.check_partitions()?;
        facts.check_rights(schema)?;
        Ok(facts)
    }

    fn check_logging(&self) -> Result<()> {
        let name = &self.name;
        let alter = |problem: &str, action: &str| {
            Err(run_at_source(format!("source table {name} {problem}"), format!("ALTER TABLE {name} {action}")))
        };
        match &self.primary_key {
            _ if !matches!(self.kind, 'r' | 'p') => {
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
            Some(key) if key.operators.iter().any(|(_, name)| !["<=", ">"].contains(&name.as_str())) => {
                let cause = format!("the primary key of source table {name} has a type without the operators <= and >");
                Err(Error::refused(cause, "Give the table a key of another type"))
            }
            _ if self.identity != 'f' && !self.is_partitioned() => {
                alter("does not log whole old rows", "REPLICA IDENTITY FULL")
            }
            _ => match self.columns.iter().find(|column| column.generated == "v") {
                Some(ColumnFacts { name, .. }) => {
                    let name = quote_identifier(name);
                    let problem = format!(
                        "has the virtual generated column {name}, so a publication would block its updates and deletes"
                    );
                    alter(&problem, &format!("DROP COLUMN {name}"))
                }
                None => Ok(()),
            },
        }
    }

    /// A new partition does not inherit a replica identity, and logs only its old keys. That mostly does.
    fn check_partitions(&self) -> Result<()> {
        for Partition { name, is_logged, identity, .. } in &self.partitions {
            let (problem, action) = match identity {
                _ if !is_logged => ("is unlogged", "SET LOGGED"),
                'f' | 'd' => continue,
                _ => ("does not log whole old rows", "REPLICA IDENTITY FULL"),
            };
            let cause = format!("partition {name} of source table {} {problem}", self.name);
            return Err(run_at_source(cause, format!("ALTER TABLE {name} {action}")));
        }
        Ok(())
    }

    pub fn is_partitioned(&self) -> bool {
        self.kind == 'p'
    }

    /// A search path on which the key's own operators are found. Without them PostgreSQL may compare by a cast.
    pub fn search_path(&self) -> String {
        let of_key = self.primary_key.iter().flat_map(|key| &key.operators).map(|(schema, _)| schema);
        let schemas = self.search_path.iter().chain(of_key.filter(|schema| *schema != "pg_catalog"));
        schemas.map(|schema| quote_identifier(schema)).chain(["pg_temp".into()]).collect::<Vec<_>>().join(", ")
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
            let fix = "Give the source table its old key, or drop the streamed table and create it again";
            return Err(Error::refused(cause, fix));
        }
        // A replacement is checked like this too, so one statement must mend every column.
        let misfits: Vec<_> = feed.table.columns.iter().filter_map(|used| self.misfit(feed, used)).collect();
        if let Some((cause, _)) = misfits.first() {
            let actions: Vec<_> = misfits.iter().map(|(_, action)| action.as_str()).collect();
            let fix = format!("Change it back at the source, or run: ALTER TABLE {streamed} {};", actions.join(", "));
            return Err(Error::refused(cause, fix));
        }
        if feed.source.relation {
            self.ends(feed)?;
        }
        Ok(())
    }

    /// Why a column of the streamed table cannot be fed, and the action of `ALTER TABLE` that mends that.
    fn misfit(&self, feed: Feed<'_>, used: &Column) -> Option<(String, String)> {
        let (name, own) = (quote_identifier(&used.name), &used.data_type);
        let (subject, drop) = (format!("column {name} of source table {}", self.name), format!("DROP COLUMN {name}"));
        let Some(found) = self.column(&used.name) else { return Some((format!("{subject} does not exist"), drop)) };
        let theirs = found.data_type();
        if !found.generated.is_empty() && !self.publishes_generated {
            Some((format!("{subject} is generated, and PostgreSQL publishes such columns only from version 18"), drop))
        } else if found.has_money && !self.counts_cents {
            Some((format!("{subject} is money in a currency that is not counted in cents"), drop))
        } else if own.holds(&theirs) {
            None
        } else {
            let is_retyped = own.widens_to(&theirs) || feed.key().contains(&used.name);
            let action = if is_retyped { format!("ALTER {name} TYPE") } else { format!("{drop}, ADD COLUMN {name}") };
            Some((format!("{subject} is {theirs}, which {own} cannot hold"), format!("{action} {theirs}")))
        }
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
        let problem = match self.publication {
            Some(Publication { has_every_action: true, membership: Some(membership), .. }) => return Ok(membership),
            Some(_) => format!("does not send every change of source table {name}"),
            None => "is missing at the source".to_owned(),
        };
        Err(feed.blocked(Obstacle::Gap, format!("publication {publication} {problem}")))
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
            data_type: column.data_type().type_name(),
            not_null: column.not_null,
        };
        let primary_key = self.key().into_iter().map(str::to_owned).collect();
        SourceTable { columns: self.columns.iter().map(column).collect(), primary_key }
    }
}

impl ColumnFacts {
    /// A type that is not built in arrives as text.
    fn data_type(&self) -> DataType {
        postgres::builtin(&self.base_type).filter(|_| self.is_built_in).unwrap_or(DataType::Text)
    }
}

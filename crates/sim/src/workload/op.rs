//! The statements of the workload, and their SQL.

use std::fmt;

use metasrv_types::{QualifiedName as Name, SchemaName};

pub(crate) const FIRST_URL: &str = "postgres://source/app";
/// The table that is brought back. It is created once, so that the model need not know which of its drops were kept.
pub(crate) const KEPT: &str = "u";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    Plain,
    Serial,
    Enum(Name),
}

/// Each table has the key `id`, which every index is on and no statement drops. Every drop cascades.
#[derive(Clone, Debug)]
pub(crate) enum Op {
    CreateDatabase(String),
    DropDatabase(String),
    CreateSchema(SchemaName),
    DropSchema(SchemaName),
    CreateTable {
        table: Name,
        regions: usize,
        column: String,
        kind: Kind,
    },
    CreateLogical {
        table: Name,
        on: Name,
    },
    DropTable(Name),
    /// These two are about [`KEPT`].
    Undrop,
    Purge,
    Repartition {
        table: Name,
        regions: usize,
    },
    RenameTable {
        table: Name,
        to: String,
    },
    AddColumn {
        table: Name,
        column: String,
        kind: Kind,
    },
    DropColumn {
        table: Name,
        column: String,
    },
    RenameColumn {
        table: Name,
        column: String,
        to: String,
    },
    Comment {
        table: Name,
        text: String,
    },
    CreateIndex {
        table: Name,
        index: String,
    },
    RenameIndex {
        index: Name,
        to: String,
    },
    DropIndex(Name),
    Insert {
        table: Name,
        keys: [i64; 2],
    },
    Truncate(Name),
    Update {
        table: Name,
        column: String,
    },
    /// Adds a column that no row has a value for, and drops it again. Only the datanodes can refuse it.
    RequireEmpty(Name),
    Commit,
    CreateEnum(Name),
    AddLabel {
        name: Name,
        label: String,
    },
    DropEnum(Name),
    CreateSequence(Name),
    SetIncrement {
        sequence: Name,
        increment: i64,
    },
    DropSequence(Name),
    CreateSource(Name),
    MoveSource {
        source: Name,
        url: String,
    },
    DropSource(Name),
    CreateFed {
        table: Name,
        source: Name,
        regions: usize,
    },
    DropConnector(Name),
    /// Into a file that follows the table's schema, or into the key of another table.
    CreateSink {
        sink: Name,
        from: Name,
        into: Option<Name>,
    },
    DropSink(Name),
}

/// A name within the request's database.
fn local(name: &Name) -> String {
    format!("{}.{}", name.schema, name.name)
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain => f.write_str("int"),
            Self::Serial => f.write_str("serial"),
            Self::Enum(name) => f.write_str(&local(name)),
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CreateDatabase(name) => write!(f, "CREATE DATABASE {name}"),
            Self::DropDatabase(name) => write!(f, "DROP DATABASE {name} CASCADE"),
            Self::CreateSchema(name) => write!(f, "CREATE SCHEMA {}", name.schema),
            Self::DropSchema(name) => write!(f, "DROP SCHEMA {} CASCADE", name.schema),
            Self::CreateTable { table, regions, column, kind } => {
                write!(f, "CREATE TABLE {} (id int PRIMARY KEY, {column} {kind})", local(table))?;
                if *regions > 1 { write!(f, " PARTITION BY HASH (id) PARTITIONS {regions}") } else { Ok(()) }
            }
            Self::CreateLogical { table, on } => {
                write!(f, "CREATE TABLE {} (id int PRIMARY KEY) WITH (on_physical_table = {})", local(table), local(on))
            }
            Self::DropTable(table) => write!(f, "DROP TABLE {} CASCADE", local(table)),
            Self::Undrop => write!(f, "UNDROP TABLE public.{KEPT}"),
            Self::Purge => write!(f, "PURGE TABLE public.{KEPT}"),
            Self::Repartition { table, regions } => {
                write!(f, "ALTER TABLE {} PARTITION BY HASH (id) PARTITIONS {regions}", local(table))
            }
            Self::RenameTable { table, to } => write!(f, "ALTER TABLE {} RENAME TO {to}", local(table)),
            Self::AddColumn { table, column, kind } => write!(f, "ALTER TABLE {} ADD {column} {kind}", local(table)),
            Self::DropColumn { table, column } => write!(f, "ALTER TABLE {} DROP COLUMN {column}", local(table)),
            Self::RenameColumn { table, column, to } => {
                write!(f, "ALTER TABLE {} RENAME COLUMN {column} TO {to}", local(table))
            }
            Self::Comment { table, text } => write!(f, "COMMENT ON TABLE {} IS '{text}'", local(table)),
            Self::CreateIndex { table, index } => write!(f, "CREATE INDEX {index} ON {} (id)", local(table)),
            Self::RenameIndex { index, to } => write!(f, "ALTER INDEX {} RENAME TO {to}", local(index)),
            Self::DropIndex(index) => write!(f, "DROP INDEX {}", local(index)),
            Self::Insert { table, keys: [a, b] } => write!(f, "INSERT INTO {} (id) VALUES ({a}), ({b})", local(table)),
            Self::Truncate(table) => write!(f, "TRUNCATE {}", local(table)),
            Self::Update { table, column } => write!(f, "UPDATE {} SET {column} = {column}", local(table)),
            Self::RequireEmpty(table) => {
                write!(f, "ALTER TABLE {0} ADD required int NOT NULL; ALTER TABLE {0} DROP required", local(table))
            }
            Self::Commit => f.write_str("COMMIT"),
            Self::CreateEnum(name) => write!(f, "CREATE TYPE {} AS ENUM ('first')", local(name)),
            Self::AddLabel { name, label } => write!(f, "ALTER TYPE {} ADD VALUE '{label}'", local(name)),
            Self::DropEnum(name) => write!(f, "DROP TYPE {} CASCADE", local(name)),
            Self::CreateSequence(name) => write!(f, "CREATE SEQUENCE {}", local(name)),
            Self::SetIncrement { sequence, increment } => {
                write!(f, "ALTER SEQUENCE {} INCREMENT BY {increment}", local(sequence))
            }
            Self::DropSequence(name) => write!(f, "DROP SEQUENCE {} CASCADE", local(name)),
            Self::CreateSource(name) => {
                write!(f, "CREATE SOURCE {} WITH (connector = 'postgres', url = '{FIRST_URL}')", local(name))
            }
            Self::MoveSource { source, url } => {
                write!(f, "ALTER SOURCE {} SET (url = '{url}')", local(source))
            }
            Self::DropSource(name) => write!(f, "DROP SOURCE {} CASCADE", local(name)),
            Self::CreateFed { table, source, regions } => write!(
                f,
                "CREATE TABLE {} (id int PRIMARY KEY) FROM {} TABLE 'public.s' PARTITION BY HASH (id) PARTITIONS {regions}",
                local(table),
                local(source)
            ),
            Self::DropConnector(table) => write!(f, "ALTER TABLE {} DROP CONNECTOR", local(table)),
            Self::CreateSink { sink, from, into: None } => write!(
                f,
                "CREATE SINK {} FROM {} WITH (connector = 'jsonl', path = '{sink}', auto_refresh_schema = true)",
                local(sink),
                local(from)
            ),
            Self::CreateSink { sink, from, into: Some(into) } => {
                write!(f, "CREATE SINK {} INTO {} AS SELECT id FROM {}", local(sink), local(into), local(from))
            }
            Self::DropSink(name) => write!(f, "DROP SINK {}", local(name)),
        }
    }
}

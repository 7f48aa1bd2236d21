//! How a task is named in lists, logs and filters.

use std::fmt::Display;

use metasrv_types::{QualifiedName, quote_identifier};

use super::{CommentTarget, Task, TaskKind};

/// A longer list of names ends in "and N more".
const NAMES_SHOWN: usize = 3;

impl Task {
    pub fn kind(&self) -> TaskKind {
        self.into()
    }

    /// One short line, such as `CREATE TABLE default.public.t`.
    pub fn summary(&self) -> String {
        match self {
            Self::CreateDatabase(task) => format!("CREATE DATABASE {}", quote_identifier(&task.name)),
            Self::DropDatabase(task) => format!("DROP DATABASE {}", quote_identifier(&task.name)),
            Self::CreateSchema(task) => format!("CREATE SCHEMA {}", task.name),
            Self::DropSchema(task) => format!("DROP SCHEMA {}", list(&task.names)),
            Self::CreateTable(task) => format!("CREATE TABLE {}", task.name),
            Self::DropTable(task) => format!("DROP TABLE {}", list(&task.names)),
            Self::UndropTable(task) => format!("UNDROP TABLE {}", task.name),
            Self::PurgeTable(task) => format!("PURGE TABLE {}", list(&task.tables.names)),
            Self::AlterTable(task) => format!("ALTER TABLE {}", task.name),
            Self::CreateIndex(task) if task.index.name.is_empty() => format!("CREATE INDEX ON {}", task.table),
            Self::CreateIndex(task) => format!("CREATE INDEX {} ON {}", quote_identifier(&task.index.name), task.table),
            Self::RenameIndex(task) => format!("ALTER INDEX {}", task.name),
            Self::DropIndex(task) => format!("DROP INDEX {}", list(&task.names)),
            Self::Truncate(task) => format!("TRUNCATE {}", list(&task.names)),
            Self::Comment(task) => format!("COMMENT ON {}", describe(&task.target)),
            Self::CreateSequence(task) => format!("CREATE SEQUENCE {}", task.name),
            Self::AlterSequence(task) => format!("ALTER SEQUENCE {}", task.name),
            Self::DropSequence(task) => format!("DROP SEQUENCE {}", list(&task.names)),
            Self::CreateEnum(task) => format!("CREATE TYPE {}", task.name),
            Self::AlterEnum(task) => format!("ALTER TYPE {}", task.name),
            Self::DropEnum(task) => format!("DROP TYPE {}", list(&task.names)),
            Self::Insert(task) => format!("INSERT INTO {}", task.table),
            Self::Update(task) => format!("UPDATE {}", task.table),
            Self::CreateSource(task) => format!("CREATE SOURCE {}", task.name),
            Self::AlterSource(task) => format!("ALTER SOURCE {}", task.name),
            Self::DropSource(task) => format!("DROP SOURCE {}", list(&task.names)),
            Self::CreateSink(task) => format!("CREATE SINK {}", task.name),
            Self::DropSink(task) => format!("DROP SINK {}", list(&task.names)),
        }
    }

    /// The tables that the task names as its subject. Those that it reaches through the catalog are among its locks.
    pub fn tables(&self) -> Vec<QualifiedName> {
        match self {
            Self::CreateTable(task) => vec![task.name.clone()],
            Self::DropTable(task) => task.names.clone(),
            Self::UndropTable(task) => {
                [task.name.clone()].into_iter().chain(task.to.iter().map(|to| task.name.sibling(to))).collect()
            }
            Self::PurgeTable(task) => task.tables.names.clone(),
            Self::AlterTable(task) => vec![task.name.clone()],
            Self::CreateIndex(task) => vec![task.table.clone()],
            Self::Truncate(task) => task.names.clone(),
            Self::Insert(task) => vec![task.table.clone()],
            Self::Update(task) => vec![task.table.clone()],
            Self::Comment(task) => match &task.target {
                CommentTarget::Table(table)
                | CommentTarget::Column { table, .. }
                | CommentTarget::Constraint { table, .. } => vec![table.clone()],
                _ => Vec::new(),
            },
            _ => Vec::new(),
        }
    }
}

fn describe(target: &CommentTarget) -> String {
    match target {
        CommentTarget::Database(name) => format!("DATABASE {}", quote_identifier(name)),
        CommentTarget::Schema(name) => format!("SCHEMA {name}"),
        CommentTarget::Table(name) => format!("TABLE {name}"),
        CommentTarget::Column { table, column } => format!("COLUMN {table}.{}", quote_identifier(column)),
        CommentTarget::Constraint { table, constraint } => {
            format!("CONSTRAINT {} ON {table}", quote_identifier(constraint))
        }
        CommentTarget::Index(name) => format!("INDEX {name}"),
        CommentTarget::Sequence(name) => format!("SEQUENCE {name}"),
        CommentTarget::Enum(name) => format!("TYPE {name}"),
    }
}

/// The first few items, with commas, and a count of the rest.
pub fn list(items: &[impl Display]) -> String {
    let shown = items.iter().take(NAMES_SHOWN).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(NAMES_SHOWN) {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}

//! A database's catalog as SQL. Objects come in an order that loads, and by name within it, so that two equal
//! databases give the same text. The database itself is never named, so that a dump loads into any.

mod stream;
mod table;

use std::collections::BTreeMap;

use metasrv_catalog::{Catalog, Enum, Object, Sequence};
use metasrv_types::{DEFAULT_SCHEMA, QualifiedName, SequenceId, quote_identifier, quote_literal};

/// Who is to read a dump.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Metasrv,
    /// Plain PostgreSQL: no partitions, sources or sinks. A logical table and a time index are ordinary ones.
    Postgres,
}

/// The schema of `database`, or `None` if there is no such database.
///
/// `positions` has the next value of each sequence that has been used.
pub fn dump(
    catalog: &Catalog,
    database: &str,
    dialect: Dialect,
    positions: &BTreeMap<SequenceId, i64>,
) -> Option<String> {
    catalog.database(database)?;
    let mut dump = Dump { catalog, dialect, sections: BTreeMap::new() };
    if dialect == Dialect::Postgres {
        dump.add(Section::Settings, "SET client_encoding = 'UTF8'");
        dump.add(Section::Settings, "SET timezone = 'UTC'");
    }
    for schema in catalog.schemas(database) {
        let name = quote_identifier(&schema.name.schema);
        if schema.name.schema != DEFAULT_SCHEMA {
            dump.add(Section::Schemas, &format!("CREATE SCHEMA {name}"));
        }
        dump.comment(format_args!("SCHEMA {name}"), &schema.comment);
        let mut objects: Vec<_> = catalog.objects_in(&schema.name).collect();
        objects.sort_by_cached_key(|object| object.to_string());
        for object in objects {
            match object {
                Object::Enum(definition) => dump.enum_type(definition),
                Object::Sequence(sequence) => dump.sequence(sequence, positions.get(&sequence.id)),
                Object::Table(table) => dump.table(table),
                Object::Source(source) if dialect == Dialect::Metasrv => dump.source(source),
                Object::Job(sink) if dialect == Dialect::Metasrv => dump.sink(sink),
                Object::Database(_) | Object::Schema(_) | Object::Source(_) | Object::Job(_) => {}
            }
        }
    }
    Some(dump.sections.into_values().collect::<Vec<_>>().join("\n"))
}

/// A statement depends only on those of earlier sections.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Section {
    Settings,
    Schemas,
    /// A sequence cannot be made once an enum has its name, but the other way round works.
    Sequences,
    Enums,
    Sources,
    Tables,
    LogicalTables,
    /// Sequence owners, and the defaults and constraints that cannot stand in `CREATE TABLE`.
    Alterations,
    Indexes,
    /// PostgreSQL generates their names, so they wait until every other name is taken.
    TimeIndexes,
    ForeignKeys,
    Comments,
    Positions,
    Sinks,
}

struct Dump<'a> {
    catalog: &'a Catalog,
    dialect: Dialect,
    sections: BTreeMap<Section, String>,
}

impl Dump<'_> {
    fn add(&mut self, section: Section, statement: &str) {
        let text = self.sections.entry(section).or_default();
        if matches!(section, Section::Tables | Section::LogicalTables) && !text.is_empty() {
            text.push('\n');
        }
        text.extend([statement, ";\n"]);
    }

    fn comment(&mut self, target: std::fmt::Arguments, comment: &Option<impl AsRef<str>>) {
        if let Some(comment) = comment.as_ref().map(AsRef::as_ref) {
            self.add(Section::Comments, &format!("COMMENT ON {target} IS {}", quote_literal(comment)));
        }
    }

    fn enum_type(&mut self, Enum { id: _, name, labels, comment }: &Enum) {
        let (name, labels) = (local(name), list(labels.iter().map(|label| quote_literal(label))));
        self.add(Section::Enums, &format!("CREATE TYPE {name} AS ENUM ({labels})"));
        self.comment(format_args!("TYPE {name}"), comment);
    }

    fn sequence(&mut self, sequence: &Sequence, next: Option<&i64>) {
        let name = local(&sequence.name);
        if !sequence.is_identity() {
            let options = sequence_options(sequence);
            self.add(Section::Sequences, &format!("CREATE SEQUENCE {name} AS {}{options}", sequence.data_type));
            if let Some(owner) = sequence.owner
                && let Some(table) = self.catalog.table_by_id(owner.table)
                && let Some(column) = table.column_by_id(owner.column)
            {
                let (table, column) = (local(&table.name), quote_identifier(&column.name));
                self.add(Section::Alterations, &format!("ALTER SEQUENCE {name} OWNED BY {table}.{column}"));
            }
        }
        self.comment(format_args!("SEQUENCE {name}"), &sequence.comment);
        if let Some(&next) = next.filter(|&&next| next != sequence.start) {
            // A sequence that is used up stands past its last value.
            let used_up = !(sequence.min..=sequence.max).contains(&next);
            let last = if sequence.increment > 0 { sequence.max } else { sequence.min };
            let (name, value) = (quote_literal(&name), if used_up { last } else { next });
            self.add(Section::Positions, &format!("SELECT pg_catalog.setval({name}, {value}, {used_up})"));
        }
    }
}

/// The options that differ from their defaults, each after a space.
fn sequence_options(sequence: &Sequence) -> String {
    let &Sequence { start, increment, min, max, cache, cycle, .. } = sequence;
    let (least, greatest) = sequence.data_type.integer_range().unwrap_or((i64::MIN, i64::MAX));
    let (usual_min, usual_max, usual_start) = if increment > 0 { (1, greatest, min) } else { (least, -1, max) };
    let options = [
        ("INCREMENT BY", increment, 1),
        ("MINVALUE", min, usual_min),
        ("MAXVALUE", max, usual_max),
        ("START WITH", start, usual_start),
        ("CACHE", cache, 1),
    ];
    let unusual = options.into_iter().filter(|(_, value, usual)| value != usual);
    unusual.map(|(option, value, _)| format!(" {option} {value}")).chain(cycle.then(|| " CYCLE".to_owned())).collect()
}

/// A name without its database.
fn local(name: &QualifiedName) -> String {
    format!("{}.{}", quote_identifier(&name.schema), quote_identifier(&name.name))
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

//! Creates a region's table and applies changes to it, leaving PostgreSQL to decide what needs a rewrite.

use metasrv_catalog::region::RegionSchema;
use metasrv_types::{ColumnId, quote_identifier};

use super::objects::{Object, Table, objects};
use super::site::{Naming, Site};
use super::{enums, rows};
use crate::change::{Migration, Origin};
use crate::fault::Result;

pub(super) async fn create(site: &Site<'_>, schema: &RegionSchema) -> Result<()> {
    enums::conform(site, &enums::of_schema(schema)).await?;
    let table = Table::rows(site, schema);
    let mut statements = vec![table.create(table.columns())];
    statements.extend(objects(schema).map(|object| table.add(object)));
    table.run(&statements.join(";")).await
}

/// What becomes of the constraints and indexes.
pub(super) struct ObjectChanges<'a> {
    dropped: Vec<Object<'a>>,
    /// As they were and as they will be, which may differ in name.
    kept: Vec<(Object<'a>, Object<'a>)>,
    pub added: Vec<Object<'a>>,
}

impl<'a> ObjectChanges<'a> {
    pub fn new(site: &Site, migration: &Migration<'a>) -> Self {
        let (old, new) = (Table::rows(site, migration.from), Table::rows(site, migration.to));
        let identity = |table: Table, object: Object| (object.kind(), table.definition(object, Naming::ById));
        let data_type = |schema: &RegionSchema, id| schema.column(id).map(|column| site.column_type(column));
        // An expression that PostgreSQL carries over a change of type keeps casts that a new one would not have.
        let survives = |object: Object, id: ColumnId| {
            migration.keeps(id) && (object.is_plain() || data_type(migration.from, id) == data_type(migration.to, id))
        };
        let mut left: Vec<_> = objects(migration.from).map(|object| (object, identity(old, object))).collect();
        let (mut kept, mut added) = (Vec::new(), Vec::new());
        for object in objects(migration.to) {
            let wanted = identity(new, object);
            let same = left.iter().enumerate().filter(|(_, (_, identity))| *identity == wanted);
            let best =
                same.min_by_key(|(_, (before, _))| before.label() != object.label()).map(|(position, _)| position);
            match best.filter(|_| object.columns(migration.to).into_iter().all(|id| survives(object, id))) {
                Some(position) => kept.push((left.remove(position).0, object)),
                None => added.push(object),
            }
        }
        Self { dropped: left.into_iter().map(|(object, _)| object).collect(), kept, added }
    }
}

pub(super) async fn apply(site: &Site<'_>, migration: &Migration<'_>, first_values: &[i64]) -> Result<()> {
    let (old, new) = (Table::rows(site, migration.from), Table::rows(site, migration.to));
    if migration.changes_rows() {
        return new.run(&rows::change_rows(new, migration.change)).await;
    }
    enums::conform(site, &enums::of_change(migration.change)).await?;
    let changes = ObjectChanges::new(site, migration);
    let mut script = Script { site, statements: Vec::new() };
    script.statements.extend(changes.dropped.iter().map(|object| old.drop(object.kind(), &old.name(*object))));
    script.add_columns(migration, first_values);
    script.compute_columns(migration);
    script.settle_columns(migration);
    script.rename_objects(&changes, old, new);
    script.statements.extend(changes.added.iter().map(|object| new.add(*object)));
    if migration.from.wal != migration.to.wal {
        script.alter([set_persistence(migration.to)]);
    }
    new.run(&script.statements.join(";")).await
}

pub(super) fn set_persistence(schema: &RegionSchema) -> String {
    if schema.wal.skip_wal { "SET UNLOGGED" } else { "SET LOGGED" }.to_owned()
}

/// The statements of one change, in order.
struct Script<'a> {
    site: &'a Site<'a>,
    statements: Vec<String>,
}

/// A new or renamed column goes by this until the old names are out of the way.
fn passing_name(id: ColumnId) -> String {
    format!("_metasrv_moving_{id}")
}

impl Script<'_> {
    /// One statement for all the actions, so that PostgreSQL rewrites or scans the table at most once for them.
    fn alter(&mut self, actions: impl IntoIterator<Item = String>) {
        let actions: Vec<_> = actions.into_iter().collect();
        if !actions.is_empty() {
            self.statements.push(format!("ALTER TABLE {} {}", self.site.table(), actions.join(", ")));
        }
    }

    /// A default fills the rows that are there, without a rewrite if it is constant, and is then dropped.
    fn add_columns(&mut self, migration: &Migration, first_values: &[i64]) {
        let (mut additions, mut defaults, mut sequences) = (Vec::new(), Vec::new(), Vec::new());
        for (column, origin) in migration.columns().filter(|(_, origin)| origin.old_position().is_none()) {
            let name = passing_name(column.id);
            let default = match origin {
                Origin::Added(Some(expr)) if expr.columns().is_empty() => Some(self.site.expr(expr)),
                Origin::Serial(fill) => {
                    let sequence = format!("{}.n{}_{fill}", self.site.namespace, self.site.region);
                    let (first, increment) = (
                        first_values[fill],
                        migration.change.serial_fills().nth(fill).map_or(1, |fill| fill.increment),
                    );
                    self.statements.push(format!(
                        "CREATE SEQUENCE {sequence} INCREMENT {increment} MINVALUE {} MAXVALUE {} START {first}",
                        i64::MIN,
                        i64::MAX
                    ));
                    sequences.push(format!("DROP SEQUENCE {sequence}"));
                    Some(format!("nextval('{sequence}')"))
                }
                _ => None,
            };
            defaults.extend(default.is_some().then(|| format!("ALTER COLUMN {name} DROP DEFAULT")));
            let default = default.map(|default| format!(" DEFAULT ({default})")).unwrap_or_default();
            additions.push(format!("ADD COLUMN {name} {}{default}", self.site.column_type(column)));
        }
        self.alter(additions);
        self.alter(defaults);
        self.statements.extend(sequences);
    }

    /// Within one statement every USING sees the old values, under their old names.
    fn compute_columns(&mut self, migration: &Migration) {
        let site = self.site;
        self.alter(migration.columns().filter_map(|(column, origin)| {
            let data_type = site.column_type(column);
            let old = origin.old_position().map(|position| &migration.from.columns[position]);
            let using = match origin {
                Origin::Retyped(_, Some(expr)) => format!(" USING {}", site.expr(expr)),
                Origin::Added(Some(expr)) if !expr.columns().is_empty() => format!(" USING {}", site.expr(expr)),
                _ if old.is_some_and(|old| site.column_type(old) != data_type) => String::new(),
                _ => return None,
            };
            let name = old.map_or_else(|| passing_name(column.id), |old| quote_identifier(&old.name).into_owned());
            // The new values may hold nulls that the old column would refuse.
            let relax = old.is_some_and(|old| old.not_null && !column.not_null);
            let relax = if relax { format!("ALTER COLUMN {name} DROP NOT NULL, ") } else { String::new() };
            Some(format!("{relax}ALTER COLUMN {name} TYPE {data_type}{using}"))
        }));
    }

    /// Drops columns, gives the rest their new names, and sets their nullability.
    fn settle_columns(&mut self, migration: &Migration) {
        let (from, to) = (migration.from, migration.to);
        let dropped = from.columns.iter().filter(|old| to.column(old.id).is_none());
        self.alter(dropped.map(|old| format!("DROP COLUMN {}", quote_identifier(&old.name))));
        for old in from.columns.iter().filter(|old| to.column(old.id).is_some_and(|new| new.name != old.name)) {
            self.alter([format!("RENAME COLUMN {} TO {}", quote_identifier(&old.name), passing_name(old.id))]);
        }
        for new in to.columns.iter().filter(|new| from.column(new.id).is_none_or(|old| old.name != new.name)) {
            self.alter([format!("RENAME COLUMN {} TO {}", passing_name(new.id), quote_identifier(&new.name))]);
        }
        let changed =
            to.columns.iter().filter(|new| new.not_null != from.column(new.id).is_some_and(|old| old.not_null));
        self.alter(changed.map(|new| set_nullability(&new.name, new.not_null)));
    }

    fn rename_objects(&mut self, changes: &ObjectChanges, old: Table, new: Table) {
        let site = self.site;
        let rename = |object: Object, from: &str, to: &str| {
            let (from, to) = (quote_identifier(from), quote_identifier(to));
            match object {
                Object::Index(_) => format!("ALTER INDEX {}.{from} RENAME TO {to}", site.namespace),
                _ => format!("ALTER TABLE {} RENAME CONSTRAINT {from} TO {to}", site.table()),
            }
        };
        let renamed = changes.kept.iter().filter(|(before, after)| before.label() != after.label()).enumerate();
        let steps = renamed.map(|(number, &(before, after))| {
            let passing = format!("_metasrv_moving_{}_{number}", site.region);
            (rename(before, &old.name(before), &passing), rename(after, &passing, &new.name(after)))
        });
        let (first, then): (Vec<_>, Vec<_>) = steps.unzip();
        self.statements.extend(first.into_iter().chain(then));
    }
}

pub(super) fn set_nullability(column: &str, not_null: bool) -> String {
    format!("ALTER COLUMN {} {} NOT NULL", quote_identifier(column), if not_null { "SET" } else { "DROP" })
}

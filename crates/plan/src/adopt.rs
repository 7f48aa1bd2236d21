//! Adoption: making a table's definition follow its regions, where every other plan makes the regions follow it.
//!
//! Regions know nothing of defaults, comments, foreign keys or partitioning. Those stay as the catalog has them.

use std::sync::Arc;

use metasrv_catalog::job::{FragmentKind, Job, SinkFragment};
use metasrv_catalog::region::{RegionIndex, RegionIndexTarget, RegionKey, RegionSchema};
use metasrv_catalog::{
    Catalog, Column, Constraint, ConstraintKind, Edit, Enum, Index, IndexKey, IndexMethod, IndexTarget, Key, Object,
    Relation, Route, Table,
};
use metasrv_types::{ColumnId, TableId, ValueError};

use super::draft::{Draft, column_of, constraint_of, describe};
use super::error::{Result, refuse};
use super::{Environment, Memory, Planner};

/// The catalog edits after which `table` has `routes`, and `schema` as its region schema. They need no region work, and come with
/// their warnings.
///
/// `table` is the best definition known, and `sequences` are those of its own that the catalog lacks. If it has
/// another id than `schema`, it takes that id, and columns are matched by name.
pub fn adopt(
    catalog: &Catalog,
    table: &Table,
    sequences: &[Object],
    schema: &RegionSchema,
    routes: Vec<Route>,
    environment: &mut dyn Environment,
) -> Result<(Vec<Edit>, Vec<String>)> {
    let mut memory = Memory::default();
    let mut planner = Planner::new(Draft::new(catalog), &mut memory, environment);
    let id = schema.table;
    if table.dropped.is_none() {
        planner.draft.require_schema(&table.name.schema_name())?;
    }
    planner.draft.put(Object::Table(Arc::new(table.clone())));
    sequences.iter().for_each(|sequence| planner.draft.put(sequence.clone()));
    if table.id != id {
        planner.renumber(table, schema)?;
    }
    planner.adopt_columns(schema)?;
    if table.dropped.is_none() {
        planner.adopt_enums(schema)?;
    }
    let adopted = planner.draft.table_mut(id);
    (adopted.region_version, adopted.wal, adopted.routes) = (schema.version, schema.wal, routes);
    if adopted.region_schema() != *schema {
        adopt_constraints(adopted, schema);
        adopt_indexes(adopted, schema);
    }
    if adopted.region_schema() != *schema {
        refuse!(Unsupported, "the regions of table {} hold a schema that no definition of it gives", table.name);
    }
    if (schema.table, schema.version) != (table.id, table.region_version) {
        planner.invalidate_foreign_keys(id);
    }
    let broken = planner.remove_broken_foreign_keys(id, &table.name);
    planner.settle_drop(String::new(), &broken, true)?;
    planner.check_adopted_names(table)?;
    planner.finish_adoption(table, schema)
}

impl Planner<'_> {
    /// A change that the catalog has lost may have dropped a key, and let in rows that break it.
    fn invalidate_foreign_keys(&mut self, table: TableId) {
        let name = self.draft.table(table).name.clone();
        let is_valid = |it: &&mut Constraint| it.foreign_key().is_some() && !it.not_valid && !it.not_enforced;
        for constraint in self.draft.table_mut(table).constraints.iter_mut().filter(is_valid) {
            constraint.not_valid = true;
            let subject = constraint_of(&name, &constraint.name);
            self.outcome.warnings.push(format!("{subject} is now NOT VALID. Check its rows with VALIDATE CONSTRAINT"));
        }
    }

    /// Gives the table and its columns the ids that the regions use.
    fn renumber(&mut self, table: &Table, schema: &RegionSchema) -> Result {
        if let Some(job) = self.draft.catalog.jobs_using(table.id.into()).next() {
            refuse!(InUse, "table {} cannot take other regions while job {} uses it", table.name, job.name);
        }
        let highest = schema.columns.iter().map(|column| column.id.0).max().unwrap_or(0);
        let new_id = |column: &Column| match schema.columns.iter().find(|held| held.name == column.name) {
            Some(held) => held.id,
            None => ColumnId(highest + column.id.0),
        };
        for sequence in self.draft.owned_sequences(table.id) {
            let Some(owner) = &mut self.draft.sequence_mut(sequence.id).owner else { continue };
            owner.table = schema.table;
            owner.column = table.column_by_id(owner.column).map_or(owner.column, new_id);
        }
        let mut renumbered = Table { id: schema.table, ..table.clone() };
        renumbered.columns.iter_mut().for_each(|column| column.id = new_id(column));
        self.draft.remove(table.id);
        self.draft.put(Object::Table(Arc::new(renumbered)));
        Ok(())
    }

    fn adopt_columns(&mut self, schema: &RegionSchema) -> Result {
        let id = schema.table;
        let before = self.draft.table(id).clone();
        for column in before.columns.iter().filter(|column| schema.column(column.id).is_none()) {
            let dependents = self.remove_column(id, &column.name)?;
            self.warn(format!("{} is gone from the regions", column_of(&before.name, &column.name)));
            self.settle_drop(String::new(), &dependents, true)?;
        }
        // Columns may have swapped names, so each goes by way of one that none has.
        let renamed: Vec<_> = (before.columns.iter())
            .filter_map(|column| Some((column, schema.column(column.id).filter(|held| held.name != column.name)?)))
            .collect();
        let passing_name = |column: &Column| format!("metasrv adopts column {}", column.id);
        for (column, _) in &renamed {
            self.rename_column(id, &column.name, &passing_name(column))?;
        }
        for (column, held) in &renamed {
            self.rename_column(id, &passing_name(column), &held.name)?;
        }
        let mut columns = Vec::new();
        for held in &schema.columns {
            let subject = column_of(&before.name, &held.name);
            let known = self.draft.table(id).column_by_id(held.id).cloned();
            if known.is_none() && !before.columns.is_empty() {
                self.warn(format!("{subject} is new. Regions keep no defaults, so set its default if it had one"));
            }
            let mut column = known.unwrap_or_else(|| Column::new(held.id, &held.name, held.data_type.clone()));
            if column.data_type != held.data_type
                && let Some(default) = &mut column.default
            {
                held.data_type.enum_ref().into_iter().for_each(|current| default.update_enum(current));
                if default.check(&[], Some(&held.data_type)).is_err_and(|error: ValueError| !error.is_unsupported()) {
                    (column.default, column.identity) = (None, None);
                    self.warn(format!("the default of {subject} does not fit its new type, and is dropped"));
                }
            }
            let (data_type, collation) = (held.data_type.clone(), held.collation.as_ref().map(Into::into));
            columns.push(Column { data_type, collation, not_null: held.not_null, ..column });
        }
        let table = self.draft.table_mut(id);
        table.last_column_id = columns.iter().map(|column| column.id.0).fold(table.last_column_id, u32::max);
        table.columns = columns;
        Ok(())
    }

    /// Other tables of an enum that changed hold its new labels too, and are adopted in their turn.
    fn adopt_enums(&mut self, schema: &RegionSchema) -> Result {
        for held in schema.columns.iter().filter_map(|column| column.data_type.enum_ref()) {
            if self.draft.enum_type(&held.name).is_some_and(|other| other.id != held.id) {
                refuse!(AlreadyExists, "the regions use another type {} than the catalog's. Drop that one", held.name);
            }
            self.draft.require_schema(&held.name.schema_name())?;
            let comment = match self.draft.catalog.object(held.id) {
                Some(Object::Enum(known)) => known.comment.clone(),
                _ => None,
            };
            let definition = Enum { id: held.id, name: held.name.clone(), labels: held.labels.clone(), comment };
            self.draft.put(Object::Enum(Arc::new(definition)));
        }
        Ok(())
    }

    fn check_adopted_names(&self, before: &Table) -> Result {
        for edit in self.draft.edits.values() {
            let (id, names) = match edit {
                Edit::Put(Object::Table(table)) if table.name == before.name => {
                    let indexes = table.taken_index_names().map(|name| table.name.sibling(name));
                    (before.id.0, indexes.chain([table.name.clone()]).collect())
                }
                Edit::Put(Object::Sequence(sequence)) => (sequence.id.0, vec![sequence.name.clone()]),
                _ => continue,
            };
            for name in names {
                match self.draft.catalog.relation(&name) {
                    Some(Relation::Table(own) | Relation::Index(own)) if own.id.0 == id => {}
                    Some(Relation::Sequence(own)) if own.id.0 == id => {}
                    None => {}
                    Some(other) => refuse!(
                        AlreadyExists,
                        "table {} needs the name {name}, which {} has. Adopt, rename or drop that first",
                        before.name,
                        describe(other)
                    ),
                }
            }
        }
        Ok(())
    }

    fn finish_adoption(mut self, before: &Table, schema: &RegionSchema) -> Result<(Vec<Edit>, Vec<String>)> {
        let catalog = self.draft.catalog;
        for (id, edit) in &mut self.draft.edits {
            if let (Edit::Put(Object::Table(new)), Some(Object::Table(old))) = (edit, catalog.object(*id))
                && *new != *old
            {
                Arc::make_mut(new).version = old.version + 1;
            }
        }
        let table = Arc::new(self.draft.table(schema.table).clone());
        let types = table.column_types();
        table.partition.router(&types)?;
        if table.partition.region_count() != table.routes.len() {
            let (name, partitions, regions) = (&table.name, table.partition.region_count(), table.routes.len());
            refuse!(Invalid, "table {name} is defined with {partitions} regions, and the datanodes hold {regions}");
        }
        if catalog.table_by_id(table.id) != Some(&table) {
            for job in catalog.jobs_using(table.id.into()) {
                self.draft.put(Object::Job(Arc::new(follow_table(job, before, &table))));
            }
        }
        self.draft.check_size()?;
        let is_news = |edit: &Edit| !matches!(edit, Edit::Put(new) if catalog.object(new.id()) == Some(new));
        Ok((self.draft.edits.into_values().filter(is_news).collect(), self.outcome.warnings))
    }
}

/// The job with its own copy of the table brought up to date.
fn follow_table(job: &Job, before: &Table, table: &Arc<Table>) -> Job {
    let reads_it = job.merge().is_some_and(|merge| merge.table.id == table.id);
    let mut job = Job { version: job.version + 1, ..job.clone() };
    for fragment in &mut job.fragments {
        match &mut fragment.kind {
            FragmentKind::Materialize(own) => own.table = table.clone(),
            FragmentKind::Merge(merge) if reads_it => merge.table = table.clone(),
            FragmentKind::Project(project) if reads_it => {
                for expr in project.filter.iter_mut().chain(&mut project.outputs) {
                    expr.walk_mut(&mut |node| {
                        if let metasrv_types::Expr::Column(name) = node
                            && let Some(column) = before.column(name).and_then(|old| table.column_by_id(old.id))
                        {
                            name.clone_from(&column.name);
                        }
                    });
                }
            }
            FragmentKind::Sink(SinkFragment::Table { table: target, .. }) if target.id == table.id => {
                *target = table.clone();
            }
            FragmentKind::Sink(SinkFragment::Jsonl { schema, .. } | SinkFragment::Postgres { schema, .. }) => {
                schema.refresh_through = schema.refresh_through.map(|_| table.region_version);
            }
            _ => {}
        }
    }
    job
}

fn names(table: &Table, columns: &[ColumnId]) -> Vec<String> {
    columns.iter().filter_map(|id| table.column_by_id(*id)).map(|column| column.name.clone()).collect()
}

fn next_constraint_id(table: &mut Table) -> u32 {
    table.last_constraint_id += 1;
    table.last_constraint_id
}

/// A key or a check that is still there keeps its id and its comment, under whatever name.
fn adopt_constraints(table: &mut Table, schema: &RegionSchema) {
    let is_held = |it: &mut Constraint| it.foreign_key().is_none() && (!it.not_enforced || it.held_as_valid.is_some());
    let mut known: Vec<_> = table.constraints.extract_if(.., is_held).collect();
    let key = |held: &RegionKey| Key {
        columns: names(table, &held.columns),
        include: names(table, &held.include),
        nulls_not_distinct: held.nulls_not_distinct,
        ..Key::default()
    };
    let primary = schema.primary_key.iter().map(|held| (&held.name, ConstraintKind::PrimaryKey(key(held)), false));
    let unique = schema.unique_keys.iter().map(|held| (&held.name, ConstraintKind::Unique(key(held)), false));
    let checks =
        schema.checks.iter().map(|held| (&held.name, ConstraintKind::Check(held.expr.clone()), held.not_valid));
    for (name, kind, not_valid) in primary.chain(unique).chain(checks).collect::<Vec<_>>() {
        let held = Constraint { not_valid, ..Constraint::new(0, name, kind) };
        let is_same = |old: &Constraint| match (old.key(), held.key()) {
            (Some(a), Some(b)) => {
                old.is_primary_key() == held.is_primary_key()
                    && (&a.columns, &a.include, a.nulls_not_distinct) == (&b.columns, &b.include, b.nulls_not_distinct)
            }
            _ => old.kind == held.kind,
        };
        let constraint = match known.iter().position(is_same) {
            Some(position) => match known.remove(position) {
                old if old.held_as_valid == Some(!not_valid) => Constraint { name: held.name, ..old },
                old => Constraint { id: old.id, kind: old.kind, comment: old.comment, ..held },
            },
            None => Constraint { id: next_constraint_id(table), ..held },
        };
        table.constraints.push(constraint);
    }
}

fn adopt_indexes(table: &mut Table, schema: &RegionSchema) {
    let mut known = std::mem::take(&mut table.indexes);
    let mut held: Vec<_> = schema.indexes.iter().map(|held| index_of(table, held)).collect();
    let is_time_index = |first: &Index| first.name.trim_end_matches('_') == "time index";
    table.time_index = match held.first().is_some_and(is_time_index) {
        true => held.remove(0).keys.first().and_then(|key| key.column_name().map(str::to_owned)),
        false => None,
    };
    for index in held {
        let is_same = |old: &Index| {
            index == Index { id: 0, name: index.name.clone(), storage: Vec::new(), comment: None, ..old.clone() }
        };
        let index = match known.iter().position(is_same) {
            Some(position) => Index { name: index.name, ..known.remove(position) },
            None => Index { id: next_constraint_id(table), ..index },
        };
        table.indexes.push(index);
    }
}

fn index_of(table: &Table, held: &RegionIndex) -> Index {
    let keys = held.keys.iter().map(|key| IndexKey {
        target: match &key.target {
            RegionIndexTarget::Column(id) => IndexTarget::Column(names(table, &[*id]).concat()),
            RegionIndexTarget::Expr(expr) => IndexTarget::Expression(expr.clone()),
        },
        collation: key.collation.clone(),
        operator_class: key.operator_class.clone(),
        descending: key.descending,
        nulls_first: key.nulls_first,
    });
    Index {
        name: held.name.clone(),
        unique: held.unique,
        method: held.method.as_deref().and_then(IndexMethod::from_name).unwrap_or_default(),
        keys: keys.collect(),
        include: names(table, &held.include),
        nulls_not_distinct: held.nulls_not_distinct,
        predicate: held.predicate.clone().map(Box::new),
        ..Index::default()
    }
}

//! Gives each bare name its schema, where the search path has several.
//!
//! As in PostgreSQL, a name is looked for in each schema in turn, and a new object goes into the first schema that exists.

use std::borrow::Cow;

use metasrv_catalog::{
    AlterAction, Catalog, ColumnAction, ColumnDefinition, CommentTarget, ConstraintDefinition, ConstraintKind,
    CreateTable, OwnedBy, PurgeScope, SequenceAction, SequenceOptions, Settings, SinkTarget, Task,
};
use metasrv_types::{CastType, Expr, QualifiedName, SEARCHED_SCHEMA, SchemaName, TypeName};

use crate::draft::Draft;
use crate::locks::Access;

/// The task with its names as this catalog resolves them. It is only a forecast unless the catalog is held still, as it
/// is for [`Fold::qualify`](crate::Fold::qualify).
pub fn qualify<'t>(catalog: &Catalog, task: &'t Task, settings: &Settings) -> Cow<'t, Task> {
    qualify_in(&Draft::new(catalog), task, settings)
}

/// The draft records each name that was tried, since an object of that name would change the answer.
pub(crate) fn qualify_in<'t>(draft: &Draft<'_>, task: &'t Task, settings: &Settings) -> Cow<'t, Task> {
    if settings.search_path.is_empty() {
        return Cow::Borrowed(task);
    }
    let mut task = task.clone();
    Search { draft, path: &settings.search_path, database: String::new(), new_table: None }.task(&mut task);
    Cow::Owned(task)
}

struct Search<'a> {
    draft: &'a Draft<'a>,
    path: &'a [String],
    /// That of the statement's subject, which its types are in too.
    database: String,
    /// The table being created, which its own foreign keys can find.
    new_table: Option<QualifiedName>,
}

impl Search<'_> {
    fn task(&mut self, task: &mut Task) {
        match task {
            Task::CreateDatabase(_) | Task::DropDatabase(_) | Task::CreateSchema(_) | Task::DropSchema(_) => {}
            Task::CreateTable(task) => self.create_table(task),
            Task::DropTable(task)
            | Task::DropIndex(task)
            | Task::DropSequence(task)
            | Task::DropSource(task)
            | Task::DropSink(task) => task.names.iter_mut().for_each(|name| self.relation(name)),
            Task::PurgeTable(task) if task.scope == PurgeScope::Live => {
                task.tables.names.iter_mut().for_each(|name| self.relation(name))
            }
            Task::PurgeTable(task) => task.tables.names.iter_mut().for_each(|name| self.dropped(name)),
            Task::UndropTable(task) => self.dropped(&mut task.name),
            Task::DropEnum(task) => task.names.iter_mut().for_each(|name| self.enum_type(name)),
            Task::Truncate(task) => task.names.iter_mut().for_each(|name| self.relation(name)),
            Task::AlterTable(task) => {
                self.subject(&mut task.name);
                task.actions.iter_mut().for_each(|action| self.action(action));
            }
            Task::CreateIndex(task) => {
                self.subject(&mut task.table);
                task.index.exprs_mut().for_each(|expr| self.expr(expr));
            }
            Task::RenameIndex(task) => self.relation(&mut task.name),
            Task::Comment(task) => match &mut task.target {
                CommentTarget::Database(_) | CommentTarget::Schema(_) => {}
                CommentTarget::Enum(name) => self.enum_type(name),
                CommentTarget::Table(name)
                | CommentTarget::Column { table: name, .. }
                | CommentTarget::Constraint { table: name, .. }
                | CommentTarget::Index(name)
                | CommentTarget::Sequence(name) => self.relation(name),
            },
            Task::CreateSequence(task) => {
                self.new_object(&mut task.name);
                self.sequence_options(&mut task.options);
            }
            Task::AlterSequence(task) => {
                self.subject(&mut task.name);
                if let SequenceAction::Options(options) = &mut task.action {
                    self.sequence_options(options);
                }
            }
            Task::CreateEnum(task) => self.new_object(&mut task.name),
            Task::AlterEnum(task) => self.enum_type(&mut task.name),
            Task::Insert(task) => {
                self.subject(&mut task.table);
                task.rows.iter_mut().flatten().flatten().for_each(|expr| self.expr(expr));
            }
            Task::Update(task) => {
                self.subject(&mut task.table);
                let values = task.assignments.iter_mut().flat_map(|(_, value)| value);
                values.chain(&mut task.filter).for_each(|expr| self.expr(expr));
            }
            Task::CreateSource(task) => self.new_object(&mut task.name),
            Task::AlterSource(task) => self.relation(&mut task.name),
            Task::CreateSink(task) => {
                self.new_object(&mut task.name);
                self.relation(&mut task.from);
                if let SinkTarget::Table { table, outputs, filter } = &mut task.target {
                    self.relation(table);
                    outputs.iter_mut().chain(filter.as_deref_mut()).for_each(|expr| self.expr(expr));
                }
            }
        }
    }

    fn create_table(&mut self, task: &mut CreateTable) {
        self.new_object(&mut task.name);
        task.like.iter_mut().for_each(|like| self.relation(&mut like.table));
        task.from.iter_mut().for_each(|feed| self.relation(&mut feed.source));
        task.on_physical_table.iter_mut().for_each(|physical| self.relation(physical));
        task.columns.iter_mut().for_each(|column| self.column(column));
        task.partition.exprs_mut().iter_mut().for_each(|bound| self.expr(bound));
        self.new_table = Some(task.name.clone());
        task.constraints.iter_mut().for_each(|constraint| self.constraint(constraint));
    }

    fn action(&self, action: &mut AlterAction) {
        match action {
            AlterAction::AddColumn { column, constraints, .. } => {
                self.column(column);
                constraints.iter_mut().for_each(|constraint| self.constraint(constraint));
            }
            AlterAction::AddConstraint(constraint) => self.constraint(constraint),
            AlterAction::AlterColumn { action: ColumnAction::SetType { data_type, using, .. }, .. } => {
                self.type_name(data_type);
                using.iter_mut().for_each(|expr| self.expr(expr));
            }
            AlterAction::AlterColumn { action: ColumnAction::SetDefault(default), .. } => self.expr(default),
            AlterAction::Repartition(rule) => rule.exprs_mut().iter_mut().for_each(|bound| self.expr(bound)),
            // The rest name only parts of the table. An identity takes neither a type nor an owner.
            _ => {}
        }
    }

    fn column(&self, column: &mut ColumnDefinition) {
        self.type_name(&mut column.data_type);
        column.default.iter_mut().for_each(|default| self.expr(default));
    }

    fn constraint(&self, constraint: &mut ConstraintDefinition) {
        match &mut constraint.kind {
            ConstraintKind::Check(condition) => self.expr(condition),
            ConstraintKind::ForeignKey(key) => self.relation(&mut key.referenced_table),
            ConstraintKind::PrimaryKey(_) | ConstraintKind::Unique(_) => {}
        }
    }

    fn sequence_options(&self, options: &mut SequenceOptions) {
        options.data_type.iter_mut().for_each(|name| self.type_name(name));
        if let Some(OwnedBy::Column { table, .. }) = &mut options.owned_by {
            self.relation(table);
        }
    }

    fn expr(&self, expr: &mut Expr) {
        expr.walk_mut(&mut |node| match node {
            Expr::NextVal(sequence) | Expr::NextValText { sequence, .. } => self.relation(sequence),
            Expr::Cast { to, .. } => {
                if let CastType::Named(name) = &mut **to {
                    self.type_name(name);
                }
            }
            _ => {}
        });
    }

    fn type_name(&self, written: &mut TypeName) {
        if let Some(schema) = written.schema.as_mut().filter(|schema| *schema == SEARCHED_SCHEMA) {
            let mut name = QualifiedName::new(&self.database, SEARCHED_SCHEMA, &written.name);
            self.enum_type(&mut name);
            *schema = name.schema;
        }
    }

    fn subject(&mut self, name: &mut QualifiedName) {
        self.database.clone_from(&name.database);
        self.relation(name);
    }

    fn new_object(&mut self, name: &mut QualifiedName) {
        self.database.clone_from(&name.database);
        self.find(name, |_| false);
    }

    fn relation(&self, name: &mut QualifiedName) {
        self.find(name, |name| self.draft.relation(name).is_some() || self.new_table.as_ref() == Some(name));
    }

    fn dropped(&self, name: &mut QualifiedName) {
        self.find(name, |name| {
            self.draft.note_read(name);
            self.draft.catalog.dropped_as(name).next().is_some() || self.draft.is_name_of_dropped(name)
        });
    }

    /// A table is a type too, and so hides an enum of a later schema.
    fn enum_type(&self, name: &mut QualifiedName) {
        self.find(name, |name| self.draft.enum_type(name).is_some() || self.draft.catalog.table(name).is_some());
    }

    /// A name that is nowhere gets the schema that a new object would.
    fn find(&self, name: &mut QualifiedName, exists: impl Fn(&QualifiedName) -> bool) {
        if name.schema != SEARCHED_SCHEMA {
            return;
        }
        let schemas = || self.path.iter().map(|schema| SchemaName::new(&name.database, schema));
        let has_schema = |schema: &SchemaName| {
            self.draft.record(|locks| locks.schema(schema, Access::Read));
            self.draft.catalog.schema(schema).is_some()
        };
        let found = schemas().find(|schema| exists(&schema.object(&name.name))).or_else(|| schemas().find(has_schema));
        name.schema = found.map_or_else(|| self.path[0].clone(), |found| found.schema);
    }
}

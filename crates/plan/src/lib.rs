//! The planner: the only validation of a task, and the pure function from a transaction's tasks to its change.
//!
//! A task edits a [`Draft`], a private view of the catalog, much as PostgreSQL edits its own within a transaction.
//! The difference between the two then gives the edits and the steps for regions; the names touched give the locks.
//! A [`Fold`] plans each task on the snapshot that the tasks before it left, and sums them up in one [`Change`].

mod adopt;
mod alter_column;
mod alter_table;
mod column;
mod comment;
mod constraint;
mod create_table;
mod deferral;
mod draft;
mod drop;
mod enums;
mod environment;
mod error;
mod expression;
mod feed;
mod finish;
mod fold;
mod follow;
mod foreign_key;
mod implicit_casts;
mod index;
mod keep;
mod like;
mod locks;
mod logical;
mod memory;
mod namespace;
mod naming;
mod operator_class;
mod portability;
mod references;
mod relabel;
mod rename;
mod repartition;
mod replace;
mod rows;
mod sequence;
mod settings;
mod sink;
mod sink_into;
mod source;
mod stability;
mod update;

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::job::SourceQuery;
use metasrv_catalog::region::{ColumnSource, RegionStep};
use metasrv_catalog::{Catalog, Change, Edit, Route, Task};
use metasrv_types::{ColumnId, DEFAULT_DATABASE, SequenceId, TableId};

pub use self::adopt::adopt;
use self::draft::Draft;
pub use self::environment::{Environment, ScratchEnvironment};
use self::error::Result;
pub use self::error::{PlanError, PlanErrorKind};
pub use self::fold::{Effect, Fold, RegionVerb, check_size, number_rows};
pub use self::locks::{Lock, Resource, locks, source_queries, table_key, table_locks};
use self::memory::Memory;
pub use self::portability::needs_postgres;
use self::references::Check;
pub use self::settings::qualify;

/// The change of a transaction that has only this task.
pub fn plan(catalog: &Catalog, task: &Task, environment: &mut dyn Environment) -> Result<Change> {
    let mut fold = Fold::new(catalog.clone(), 1);
    fold.add(task, 0, environment)?;
    Ok(fold.finish())
}

/// The edits that give an empty catalog its `default` database, with a `public` schema.
pub fn bootstrap(environment: &mut dyn Environment) -> Vec<Edit> {
    namespace::new_database(DEFAULT_DATABASE, environment).map(Edit::Put).into()
}

/// Plans one task.
struct Planner<'a> {
    draft: Draft<'a>,
    memory: &'a mut Memory,
    environment: &'a mut dyn Environment,
    /// All that the draft does not tell.
    outcome: Outcome,
    /// A table with an entry gets an alter step, even if its schema stays.
    fills: BTreeMap<TableId, Fills>,
    /// The tables whose region version rises although their schema may stay.
    raised: BTreeSet<TableId>,
    /// The foreign keys that each table's step must check.
    checks: BTreeMap<TableId, Vec<Check>>,
    /// The columns that an `UPDATE` assigns.
    updated: Vec<ColumnId>,
    /// The tables whose jobs must be replaced.
    replaced: BTreeSet<TableId>,
    /// The table that loses its feed.
    disconnected: Option<TableId>,
    /// What the task needs to know of sources.
    queries: Vec<SourceQuery>,
}

/// What one task does.
#[derive(Default)]
struct Outcome {
    /// Its edits and its work on jobs.
    change: Change,
    steps: Vec<TableStep>,
    warnings: Vec<String>,
    data_loss: Vec<String>,
}

struct TableStep {
    table: TableId,
    /// `None` for every region of the table.
    route: Option<Route>,
    step: RegionStep,
    checks: Vec<Check>,
}

impl TableStep {
    fn new(table: TableId, route: Option<Route>, step: RegionStep) -> Self {
        Self { table, route, step, checks: Vec::new() }
    }
}

/// How the rows that a table already has get their new values.
#[derive(Default)]
struct Fills {
    sources: Vec<ColumnSource>,
    serials: Vec<(ColumnId, SequenceId)>,
}

impl<'a> Planner<'a> {
    fn new(draft: Draft<'a>, memory: &'a mut Memory, environment: &'a mut dyn Environment) -> Self {
        let (outcome, fills, raised, checks, updated, replaced, disconnected, queries) = Default::default();
        Self { draft, memory, environment, outcome, fills, raised, checks, updated, replaced, disconnected, queries }
    }

    fn run(&mut self, task: &Task) -> Result {
        self.claim_subjects(task)?;
        self.edit(task)?;
        self.keep_dropped(self.environment.keeps_dropped() && !matches!(task, Task::PurgeTable(_)))?;
        self.require_plain_checks(task)?;
        self.keep_shared_partitions()?;
        self.follow_references(task)?;
        self.follow_edits()
    }

    fn edit(&mut self, task: &Task) -> Result {
        match task {
            Task::CreateDatabase(task) => self.create_database(task),
            Task::DropDatabase(task) => self.drop_database(task),
            Task::CreateSchema(task) => self.create_schema(task),
            Task::DropSchema(task) => self.drop_schemas(task),
            Task::CreateTable(task) => self.create_table(task),
            Task::DropTable(task) => self.drop_tables(task),
            Task::UndropTable(task) => self.undrop_table(task),
            Task::PurgeTable(task) => self.purge_tables(task),
            Task::AlterTable(task) => self.alter_table(task),
            Task::CreateIndex(task) => self.create_index(task),
            Task::RenameIndex(task) => self.rename_index(task),
            Task::DropIndex(task) => self.drop_indexes(task),
            Task::Truncate(task) => self.truncate(task),
            Task::Comment(task) => self.comment(task),
            Task::CreateSequence(task) => self.create_sequence(task),
            Task::AlterSequence(task) => self.alter_sequence(task),
            Task::DropSequence(task) => self.drop_sequences(task),
            Task::CreateEnum(task) => self.create_enum(task),
            Task::AlterEnum(task) => self.alter_enum(task),
            Task::DropEnum(task) => self.drop_enums(task),
            Task::Insert(task) => self.insert(task),
            Task::Update(task) => self.update(task),
            Task::CreateSource(task) => self.create_source(task),
            Task::AlterSource(task) => self.alter_source(task),
            Task::DropSource(task) => self.drop_sources(task),
            Task::CreateSink(task) => self.create_sink(task),
            Task::DropSink(task) => self.drop_sinks(task),
        }
    }

    fn warn(&mut self, warning: String) {
        self.outcome.warnings.push(warning);
    }

    /// Where `IF EXISTS` or `IF NOT EXISTS` was given, turns the refusal that it covers into a warning.
    fn skip_if(&mut self, skip: bool, refusal: PlanError) -> Result {
        if !skip {
            return Err(refusal);
        }
        self.warn(format!("{refusal}, skipping"));
        Ok(())
    }
}

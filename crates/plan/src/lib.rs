//! The planner: the only validation of a task, and the pure function from a task to its change.
//!
//! A task edits a [`Draft`], a private view of the catalog, much as PostgreSQL edits its own within a transaction.
//! The difference between the two then gives the edits and the work on regions; the names touched give the locks.

mod adopt;
mod alter_column;
mod alter_table;
mod column;
mod comment;
mod constraint;
mod create_table;
mod draft;
mod drop;
mod enums;
mod environment;
mod error;
mod expression;
mod feed;
mod finish;
mod follow;
mod foreign_key;
mod implicit_casts;
mod index;
mod like;
mod locks;
mod logical;
mod namespace;
mod naming;
mod operator_class;
mod relabel;
mod rename;
mod replace;
mod rows;
mod sequence;
mod sink;
mod sink_into;
mod source;
mod stability;

use std::collections::{BTreeMap, BTreeSet};

pub use adopt::adopt;
use draft::Draft;
pub use environment::{Environment, ScratchEnvironment};
use error::Result;
pub use error::{PlanError, PlanErrorKind};
pub use locks::{Lock, database_key, locks, schema_key, source_queries, table_key};

use metasrv_catalog::job::SourceQuery;
use metasrv_catalog::region::{ColumnSource, SerialFill};
use metasrv_catalog::{Catalog, Change, Edit, Task};
use metasrv_types::{DEFAULT_DATABASE, TableId};

/// Checks a task against the catalog and works out its whole effect.
pub fn plan(catalog: &Catalog, task: &Task, environment: &mut dyn Environment) -> Result<Change> {
    let mut planner = Planner::new(Draft::new(catalog), environment);
    planner.run(task)?;
    planner.finish()
}

/// The edits that give an empty catalog its `default` database, with a `public` schema.
pub fn bootstrap(environment: &mut dyn Environment) -> Vec<Edit> {
    namespace::new_database(DEFAULT_DATABASE, environment).map(Edit::Put).into()
}

struct Planner<'a> {
    draft: Draft<'a>,
    environment: &'a mut dyn Environment,
    /// All that the draft does not tell.
    change: Change,
    fills: BTreeMap<TableId, Fills>,
    /// Where the search for each generated name left off, so that many alike do not take quadratic time.
    name_numbers: BTreeMap<String, u32>,
    /// The tables whose jobs must be replaced.
    replaced: BTreeSet<TableId>,
    /// The table that loses its feed.
    disconnected: Option<TableId>,
    /// What the task needs to know of sources.
    queries: Vec<SourceQuery>,
}

/// How the rows that a table already has get their new values.
#[derive(Default)]
struct Fills {
    sources: Vec<ColumnSource>,
    serials: Vec<SerialFill>,
}

impl<'a> Planner<'a> {
    fn new(draft: Draft<'a>, environment: &'a mut dyn Environment) -> Self {
        Self {
            draft,
            environment,
            change: Change::default(),
            fills: BTreeMap::new(),
            name_numbers: BTreeMap::new(),
            replaced: BTreeSet::new(),
            disconnected: None,
            queries: Vec::new(),
        }
    }

    fn run(&mut self, task: &Task) -> Result {
        self.claim_subjects(task)?;
        self.edit(task)?;
        self.keep_shared_partitions()?;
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
            Task::Update(task) => error::refuse!(Unsupported, "cannot UPDATE table {}", task.table),
            Task::CreateSource(task) => self.create_source(task),
            Task::AlterSource(task) => self.alter_source(task),
            Task::DropSource(task) => self.drop_sources(task),
            Task::CreateSink(task) => self.create_sink(task),
            Task::DropSink(task) => self.drop_sinks(task),
        }
    }

    fn warn(&mut self, warning: String) {
        self.change.warnings.push(warning);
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

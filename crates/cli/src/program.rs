//! The public way to build a metasrv with procedure types of one's own.

use std::process::ExitCode;
use std::sync::Arc;

use metasrv_ddl::procedure::{Dump, LockKey, PoisonKey, Procedure, StepError};
use metasrv_ddl::{Extensions, SqlChild, Statement, Transaction};
use metasrv_types::{QualifiedName, SchemaName};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The whole `metasrv` command, with the procedure types that are added to it.
#[derive(Debug, Default)]
#[must_use]
pub struct Program(Extensions);

impl Program {
    /// The stock command.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the loader of a type. Every server of a cluster should have the same types.
    pub fn register<P: Procedure>(
        mut self,
        type_name: &str,
        load: impl Fn(&Dump) -> Result<P, StepError> + Send + Sync + 'static,
    ) -> Self {
        self.0.registry = self.0.registry.register(type_name, load);
        self
    }

    /// Lets `procedure submit TYPE --input JSON` start a type that is registered.
    pub fn on_submit<Input: DeserializeOwned, P: Procedure>(
        mut self,
        type_name: &str,
        start: impl Fn(Input) -> P + Send + Sync + 'static,
    ) -> Self {
        let starter = move |input: &Value| match Input::deserialize(input) {
            Ok(input) => Ok(Box::new(start(input)) as Box<dyn Procedure>),
            Err(error) => Err(error.to_string()),
        };
        self.0.starters.insert(type_name.to_owned(), Arc::new(starter));
        self
    }

    /// Reads the command line, and does what it says. Call it from a `main` that has no async runtime.
    pub fn run(self) -> ExitCode {
        crate::main(self.0)
    }
}

/// A child that runs SQL on a managed database, as one transaction. Put outside text into it through
/// [`quote_identifier`](crate::quote_identifier).
///
/// If its parent holds any locks, they must cover all that the SQL touches, or the child is refused.
pub fn sql(database: &str, text: &str) -> Result<Box<dyn Procedure>, StepError> {
    let parsed = metasrv_sql::parse(text, database);
    if let Some(problem) = parsed.problems.first() {
        return Err(StepError::refused(format!("line {} of its SQL: {}", problem.line, problem.message)));
    }
    if parsed.transactions.len() > 1 {
        return Err(StepError::refused("COMMIT divides its SQL. Make a child of each transaction"));
    }
    let statements =
        parsed.statements.into_iter().map(|it| Statement { task: it.task, line: it.line, settings: it.settings });
    let sql = parsed.transactions.into_iter().next().map_or(parsed.sql, |only| only.sql);
    Ok(Box::new(SqlChild(Transaction { statements: statements.collect(), sql })))
}

/// The locks that keep all other DDL out of a schema, which need not exist yet.
pub fn schema_locks(database: &str, schema: &str) -> LockKey {
    metasrv_ddl::locks_on(SchemaName::new(database, schema), None)
}

/// The locks that keep all other DDL off a table.
pub fn table_locks(database: &str, schema: &str, table: &str) -> LockKey {
    metasrv_ddl::locks_on(SchemaName::new(database, schema), Some(table))
}

/// The key whose poison makes DDL refuse a table, until `poison clear` or `repair` has verified it.
pub fn table_poison(database: &str, schema: &str, table: &str) -> PoisonKey {
    metasrv_ddl::table_poison(&QualifiedName::new(database, schema, table))
}

//! A DDL request in one form, whether it came as SQL text or as typed tasks, and its problems with their places.

use std::fmt::Write;

use metasrv_catalog::Task;
use metasrv_ddl::{Direction, Migration, Statement, Transaction};
use metasrv_proto::status::Reason;
use metasrv_proto::v1;
use metasrv_sql::ProblemKind;
use metasrv_types::DEFAULT_DATABASE;

use super::refusal::{Refusal, Result, invalid, plan_reason};
use crate::limits::{MAX_FILE_NAME_BYTES, MAX_STATUS_PROBLEMS};

#[derive(Default)]
pub(super) struct Script {
    pub transactions: Vec<Transaction>,
    pub problems: Problems,
    /// Each skip is among them, so that the procedure's record has it too.
    pub warnings: Vec<String>,
    pub skipped: Vec<v1::Problem>,
    /// With its database.
    pub migration: Option<(String, Migration)>,
}

/// What is wrong with a script so far, and what is needed to place anything more.
#[derive(Default)]
pub(super) struct Problems {
    pub file_name: String,
    /// The line and column of each statement. Empty for typed tasks.
    places: Vec<(u32, u32)>,
    found: Vec<(Reason, v1::Problem)>,
}

impl Script {
    pub fn from_sql(request: &v1::ExecuteSqlRequest) -> Result<Self> {
        check_file_name(&request.file_name)?;
        if request.rollout.is_some() || request.rehearsal.is_some() {
            return Err(invalid("only a fleet has rollouts and rehearsals. Name one with --db, or use --dry-run"));
        }
        let database = if request.database.is_empty() { DEFAULT_DATABASE } else { &request.database };
        let migration = request.migration.clone().map(|it| (database.to_owned(), super::fleet::migration(it)));
        let is_baseline = migration.as_ref().is_some_and(|(_, it)| it.direction == Direction::Baseline);
        let mut parsed = metasrv_sql::parse(if is_baseline { "" } else { &request.sql }, database);
        let skipped = if request.skip_unsupported { parsed.skip_unsupported() } else { Vec::new() };
        // A procedure keeps only so many warnings, and the parser's, which may tell of lost data, matter most.
        let skips = skipped.iter().map(|skip| format!("line {}: skipped `{}`: {}", skip.line, skip.text, skip.message));
        let warnings = parsed.warnings.iter().map(ToString::to_string).chain(skips).collect();
        let problems = Problems {
            file_name: request.file_name.clone(),
            places: parsed.statements.iter().map(|statement| (statement.line, statement.column)).collect(),
            found: parsed
                .problems
                .into_iter()
                .map(|problem| (sql_reason(problem.kind), sql_problem(problem)))
                .collect(),
        };
        let mut statements =
            parsed.statements.into_iter().map(|it| Statement { task: it.task, line: it.line, settings: it.settings });
        let mut transactions = Vec::new();
        for metasrv_sql::Transaction { statements: range, sql } in parsed.transactions {
            transactions.push(Transaction { statements: statements.by_ref().take(range.len()).collect(), sql });
        }
        if transactions.is_empty() {
            transactions.push(Transaction { statements: statements.collect(), sql: parsed.sql });
        }
        Ok(Self {
            transactions,
            problems,
            warnings,
            skipped: skipped.into_iter().map(sql_problem).collect(),
            migration,
        })
    }

    pub fn from_tasks(tasks: Vec<v1::Task>) -> Result<Self> {
        if tasks.is_empty() {
            return Err(invalid("give at least one task"));
        }
        let read = |(index, task): (usize, v1::Task)| match Task::try_from(task) {
            Ok(task) => Ok(Statement::from(task)),
            Err(error) => Err(metasrv_proto::InvalidMessage::within(error, &format!("tasks[{index}]")).into()),
        };
        let statements = tasks.into_iter().enumerate().map(read).collect::<Result<_>>()?;
        Ok(Self { transactions: vec![Transaction { statements, sql: String::new() }], ..Self::default() })
    }

    pub fn is_lone(&self) -> bool {
        matches!(&self.transactions[..], [only] if only.statements.len() == 1)
    }
}

pub(super) fn check_file_name(name: &str) -> Result<()> {
    if name.len() > MAX_FILE_NAME_BYTES {
        return Err(invalid(format!("file_name is longer than {MAX_FILE_NAME_BYTES} bytes")));
    }
    Ok(())
}

impl Problems {
    pub fn of(file_name: &str, problem: metasrv_sql::Problem) -> Self {
        Self {
            file_name: file_name.into(),
            places: Vec::new(),
            found: vec![(sql_reason(problem.kind), sql_problem(problem))],
        }
    }

    pub fn is_empty(&self) -> bool {
        self.found.is_empty()
    }

    /// Notes a problem of the statement at `index`.
    pub fn add(&mut self, index: usize, reason: Reason, message: String) {
        let problem = match self.places.get(index) {
            Some(&(line, column)) => {
                let message = message.strip_prefix(&format!("line {line}: ")).unwrap_or(&message).to_owned();
                v1::Problem { line, column, message, ..Default::default() }
            }
            None => v1::Problem { task_index: Some(index as u32), message, ..Default::default() },
        };
        self.found.push((reason, v1::Problem { reason: reason.name().into(), ..problem }));
    }

    /// The value of `result`, or `None` with its problems noted. Any other error is passed on.
    pub fn absorb<T>(&mut self, result: metasrv_ddl::Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(metasrv_ddl::Error::Problems { problems }) => {
                problems.into_iter().for_each(|it| self.add(it.statement, plan_reason(it.kind), it.message));
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// All of them in file order if they are to be `listed`, or else a refusal with the reason of the first.
    pub fn report(mut self, listed: bool) -> Result<Vec<v1::Problem>> {
        self.found.sort_by_key(|(_, problem)| (problem.line, problem.column));
        match self.found.first() {
            Some((reason, _)) if !listed => Err(Refusal::new(*reason, self.describe())),
            _ => Ok(self.found.into_iter().map(|(_, problem)| problem).collect()),
        }
    }

    fn describe(&self) -> String {
        let describe = |(_, v1::Problem { line, column, message, task_index, .. }): &(Reason, v1::Problem)| match (
            task_index,
            self.file_name.as_str(),
        ) {
            (Some(index), _) => format!("tasks[{index}]: {message}"),
            (None, "") => format!("line {line}, column {column}: {message}"),
            (None, file) => format!("{file}:{line}:{column}: {message}"),
        };
        let mut text = self.found.iter().take(MAX_STATUS_PROBLEMS).map(describe).collect::<Vec<_>>().join("\n");
        if let Some(more @ 1..) = self.found.len().checked_sub(MAX_STATUS_PROBLEMS) {
            let _ = write!(text, "\nand {more} more; set list_problems to get them all");
        }
        text
    }
}

fn sql_reason(kind: ProblemKind) -> Reason {
    match kind {
        ProblemKind::Syntax => Reason::SyntaxError,
        ProblemKind::Unsupported => Reason::Unsupported,
        ProblemKind::TooLarge => Reason::TooLarge,
    }
}

fn sql_problem(metasrv_sql::Problem { kind, line, column, message, .. }: metasrv_sql::Problem) -> v1::Problem {
    let reason = sql_reason(kind).name().into();
    v1::Problem { line, column, message, reason, task_index: None, skippable: kind == ProblemKind::Unsupported }
}

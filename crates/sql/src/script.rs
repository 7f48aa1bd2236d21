//! A whole file: its tasks, its warnings and all of its problems.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use metasrv_catalog::{AlterAction, ColumnAction, Settings, Task};
use sqlparser::tokenizer::Location;

use crate::error::{Refusal, Result, excerpt};
use crate::lexer::Lexer;
use crate::limits::{MAX_SCRIPT_BYTES, MAX_SCRIPT_STATEMENTS, MAX_SCRIPT_TOKENS};
use crate::parse::{self, RowAccess, Session};
use crate::passwords::mask_passwords;
use crate::redact::{LEFT_OUT, redact, redact_psql};
use crate::split::{Body, RawStatement, next_statement};

/// What a text holds, in file order. It may be run only if `problems` is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Script {
    /// The text as it was sent, but without an INSERT's values, a COPY's rows or any password.
    pub sql: String,
    pub statements: Vec<Statement>,
    /// The parts that `COMMIT` divides the text into. None is empty, and together they cover `statements`.
    pub transactions: Vec<Transaction>,
    pub warnings: Vec<Warning>,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transaction {
    /// Indexes into [`Script::statements`].
    pub statements: Range<usize>,
    /// Its part of [`Script::sql`].
    pub sql: String,
}

/// Lines and columns count from 1, columns in characters.
#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    pub task: Task,
    pub settings: Arc<Settings>,
    pub line: u32,
    pub column: u32,
    /// The start of the statement, on one line.
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    pub line: u32,
    pub column: u32,
    pub message: String,
}

/// The first fault of one statement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub kind: ProblemKind,
    pub line: u32,
    pub column: u32,
    pub message: String,
    /// The start of the statement, on one line.
    pub text: String,
    row_access: RowAccess,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProblemKind {
    /// Not valid, or not safe to run, like `ROLLBACK` or a `DROP` after a skipped copy.
    Syntax,
    /// Beyond what metasrv does, or in need of an object from such a statement. Only these may be skipped.
    Unsupported,
    TooLarge,
}

impl From<Refusal> for Problem {
    fn from(Refusal { kind, at, message }: Refusal) -> Self {
        let (line, column) = (at.line as u32, at.column as u32);
        Self { kind, line, column, message, text: String::new(), row_access: RowAccess::None }
    }
}

/// Parses a script. Names without a database are taken to be in `database`.
pub fn parse(text: &str, database: &str) -> Script {
    let mut script = Script::default();
    if text.len() > MAX_SCRIPT_BYTES {
        return script.too_large(Location::new(1, 1), format_args!("{} MiB", MAX_SCRIPT_BYTES >> 20));
    }
    let mut lexer = Lexer::new(text);
    let mut session = Session::new(database);
    let (mut statements, mut tokens) = (0, 0);
    // How much of `text` has gone into `script.sql`, and where the statements and the SQL stood at each COMMIT.
    let (mut copied, mut commits) = (0, Vec::new());
    while let Some(RawStatement { at, offset, text: written, copy_data, body }) = next_statement(&mut lexer) {
        statements += 1;
        tokens += if let Ok(Body::Sql(tokens)) = &body { tokens.len() } else { 0 };
        if statements > MAX_SCRIPT_STATEMENTS {
            return script.too_large(at, format_args!("{MAX_SCRIPT_STATEMENTS} statements"));
        }
        if tokens > MAX_SCRIPT_TOKENS {
            return script.too_large(at, format_args!("{MAX_SCRIPT_TOKENS} tokens"));
        }
        let redacted = match body {
            Ok(Body::Psql(name)) => redact_psql(name, written),
            _ => redact(written, lexer.backslash_escapes),
        };
        session.is_redacted = redacted != written;
        session.is_ascii = written.is_ascii();
        let earlier_problems = script.problems.len();
        script.add(body, at, excerpt(&redacted), &mut session);
        // In an invalid statement a password may stand anywhere, so only the excerpt is kept.
        let invalid = script.problems.get(earlier_problems).filter(|it| it.kind != ProblemKind::Unsupported);
        let kept = invalid.map_or(&redacted, |problem| &problem.text);
        script.sql.extend([&mask_passwords(&text[copied..offset]), kept].map(String::as_str));
        copied = offset + written.len();
        if let Some(data) = copy_data {
            script.sql.extend([&mask_passwords(&text[copied..data.start]), LEFT_OUT, "\n\\.\n"]);
            copied = data.end;
        }
        if std::mem::take(&mut session.committed) {
            let end = text.len() - lexer.rest().trim_ascii_start().len();
            script.sql += &mask_passwords(&text[copied..end]);
            copied = end;
            commits.push((script.statements.len(), script.sql.len()));
        }
        lexer.backslash_escapes = session.parameters.backslash_escapes;
    }
    script.sql += &mask_passwords(&text[copied..]);
    script.divide(commits);
    script.warnings = session.into_warnings();
    script
}

impl Script {
    /// Takes the unsupported statements out of `problems` and returns them, for the caller to list.
    ///
    /// A skipped statement may have been meant to copy data to safety. So every later statement that destroys data
    /// becomes a problem, and the script is refused.
    pub fn skip_unsupported(&mut self) -> Vec<Problem> {
        let skipped: Vec<_> =
            self.problems.extract_if(.., |problem| problem.kind == ProblemKind::Unsupported).collect();
        let (mut pending, mut copy, mut trigger) = (skipped.iter().peekable(), None, None);
        for Statement { task, line, column, text, .. } in &self.statements {
            while let Some(skip) = pending.next_if(|skip| (skip.line, skip.column) < (*line, *column)) {
                match skip.row_access {
                    RowAccess::Direct => copy = Some(skip),
                    RowAccess::OnWrite => trigger = Some(skip),
                    RowAccess::None => {}
                }
            }
            if matches!(task, Task::Insert(_) | Task::Update(_) | Task::Truncate(_)) {
                copy = copy.or(trigger);
            }
            if let Some(copy) = copy.filter(|_| destroys_data(task)) {
                let message = format!(
                    "this statement destroys data that `{}` on line {} may be meant to save, so that one cannot be \
                     skipped: do its work another way, and remove it",
                    copy.text, copy.line
                );
                let refusal = Refusal::syntax(Location::new((*line).into(), (*column).into()), message);
                self.problems.push(Problem::new(refusal, text.clone(), RowAccess::None));
            }
        }
        self.problems.sort_by_key(|problem| (problem.line, problem.column));
        skipped
    }

    /// Ends a transaction at each of `commits`, which give a count of statements and a length of `sql`. Text that holds
    /// no statement joins the next transaction, or else the last.
    fn divide(&mut self, mut commits: Vec<(usize, usize)>) {
        commits.retain(|(statements, _)| *statements < self.statements.len());
        commits.push((self.statements.len(), self.sql.len()));
        let mut start = (0, 0);
        for end in commits {
            if end.0 > start.0 {
                let sql = self.sql[start.1..end.1].to_owned();
                self.transactions.push(Transaction { statements: start.0..end.0, sql });
                start = end;
            }
        }
    }

    fn add(&mut self, body: Result<Body>, at: Location, text: String, session: &mut Session) {
        let row_access = body.as_ref().map(parse::row_access).unwrap_or_default();
        match body.and_then(|body| parse::statement(body, at, session)) {
            Ok(Some(task)) => {
                let (settings, line, column) = (session.take_settings(), at.line as u32, at.column as u32);
                self.statements.push(Statement { task, settings, line, column, text })
            }
            Ok(None) => {}
            Err(refusal) => self.problems.push(Problem::new(refusal.or_at(at), text, row_access)),
        }
    }

    fn too_large(mut self, at: Location, limit: fmt::Arguments) -> Self {
        let refusal = Refusal::too_large(at, format!("the script has more than {limit}: split it into several files"));
        self.problems.push(Problem::new(refusal, String::new(), RowAccess::None));
        self
    }
}

impl Problem {
    fn new(Refusal { kind, at, message }: Refusal, text: String, row_access: RowAccess) -> Self {
        Self { kind, line: at.line as u32, column: at.column as u32, message, text, row_access }
    }
}

/// Whether it removes or overwrites stored values.
fn destroys_data(task: &Task) -> bool {
    match task {
        Task::DropDatabase(_) | Task::DropSchema(_) | Task::DropTable(_) | Task::DropSequence(_) => true,
        Task::Truncate(_) | Task::Update(_) | Task::PurgeTable(_) => true,
        Task::DropEnum(drop) | Task::DropSource(drop) => drop.cascade,
        Task::AlterTable(alter) => alter.actions.iter().any(|action| {
            matches!(
                action,
                AlterAction::DropColumn { .. } | AlterAction::AlterColumn { action: ColumnAction::SetType { .. }, .. }
            )
        }),
        _ => false,
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.message)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}: {}", self.line, self.column, self.message)
    }
}

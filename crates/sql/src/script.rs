//! A whole file: its tasks, its warnings and all of its problems.

use std::fmt;

use metasrv_catalog::{AlterAction, ColumnAction, Task};
use sqlparser::tokenizer::Location;

use crate::error::{Refusal, excerpt};
use crate::lexer::Lexer;
use crate::limits::{MAX_SCRIPT_BYTES, MAX_SCRIPT_STATEMENTS, MAX_SCRIPT_TOKENS};
use crate::parse::{self, Session};
use crate::split::{Body, Piece, next_piece};

/// What a text holds, in file order. It may be run only if `problems` is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Script {
    pub statements: Vec<Statement>,
    pub warnings: Vec<Warning>,
    pub problems: Vec<Problem>,
}

/// Lines and columns count from 1, columns in characters.
#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    pub task: Task,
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
    /// The statement might have written rows.
    writes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProblemKind {
    /// Not valid, or, like `ROLLBACK`, not safe to skip.
    Syntax,
    /// Beyond what metasrv does. Only these may be skipped.
    Unsupported,
    TooLarge,
}

/// Parses a script. Names without a database are taken to be in `database`.
pub fn parse(text: &str, database: &str) -> Script {
    let mut script = Script::default();
    if text.len() > MAX_SCRIPT_BYTES {
        return script.too_large(Location::new(1, 1), format_args!("{} MiB", MAX_SCRIPT_BYTES >> 20));
    }
    let mut lexer = Lexer::new(text);
    let mut session = Session::new(database);
    let (mut pieces, mut tokens) = (0, 0);
    while let Some(piece) = next_piece(&mut lexer) {
        pieces += 1;
        tokens += if let Ok(Body::Sql(tokens)) = &piece.body { tokens.len() } else { 0 };
        if pieces > MAX_SCRIPT_STATEMENTS {
            return script.too_large(piece.at, format_args!("{MAX_SCRIPT_STATEMENTS} statements"));
        }
        if tokens > MAX_SCRIPT_TOKENS {
            return script.too_large(piece.at, format_args!("{MAX_SCRIPT_TOKENS} tokens"));
        }
        script.add(piece, &mut session);
        lexer.backslash_escapes = session.backslash_escapes;
    }
    script.warnings = session.into_warnings();
    script
}

impl Script {
    /// Takes the unsupported statements out of `problems` and returns them, for the caller to list.
    ///
    /// Warns wherever data is destroyed after a skipped statement that might have copied it somewhere safe.
    pub fn skip_unsupported(&mut self) -> Vec<Problem> {
        let skipped: Vec<_> =
            self.problems.extract_if(.., |problem| problem.kind == ProblemKind::Unsupported).collect();
        let writes: Vec<_> = skipped.iter().filter(|problem| problem.writes).collect();
        for Statement { line, column, text, .. } in self.statements.iter().filter(|it| destroys_data(&it.task)) {
            if let Some(write) = writes[..writes.partition_point(|it| (it.line, it.column) < (*line, *column))].last() {
                let message = format!(
                    "DATA MAY BE LOST: `{text}` runs although `{}` on line {} is skipped and may have been meant to \
                     save its data; make that change to the rows first",
                    write.text, write.line
                );
                self.warnings.push(Warning { line: *line, column: *column, message });
            }
        }
        self.warnings.sort_by_key(|warning| (warning.line, warning.column));
        skipped
    }

    fn add(&mut self, piece: Piece, session: &mut Session) {
        let Piece { at, text, body } = piece;
        let writes = body.as_ref().is_ok_and(parse::may_write_rows);
        let text = excerpt(text);
        match body.and_then(|body| parse::statement(body, at, session)) {
            Ok(Some(task)) => {
                self.statements.push(Statement { task, line: at.line as u32, column: at.column as u32, text })
            }
            Ok(None) => {}
            Err(refusal) => self.problems.push(Problem::new(refusal.or_at(at), text, writes)),
        }
    }

    fn too_large(mut self, at: Location, limit: fmt::Arguments) -> Self {
        let refusal = Refusal::too_large(at, format!("the script has more than {limit}: split it into several files"));
        self.problems.push(Problem::new(refusal, String::new(), false));
        self
    }
}

impl Problem {
    fn new(Refusal { kind, at, message }: Refusal, text: String, writes: bool) -> Self {
        Self { kind, line: at.line as u32, column: at.column as u32, message, text, writes }
    }
}

fn destroys_data(task: &Task) -> bool {
    match task {
        Task::DropDatabase(_) | Task::DropSchema(_) | Task::DropTable(_) | Task::Truncate(_) => true,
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

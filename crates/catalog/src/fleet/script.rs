//! A file for a fleet, cut into statements, and the parts that they run in.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::object::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ShardScript {
    pub file: String,
    pub statements: Vec<ShardStatement>,
    /// Each statement outside a `BEGIN` block is a transaction of its own, as under psql without `-1`.
    pub is_stepwise: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ShardStatement {
    pub line: u32,
    pub text: String,
    /// Its start, without passwords or an INSERT's values.
    pub shown: String,
    /// What no message about it may repeat.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: Vec<String>,
    /// The rows of a `COPY ... FROM stdin`.
    #[serde(skip_serializing_if = "is_default")]
    pub copy_data: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub kind: StatementKind,
    /// The file's own `BEGIN` is open.
    #[serde(skip_serializing_if = "is_default")]
    pub in_block: bool,
    /// The file's own `COMMIT` follows.
    #[serde(skip_serializing_if = "is_default")]
    pub commits: bool,
}

/// All but the first two refuse a transaction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StatementKind {
    #[default]
    Plain,
    /// It lasts to the end of the file, so each later part repeats it.
    Setting,
    /// `CREATE INDEX CONCURRENTLY`, which a drop undoes. `table` is spelled as SQL.
    BuildIndex { table: String, name: Option<String> },
    /// `DROP INDEX` or `REINDEX` with `CONCURRENTLY`. It may be repeated, and blocks nobody while it waits.
    Concurrent,
    /// `VACUUM`, which may be repeated.
    Maintenance,
    /// If it is interrupted, nobody can tell how much of it is done.
    Unrepeatable,
}

impl StatementKind {
    pub fn runs_alone(&self) -> bool {
        !matches!(self, Self::Plain | Self::Setting)
    }
}

/// The statements from `start` up to `end`, which commit together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub start: usize,
    pub end: usize,
    /// The last refuses a transaction, and the others are settings.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_alone: bool,
}

/// A span as a datanode gets it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub file: String,
    /// From earlier in the file.
    pub settings: Vec<ShardStatement>,
    /// The index in the file of the first of `statements`.
    pub start: usize,
    pub statements: Vec<ShardStatement>,
    /// More of the file follows, which may need this part's temporary tables.
    pub has_sequel: bool,
}

impl ShardScript {
    /// The span that starts here. `refused` has the statements that PostgreSQL turned out to refuse in a transaction.
    pub fn span(&self, start: usize, refused: &BTreeSet<usize>) -> Span {
        let (is_stepwise, mut has_work) = (self.is_stepwise || !refused.is_empty(), false);
        for (index, statement) in self.statements.iter().enumerate().skip(start) {
            if statement.kind.runs_alone() || refused.contains(&index) {
                return Span { start, end: index + usize::from(!has_work), is_alone: !has_work };
            }
            has_work |= statement.kind != StatementKind::Setting;
            if has_work && (statement.commits || (is_stepwise && !statement.in_block)) {
                return Span { start, end: index + 1, is_alone: false };
            }
        }
        Span { start, end: self.statements.len(), is_alone: false }
    }

    /// Every span from `start` on. There is at least one.
    pub fn spans(&self, start: usize, refused: &BTreeSet<usize>) -> Vec<Span> {
        let next = |span: &Span| (span.end < self.statements.len()).then(|| self.span(span.end, refused));
        std::iter::successors(Some(self.span(start, refused)), next).collect()
    }

    pub fn part(&self, span: Span) -> Part {
        let start = if span.is_alone { span.end - 1 } else { span.start };
        let mut statements = self.statements[start..span.end].to_vec();
        for lone in statements.iter_mut().filter(|it| span.is_alone && !it.kind.runs_alone()) {
            lone.kind = StatementKind::Unrepeatable;
        }
        let mut seen = BTreeSet::new();
        let earlier = self.statements[..start].iter().rev();
        let mut settings: Vec<_> =
            earlier.filter(|it| it.kind == StatementKind::Setting && seen.insert(&it.text)).cloned().collect();
        settings.reverse();
        Part { file: self.file.clone(), settings, start, statements, has_sequel: span.end < self.statements.len() }
    }
}

impl Part {
    /// Its only statement, if that refuses a transaction.
    pub fn lone(&self) -> Option<&ShardStatement> {
        self.statements.first().filter(|statement| statement.kind.runs_alone())
    }
}

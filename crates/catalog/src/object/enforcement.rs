//! Which datanodes can enforce a table's checks, and its unique indexes that have an expression or a predicate.

use std::fmt;

use metasrv_types::{DataType, Expr, NodeId, Scope, ValueError, quote_identifier};

use super::{Index, IndexTarget, Table};
use crate::region::EngineKind;

/// How many of them a datanode enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CheckSupport {
    None,
    /// Those that metasrv's evaluator can compute.
    Evaluator,
    /// Any that it accepts.
    Full,
}

impl CheckSupport {
    /// `enforces_checks` is what the node's heartbeat says. A PostgreSQL node always did.
    pub fn of(engine: EngineKind, enforces_checks: bool) -> Self {
        match engine {
            EngineKind::Sqlite if enforces_checks => Self::Evaluator,
            EngineKind::Other if enforces_checks => Self::Full,
            EngineKind::Postgres => Self::Full,
            EngineKind::Sqlite | EngineKind::Other => Self::None,
        }
    }
}

/// A check or a unique index that a datanode cannot enforce. It displays as its kind and name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unenforceable {
    /// Its id within the table.
    pub id: u32,
    pub name: String,
    pub is_index: bool,
    /// Why the evaluator cannot compute it. `None` on a node that enforces none.
    pub cause: Option<ValueError>,
}

impl Unenforceable {
    /// Why it cannot be on this node, and what to do.
    pub fn refusal(&self, node: NodeId) -> String {
        let (cause, elsewhere) = match &self.cause {
            Some(error) => (format!("it runs on SQLite, and {error}"), "keep the table on PostgreSQL datanodes"),
            None => ("it enforces no check, and no unique expression or partial index".into(), "upgrade that datanode"),
        };
        let only_record = if self.is_index { "Make the index without UNIQUE" } else { "Declare it NOT ENFORCED" };
        format!("node {node} cannot enforce {self}: {cause}. {only_record}, or {elsewhere}")
    }
}

impl fmt::Display for Unenforceable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_index { "unique index" } else { "check constraint" };
        write!(f, "{kind} {}", quote_identifier(&self.name))
    }
}

impl Index {
    /// Whether it is unique, and has an expression or a predicate.
    pub fn has_computed_key(&self) -> bool {
        self.unique && self.plain_columns().is_none()
    }
}

impl Table {
    pub fn scope(&self) -> Scope<'_> {
        self.columns.iter().map(|it| (it.name.as_str(), &it.data_type, it.collation.as_deref())).collect()
    }

    /// What a datanode with this support cannot enforce.
    pub fn unenforceable(&self, support: CheckSupport) -> Vec<Unenforceable> {
        if support == CheckSupport::Full {
            return Vec::new();
        }
        let checks = self
            .constraints
            .iter()
            .filter(|it| !it.not_enforced)
            .filter_map(|it| Some((it.id, &it.name, Vec::new(), Some(it.check()?))));
        let indexes = self.indexes.iter().filter(|index| index.has_computed_key()).map(|index| {
            let keys = index.keys.iter().map(|key| match &key.target {
                IndexTarget::Column(name) => Expr::column(name),
                IndexTarget::Expression(expr) => Expr::clone(expr),
            });
            (index.id, &index.name, keys.collect(), index.predicate.as_deref())
        });
        let judge = |(id, name, keys, condition): (u32, &String, Vec<Expr>, Option<&Expr>)| {
            let scope = self.scope();
            let bound = keys.iter().map(|key| scope.bind(key, None));
            let mut bound = bound.chain(condition.map(|condition| scope.bind(condition, Some(&DataType::Boolean))));
            let cause = if support == CheckSupport::None { None } else { Some(bound.find_map(Result::err)?) };
            Some(Unenforceable { id, name: name.clone(), is_index: !keys.is_empty(), cause })
        };
        checks.chain(indexes).filter_map(judge).collect()
    }

    /// The least support with which a datanode enforces all of the table.
    pub fn needed_support(&self) -> CheckSupport {
        let mut lesser = [CheckSupport::None, CheckSupport::Evaluator].into_iter();
        lesser.find(|support| self.unenforceable(*support).is_empty()).unwrap_or(CheckSupport::Full)
    }
}

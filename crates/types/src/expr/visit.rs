//! Lists and rewrites what an expression refers to.

use std::sync::Arc;

use super::functions::{self, Stability};
use super::{CastType, Expr};
use crate::value::calendar;
use crate::{DataType, EnumRef, QualifiedName, TypeName, Value, quote_identifier};

/// The operands of a node in the order written, borrowed as the node is. `$iter` is `iter` or `iter_mut`.
macro_rules! operands {
    ($expr:expr, $iter:ident, $($borrow:tt)+) => {
        match $expr {
            Expr::Null
            | Expr::Boolean(_)
            | Expr::Number(_)
            | Expr::String(_)
            | Expr::Bits(_)
            | Expr::Column(_)
            | Expr::Keyword { .. }
            | Expr::NextVal(_)
            | Expr::NextValText { .. } => Vec::new(),
            Expr::Cast { expr, .. }
            | Expr::Unary { expr, .. }
            | Expr::Not(expr)
            | Expr::Is { expr, .. }
            | Expr::Collate { expr, .. } => vec![$($borrow)+ **expr],
            Expr::Binary { left, right, .. }
            | Expr::Distinct { left, right, .. }
            | Expr::Quantified { left, array: right, .. }
            | Expr::Subscript { expr: left, index: right } => vec![$($borrow)+ **left, $($borrow)+ **right],
            Expr::And(list)
            | Expr::Or(list)
            | Expr::Array(list)
            | Expr::Row(list)
            | Expr::Function { args: list, .. }
            | Expr::Special { args: list, .. } => list.$iter().collect(),
            Expr::In { expr, list, .. } => [$($borrow)+ **expr].into_iter().chain(list).collect(),
            Expr::Between { expr, low, high, .. } => vec![$($borrow)+ **expr, $($borrow)+ **low, $($borrow)+ **high],
            Expr::Like { expr, pattern, escape, .. } => {
                [expr, pattern].into_iter().chain(escape).map(|boxed| $($borrow)+ **boxed).collect()
            }
            Expr::Case { operand, branches, otherwise } => (operand.$iter().map(|boxed| $($borrow)+ **boxed))
                .chain(branches.$iter().flat_map(|(when, then)| [when, then]))
                .chain(otherwise.$iter().map(|boxed| $($borrow)+ **boxed))
                .collect(),
        }
    };
}

impl CastType {
    /// The type, if it is resolved or built in.
    pub fn data_type(&self) -> Option<DataType> {
        match self {
            Self::Named(name) => name.builtin().ok().flatten(),
            Self::Resolved(data_type) => Some(data_type.clone()),
        }
    }
}

impl Expr {
    /// The direct operands, in the order written.
    pub fn operands(&self) -> Vec<&Self> {
        operands!(self, iter, &)
    }

    pub(super) fn operands_mut(&mut self) -> Vec<&mut Self> {
        operands!(self, iter_mut, &mut)
    }

    /// Visits every node, parents first.
    pub fn walk<'a>(&'a self, visit: &mut dyn FnMut(&'a Self)) {
        visit(self);
        self.operands().into_iter().for_each(|operand| operand.walk(visit));
    }

    /// Visits every node, operands first, so that a replacement is not visited again.
    pub fn walk_mut(&mut self, visit: &mut dyn FnMut(&mut Self)) {
        self.operands_mut().into_iter().for_each(|operand| operand.walk_mut(visit));
        visit(self);
    }

    fn find_all<'a, T>(&'a self, pick: impl Fn(&'a Self) -> Option<T>) -> Vec<T> {
        let mut found = Vec::new();
        self.walk(&mut |node| found.extend(pick(node)));
        found
    }

    /// The distinct columns, in the order of their first use.
    pub fn columns(&self) -> Vec<&str> {
        distinct(self.find_all(|node| if let Self::Column(name) = node { Some(name.as_str()) } else { None }))
    }

    /// The sequence, if this very node is a `nextval`.
    pub fn sequence(&self) -> Option<&QualifiedName> {
        match self {
            Self::NextVal(sequence) | Self::NextValText { sequence, .. } => Some(sequence),
            _ => None,
        }
    }

    /// The distinct sequences, in the order of their first use.
    pub fn sequences(&self) -> Vec<&QualifiedName> {
        distinct(self.find_all(Self::sequence))
    }

    /// The target of every cast.
    pub fn types(&self) -> Vec<&CastType> {
        self.find_all(|node| if let Self::Cast { to, .. } = node { Some(&**to) } else { None })
    }

    pub fn rename_column(&mut self, old: &str, new: &str) {
        self.walk_mut(&mut |node| match node {
            Self::Column(name) if name == old => new.clone_into(name),
            _ => {}
        });
    }

    pub fn rename_sequence(&mut self, old: &QualifiedName, new: &QualifiedName) {
        self.walk_mut(&mut |node| match node {
            Self::NextVal(sequence) if **sequence == *old => **sequence = new.clone(),
            Self::NextValText { sequence, written } if **sequence == *old && old != new => {
                (**sequence, *written) = (new.clone(), sequence_text(new));
            }
            _ => {}
        });
    }

    /// Brings casts to an enum up to date with its name and labels.
    pub fn update_enum(&mut self, current: &Arc<EnumRef>) {
        self.walk_mut(&mut |node| {
            if let Self::Cast { to, .. } = node
                && let CastType::Resolved(data_type) = &mut **to
                && let Some(reference) = data_type.enum_ref_mut().filter(|reference| reference.id == current.id)
            {
                *reference = current.clone();
            }
        });
    }

    /// Resolves the target of every cast that is still a name.
    pub fn resolve_types<E>(&mut self, resolve: &mut dyn FnMut(&TypeName) -> Result<DataType, E>) -> Result<(), E> {
        let mut outcome = Ok(());
        self.walk_mut(&mut |node| {
            if let Self::Cast { to, .. } = node
                && let CastType::Named(name) = &**to
                && outcome.is_ok()
            {
                outcome = resolve(name).map(|data_type| **to = CastType::Resolved(data_type));
            }
        });
        outcome
    }

    /// Whether the result may differ from row to row of one statement, as with `nextval`.
    pub fn is_volatile(&self) -> bool {
        self.stability() == Stability::Volatile
    }

    /// Whether the result depends on the row alone. A function that metasrv does not know is assumed to.
    pub fn is_immutable(&self) -> bool {
        self.stability() == Stability::Immutable
    }

    fn stability(&self) -> Stability {
        self.operands().into_iter().map(Self::stability).fold(functions::stability(self), Stability::max)
    }

    /// Replaces each reading of the clock with a literal, so that every region computes the same value.
    pub fn fold_now(&mut self, now_unix_micros: i64) {
        let Ok(now) = calendar::from_unix(now_unix_micros) else { return };
        self.walk_mut(&mut |node| {
            if let Some(reading) = functions::clock_reading(node)
                && let Ok(value) = reading.at(Value::TimestampTz(now))
            {
                *node = value.to_expr(&reading.data_type);
            }
        });
    }
}

/// A sequence's name as `nextval` takes it. PostgreSQL cannot refer to another database, so none is given.
pub(super) fn sequence_text(sequence: &QualifiedName) -> String {
    format!("{}.{}", quote_identifier(&sequence.schema), quote_identifier(&sequence.name))
}

fn distinct<T: Ord + Copy>(mut items: Vec<T>) -> Vec<T> {
    let mut seen = std::collections::BTreeSet::new();
    items.retain(|item| seen.insert(*item));
    items
}

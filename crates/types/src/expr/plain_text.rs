//! Makes an expression treat text without a collation as `C.UTF-8` does, in a PostgreSQL database of another locale.
//!
//! In a database of `en_US`, `name < 'm'` becomes `name COLLATE "C" < 'm' COLLATE "C"`. Only the operations whose result
//! would differ are touched, so most indexes still serve the queries that people write.

use super::bind::{Binder, Operand};
use super::collation::Collation;
use super::{Expr, LikeKind, Scope, SpecialForm};

/// The collations that stand in for a database's own. `None` where that one gives the right results.
#[derive(Clone, Copy, Debug)]
pub struct Substitutes<'a> {
    pub for_order: Option<&'a str>,
    pub for_case: Option<&'a str>,
}

impl<'a> Substitutes<'a> {
    fn for_operation(self, expr: &Expr) -> Option<&'a str> {
        match expr {
            Expr::Binary { op, .. } | Expr::Quantified { op, .. } => match op.as_str() {
                "<" | "<=" | ">" | ">=" => self.for_order,
                "~" | "~*" | "!~" | "!~*" | "~~*" | "!~~*" => self.for_case,
                _ => None,
            },
            Expr::Function { name, .. } => match name.as_str() {
                "least" | "greatest" | "array_sort" => self.for_order,
                "lower" | "upper" | "initcap" | "casefold" => self.for_case,
                other => self.for_case.filter(|_| other.starts_with("regexp_")),
            },
            Expr::Between { .. } => self.for_order,
            Expr::Like { kind: LikeKind::ILike | LikeKind::SimilarTo, .. } => self.for_case,
            Expr::Special { form: SpecialForm::Substring, args } if matches!(args.get(1), Some(Expr::String(_))) => {
                self.for_case
            }
            _ => None,
        }
    }
}

/// What an operand is, as far as collations go.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Literal,
    Other,
    Unknown,
}

impl Scope<'_> {
    pub fn substitute_collations(&self, expr: &Expr, substitutes: Substitutes) -> Expr {
        let mut rewritten = expr.clone();
        self.substitute(expr, &mut rewritten, substitutes);
        rewritten
    }

    /// Returns whether the node now carries a `COLLATE` that was not written. That would win over the collations of the
    /// node's siblings, so its parent must name the one that it meant.
    fn substitute(&self, written: &Expr, rewritten: &mut Expr, substitutes: Substitutes) -> bool {
        let operands = written.operands();
        let pairs = operands.iter().zip(rewritten.operands_mut());
        let carries: Vec<_> =
            pairs.map(|(written, rewritten)| self.substitute(written, rewritten, substitutes)).collect();
        let substitute = substitutes.for_operation(written);
        if matches!(written, Expr::Collate { .. }) || (substitute.is_none() && !carries.contains(&true)) {
            return false;
        }
        let (kinds, collations): (Vec<_>, Vec<_>) = operands.iter().map(|operand| self.kind_of(operand)).unzip();
        let inherits = carries.iter().zip(&kinds).any(|(carries, kind)| *carries && *kind != Kind::Other);
        let name = match (collations.into_iter().fold(Collation::Default, Collation::merge), substitute) {
            (Collation::Default | Collation::Explicit("default"), Some(substitute)) => substitute,
            (Collation::Default, None) if inherits => "default",
            (Collation::OfColumn(name) | Collation::Explicit(name), _) if inherits => name,
            _ => return false,
        };
        // A literal beside a number or a date is no text.
        let takes = |kind: &Kind| *kind == Kind::Text || (*kind == Kind::Literal && !kinds.contains(&Kind::Other));
        for (operand, _) in rewritten.operands_mut().into_iter().zip(&kinds).filter(|(_, kind)| takes(kind)) {
            let expr = Box::new(std::mem::replace(operand, Expr::Null));
            *operand = Expr::Collate { expr, collation: name.to_owned() };
        }
        inherits || kinds.iter().any(takes)
    }

    fn kind_of<'e>(&'e self, operand: &'e Expr) -> (Kind, Collation<'e>) {
        let bind = |mut binder: Binder<'e>| Ok((binder.bind(operand)?, binder.collation));
        match Binder::new(operand, &self.columns, &self.collations).and_then(bind) {
            Ok((Operand::Typed(_, found), collation)) if found.element().is_string() => (Kind::Text, collation),
            Ok((Operand::Typed(..), _)) => (Kind::Other, Collation::Default),
            Ok((Operand::Literal(_), collation)) => (Kind::Literal, collation),
            Ok((Operand::Unchecked, collation)) => (Kind::Unknown, collation),
            Err(_) => (Kind::Unknown, Collation::Default),
        }
    }
}

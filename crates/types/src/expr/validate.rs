//! Checks the shape of an expression that came from outside.

use std::ops::RangeInclusive;

use super::{Expr, SpecialForm};
use crate::value::error::{Result, excerpt};
use crate::value::numeric::split_decimal;
use crate::{CastType, DataType, MAX_EXPR_DEPTH, ValueError};

/// Whether PostgreSQL reads the text as exactly one operator.
pub(super) fn is_operator(op: &str) -> bool {
    let splits = op.len() > 1 && op.ends_with(['+', '-']) && op.chars().all(|c| "+-*/<>=".contains(c));
    let starts_comment = op.contains("--") || op.contains("/*");
    (1..64).contains(&op.len()) && op.chars().all(|c| "+-*/<>=~!@#%^&|`?".contains(c)) && !splits && !starts_comment
}

pub(super) fn is_number(text: &str) -> bool {
    split_decimal(text.strip_prefix('-').unwrap_or(text)).is_some()
}

impl SpecialForm {
    pub(super) fn arity(self) -> RangeInclusive<usize> {
        match self {
            Self::AtTimeZone | Self::Extract | Self::Position => 2..=2,
            Self::Substring => 2..=3,
            Self::Overlay => 3..=4,
            Self::TrimBoth | Self::TrimLeading | Self::TrimTrailing => 1..=2,
        }
    }
}

impl Expr {
    /// Refuses what no SQL text could have produced, and what is too deep to store. Types are not looked at.
    pub fn validate(&self) -> Result<()> {
        self.validate_within(MAX_EXPR_DEPTH)
    }

    fn validate_within(&self, levels: usize) -> Result<()> {
        let Some(levels) = levels.checked_sub(1 + usize::from(matches!(self, Self::Case { .. }))) else {
            let message = format!("an expression may nest at most {MAX_EXPR_DEPTH} levels deep; simplify it");
            return Err(ValueError::invalid(message));
        };
        if let Some(problem) = self.problem() {
            return Err(ValueError::invalid(problem));
        }
        self.operands().into_iter().try_for_each(|operand| operand.validate_within(levels))
    }

    fn problem(&self) -> Option<String> {
        match self {
            Self::Number(text) if !is_number(text) => Some(format!("{} is not a number", excerpt(text))),
            Self::Bits(bits) if bits.contains(|c| c != '0' && c != '1') => {
                Some(format!("{} is not a bit string", excerpt(bits)))
            }
            Self::Unary { op, .. } | Self::Binary { op, .. } | Self::Quantified { op, .. } if !is_operator(op) => {
                Some(format!("{} is not an operator", excerpt(op)))
            }
            Self::String(text) | Self::NextValText { written: text, .. } if text.contains('\0') => {
                Some("text cannot hold a NUL character".to_owned())
            }
            Self::Column(name) | Self::Collate { collation: name, .. } => name_problem(name),
            Self::Function { schema, name, .. } => schema.iter().chain([name]).find_map(|name| name_problem(name)),
            Self::And(list) | Self::Or(list) | Self::In { list, .. } if list.is_empty() => {
                Some("AND, OR and IN need at least one operand".to_owned())
            }
            Self::Case { branches, .. } if branches.is_empty() => Some("CASE needs at least one WHEN".to_owned()),
            Self::Special { form, args } if !form.arity().contains(&args.len()) => {
                Some(format!("{} cannot take {} arguments", form.name().to_uppercase(), args.len()))
            }
            Self::Keyword { keyword, precision: Some(_) } if !keyword.name().contains("time") => {
                Some(format!("{} takes no precision", keyword.name().to_uppercase()))
            }
            Self::Cast { to, .. } => match &**to {
                CastType::Named(name) => name.builtin().err().map(|error| error.to_string()),
                CastType::Resolved(data_type) => data_type.validate().err().map(|error| error.to_string()),
            },
            _ => None,
        }
    }
}

impl DataType {
    /// Refuses a type that no SQL text could have produced, such as `varchar(0)` or an array of arrays.
    pub fn validate(&self) -> Result<()> {
        match self.element() {
            Self::Enum(_) => Ok(()),
            Self::Array(_) => Err(ValueError::invalid("the element type of an array cannot be an array")),
            _ if self.type_name().builtin()?.as_ref() == Some(self) => Ok(()),
            _ => Err(ValueError::invalid(format!("{self} is not a valid type"))),
        }
    }
}

fn name_problem(name: &str) -> Option<String> {
    (name.is_empty() || name.contains('\0')).then(|| format!("{} is not a valid name", excerpt(name)))
}

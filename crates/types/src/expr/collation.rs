//! Collations: which one an operation uses, and the few that the evaluator can follow.
//!
//! Those few order text by code point. They differ only in which characters count as letters. Text without a collation
//! of its own behaves as under `C.UTF-8`.

use super::bind::{Binder, Operand};
use super::{BoundExpr, Expr};
use crate::value::error::Result;
use crate::{DataType, ValueError, quote_identifier};

/// The columns of a row with their collations, collected from `(name, type, collation)` in row order.
#[derive(Clone, Debug, Default)]
pub struct Scope<'a> {
    pub(super) columns: Vec<(&'a str, &'a DataType)>,
    pub(super) collations: Vec<Option<&'a str>>,
}

impl<'a> FromIterator<(&'a str, &'a DataType, Option<&'a str>)> for Scope<'a> {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a DataType, Option<&'a str>)>>(all: I) -> Self {
        let split = |(name, data_type, collation)| ((name, data_type), collation);
        let (columns, collations) = all.into_iter().map(split).unzip();
        Self { columns, collations }
    }
}

impl Scope<'_> {
    /// Compiles an expression over the row, with the assignment cast to `target` if there is one.
    pub fn bind(&self, expr: &Expr, target: Option<&DataType>) -> Result<BoundExpr> {
        Binder::new(expr, &self.columns, &self.collations)?.compile(expr, target)
    }
}

/// The characters that have a case and belong to classes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Locale {
    Ascii,
    Unicode,
}

impl Locale {
    /// Like the C library, this maps one character to one, whatever its neighbours.
    pub(super) fn lower(self, text: &str) -> String {
        if self == Self::Ascii || text.is_ascii() {
            return text.to_ascii_lowercase();
        }
        // Only İ has a longer mapping, which starts with the simple one.
        text.chars().filter_map(|letter| letter.to_lowercase().next()).collect()
    }

    pub(super) fn upper(self, text: &str) -> String {
        if self == Self::Ascii || text.is_ascii() {
            return text.to_ascii_uppercase();
        }
        let simple = |letter: char| match u32::from(letter) {
            // Greek letters with a subscript iota have a simple mapping beside the longer one.
            code @ (0x1f80..=0x1f87 | 0x1f90..=0x1f97 | 0x1fa0..=0x1fa7) => char::from_u32(code + 8),
            code @ (0x1fb3 | 0x1fc3 | 0x1ff3) => char::from_u32(code + 9),
            _ => Some(letter.to_uppercase()).filter(|mapped| mapped.len() == 1)?.next(),
        };
        text.chars().map(|letter| simple(letter).unwrap_or(letter)).collect()
    }
}

/// The collation of a subexpression, derived as PostgreSQL derives it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Collation<'a> {
    #[default]
    Default,
    OfColumn(&'a str),
    Explicit(&'a str),
    Conflict,
}

impl Collation<'_> {
    pub(super) fn merge(self, other: Self) -> Self {
        match (self, other) {
            (Self::Default, only) | (only, Self::Default) => only,
            (explicit @ Self::Explicit(_), Self::OfColumn(_)) | (Self::OfColumn(_), explicit @ Self::Explicit(_)) => {
                explicit
            }
            _ if self == other => self,
            _ => Self::Conflict,
        }
    }

    /// `None` if the evaluator cannot follow it.
    pub(super) fn locale(self) -> Option<Locale> {
        match self {
            Self::Default => Some(Locale::Unicode),
            Self::OfColumn(name) | Self::Explicit(name) => match name {
                "C" | "POSIX" | "ucs_basic" => Some(Locale::Ascii),
                "default" | "C.utf8" | "C.UTF-8" | "pg_c_utf8" => Some(Locale::Unicode),
                _ => None,
            },
            Self::Conflict => None,
        }
    }

    /// Words an operation that it rules out.
    pub(super) fn rules_out(self, what: &str) -> String {
        match self {
            Self::OfColumn(name) | Self::Explicit(name) => format!("{what} under collation {}", quote_identifier(name)),
            Self::Default | Self::Conflict => format!("{what} under two different collations"),
        }
    }
}

impl<'a> Binder<'a> {
    /// The locale of the operands that were just bound, for an operation that depends on it.
    pub(super) fn locale(&mut self, what: &str) -> Locale {
        self.collation.locale().unwrap_or_else(|| {
            self.unsupported(self.collation.rules_out(what), None);
            Locale::Ascii
        })
    }

    pub(super) fn collate(&mut self, expr: &'a Expr, name: &'a str) -> Result<Operand<'a>> {
        let operand = self.bind(expr)?;
        if let Some(found) = operand.data_type().filter(|_| !operand.is_collatable()) {
            return Err(ValueError::invalid(format!("type {found} has no collation")));
        }
        self.collation = Collation::Explicit(name);
        self.locale("an expression");
        Ok(operand)
    }
}

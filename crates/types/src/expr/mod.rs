//! The expression tree of defaults, checks, index keys, partition bounds and inserted values.
//!
//! Any expression can be recorded and printed. Only some can be evaluated; the rest are refused by name.

mod arithmetic;
mod bind;
mod collation;
mod evaluate;
mod functions;
mod json;
mod operators;
mod pattern;
mod plain_text;
mod print;
mod scalar;
mod validate;
mod visit;

pub use bind::Columns;
pub use collation::Scope;
pub(crate) use evaluate::Comparison;
pub use evaluate::{BoundExpr, EvalContext, PureContext};
pub use plain_text::Substitutes;
use serde::{Deserialize, Serialize};

use crate::data_type::named;
use crate::{DataType, QualifiedName, TypeName};

/// An expression as written. Parentheses are not nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expr {
    Null,
    Boolean(bool),
    /// The digits as written, with the sign if negative: `-1.50e3`.
    Number(String),
    /// A quoted literal, which takes its type from where it stands.
    String(String),
    /// `B'0101'`, as zeros and ones.
    Bits(String),
    Column(String),
    /// `expr::to`, `CAST(expr AS to)` or `to 'literal'`.
    Cast {
        expr: Box<Expr>,
        to: Box<CastType>,
    },
    /// A prefix operator, such as `-` or `~`.
    Unary {
        op: String,
        expr: Box<Expr>,
    },
    /// An operator made of symbols, such as `+`, `<>` (also for `!=`), `||` or `->>`.
    Binary {
        op: String,
        left: Box<Expr>,
        right: Box<Expr>,
    },
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Not(Box<Expr>),
    /// `expr IS [NOT] NULL` and the like.
    Is {
        expr: Box<Expr>,
        test: IsTest,
        negated: bool,
    },
    /// `left IS [NOT] DISTINCT FROM right`.
    Distinct {
        left: Box<Expr>,
        right: Box<Expr>,
        negated: bool,
    },
    In {
        expr: Box<Expr>,
        list: Vec<Expr>,
        negated: bool,
    },
    Between {
        expr: Box<Expr>,
        low: Box<Expr>,
        high: Box<Expr>,
        negated: bool,
        symmetric: bool,
    },
    Like {
        kind: LikeKind,
        expr: Box<Expr>,
        pattern: Box<Expr>,
        escape: Option<Box<Expr>>,
        negated: bool,
    },
    /// `left op ANY (array)`, or `ALL`.
    Quantified {
        op: String,
        left: Box<Expr>,
        array: Box<Expr>,
        all: bool,
    },
    /// A call, `coalesce`, `nullif`, `greatest` and `least` included.
    Function {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        schema: Option<String>,
        name: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        args: Vec<Expr>,
    },
    /// A call that SQL writes with key words between its arguments.
    Special {
        form: SpecialForm,
        args: Vec<Expr>,
    },
    /// A call without parentheses, such as `CURRENT_TIMESTAMP`, or with a precision in them.
    Keyword {
        keyword: ValueKeyword,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        precision: Option<u8>,
    },
    /// `nextval('sequence')`.
    NextVal(Box<QualifiedName>),
    /// `nextval('written'::text)`, an old spelling that PostgreSQL stores as text.
    NextValText {
        sequence: Box<QualifiedName>,
        written: String,
    },
    /// `CASE [operand] WHEN .0 THEN .1 ... [ELSE otherwise] END`.
    Case {
        operand: Option<Box<Expr>>,
        branches: Vec<(Expr, Expr)>,
        otherwise: Option<Box<Expr>>,
    },
    /// `ARRAY[...]`.
    Array(Vec<Expr>),
    /// `ROW(...)`.
    Row(Vec<Expr>),
    /// `expr[index]`.
    Subscript {
        expr: Box<Expr>,
        index: Box<Expr>,
    },
    Collate {
        expr: Box<Expr>,
        collation: String,
    },
}

/// The target of a cast.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CastType {
    Named(TypeName),
    Resolved(DataType),
}

named!(
    /// What follows `IS`.
    IsTest { Null = "null", True = "true", False = "false", Unknown = "unknown" }
);

named!(
    /// A pattern-matching key word.
    LikeKind { Like = "like", ILike = "ilike", SimilarTo = "similar to" }
);

named!(
    /// A function that is written as a bare key word.
    ValueKeyword {
        CurrentTimestamp = "current_timestamp", CurrentDate = "current_date", CurrentTime = "current_time",
        LocalTimestamp = "localtimestamp", LocalTime = "localtime", CurrentUser = "current_user",
        CurrentRole = "current_role", SessionUser = "session_user", User = "user",
        CurrentCatalog = "current_catalog", CurrentSchema = "current_schema",
    }
);

named!(
    /// A call with its own syntax. The arguments are, in order:
    ///
    /// | Form | Arguments |
    /// |---|---|
    /// | `AtTimeZone` | value, zone |
    /// | `Extract` | the field as a string literal, value |
    /// | `Position` | needle, haystack |
    /// | `Substring` | string, `FROM`, optional `FOR` |
    /// | `Overlay` | string, `PLACING`, `FROM`, optional `FOR` |
    /// | `TrimBoth`, `TrimLeading`, `TrimTrailing` | string, optional characters |
    SpecialForm {
        AtTimeZone = "at time zone", Extract = "extract", Position = "position", Substring = "substring",
        Overlay = "overlay", TrimBoth = "trim both", TrimLeading = "trim leading", TrimTrailing = "trim trailing",
    }
);

impl Expr {
    pub fn column(name: impl Into<String>) -> Self {
        Self::Column(name.into())
    }

    pub fn string(text: impl Into<String>) -> Self {
        Self::String(text.into())
    }

    pub fn integer(number: i64) -> Self {
        Self::Number(number.to_string())
    }

    pub fn binary(left: Self, op: impl Into<String>, right: Self) -> Self {
        Self::Binary { op: op.into(), left: Box::new(left), right: Box::new(right) }
    }

    pub fn function(name: impl Into<String>, args: Vec<Self>) -> Self {
        Self::Function { schema: None, name: name.into(), args }
    }

    pub fn next_val(sequence: QualifiedName) -> Self {
        Self::NextVal(Box::new(sequence))
    }

    /// `self::to`.
    pub fn cast(self, to: DataType) -> Self {
        Self::Cast { expr: Box::new(self), to: Box::new(CastType::Resolved(to)) }
    }

    /// `self::to`, for a type that is yet to be resolved.
    pub fn cast_named(self, to: TypeName) -> Self {
        Self::Cast { expr: Box::new(self), to: Box::new(CastType::Named(to)) }
    }
}

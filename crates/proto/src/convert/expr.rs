//! Expressions.

use metasrv_types::{CastType, Expr, IsTest, LikeKind, SpecialForm, ValueKeyword};

use super::model::{Model, Result, enumeration, field, oneof, wrapper};
use crate::v1;
use crate::v1::expr::{List, case::Branch};

wrapper!(Expr = v1::Expr { kind });
oneof!(Expr = expr::Kind {
    Null,
    Boolean(_),
    Number(_),
    String(_),
    Bits(_),
    Column(_),
    Cast { expr, to },
    Unary { op, expr },
    Binary { op, left, right },
    And(_),
    Or(_),
    Not(_),
    Is { expr, test, negated },
    Distinct { left, right, negated },
    In { expr, list, negated },
    Between { expr, low, high, negated, symmetric },
    Like { kind, expr, pattern, escape, negated },
    Quantified { op, left, array, all },
    Function { schema, name, args },
    Special { form, args },
    Keyword { keyword, precision },
    NextVal(_),
    NextValText { sequence, written },
    Case { operand, branches, otherwise },
    Array(_),
    Row(_),
    Subscript { expr, index },
    Collate { expr, collation },
});

oneof!(CastType = expr::cast::To { Named(_), Resolved(_) });
enumeration!(IsTest = v1::expr::is::Test { Null, True, False, Unknown });
enumeration!(LikeKind = v1::expr::like::Kind { Like, ILike, SimilarTo } else Like);
enumeration!(
    SpecialForm = v1::expr::special::Form {
        AtTimeZone,
        Extract,
        Position,
        Substring,
        Overlay,
        TrimBoth,
        TrimLeading,
        TrimTrailing,
    }
);
enumeration!(
    ValueKeyword = v1::expr::keyword::Word {
        CurrentTimestamp,
        CurrentDate,
        CurrentTime,
        LocalTimestamp,
        LocalTime,
        CurrentUser,
        CurrentRole,
        SessionUser,
        User,
        CurrentCatalog,
        CurrentSchema,
    }
);

impl Model<Box<v1::Expr>> for Expr {
    fn encode(&self) -> Box<v1::Expr> {
        Box::new(self.into())
    }
    fn decode(wire: Box<v1::Expr>) -> Result<Self> {
        Self::decode(*wire)
    }
}

impl Model<Option<Box<v1::Expr>>> for Expr {
    fn encode(&self) -> Option<Box<v1::Expr>> {
        Some(self.encode())
    }
    fn decode(wire: Option<Box<v1::Expr>>) -> Result<Self> {
        Self::decode(wire.unwrap_or_default())
    }
}

impl Model<List> for Vec<Expr> {
    fn encode(&self) -> List {
        List { items: self.encode() }
    }
    fn decode(wire: List) -> Result<Self> {
        field("items", wire.items)
    }
}

impl Model<Branch> for (Expr, Expr) {
    fn encode(&self) -> Branch {
        Branch { when: self.0.encode(), then: self.1.encode() }
    }
    fn decode(wire: Branch) -> Result<Self> {
        Ok((field("when", wire.when)?, field("then", wire.then)?))
    }
}

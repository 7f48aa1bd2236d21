//! PostgreSQL stores an expression with the casts that it implied, and keeps them when a column changes type. The
//! catalog stores expressions as written, so the common casts are spelled out just before such a change.

use std::mem;

use metasrv_types::{Columns, DataType, Expr, SpecialForm};

const COMPARISONS: [&str; 6] = ["=", "<>", "<", "<=", ">", ">="];
const ARITHMETIC: [&str; 4] = ["+", "-", "*", "/"];
const TEXT_MATCHES: [&str; 4] = ["~", "~*", "!~", "!~*"];
const TEXT_FUNCTIONS: [&str; 11] =
    ["btrim", "initcap", "left", "lower", "ltrim", "md5", "replace", "right", "rtrim", "substr", "upper"];
/// These take `char(n)` as it is.
const LENGTH_FUNCTIONS: [&str; 4] = ["char_length", "character_length", "length", "octet_length"];

/// The default of a column that changes type: a literal stays of the old type.
pub(super) fn pin_default(default: &Expr, old: &DataType, new: &DataType) -> Option<Expr> {
    match default {
        Expr::Null if old.unconstrained() == *new => None,
        Expr::Null | Expr::String(_) if old.unconstrained() != new.unconstrained() => {
            Some(default.clone().cast(old.unconstrained()))
        }
        _ => Some(default.clone()),
    }
}

/// Spells out the casts around the column, whose old type is among `columns`.
pub(super) fn pin_casts(expr: &mut Expr, column: &str, columns: Columns<'_>) {
    let is_column = |expr: &Expr| matches!(expr, Expr::Column(name) if name == column);
    expr.walk_mut(&mut |node| {
        if matches!(node, Expr::Between { expr, .. } if is_column(expr)) {
            expand_between(node);
        }
    });
    expr.walk_mut(&mut |node| match node {
        Expr::Binary { op, left, right } if is_column(left) || is_column(right) => {
            pin_operator(op, left, right, columns)
        }
        Expr::Distinct { left, right, .. } if is_column(left) || is_column(right) => {
            pin_operator("=", left, right, columns);
        }
        Expr::In { expr, list, .. } if is_column(expr) => pin_list(expr, list, columns),
        Expr::Like { expr, .. } if is_column(expr) => pin_text(expr, false, columns),
        Expr::Function { name, args, .. } => {
            let takes_only_text = TEXT_FUNCTIONS.contains(&name.as_str());
            if takes_only_text || LENGTH_FUNCTIONS.contains(&name.as_str()) {
                args.iter_mut().filter(|arg| is_column(arg)).for_each(|arg| pin_text(arg, takes_only_text, columns));
            }
        }
        Expr::Special { form, args } if *form != SpecialForm::Extract => {
            args.iter_mut().filter(|arg| is_column(arg)).for_each(|arg| pin_text(arg, true, columns));
        }
        _ => {}
    });
}

fn expand_between(node: &mut Expr) {
    let Expr::Between { expr, low, high, negated, symmetric: false } = node else { return };
    let compare = |op, bound: &Expr| Expr::binary(Expr::clone(expr), op, bound.clone());
    *node = if *negated {
        Expr::Or(vec![compare("<", low), compare(">", high)])
    } else {
        Expr::And(vec![compare(">=", low), compare("<=", high)])
    };
}

fn pin_operator(op: &str, left: &mut Expr, right: &mut Expr, columns: Columns<'_>) {
    if TEXT_MATCHES.contains(&op) {
        return pin_text(left, false, columns);
    }
    let compares = COMPARISONS.contains(&op);
    if !compares && !ARITHMETIC.contains(&op) {
        return;
    }
    let (of_left, of_right) = (type_of(left, columns), type_of(right, columns));
    for (operand, own, other) in [(left, &of_left, &of_right), (right, &of_right, &of_left)] {
        let target = match (own, other) {
            (None, Some(other)) if compares && matches!(operand, Expr::String(_)) => Some(compared_as(other)),
            (Some(own), other) => promotion(own, other.as_ref()),
            _ => None,
        };
        target.into_iter().for_each(|target| wrap(operand, target));
    }
}

/// The items of `IN` take the column's type.
fn pin_list(column: &mut Expr, list: &mut [Expr], columns: Columns<'_>) {
    let Some(own) = type_of(column, columns) else { return };
    for item in list {
        let target = match type_of(item, columns) {
            None => matches!(item, Expr::String(_)).then(|| own.clone()),
            Some(of_item) => promotion(&of_item, Some(&own)).filter(|target| !target.is_string()),
        };
        target.into_iter().for_each(|target| wrap(item, target));
    }
    pin_text(column, false, columns);
}

fn pin_text(operand: &mut Expr, also_char: bool, columns: Columns<'_>) {
    match type_of(operand, columns) {
        Some(DataType::Varchar(_)) => wrap(operand, DataType::Text),
        Some(DataType::Char(_)) if also_char => wrap(operand, DataType::Text),
        _ => {}
    }
}

/// The type that an operand is cast to, to meet the other.
fn promotion(own: &DataType, other: Option<&DataType>) -> Option<DataType> {
    use DataType::*;
    match (own, other) {
        (Varchar(_), Some(Char(_))) => Some(Char(None)),
        (Varchar(_), _) | (Char(_), Some(Text)) => Some(Text),
        (SmallInt | Integer | BigInt, Some(Numeric(_))) => Some(Numeric(None)),
        (SmallInt | Integer | BigInt | Numeric(_), Some(Real | Double)) => Some(Double),
        _ => None,
    }
}

fn compared_as(data_type: &DataType) -> DataType {
    if matches!(data_type, DataType::Varchar(_)) { DataType::Text } else { data_type.clone() }
}

/// `None` for a literal that has no type yet, and for what metasrv cannot tell.
fn type_of(expr: &Expr, columns: Columns<'_>) -> Option<DataType> {
    let is_untyped = matches!(expr, Expr::String(_) | Expr::Null);
    expr.data_type(columns).ok().filter(|_| !is_untyped).map(|found| found.unconstrained())
}

fn wrap(expr: &mut Expr, target: DataType) {
    *expr = mem::replace(expr, Expr::Null).cast(target);
}

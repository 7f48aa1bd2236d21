//! Expressions whose result depends on a session's settings, such as its time zone. No index may hold one.

use metasrv_types::{CastType, Columns, DataType, Expr, SpecialForm};

/// These read a `timestamptz` in the session's zone, unless a third argument names one.
const ZONED_FUNCTIONS: [&str; 3] = ["date", "date_part", "date_trunc"];

pub(super) fn is_immutable(expr: &Expr, columns: Columns<'_>) -> bool {
    let mut reads_settings = false;
    expr.walk(&mut |node| reads_settings |= node_reads_settings(node, columns));
    expr.is_immutable() && !reads_settings
}

fn node_reads_settings(node: &Expr, columns: Columns<'_>) -> bool {
    use DataType::*;
    // A quoted literal is read once, when the index is made.
    let type_of = |expr: &Expr| expr.data_type(columns).ok().filter(|_| !matches!(expr, Expr::String(_) | Expr::Null));
    let is_zoned = |expr: &Expr| matches!(type_of(expr), Some(TimestampTz(_)));
    match node {
        Expr::Cast { expr, to } => match (type_of(expr), &**to) {
            (Some(from), CastType::Resolved(to)) => cast_reads_settings(&from, to),
            _ => false,
        },
        Expr::Binary { left, right, .. } | Expr::Distinct { left, right, .. } => matches!(
            (type_of(left), type_of(right)),
            (Some(TimestampTz(_)), Some(Date | Timestamp(_) | Interval(..)))
                | (Some(Date | Timestamp(_) | Interval(..)), Some(TimestampTz(_)))
        ),
        Expr::Special { form: SpecialForm::Extract, args } => args.iter().any(is_zoned),
        Expr::Function { name, args, .. } => match (name.as_str(), args.as_slice()) {
            ("to_tsvector" | "to_tsquery" | "age", [_]) | ("array_to_string", _) => true,
            (name, [.., last]) => args.len() < 3 && ZONED_FUNCTIONS.contains(&name) && is_zoned(last),
            _ => false,
        },
        _ => false,
    }
}

fn cast_reads_settings(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let prints_by_settings =
        |data_type: &DataType| matches!(data_type, Date | Timestamp(_) | Interval(..) | Money | Array(_) | Enum(_));
    match (from, to) {
        (TimestampTz(_), TimestampTz(_)) => false,
        (TimestampTz(_), _) | (_, TimestampTz(_)) | (Time(_), TimeTz(_)) => true,
        _ if from.is_string() => prints_by_settings(to) || matches!(to, Time(_) | TimeTz(_)),
        _ => to.is_string() && prints_by_settings(from),
    }
}

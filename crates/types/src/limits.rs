//! The limits of values, expressions and partition rules.

/// The deepest expression, with a `CASE` counting twice. A level costs at most three levels of JSON and two of
/// protobuf, whose readers stop at 128 and 100; the rest is left for the records around the expression.
pub const MAX_EXPR_DEPTH: usize = 32;
/// The largest value, and the most that the values of one row or expression may hold together.
/// A short input can grow: `1e100000` in JSON, or the padding of `char(n)` in an array.
pub const MAX_VALUE_BYTES: usize = 64 << 20;
/// The deepest nesting inside a `json` or `jsonb` value.
pub const MAX_JSON_DEPTH: usize = 256;
/// The most memory that a compiled `LIKE` pattern or regular expression may take.
pub const MAX_PATTERN_BYTES: usize = 1 << 20;
/// The most ranges that the conditions of one partition rule may expand to.
pub const MAX_PARTITION_RANGES: usize = 65_536;
/// The most steps spent on finding the gaps and overlaps of one partition rule.
pub const MAX_PARTITION_CHECK_STEPS: usize = 2_000_000;
/// The most columns that a table may be partitioned on, as in PostgreSQL.
pub const MAX_PARTITION_COLUMNS: usize = 32;

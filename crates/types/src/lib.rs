//! Values, expressions, rows and partition rules, as PostgreSQL means them. Internal to metasrv.

mod data_type;
mod expr;
mod ids;
mod limits;
mod names;
mod partition;
mod quote;
mod row;
mod value;

pub use data_type::{DataType, EnumRef, IntervalFields, OpaqueType, TypeName};
pub use expr::{
    BoundExpr, CastType, Columns, EvalContext, Expr, IsTest, LikeKind, PureContext, Scope, SpecialForm, Substitutes,
    ValueKeyword,
};
pub use ids::{
    ColumnId, EnumId, FragmentId, JobId, NodeId, ObjectId, RegionId, SequenceId, SourceId, StateTableId, TableId,
};
pub use limits::{
    MAX_EXPR_DEPTH, MAX_JSON_DEPTH, MAX_PARTITION_CHECK_STEPS, MAX_PARTITION_COLUMNS, MAX_PARTITION_RANGES,
    MAX_VALUE_BYTES,
};
pub use names::{DEFAULT_DATABASE, DEFAULT_SCHEMA, DatabaseName, QualifiedName, SEARCHED_SCHEMA, SchemaName};
pub use partition::{PartitionRule, Router};
pub use quote::{NameError, quote_identifier, quote_literal, split_name};
pub use row::{RowColumn, RowError, fit_expr_row, fit_json_row, fit_text_row, row_to_json};
pub use value::{
    ArrayValue, CastContext, DateOrder, Interval, Network, Notation, Numeric, Value, ValueError, Zone, encode_key,
    postgres_message, row_hash,
};

//! Resolving the types and sequences that a task names, and checking its expressions where they stand.

use metasrv_catalog::{Relation, Table, bound_sequences};
use metasrv_types::{CastType, DEFAULT_SCHEMA, DataType, Expr, OpaqueType, QualifiedName, TypeName, ValueError};

use super::Planner;
use super::error::{Result, refuse};
use super::naming::check_name;

/// The aggregate, window and set-returning functions that people try in a default, a check or an index.
const MANY_ROW_FUNCTIONS: &[&str] = &[
    "array_agg",
    "avg",
    "bool_and",
    "bool_or",
    "count",
    "dense_rank",
    "every",
    "generate_series",
    "json_agg",
    "jsonb_agg",
    "max",
    "min",
    "rank",
    "row_number",
    "string_agg",
    "sum",
    "unnest",
];

impl Planner<'_> {
    pub(super) fn resolve_type(&self, database: &str, name: &TypeName) -> Result<DataType> {
        if let Some(builtin) = name.builtin()? {
            return Ok(builtin);
        }
        check_name("type", &name.name)?;
        let qualified = QualifiedName::new(database, name.schema.as_deref().unwrap_or(DEFAULT_SCHEMA), &name.name);
        let Some(definition) = self.draft.enum_type(&qualified) else {
            if matches!(self.draft.relation(&qualified), Some(Relation::Table(_))) {
                refuse!(Unsupported, "the row type of table {qualified} is not supported as a type");
            }
            refuse!(NotFound, "type {name} does not exist. A type is one of PostgreSQL's built-in ones, or an enum");
        };
        if !name.modifiers.is_empty() {
            refuse!(Invalid, "type {qualified} takes no modifier");
        }
        let data_type = DataType::Enum(self.memory.embed(definition));
        Ok(if name.array_dimensions > 0 { data_type.array() } else { data_type })
    }

    /// A copy of a well-formed expression, whose types are resolved and whose sequences exist.
    pub(super) fn resolve_expr(&self, database: &str, expr: &Expr) -> Result<Expr> {
        expr.validate()?;
        let mut expr = expr.clone();
        let mut many_rows = None;
        expr.walk_mut(&mut |node| match node {
            // A typed request may carry a stale or made-up copy of a type.
            Expr::Cast { to, .. } => {
                if let CastType::Resolved(data_type) = &**to {
                    **to = CastType::Named(data_type.type_name());
                }
            }
            Expr::Function { schema, name, .. } if schema.as_deref().is_none_or(|schema| schema == "pg_catalog") => {
                many_rows = many_rows.or(MANY_ROW_FUNCTIONS.iter().find(|function| *function == name));
            }
            _ => {}
        });
        if let Some(function) = many_rows {
            refuse!(Invalid, "{function}() works on many rows, and is not allowed here");
        }
        expr.resolve_types(&mut |name| self.resolve_type(database, name))?;
        for sequence in expr.sequences() {
            if sequence.database != database {
                refuse!(Invalid, "sequence {sequence} is in another database");
            }
            self.draft.note_read(sequence);
        }
        for sequence in bound_sequences(&expr) {
            self.draft.find_sequence(sequence)?;
        }
        Ok(expr)
    }

    /// Like [`Self::resolve_expr`], for an expression that regions compute. They hold no sequences.
    pub(super) fn resolve_region_expr(&self, table: &Table, expr: &Expr) -> Result<Expr> {
        let mut expr = self.resolve_expr(&table.name.database, expr)?;
        self.pin_literals(&mut expr, &table.column_types(), None)?;
        require_no_sequence(&expr).map(|()| expr)
    }

    /// Like [`Self::resolve_region_expr`], for a value that goes into a column of type `target`.
    pub(super) fn resolve_assigned(&self, table: &Table, expr: &Expr, target: &DataType) -> Result<Expr> {
        let mut expr = self.resolve_region_expr(table, expr)?;
        self.pin_literals(&mut expr, &table.column_types(), Some(target)).map(|()| expr)
    }
}

pub(super) fn require_no_sequence(expr: &Expr) -> Result {
    if !expr.sequences().is_empty() {
        refuse!(Unsupported, "nextval is supported only in a default and in INSERT");
    }
    Ok(())
}

/// An expression that metasrv cannot evaluate may still be recorded.
pub(super) fn recordable(checked: std::result::Result<(), ValueError>) -> Result {
    match checked {
        Err(error) if !error.is_unsupported() => Err(error.into()),
        _ => Ok(()),
    }
}

/// The collation to store for a value of this type.
pub(super) fn resolve_collation(collation: Option<&str>, data_type: Option<&DataType>) -> Result<Option<String>> {
    let Some(collation) = collation else { return Ok(None) };
    check_name("collation", collation)?;
    if let Some(data_type) = data_type.filter(|data_type| !is_collatable(data_type)) {
        refuse!(Invalid, "type {data_type} has no collation");
    }
    Ok(Some(collation.to_owned()))
}

fn is_collatable(data_type: &DataType) -> bool {
    data_type.element().is_string() || *data_type.element() == DataType::Opaque(OpaqueType::Name)
}

//! Which names are valid and free, and the names that PostgreSQL generates where none is given.

use metasrv_catalog::{Index, IndexTarget, MAX_NAME_BYTES};
use metasrv_types::{CastType, DataType, Expr, QualifiedName, SpecialForm};

use super::Planner;
use super::draft::describe;
use super::error::{Result, refuse};

pub(super) fn check_name(kind: &str, name: &str) -> Result {
    if name.is_empty() {
        refuse!(Invalid, "the {kind} name is empty");
    }
    let shown = clip(name, MAX_NAME_BYTES).escape_debug();
    if name.len() > MAX_NAME_BYTES {
        refuse!(Invalid, "the {kind} name \"{shown}...\" is longer than {MAX_NAME_BYTES} bytes. Shorten it");
    }
    if name.contains('\0') {
        refuse!(Invalid, "the {kind} name \"{shown}\" contains a NUL character");
    }
    Ok(())
}

/// The kind of name to generate, which decides its suffix and the names that it must avoid.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Generated {
    PrimaryKey,
    Unique,
    Check,
    ForeignKey,
    Index,
    Sequence,
}

impl Generated {
    fn suffix(self) -> &'static str {
        match self {
            Self::PrimaryKey => "pkey",
            Self::Unique => "key",
            Self::Check => "check",
            Self::ForeignKey => "fkey",
            Self::Index => "idx",
            Self::Sequence => "seq",
        }
    }

    fn is_relation(self) -> bool {
        !matches!(self, Self::Check | Self::ForeignKey)
    }

    fn is_constraint(self) -> bool {
        !matches!(self, Self::Index | Self::Sequence)
    }
}

impl Planner<'_> {
    /// `table_columns_suffix`, shortened to fit and numbered until it is free.
    pub(super) fn generate_name(&mut self, table: &QualifiedName, columns: &[String], kind: Generated) -> String {
        let columns = columns.join("_");
        let unnumbered = table.sibling(join_name(&table.name, &columns, kind.suffix()));
        let number = self.memory.name_numbers.entry(unnumbered).or_default();
        loop {
            let suffix = if *number == 0 { kind.suffix().to_owned() } else { format!("{}{number}", kind.suffix()) };
            let name = table.sibling(join_name(&table.name, &columns, &suffix));
            let taken = (kind.is_relation() && self.draft.relation(&name).is_some())
                || (kind.is_constraint() && self.draft.has_constraint_named(&name));
            if !taken {
                return name.name;
            }
            *number += 1;
        }
    }

    /// Takes a name for a table, an index or a sequence.
    pub(super) fn claim_relation_name(&self, kind: &str, name: &QualifiedName) -> Result {
        check_name(kind, &name.name)?;
        self.draft.claim(name);
        match self.draft.relation(name).map(describe) {
            Some(found) if found == format!("a {kind}") => refuse!(AlreadyExists, "{kind} {name} already exists"),
            Some(found) => refuse!(AlreadyExists, "{name} already exists, as {found}"),
            None if self.draft.is_name_of_dropped(name) => {
                refuse!(AlreadyExists, "{name} is the name under which a dropped table or its sequence is kept")
            }
            None => Ok(()),
        }
    }

    /// In PostgreSQL a table is a type too, so it cannot share its name with an enum.
    pub(super) fn require_no_enum(&self, name: &QualifiedName) -> Result {
        if self.draft.enum_type(name).is_some() {
            refuse!(AlreadyExists, "type {name} already exists");
        }
        Ok(())
    }
}

/// PostgreSQL's `makeObjectName`: the longer part loses a byte until the whole fits.
fn join_name(table: &str, columns: &str, suffix: &str) -> String {
    let room = MAX_NAME_BYTES - suffix.len() - 1 - usize::from(!columns.is_empty());
    let (mut table_bytes, mut columns_bytes) = (table.len(), columns.len());
    while table_bytes + columns_bytes > room {
        if table_bytes > columns_bytes {
            table_bytes -= 1;
        } else {
            columns_bytes -= 1;
        }
    }
    let table = clip(table, table_bytes);
    if columns.is_empty() {
        format!("{table}_{suffix}")
    } else {
        format!("{table}_{}_{suffix}", clip(columns, columns_bytes))
    }
}

pub(super) fn clip(text: &str, max_bytes: usize) -> &str {
    let end = (0..=max_bytes.min(text.len())).rfind(|end| text.is_char_boundary(*end));
    &text[..end.unwrap_or(0)]
}

/// The names of an index's own columns, from which its name is made. Repeats are numbered.
pub(super) fn index_column_names(index: &Index) -> Vec<String> {
    let keys = index.keys.iter().map(|key| match &key.target {
        IndexTarget::Column(name) => name.clone(),
        IndexTarget::Expression(expr) => own_name(expr).or_else(|| fallback_name(expr)).unwrap_or("expr".to_owned()),
    });
    let mut names: Vec<String> = Vec::new();
    for base in keys.chain(index.include.iter().cloned()) {
        let numbered = (1..).map(|number: u32| {
            let digits = number.to_string();
            format!("{}{digits}", clip(&base, MAX_NAME_BYTES - digits.len()))
        });
        let free = [base.clone()].into_iter().chain(numbered).find(|name| !names.contains(name));
        names.extend(free);
    }
    names
}

/// The column or function that PostgreSQL would head this expression with in a query's result.
fn own_name(expr: &Expr) -> Option<String> {
    let name = match expr {
        Expr::Column(name) | Expr::Function { name, .. } => name,
        Expr::Cast { expr, .. } | Expr::Collate { expr, .. } | Expr::Subscript { expr, .. } => return own_name(expr),
        Expr::Case { otherwise, .. } => return own_name(otherwise.as_deref()?),
        Expr::Special { form: SpecialForm::AtTimeZone, .. } => "timezone",
        Expr::Special { form: SpecialForm::TrimBoth, .. } => "btrim",
        Expr::Special { form: SpecialForm::TrimLeading, .. } => "ltrim",
        Expr::Special { form: SpecialForm::TrimTrailing, .. } => "rtrim",
        Expr::Special { form, .. } => form.name(),
        Expr::Array(_) => "array",
        Expr::Row(_) => "row",
        _ => return None,
    };
    Some(name.to_owned())
}

fn fallback_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Cast { to, .. } => Some(match &**to {
            CastType::Resolved(data_type) => internal_type_name(data_type.element()),
            CastType::Named(name) => name.name.clone(),
        }),
        Expr::Collate { expr, .. } | Expr::Subscript { expr, .. } => fallback_name(expr),
        Expr::Case { .. } => Some("case".to_owned()),
        _ => None,
    }
}

/// The name in `pg_type`, of a type that is not an array.
pub(super) fn internal_type_name(data_type: &DataType) -> String {
    let name = match data_type {
        DataType::Boolean => "bool",
        DataType::SmallInt => "int2",
        DataType::Integer => "int4",
        DataType::BigInt => "int8",
        DataType::Real => "float4",
        DataType::Double => "float8",
        DataType::Varchar(_) => "varchar",
        DataType::Char(_) => "bpchar",
        DataType::Time(_) => "time",
        DataType::TimeTz(_) => "timetz",
        DataType::Timestamp(_) => "timestamp",
        DataType::TimestampTz(_) => "timestamptz",
        DataType::Interval(..) => "interval",
        DataType::Bit(_) => "bit",
        DataType::VarBit(_) => "varbit",
        other => return other.type_name().name,
    };
    name.to_owned()
}

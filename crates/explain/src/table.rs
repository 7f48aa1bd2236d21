//! The parts of a table, in brief.

use metasrv_catalog::{Constraint, ConstraintKind, Identity, Index, IndexTarget};
use metasrv_types::quote_identifier;

use crate::join;

/// When an identity column generates its value.
pub fn identity_text(identity: Identity) -> &'static str {
    if identity == Identity::Always { "always" } else { "by default" }
}

fn column_list(columns: &[String]) -> String {
    join(columns.iter().map(|column| quote_identifier(column)))
}

/// The gist; `dump` gives every clause.
pub fn constraint_text(constraint: &Constraint) -> String {
    let text = match &constraint.kind {
        ConstraintKind::PrimaryKey(key) => format!("PRIMARY KEY ({})", column_list(&key.columns)),
        ConstraintKind::Unique(key) => format!("UNIQUE ({})", column_list(&key.columns)),
        ConstraintKind::Check(condition) => format!("CHECK ({condition})"),
        ConstraintKind::ForeignKey(key) => {
            let (from, to) = (column_list(&key.columns), column_list(&key.referenced_columns));
            format!("FOREIGN KEY ({from}) REFERENCES {} ({to})", key.referenced_table)
        }
    };
    text + constraint.exemption()
}

/// The gist, as for a constraint.
pub fn index_text(index: &Index) -> String {
    let keys = index.keys.iter().map(|key| {
        let order = if key.descending { " DESC" } else { "" };
        match &key.target {
            IndexTarget::Column(name) => format!("{}{order}", quote_identifier(name)),
            IndexTarget::Expression(expr) => format!("({expr}){order}"),
        }
    });
    let unique = if index.unique { "UNIQUE " } else { "" };
    let predicate = index.predicate.as_ref().map(|predicate| format!(" WHERE {predicate}")).unwrap_or_default();
    format!("{unique}{} ({}){predicate}", index.method.name(), join(keys))
}

//! What only a PostgreSQL region compares rightly. Any other would take two equal keys as different, and keep both rows.

use std::collections::BTreeSet;

use metasrv_catalog::{CheckSupport, Index, IndexTarget, Table};
use metasrv_types::{DataType, Expr, quote_identifier};

use super::Planner;
use super::constraint::key_index;
use super::error::{Result, refuse};
use super::operator_class::is_built_in;

#[rustfmt::skip]
const BUILT_IN_COLLATIONS: [&str; 7] =
    ["C", "POSIX", "default", "pg_c_utf8", "pg_unicode_fast", "ucs_basic", "unicode"];

impl Planner<'_> {
    /// What the table had before stays, even if it is renamed, so that a table of an earlier release can be altered.
    pub(super) fn require_portable(&self, old: Option<&Table>, new: &Table) -> Result {
        let mut reasons = reasons(new);
        let known: BTreeSet<_> = old.filter(|_| !reasons.is_empty()).into_iter().flat_map(self::reasons).collect();
        reasons.retain(|reason| !known.contains(reason));
        let other_engine = || new.routes.iter().find(|it| self.environment.check_support(it.node) < CheckSupport::Full);
        if let Some((_, what)) = reasons.first()
            && let Some(route) = other_engine()
        {
            let (table, node) = (&new.name, route.node);
            refuse!(Unsupported, "table {table}: {what} needs PostgreSQL regions, and node {node} has another engine");
        }
        Ok(())
    }
}

/// The first thing in the table that keeps its regions on PostgreSQL.
pub fn needs_postgres(table: &Table) -> Option<String> {
    reasons(table).into_iter().next().map(|(_, what)| what)
}

/// Each with the id of its key or index, or with 0.
fn reasons(table: &Table) -> Vec<(u32, String)> {
    let mut collations: Vec<&str> = table.columns.iter().filter_map(|column| column.collation.as_deref()).collect();
    collations.extend(table.indexes.iter().flat_map(|index| &index.keys).filter_map(|key| key.collation.as_deref()));
    for expr in table.constraints.iter().filter_map(|it| it.check()).chain(table.indexes.iter().flat_map(Index::exprs))
    {
        expr.walk(&mut |node| {
            if let Expr::Collate { collation, .. } = node {
                collations.push(collation);
            }
        });
    }
    let unknown = collations.into_iter().filter(|name| !is_deterministic(name));
    let mut reasons: Vec<_> =
        unknown.map(|it| (0, format!("the unknown collation {}", quote_identifier(it)))).collect();
    for (constraint, key) in table.keys() {
        reasons.extend(own_equality(table, &key_index(key)).map(|what| (constraint.id, what)));
    }
    for index in table.indexes.iter().filter(|index| index.unique) {
        reasons.extend(own_equality(table, index).map(|what| (index.id, what)));
    }
    reasons
}

/// The part of a unique index whose values may be equal although metasrv's are not.
fn own_equality(table: &Table, index: &Index) -> Option<String> {
    index.keys.iter().find_map(|key| {
        let data_type = match &key.target {
            IndexTarget::Column(name) => table.column(name).map(|column| column.data_type.clone()),
            IndexTarget::Expression(expr) => expr.data_type(&table.column_types()).ok(),
        };
        // The classes of `char(n)` take text too, and ignore its trailing spaces.
        let is_own = |class: &&str| {
            !is_built_in(class) || (class.starts_with("bpchar") && !matches!(data_type, Some(DataType::Char(_))))
        };
        match (key.operator_class.as_deref().filter(is_own), data_type.as_ref().map(DataType::element)) {
            (Some(class), _) => Some(format!("a unique index with the operator class {}", quote_identifier(class))),
            (_, Some(DataType::Opaque(opaque))) if !opaque.has_one_spelling() => {
                Some(format!("a unique key of type {}", opaque.name()))
            }
            _ => None,
        }
    })
}

/// Whether it is one that `initdb` makes, such as `en_US.utf8` or `de-AT-x-icu`. Under those, only the same bytes are equal.
pub(super) fn is_deterministic(collation: &str) -> bool {
    let is_code =
        |code: &str, is_letter: fn(&u8) -> bool| (2..=3).contains(&code.len()) && code.bytes().all(|it| is_letter(&it));
    let locale = collation.split(['.', '@']).next().unwrap_or_default();
    match (collation.strip_suffix("-x-icu"), locale.split_once('_')) {
        _ if BUILT_IN_COLLATIONS.contains(&locale) => true,
        // A `-u-` extension asks for rules of its own, such as ignoring case.
        (Some(tag), _) => {
            is_code(tag.split('-').next().unwrap_or_default(), u8::is_ascii_lowercase) && !tag.contains("-u-")
        }
        (_, Some((language, country))) => {
            is_code(language, u8::is_ascii_lowercase) && is_code(country, u8::is_ascii_uppercase)
        }
        _ => false,
    }
}

//! PostgreSQL's built-in operator classes: which types each access method can index, and under what names.

use metasrv_catalog::IndexMethod;
use metasrv_types::{DataType, quote_identifier};

use super::error::{Result, refuse};
use super::naming::internal_type_name;

/// The types with both a B-tree and a hash class, by the stem of the class's name.
const HASHED: &[&str] = &[
    "array",
    "bool",
    "bpchar",
    "bytea",
    "date",
    "enum",
    "float4",
    "float8",
    "inet",
    "int2",
    "int4",
    "int8",
    "interval",
    "jsonb",
    "macaddr",
    "macaddr8",
    "multirange",
    "name",
    "numeric",
    "oid",
    "pg_lsn",
    "range",
    "text",
    "tid",
    "time",
    "timestamp",
    "timestamptz",
    "timetz",
    "uuid",
    "xid8",
];
const ONLY_ORDERED: &[&str] = &["bit", "money", "tsquery", "tsvector", "varbit"];
const MIN_MAX: &[&str] = &[
    "bit",
    "bpchar",
    "bytea",
    "date",
    "float4",
    "float8",
    "int2",
    "int4",
    "int8",
    "interval",
    "macaddr",
    "macaddr8",
    "name",
    "numeric",
    "oid",
    "pg_lsn",
    "text",
    "tid",
    "time",
    "timestamp",
    "timestamptz",
    "timetz",
    "uuid",
    "varbit",
];
const OTHER_STEMS: &[&str] =
    &["box", "cidr", "circle", "jsonb_path", "kd_point", "point", "poly", "quad_point", "varchar", "xid"];
const SUFFIXES: &[&str] = &["_minmax_multi_ops", "_minmax_ops", "_inclusion_ops", "_bloom_ops", "_pattern_ops", "_ops"];

/// A class that is not built in may come from an extension, so it is left to the shards.
pub(super) fn check_operator_class(method: IndexMethod, class: Option<&str>, data_type: &DataType) -> Result {
    let method_name = method.name();
    match class {
        _ if extension_for(method, class, data_type).is_some() => Ok(()),
        None if default_class(method, data_type).is_none() => {
            refuse!(Invalid, "type {data_type} has no default operator class for access method {method_name}")
        }
        Some(class) if is_built_in(class) && !accepts(method, class, data_type) => {
            let class = quote_identifier(class);
            refuse!(Invalid, "access method {method_name} has no operator class {class} for type {data_type}")
        }
        _ => Ok(()),
    }
}

/// The extension of PostgreSQL's own that gives a plain type its default class for GIN or GiST.
pub(super) fn extension_for(method: IndexMethod, class: Option<&str>, data_type: &DataType) -> Option<&'static str> {
    let stem = stem(data_type);
    let is_plain = (MIN_MAX.contains(&stem.as_str()) && !matches!(stem.as_str(), "pg_lsn" | "tid"))
        || matches!(stem.as_str(), "bool" | "enum" | "inet" | "money");
    // btree_gin gives its classes the names of the B-tree's.
    let is_named_alike = |class| accepts(IndexMethod::Btree, class, data_type) && !class.contains("_pattern_");
    match method {
        IndexMethod::Gin if is_plain && class.is_none_or(is_named_alike) => Some("btree_gin"),
        IndexMethod::Gist if is_plain && stem != "name" && class.is_none() => Some("btree_gist"),
        _ => None,
    }
}

pub(super) fn is_default_class(method: IndexMethod, class: &str, data_type: &DataType) -> bool {
    default_class(method, data_type).is_some_and(|default| default == class)
}

pub(super) fn is_built_in(class: &str) -> bool {
    let stem = SUFFIXES.iter().find_map(|suffix| class.strip_suffix(suffix));
    stem.is_some_and(|stem| [HASHED, ONLY_ORDERED, OTHER_STEMS].iter().any(|stems| stems.contains(&stem)))
}

fn default_class(method: IndexMethod, data_type: &DataType) -> Option<String> {
    default_for_stem(method, &stem(data_type))
}

fn default_for_stem(method: IndexMethod, stem: &str) -> Option<String> {
    use IndexMethod::*;
    let suffix = match (method, stem) {
        (Btree | Hash, _) if HASHED.contains(&stem) => "ops",
        (Btree, _) if ONLY_ORDERED.contains(&stem) => "ops",
        (Hash, "xid")
        | (Gin, "array" | "jsonb" | "tsvector")
        | (Gist, "box" | "circle" | "multirange" | "point" | "poly" | "range" | "tsquery" | "tsvector")
        | (Spgist, "box" | "inet" | "poly" | "range" | "text") => "ops",
        (Spgist, "point") => return Some("quad_point_ops".to_owned()),
        (Brin, "box" | "inet" | "range") => "inclusion_ops",
        (Brin, _) if MIN_MAX.contains(&stem) => "minmax_ops",
        _ => return None,
    };
    Some(format!("{stem}_{suffix}"))
}

fn accepts(method: IndexMethod, class: &str, data_type: &DataType) -> bool {
    use IndexMethod::*;
    let own = stem(data_type);
    // A class also takes the types that convert to its own without a change of bytes.
    let relabelled = match own.as_str() {
        "text" => "bpchar",
        "bit" => "varbit",
        "varbit" => "bit",
        "int4" => "oid",
        same => same,
    };
    [own.as_str(), relabelled].into_iter().any(|stem| {
        let others: &[&str] = match (method, stem) {
            (Btree | Hash, "text") => &["text_pattern_ops", "varchar_ops", "varchar_pattern_ops"],
            (Btree | Hash, "bpchar") => &["bpchar_pattern_ops"],
            (Btree | Hash, "inet") => &["cidr_ops"],
            (Gin, "jsonb") => &["jsonb_path_ops"],
            (Gist, "inet") => &["inet_ops"],
            (Spgist, "point") => &["kd_point_ops"],
            _ => &[],
        };
        others.contains(&class)
            || default_for_stem(method, stem).is_some_and(|default| default == class)
            || (method == Brin && class.strip_prefix(stem).is_some_and(|suffix| is_brin_variant(stem, suffix)))
    })
}

fn is_brin_variant(stem: &str, suffix: &str) -> bool {
    let has_bloom = (MIN_MAX.contains(&stem) || stem == "inet") && !matches!(stem, "bit" | "varbit");
    match suffix {
        "_bloom_ops" | "_minmax_ops" => has_bloom,
        "_minmax_multi_ops" => has_bloom && !matches!(stem, "bpchar" | "bytea" | "name" | "text"),
        _ => false,
    }
}

/// What the names of the type's classes begin with.
fn stem(data_type: &DataType) -> String {
    let name = match data_type {
        DataType::Array(_) => return "array".to_owned(),
        DataType::Enum(_) => return "enum".to_owned(),
        other => internal_type_name(other),
    };
    let stem = match name.as_str() {
        "varchar" => "text",
        "cidr" => "inet",
        "polygon" => "poly",
        name if name.starts_with("reg") => "oid",
        name if name.ends_with("multirange") => "multirange",
        name if name.ends_with("range") => "range",
        name => name,
    };
    stem.to_owned()
}

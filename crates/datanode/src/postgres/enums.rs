//! Keeps a region's own enum types as its schema wants them.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::region::{RegionChange, RegionSchema, RegionState, RegionStep};
use metasrv_types::{CastType, EnumId, EnumRef, Expr, quote_literal};

use super::objects::{Object, objects};
use super::site::Site;
use crate::fault::{Fault, Result};

pub(super) type Enums = BTreeMap<EnumId, Arc<EnumRef>>;

pub(super) fn of_schema(schema: &RegionSchema) -> Enums {
    in_schema(schema).map(|reference| (reference.id, reference.clone())).collect()
}

pub(super) fn of_object<'a>(schema: &'a RegionSchema, object: Object<'a>) -> impl Iterator<Item = &'a Arc<EnumRef>> {
    let columns = object.columns(schema).into_iter().filter_map(|id| schema.column(id)?.data_type.enum_ref());
    columns.chain(object.expressions().into_iter().flat_map(in_casts))
}

/// Every mention of an enum in a change. Two steps may have different labels for the same enum.
pub(super) fn in_steps(change: &RegionChange) -> impl Iterator<Item = &Arc<EnumRef>> {
    change.steps.iter().flat_map(|step| {
        let (schema, sources, filter) = match step {
            RegionStep::Alter { schema, sources, .. } => (Some(schema), &sources[..], None),
            RegionStep::Update { assignments, filter } => (None, &assignments[..], filter.as_ref()),
            RegionStep::Insert { .. } | RegionStep::Truncate => (None, &[][..], None),
        };
        let casts = sources.iter().map(|source| &source.expr).chain(filter).flat_map(in_casts);
        schema.into_iter().flat_map(in_schema).chain(casts)
    })
}

/// Whether the region may have enum types, for its schema or for its prepared change.
pub(super) fn are_used(state: &RegionState) -> bool {
    let prepared = state.prepared.iter().flat_map(|prepared| in_steps(&prepared.change));
    in_schema(&state.schema).chain(prepared).next().is_some()
}

/// An enum's name is not kept in PostgreSQL, so it does not count.
pub(super) fn is_same(one: &EnumRef, other: &EnumRef) -> bool {
    one.id == other.id && one.labels == other.labels
}

fn in_schema(schema: &RegionSchema) -> impl Iterator<Item = &Arc<EnumRef>> {
    let columns = schema.columns.iter().filter_map(|column| column.data_type.enum_ref());
    objects(schema).flat_map(Object::expressions).flat_map(in_casts).chain(columns)
}

fn in_casts(expr: &Expr) -> impl Iterator<Item = &Arc<EnumRef>> {
    expr.types().into_iter().filter_map(|cast| match cast {
        CastType::Resolved(data_type) => data_type.enum_ref(),
        CastType::Named(_) => None,
    })
}

/// `None` if there is no such type.
pub(super) async fn real_labels(site: &Site<'_>, id: EnumId) -> Result<Option<Vec<String>>> {
    let sql = format!(
        "SELECT enumlabel FROM pg_type t LEFT JOIN pg_enum ON enumtypid = t.oid
          WHERE t.oid = to_regtype('{}') ORDER BY enumsortorder",
        site.enum_type(id)
    );
    let rows = site.session.rows(&sql).await?;
    Ok((!rows.is_empty()).then(|| rows.into_iter().flatten().flatten().collect()))
}

/// Creates each type, or renames or adds labels until it is as wanted.
pub(super) async fn conform(site: &Site<'_>, wanted: &Enums) -> Result<()> {
    for reference in wanted.values() {
        let name = site.enum_type(reference.id);
        let statements = match real_labels(site, reference.id).await? {
            None => vec![create(&name, &reference.labels)],
            Some(found) if found.len() == reference.labels.len() => rename_labels(&name, &found, &reference.labels),
            Some(found) => add_labels(&name, &found, &reference.labels)?,
        };
        site.run(&statements.join(";")).await?;
    }
    Ok(())
}

pub(super) fn create(name: &str, labels: &[String]) -> String {
    let labels: Vec<_> = labels.iter().map(|label| quote_literal(label)).collect();
    format!("CREATE TYPE {name} AS ENUM ({})", labels.join(", "))
}

fn rename_labels(name: &str, found: &[String], wanted: &[String]) -> Vec<String> {
    let rename = |from: &str, to: &str| {
        format!("ALTER TYPE {name} RENAME VALUE {} TO {}", quote_literal(from), quote_literal(to))
    };
    // Two labels may be trading names, so each goes by way of a third name.
    let steps =
        found.iter().zip(wanted).enumerate().filter(|(_, (old, new))| old != new).map(|(number, (old, new))| {
            let passing = format!("_metasrv_moving_{number}");
            (rename(old, &passing), rename(&passing, new))
        });
    let (first, then): (Vec<_>, Vec<_>) = steps.unzip();
    [first, then].concat()
}

fn add_labels(name: &str, found: &[String], wanted: &[String]) -> Result<Vec<String>> {
    let mut present = found.iter().peekable();
    let mut statements = Vec::new();
    for label in wanted {
        if present.next_if_eq(&label).is_none() {
            let place = present.peek().map(|next| format!(" BEFORE {}", quote_literal(next))).unwrap_or_default();
            statements.push(format!("ALTER TYPE {name} ADD VALUE {}{place}", quote_literal(label)));
        }
    }
    match present.next() {
        None => Ok(statements),
        Some(extra) => {
            Err(Fault::failed(format!("type {name} has the label '{extra}', which PostgreSQL cannot remove")))
        }
    }
}

pub(super) async fn drop_unused(site: &Site<'_>, used: &Enums) -> Result<()> {
    let Site { namespace, region, .. } = site;
    let sql = format!(
        "SELECT '{namespace}.' || typname FROM pg_type
          WHERE typnamespace = '{namespace}'::regnamespace AND typname ~ '^e{region}_[0-9]+$'"
    );
    let names = site.session.table(&sql).await?.into_iter().map(|[name]| name);
    let unused = names.filter(|name| used.keys().all(|id| site.enum_type(*id) != *name));
    site.run(&unused.map(|name| format!("DROP TYPE {name};")).collect::<String>()).await
}

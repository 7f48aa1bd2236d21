//! Compares a region's table with its schema, through `pg_catalog`, and brings it back where that loses nothing.

use metasrv_catalog::region::{RegionReport, RegionSchema, RegionState};
use metasrv_types::quote_identifier;

use super::objects::{Object, Table, column_definition, objects, set_nullability};
use super::pool::rehearsal;
use super::site::{Relation, Site};
use super::{dependents, enums, guard};
use crate::drift::{self, ColumnDrift, ColumnFacts, compare_columns, holds_data};
use crate::fault::{Fault, Result};

/// A table as PostgreSQL has it.
struct Real {
    is_unlogged: bool,
    columns: Vec<ColumnFacts>,
}

/// `None` if the table is missing. Staged columns are left out: those with such a name that `schema` lacks.
async fn read_table(site: &Site<'_>, schema: Option<&RegionSchema>) -> Result<Option<Real>> {
    let sql = format!(
        "SELECT relpersistence, attname, attnotnull, format_type(atttypid, atttypmod)
                || CASE WHEN attcollation <> typcollation THEN ' COLLATE ' || attcollation::regcollation ELSE '' END
           FROM pg_class c
           LEFT JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
           LEFT JOIN pg_type t ON t.oid = atttypid
          WHERE c.oid = to_regclass('{}') ORDER BY attnum",
        site.table()
    );
    let rows = site.session.table::<4>(&sql).await?;
    let Some(is_unlogged) = rows.first().map(|[persistence, ..]| persistence == "u") else { return Ok(None) };
    let is_own = |name: &str| schema.iter().flat_map(|schema| &schema.columns).any(|column| column.name == name);
    let is_staged = |name: &str| name.starts_with(&site.staged("")) && !is_own(name);
    let columns = rows.into_iter().filter(|[_, name, ..]| !name.is_empty() && !is_staged(name));
    let columns =
        columns.map(|[_, name, not_null, data_type]| ColumnFacts { name, data_type, not_null: not_null == "t" });
    Ok(Some(Real { is_unlogged, columns: columns.collect() }))
}

/// The kind, name and definition of each constraint, index, trigger and default.
fn select_objects(site: &Site, relation: Relation) -> String {
    let (table, oid) = (site.qualified(relation), format!("'{}'::regclass", site.qualified(relation)));
    format!(
        "SELECT 'constraint', conname, pg_get_constraintdef(oid) FROM pg_constraint
          WHERE conrelid = {oid} AND contype NOT IN ('n', 't')
         UNION ALL
         SELECT 'index', relname, CASE WHEN indisvalid THEN '' ELSE 'INVALID ' END || prefix
                || substr(pg_get_indexdef(indexrelid),
                          length(format('CREATE %sINDEX %I ON {table} ', prefix, relname)) + 1)
           FROM pg_index JOIN pg_class c ON c.oid = indexrelid,
                LATERAL (SELECT CASE WHEN indisunique THEN 'UNIQUE ' ELSE '' END) p (prefix)
          WHERE indrelid = {oid}
            AND NOT EXISTS (SELECT FROM pg_constraint
                             WHERE conrelid = indrelid AND conindid = indexrelid AND contype <> 'f')
         UNION ALL
         SELECT 'trigger', tgname, '' FROM pg_trigger WHERE tgrelid = {oid} AND NOT tgisinternal AND tgname <> '{guard}'
         UNION ALL
         SELECT 'the default of column', attname, '' FROM pg_attribute WHERE attrelid = {oid} AND atthasdef",
        guard = guard::TRIGGER,
    )
}

/// How a table's constraints and indexes differ from its schema's.
#[derive(Default)]
struct ObjectDrift<'a> {
    missing: Vec<Object<'a>>,
    /// With the definition that PostgreSQL has.
    changed: Vec<(Object<'a>, String)>,
    /// Kinds and names.
    extra: Vec<(String, String)>,
}

impl<'a> ObjectDrift<'a> {
    /// Without `definitions`, only names are compared.
    async fn read(table: Table<'a>, definitions: bool) -> Result<Self> {
        let mut found = table.site.session.table(&select_objects(table.site, Relation::Rows)).await?;
        let mut drift = Self::default();
        for object in objects(table.schema) {
            match take(&mut found, table, object) {
                None => drift.missing.push(object),
                Some(real) if definitions && real != table.definition(object, table.naming()) => {
                    drift.changed.push((object, real));
                }
                Some(_) => {}
            }
        }
        found.retain(|[_, name, _]| !name.starts_with(&table.site.staged("")));
        drift.extra = found.into_iter().map(|[kind, name, _]| (kind, name)).collect();
        drift.drop_respelled(table).await?;
        Ok(drift)
    }

    /// PostgreSQL prints expressions its own way, so a definition that reads differently may be the same. Each is made
    /// afresh on a scratch table, and stays in `changed` only if it differs from that too.
    async fn drop_respelled(&mut self, table: Table<'a>) -> Result<()> {
        if self.changed.is_empty() {
            return Ok(());
        }
        let scratch = Table { relation: Relation::Scratch, ..table };
        let mut statements = vec![scratch.create(scratch.columns())];
        statements.extend(self.changed.iter().map(|(object, _)| scratch.add(*object)));
        statements.push(select_objects(table.site, Relation::Scratch));
        match table.site.session.table(&rehearsal(&statements.join(";"))).await {
            Ok(mut fresh) => {
                self.changed.retain(|(object, real)| take(&mut fresh, scratch, *object).as_ref() != Some(real))
            }
            // If the schema's definition can no longer be made, the real one must differ from it.
            Err(Fault::Misfit(_)) => table.site.run("ROLLBACK TO rehearsal; RELEASE rehearsal").await?,
            Err(fault) => return Err(fault),
        }
        Ok(())
    }
}

/// Removes an object from those found, and returns its definition.
fn take(found: &mut Vec<[String; 3]>, table: Table, object: Object) -> Option<String> {
    let wanted = table.name(object);
    let position = found.iter().position(|[kind, name, _]| kind == object.kind() && *name == wanted)?;
    let [_, _, definition] = found.remove(position);
    // A copy of the table gets a check that can expire as NOT VALID, since some of its rows may have expired.
    Some(if object.can_expire() { definition.trim_end_matches(" NOT VALID").to_owned() } else { definition })
}

fn missing(site: &Site) -> String {
    format!("table {} is missing, and its rows with it", site.table())
}

pub(super) async fn require_columns(table: Table<'_>) -> Result<()> {
    let real = read_table(table.site, Some(table.schema)).await?.ok_or_else(|| Fault::drifted(missing(table.site)))?;
    drift::require_none(&compare_columns(&table.columns(), &real.columns))
}

pub(super) async fn report(site: &Site<'_>, state: Option<&RegionState>) -> Result<Option<RegionReport>> {
    Ok(match (state, read_table(site, state.map(|state| &*state.schema)).await?) {
        (None, None) => None,
        (None, Some(_)) => {
            let drift = vec![format!("table {} has no manifest entry", site.table())];
            Some(RegionReport::without_entry(site.region, drift))
        }
        (Some(state), None) => Some(state.report(site.region, vec![missing(site)])),
        (Some(state), Some(real)) => {
            let drift = describe(Table::rows(site, &state.schema), real).await?;
            Some(RegionReport { dependents: dependents::of_drop(site).await?, ..state.report(site.region, drift) })
        }
    })
}

async fn describe(table: Table<'_>, real: Real) -> Result<Vec<String>> {
    let mut lines: Vec<_> = compare_columns(&table.columns(), &real.columns).iter().map(ToString::to_string).collect();
    for (id, reference) in enums::of_schema(table.schema) {
        match enums::real_labels(table.site, id).await? {
            Some(labels) if labels == reference.labels => {}
            Some(labels) => lines.push(format!("enum {} has the labels {labels:?}", reference.name)),
            None => lines.push(format!("enum {} is missing", reference.name)),
        }
    }
    // A renamed column or label shows in every definition that uses it, which would say nothing new.
    let objects = ObjectDrift::read(table, lines.is_empty()).await?;
    let subject = |object: Object| format!("{} \"{}\"", object.kind(), object.label());
    lines.extend(objects.missing.iter().map(|object| format!("{} is missing", subject(*object))));
    lines.extend(objects.changed.iter().map(|(object, real)| format!("{} has changed to {real}", subject(*object))));
    lines.extend(objects.extra.iter().map(|(kind, name)| format!("{kind} \"{name}\" is not in the schema")));
    lines.extend(dependents::displaced(table.site).await?);
    if !guard::is_in_place(table.site).await? {
        lines.push(format!("trigger \"{}\", which refuses direct writes, is missing or disabled", guard::TRIGGER));
    }
    if real.is_unlogged != table.schema.wal.skip_wal {
        lines.push(format!("the table has been made {}", if real.is_unlogged { "UNLOGGED" } else { "LOGGED" }));
    }
    Ok(lines)
}

pub(super) async fn mend(table: Table<'_>) -> Result<()> {
    let site = table.site;
    site.run(&dependents::forget_displaced(site)).await?;
    guard::create_function(site.session, site.namespace).await?;
    let Some(real) = read_table(site, Some(table.schema)).await? else { return table.create_whole().await };
    if !guard::is_in_place(site).await? {
        site.run(&guard::create(site, Relation::Rows)).await?;
    }
    enums::conform(site, &enums::of_schema(table.schema)).await?;
    // What is extra goes first: it may be what keeps a column from being mended.
    for (kind, name) in ObjectDrift::read(table, false).await?.extra {
        site.run(&table.drop(&kind, &name)).await?;
    }
    for difference in compare_columns(&table.columns(), &real.columns) {
        let action = mend_column(site, &difference).await?;
        table.run(&format!("ALTER TABLE {} {action}", site.table())).await?;
    }
    let ObjectDrift { missing, changed, .. } = ObjectDrift::read(table, true).await?;
    let mut statements: Vec<_> =
        changed.iter().map(|(object, _)| table.drop(object.kind(), &table.name(*object))).collect();
    let add = |object: &Object| if object.can_expire() { table.add_unverified(*object) } else { table.add(*object) };
    statements.extend(changed.iter().map(|(object, _)| object).chain(&missing).map(add));
    if real.is_unlogged != table.schema.wal.skip_wal {
        let persistence = if table.schema.wal.skip_wal { "UNLOGGED" } else { "LOGGED" };
        statements.push(format!("ALTER TABLE {} SET {persistence}", site.table()));
    }
    table.run(&statements.join(";")).await
}

/// The action that undoes a difference, unless it would lose data.
async fn mend_column(site: &Site<'_>, difference: &ColumnDrift) -> Result<String> {
    // The lock keeps what is found true until the action has run.
    let any = |condition: String| async move {
        let sql = format!("LOCK TABLE {0}; SELECT 1 FROM {0} WHERE {condition} LIMIT 1", site.table());
        site.session.text(&sql).await.map(|row| row.is_some())
    };
    match difference {
        ColumnDrift::Missing(column) => Ok(format!("ADD COLUMN {}", column_definition(column))),
        ColumnDrift::Nullability(column) => Ok(set_nullability(&column.name, column.not_null)),
        ColumnDrift::Extra(name) => {
            if any(format!("{} IS NOT NULL", quote_identifier(name))).await? {
                return Err(holds_data("column", name));
            }
            Ok(format!("DROP COLUMN {}", quote_identifier(name)))
        }
        ColumnDrift::Type { expected, found } => {
            let (name, data_type) = (quote_identifier(&expected.name), &expected.data_type);
            let converted = format!("({name}::text::{data_type})");
            if any(format!("({converted}::text::{found})::text COLLATE \"C\" <> {name}::text COLLATE \"C\"")).await? {
                return Err(Fault::misfit(
                    Some(&expected.name),
                    format!("some values would change as type {data_type}"),
                ));
            }
            Ok(format!("ALTER COLUMN {name} TYPE {data_type} USING {converted}"))
        }
    }
}

//! The regions of tables that were created after the backup. They know their schema, but neither their table's name
//! nor how it was partitioned.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::region::{MovePhase, RegionSchema};
use metasrv_catalog::{Route, Table};
use metasrv_procedure::StepError;
use metasrv_types::{PartitionRule, QualifiedName, RegionId, TableId, Value};

use super::inventory::{Held, Inventory};
use super::mark::adopt_command;
use crate::datanodes;
use crate::state::TermState;

/// The routes of the orphans that `name` is to have: those of the table id `from`, or else those whose
/// primary key is named after it.
pub(super) fn find(
    state: &TermState,
    inventory: &Inventory,
    name: &QualifiedName,
    from: Option<TableId>,
    claimed: &[RegionId],
) -> Result<Vec<Route>, StepError> {
    let key = format!("{}_pkey", name.name);
    let is_wanted = |schema: &RegionSchema| match from {
        Some(table) => schema.table == table,
        None => schema.primary_key.as_ref().is_some_and(|primary| primary.name == key),
    };
    let mut tables = BTreeMap::<TableId, BTreeMap<RegionId, Route>>::new();
    // A closed region has been replaced, unless the repartition never got as far as a new one that serves.
    let replaced = |schema: &RegionSchema| {
        let is_later = |it: &RegionSchema| it.table == schema.table && it.version > schema.version;
        inventory.all().any(|held| held.serves() && held.report.schema.as_ref().is_some_and(is_later))
    };
    let is_spare =
        |held: &Held| held.phase() == Some(MovePhase::Closed) && held.report.schema.as_ref().is_some_and(replaced);
    for Held { route, report } in inventory.all().filter(|held| !is_spare(held)) {
        if let Some(schema) = report.schema.as_ref().filter(|schema| is_wanted(schema)) {
            tables.entry(schema.table).or_default().insert(route.region, *route);
        }
    }
    let claimed: BTreeSet<_> = claimed.iter().collect();
    let cached = state.catalog.read();
    tables.retain(|id, routes| cached.catalog.object(*id).is_none() && !routes.keys().any(|id| claimed.contains(id)));
    match (tables.pop_first(), from) {
        (Some((_, routes)), _) if tables.is_empty() => Ok(routes.into_values().collect()),
        (_, Some(id)) => Err(StepError::refused(format!("no orphan region is of table id {id}. See: metasrv verify"))),
        (_, None) => Err(StepError::refused(format!(
            "table {name} does not exist. To give it orphan regions, find their table id with `metasrv verify`, and \
             run: {} --from TABLE_ID",
            adopt_command(name)
        ))),
    }
}

/// The likeliest definition, with no columns yet: one region, or a hash of the primary key.
pub(super) fn guess(name: &QualifiedName, schema: &RegionSchema, regions: usize) -> Result<Table, StepError> {
    let mut table = Table::new(schema.table, name.clone());
    if schema.logical {
        return Err(define_first(name, schema.table, regions));
    }
    if regions > 1 {
        let key = schema.primary_key.as_ref().ok_or_else(|| define_first(name, schema.table, regions))?;
        let columns = key.columns.iter().filter_map(|id| schema.column(*id)).map(|column| column.name.clone());
        table.partition = PartitionRule::Hash { columns: columns.collect(), partitions: regions as u32 };
    }
    Ok(table)
}

fn define_first(name: &QualifiedName, id: TableId, regions: usize) -> StepError {
    StepError::refused(format!(
        "the {regions} regions of table id {id} do not say how it was laid out. Create table {name} as it was, and \
         run: {} --from {id}",
        adopt_command(name)
    ))
}

/// Puts each region at the partition of its first row. Empty ones take the places that are left, in order of id.
pub(super) async fn arrange(
    state: &TermState,
    table: &Table,
    copies: &[&Held],
    routes: &mut Vec<Route>,
) -> Result<(), StepError> {
    let mut places = vec![None; routes.len()];
    for held in copies.iter().filter(|held| held.serves() && routes.len() == table.partition.region_count()) {
        let Some(schema) = held.report.schema.as_ref().filter(|_| routes.len() > 1) else { continue };
        let types: Vec<_> = schema.columns.iter().map(|column| (column.name.as_str(), &column.data_type)).collect();
        let Ok(router) = table.partition.router(&types) else { continue };
        let place = |row: crate::TextRow| {
            let value = |((_, data_type), text): (&(_, &_), Option<String>)| Value::parse(data_type, &text?).ok();
            let values: Vec<_> = types.iter().zip(row).map(|cell| value(cell).unwrap_or(Value::Null)).collect();
            places[router.route(&values)].get_or_insert(held.route);
            false
        };
        datanodes::scan(state, held.route, schema.version, place).await?;
    }
    let placed: BTreeSet<_> = places.iter().flatten().copied().collect();
    let mut rest = std::mem::take(routes).into_iter().filter(|route| !placed.contains(route));
    routes.extend(places.into_iter().filter_map(|place| place.or_else(|| rest.next())));
    Ok(())
}

/// Refuses a partition rule under which a row would not be found where it lies.
pub(super) async fn check_placement(state: &TermState, table: &Table, copies: &[&Held]) -> Result<(), StepError> {
    let physical = table.physical.as_ref().and_then(|on| state.catalog.read().catalog.table(&on.name).cloned());
    let nodes = |table: &Table| table.routes.iter().map(|route| route.node).collect::<Vec<_>>();
    if let Some(physical) = physical.filter(|physical| nodes(physical) != nodes(table)) {
        return Err(StepError::refused(format!("the regions do not lie where those of table {} do", physical.name)));
    }
    if table.routes.len() == 1 {
        return Ok(());
    }
    let router = table.partition.router(&table.column_types()).map_err(StepError::refused)?;
    for held in copies {
        let Some(schema) = &held.report.schema else { continue };
        let partition = table.routes.iter().position(|route| *route == held.route);
        let is_in_place = |row: crate::TextRow| {
            let values = table.columns.iter().map(|column| {
                let is_used = table.partition.columns().contains(&column.name);
                let text = schema.position(column.id).filter(|_| is_used).and_then(|at| row.get(at)?.as_deref());
                text.and_then(|text| Value::parse(&column.data_type, text).ok()).unwrap_or(Value::Null)
            });
            Some(router.route(&values.collect::<Vec<_>>())) == partition
        };
        if !datanodes::scan(state, held.route, schema.version, is_in_place).await? {
            let (region, rule) = (held.route.region, &table.partition);
            let way_on = define_first(&table.name, table.id, table.routes.len());
            return Err(StepError::refused(format!("region {region} has a row that {rule} puts elsewhere; {way_on}")));
        }
    }
    Ok(())
}

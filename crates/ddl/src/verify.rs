//! Comparing the catalog with what the datanodes really hold, while DDL runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::StreamExt;
use metasrv_catalog::region::{RegionError, RegionReport};
use metasrv_catalog::{Route, Table};
use metasrv_plan::table_key;
use metasrv_procedure::{Manager, Poison};
use metasrv_types::{NodeId, RegionId, quote_identifier};

use crate::Result;
use crate::datanodes::{self, by_node};
use crate::limits::CONCURRENT_CALLS;
use crate::poison::{PoisonDetail, is_set_by_restore, table_of_key};
use crate::state::{Finding, FindingKind, TermState};

fn drop_claimed(findings: &mut Vec<Finding>, procedures: &Manager) -> Result<()> {
    // A restored procedure explains nothing about a table that has changed since the backup.
    let diverged: BTreeSet<_> = procedures.poisons()?.into_iter().filter(is_set_by_restore).map(|it| it.key).collect();
    let in_flux = procedures.in_flux()?.into_iter().filter(|key| !diverged.contains(&key.key));
    let claimed: BTreeSet<Route> = in_flux.flat_map(|key| PoisonDetail::glimpse(&key.detail).regions).collect();
    findings.retain(|finding| finding.route().is_none_or(|route| !claimed.contains(&route)));
    Ok(())
}

pub(crate) async fn verify(state: &TermState, procedures: &Manager) -> Result<Vec<Finding>> {
    let nodes: BTreeSet<NodeId> = {
        let cached = state.catalog.read();
        let counts = cached.catalog.region_counts();
        state.nodes.list(counts).iter().map(|node| node.id).chain(counts.keys().copied()).collect()
    };
    let mut findings = state.storage_findings();
    // A node that is kept out cannot be asked. Any of its regions may lack rows.
    let behind = findings.iter().filter(|finding| finding.kind == FindingKind::NodeBehind).map(|finding| finding.node);
    let behind: BTreeSet<_> = behind.collect();
    for &node in &behind {
        findings.extend(tables_on(state, node, None).into_iter().map(|(region, table)| Finding {
            region: Some(region),
            table: Some(table.name.clone()),
            ..Finding::of_node(node, FindingKind::NodeBehind, "it cannot be read while its node is kept out".into())
        }));
    }
    findings.extend(verify_nodes(state, procedures, &nodes - &behind).await?);
    findings.extend(unshown_differences(state, &procedures.poisons()?, &findings));
    findings.sort();
    state.if_current(findings)
}

/// A procedure at work makes differences that are no fault. So a finding counts only if no live procedure claims
/// its region after either of two looks, and both find the very same.
pub(crate) async fn verify_nodes(
    state: &TermState,
    procedures: &Manager,
    mut nodes: BTreeSet<NodeId>,
) -> Result<Vec<Finding>> {
    let mut findings = look(state, nodes.iter().map(|node| (*node, None)).collect()).await;
    drop_claimed(&mut findings, procedures)?;
    let suspects: Vec<Route> = findings.iter().filter_map(Finding::route).collect();
    let again: BTreeSet<Finding> = verify_regions(state, &suspects).await.into_iter().collect();
    findings.retain(|finding| finding.region.is_none() || again.contains(finding));
    drop_claimed(&mut findings, procedures)?;
    findings.extend(again.into_iter().filter(|finding| finding.kind == FindingKind::Unreachable));
    for finding in findings.iter().filter(|finding| finding.kind == FindingKind::Unreachable) {
        nodes.remove(&finding.node);
    }
    state.findings.replace(&state.term, |route| nodes.contains(&route.node), &findings);
    Ok(findings)
}

/// One look at these regions.
pub(crate) async fn verify_regions(state: &TermState, routes: &[Route]) -> Vec<Finding> {
    look(state, by_node(routes).into_iter().map(|(node, regions)| (node, Some(regions))).collect()).await
}

async fn look(state: &TermState, nodes: Vec<(NodeId, Option<Vec<RegionId>>)>) -> Vec<Finding> {
    let looks = futures::stream::iter(nodes).map(|(node, regions)| async move {
        let removed = state.nodes.address(node).is_none();
        let reports =
            if removed { Ok(Vec::new()) } else { datanodes::inspect_data(state, node, regions.as_deref()).await };
        // The catalog is read after the node, so a table dropped in between is not reported missing.
        compare(node, removed, reports, tables_on(state, node, regions.as_deref()))
    });
    looks.buffered(CONCURRENT_CALLS).concat().await
}

fn tables_on(state: &TermState, node: NodeId, regions: Option<&[RegionId]>) -> BTreeMap<RegionId, Arc<Table>> {
    let cached = state.catalog.read();
    let mut tables = BTreeMap::new();
    match regions {
        None => {
            for table in cached.catalog.tables() {
                tables.extend(
                    table.routes.iter().filter(|route| route.node == node).map(|route| (route.region, table.clone())),
                );
            }
        }
        Some(regions) => {
            for &region in regions {
                let table = cached.catalog.table_by_region(region);
                tables.extend(
                    table
                        .filter(|table| table.routes.contains(&Route { region, node }))
                        .map(|table| (region, table.clone())),
                );
            }
        }
    }
    tables
}

fn compare(
    node: NodeId,
    removed: bool,
    reports: Result<Vec<RegionReport>, RegionError>,
    mut expected: BTreeMap<RegionId, Arc<Table>>,
) -> Vec<Finding> {
    let reports = match reports {
        Ok(reports) => reports,
        Err(error) => {
            let detail = format!("it did not answer, so its regions were not checked: {error}");
            return vec![Finding::of_node(node, FindingKind::Unreachable, detail)];
        }
    };
    let mut findings = Vec::new();
    let mut found = |region, kind, table: Option<&Table>, detail| {
        findings.push(Finding {
            node,
            region: Some(region),
            kind,
            table: table.map(|table| table.name.clone()),
            detail,
        });
    };
    for report in reports {
        match expected.remove(&report.region) {
            None => {
                let detail = match &report.moving {
                    Some(moving) => format!("it is {moving}, and the catalog does not route it here"),
                    None => describe_orphan(&report),
                };
                found(report.region, FindingKind::Orphan, None, detail);
            }
            Some(table) => {
                let differences = differences(&table, &report);
                let kind = match &report.schema {
                    _ if report.damaged => FindingKind::Damaged,
                    Some(held) if held.version < table.region_version && report.prepared.is_none() => {
                        FindingKind::Outdated
                    }
                    _ => FindingKind::Drifted,
                };
                if !differences.is_empty() {
                    found(report.region, kind, Some(&table), differences.join("; "));
                }
            }
        }
    }
    for (region, table) in expected {
        let detail =
            if removed { "its node was removed, so the table cannot be read" } else { "the node does not have it" };
        found(region, FindingKind::Missing, Some(&table), detail.into());
    }
    findings
}

/// A finding for each table that a restore has poisoned for a difference that `findings` do not show.
fn unshown_differences(state: &TermState, poisons: &[Poison], findings: &[Finding]) -> Vec<Finding> {
    let shown: BTreeSet<_> = findings.iter().filter_map(|finding| finding.table.as_ref()).map(table_key).collect();
    let unshown = poisons.iter().filter(|poison| is_set_by_restore(poison) && !shown.contains(&poison.key));
    let finding = |poison: &Poison| {
        let table = state.catalog.read().catalog.table(&table_of_key(&poison.key)?)?.clone();
        let (Route { region, node }, table) = (*table.routes.first()?, Some(table.name.clone()));
        Some(Finding { node, region: Some(region), kind: FindingKind::Drifted, table, detail: poison.cause.clone() })
    };
    unshown.filter_map(finding).collect()
}

/// What `verify` says of a region that the catalog does not route to its node.
fn describe_orphan(report: &RegionReport) -> String {
    const NAMED: usize = 6;
    let mut text = "no table in the catalog has it".to_owned();
    if let Some(schema) = &report.schema {
        let names: Vec<_> = schema.columns.iter().take(NAMED).map(|column| quote_identifier(&column.name)).collect();
        let more = if schema.columns.len() > NAMED { ", ..." } else { "" };
        text += &format!(" there; it is of table id {} ({}{more})", schema.table, names.join(", "));
        text.extend(schema.primary_key.as_ref().map(|key| format!(", with the key {}", quote_identifier(&key.name))));
    }
    text
}

fn differences(table: &Table, report: &RegionReport) -> Vec<String> {
    let mut differences = report.drift.clone();
    match &report.schema {
        None => differences.push("the node's manifest has no entry for its data".into()),
        Some(schema) if schema.version != table.region_version => {
            differences.push(format!(
                "it is at schema version {}, and the catalog at {}",
                schema.version, table.region_version
            ));
        }
        Some(schema) if *schema != table.region_schema() => differences.push("its schema is not the catalog's".into()),
        Some(_) => {}
    }
    differences
        .extend(report.prepared.iter().map(|change| format!("change {change} is prepared and was never finished")));
    let broken = |key| format!("some rows break foreign key {}, whose parent has lost rows", quote_identifier(key));
    differences.extend(report.broken_keys.iter().map(|key| broken(key)));
    differences.extend(report.moving.iter().map(|moving| format!("it is still {moving}")));
    differences
}

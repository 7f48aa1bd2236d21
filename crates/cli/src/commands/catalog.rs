//! `region list`, `repair`, `dump` and `verify`.

use std::collections::BTreeSet;

use metasrv_client::v1::finding::Kind;
use metasrv_client::v1::{DumpRequest, Finding, ListRegionsRequest, Name, Poison, RepairRequest};
use metasrv_types::DatabaseName;
use serde::Serialize;
use serde_json::json;

use super::follow::start_and_follow;
use super::{Context, qualified};
use crate::args::SubmitArgs;
use crate::error::{Error, Result};
use crate::output::{Listed, count, note, one_line, shell_word, size};

#[derive(Serialize)]
struct RegionLine {
    id: u64,
    table: String,
    node: u64,
    location: String,
    physical_region: Option<u64>,
    bytes: Option<u64>,
}

impl Listed for RegionLine {
    const HEADER: &'static [&'static str] = &["ID", "TABLE", "NODE", "LOCATION", "BYTES"];

    fn cells(&self) -> Vec<String> {
        let host = self.physical_region.map(|host| format!(" (in region {host})")).unwrap_or_default();
        vec![
            self.id.to_string(),
            format!("{}{host}", self.table),
            self.node.to_string(),
            self.location.clone(),
            size(self.bytes),
        ]
    }
}

pub(super) async fn regions(context: &Context, table: Option<&str>) -> Result {
    context.output.list(&region_lines(context, table).await?, "no regions")
}

pub(super) async fn region_lines(context: &Context, table: Option<&str>) -> Result<Vec<impl Listed>> {
    let request = ListRegionsRequest {
        table: table.map(|table| context.table_name(table)).transpose()?.as_ref().map(Name::from),
        database: context.db.clone().unwrap_or_default(),
        with_bytes: true,
    };
    let regions = context.read(context.client.regions(request)).await?.into_iter().map(|region| RegionLine {
        id: region.id,
        table: qualified(region.table.as_ref()),
        node: region.node_id,
        location: region.location,
        physical_region: region.physical_region_id,
        bytes: region.bytes,
    });
    Ok(regions.collect())
}

pub(super) async fn repair(context: &Context, table: &str, lose_data: bool, args: SubmitArgs) -> Result {
    let table = Some(Name::from(&context.table_name(table)?));
    let send = async |options| context.client.repair(RepairRequest { table, lose_data, options: Some(options) }).await;
    start_and_follow(context, args, send).await
}

pub(super) async fn dump(context: &Context, postgres: bool) -> Result {
    let sql = context.read(context.client.dump(DumpRequest { database: context.database().into(), postgres })).await?;
    match context.output.is_json() {
        true => context.output.json_lines([json!({ "sql": sql })]),
        false => context.output.write(sql.as_bytes()),
    }
}

#[derive(Serialize)]
pub(crate) struct FindingLine {
    kind: &'static str,
    node: u64,
    region: Option<u64>,
    table: Option<String>,
    detail: String,
}

fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Orphan => "orphan",
        Kind::Missing => "missing",
        Kind::Drifted => "drifted",
        Kind::Unreachable => "unreachable",
        Kind::Damaged => "damaged",
        Kind::Outdated => "outdated",
        Kind::NodeBehind => "node_behind",
        Kind::Twin => "twin",
        Kind::StoreBehind => "store_behind",
        Kind::Foreign => "foreign",
        Kind::ShardBehind => "behind",
        Kind::ShardAhead => "ahead",
        _ => "other",
    }
}

impl From<Finding> for FindingLine {
    fn from(finding: Finding) -> Self {
        let kind = kind_name(finding.kind());
        let table = finding.table.as_ref().map(|name| qualified(Some(name)));
        Self { kind, node: finding.node_id, region: finding.region_id, table, detail: finding.detail }
    }
}

impl Listed for FindingLine {
    const HEADER: &'static [&'static str] = &["KIND", "NODE", "REGION", "TABLE", "DETAIL"];

    fn cells(&self) -> Vec<String> {
        let region = self.region.map(|region| region.to_string()).unwrap_or_default();
        vec![
            self.kind.into(),
            self.node.to_string(),
            region,
            self.table.clone().unwrap_or_default(),
            self.detail.clone(),
        ]
    }
}

#[derive(Serialize)]
struct ShardFindingLine {
    kind: &'static str,
    database: String,
    shard: String,
    object: Option<String>,
    detail: String,
}

impl From<Finding> for ShardFindingLine {
    fn from(finding: Finding) -> Self {
        let (kind, Finding { database, shard, object, detail, .. }) = (kind_name(finding.kind()), finding);
        Self { kind, database, shard, object, detail }
    }
}

impl Listed for ShardFindingLine {
    const HEADER: &'static [&'static str] = &["KIND", "FLEET", "SHARD", "DETAIL"];

    fn cells(&self) -> Vec<String> {
        vec![self.kind.into(), self.database.clone(), self.shard.clone(), self.detail.clone()]
    }
}

pub(super) async fn verify(context: &Context) -> Result {
    let all = context.read(context.client.verify_database(context.db.as_deref().unwrap_or_default())).await?;
    if all.is_empty() {
        return no_difference(context).await;
    }
    let (program, mut error) =
        (&context.program, Error::failed(format!("verify found {}", count(all.len(), "problem"))));
    let (of_regions, of_shards): (Vec<_>, Vec<_>) = all.into_iter().partition(|finding| finding.shard.is_empty());
    if let Some(Finding { database, .. }) = of_shards.iter().find(|finding| finding.object.is_some()) {
        let adopt = format!("{program} --db {} repair --adopt", shell_word(database));
        error = error.and(format!("Undo each difference by hand, or make every shard alike and run: {adopt}"));
    }
    if !of_shards.is_empty() {
        context.output.list(&Vec::from_iter(of_shards.into_iter().map(ShardFindingLine::from)), "")?;
    }
    let findings: Vec<_> = of_regions.into_iter().map(FindingLine::from).collect();
    if findings.is_empty() {
        return Err(error);
    }
    context.output.list(&findings, "")?;
    if let Some(region) = findings.iter().filter(|finding| finding.kind == "orphan").find_map(|finding| finding.region)
    {
        error = error.and(format!(
            "Keep the orphans of an unknown table with: {program} repair NAME --adopt --from TABLE_ID\n\
             Or delete an orphan, with its rows: {program} region drop {region}"
        ));
    }
    let poisons = context.read(context.client.poisons()).await.unwrap_or_default();
    if let Some(poison) = poisons.iter().find(|poison| poison.remedy.ends_with(" --adopt")) {
        return Err(error.and(format!(
            "{} changed after the backup. {}",
            one_line(&poison.key),
            one_line(&poison.remedy)
        )));
    }
    let mendable =
        findings.iter().filter(|finding| matches!(finding.kind, "missing" | "damaged" | "outdated" | "drifted"));
    Err(match mendable.filter_map(|finding| finding.table.as_ref()).next() {
        Some(table) => error.and(format!("Mend a table with: {} repair {}", context.program, shell_word(table))),
        // The other kinds name their way out in their details.
        None if findings.iter().all(|finding| !matches!(finding.kind, "unreachable" | "orphan")) => error,
        None => error.and(format!("Check the datanodes with: {} node list", context.program)),
    })
}

/// Finding no difference is not yet an all-clear.
async fn no_difference(context: &Context) -> Result {
    // In this order, a poison whose procedure is absent from the locks, and which is still set, was left behind.
    let earlier: BTreeSet<_> =
        context.read(context.client.poisons()).await?.into_iter().map(|poison| poison.procedure_id).collect();
    let fleet =
        super::fleet::is_fleet(context).await?.then(|| format!("database/{}", DatabaseName(context.database())));
    let is_concerned = |key: &String| fleet.as_ref().is_none_or(|fleet| fleet == key);
    let mut locks = context.read(context.client.locks()).await?;
    locks.retain(|lock| is_concerned(&lock.key));
    let working: BTreeSet<_> =
        locks.iter().filter(|lock| lock.held && lock.exclusive).map(|lock| &lock.procedure_id).collect();
    let mut poisons = context.read(context.client.poisons()).await?;
    poisons.retain(|poison| is_concerned(&poison.key));
    poisons.retain(|poison| earlier.contains(&poison.procedure_id) && !working.contains(&poison.procedure_id));
    if let Some(Poison { key, remedy, .. }) = poisons.first() {
        let found = format!("verify found no difference, but {} is poisoned. {}", one_line(key), one_line(remedy));
        return Err(Error::failed(found).and(format!("See every poison with: {} poison list", context.program)));
    }
    if working.is_empty() {
        let verdict = match fleet {
            Some(_) => "ok: every shard has the schema that the last change left",
            None => "ok: the datanodes hold exactly what the catalog says",
        };
        return context.output.list::<FindingLine>(&[], verdict);
    }
    note(format_args!(
        "verify found no difference, and left out the regions and shards of {} under way. See: {} procedure list",
        count(working.len(), "procedure"),
        context.program
    ));
    Ok(())
}

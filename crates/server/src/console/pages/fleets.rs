//! Fleets, and one fleet's shards against its migrations.

use metasrv_ddl::{FleetStatus, ShardStatus, Standing};
use metasrv_explain::{Move, shell_word};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::Visit;
use super::concerns::Concern;
use crate::console::limits::{CHARTED_MIGRATIONS, DATANODES_TIMEOUT, MAX_CONCERNS};
use crate::grpc::refusal::Result;

pub(super) fn list(visit: &Visit) -> Result<Value> {
    let seen = visit.leader.fleets_last_seen()?;
    visit.slice("offset", visit.leader.fleets()?, |name| {
        let status = seen.iter().find(|status| status.database == name);
        let shards = || status.into_iter().flat_map(|status| &status.shards);
        let count = |state| (state, shards().filter(|shard| shard.standing.name() == state).count());
        let mut states = Vec::from(["unreachable", "drifted", "behind", "current"].map(count));
        states.retain(|(_, count)| *count > 0);
        let newest = visit.leader.migrations(&name).ok().and_then(|mut all| all.pop()).map(|info| info.migration.file);
        json!({ "name": name, "states": states, "newest": newest, "seen": status.map(|status| status.seen_ms) })
    })
}

pub(super) async fn one(visit: &Visit) -> Result<Value> {
    let name: String = visit.required("name")?;
    let status = match timeout(DATANODES_TIMEOUT, visit.leader.fleet_status(&name)).await {
        Ok(status) => Some(status?),
        Err(_) => visit.leader.fleets_last_seen()?.into_iter().find(|status| status.database == name),
    };
    let migrations = visit.leader.migrations(&name)?;
    let charted = &migrations[migrations.len().saturating_sub(CHARTED_MIGRATIONS)..];
    let mut shards: Vec<_> = status.iter().flat_map(|status| &status.shards).collect();
    shards.sort_by_key(|shard| shard.standing == Standing::Current);
    let shard = |shard: &ShardStatus| {
        let has: Vec<_> = charted.iter().map(|info| shard.position.map(|position| info.is_at(position))).collect();
        json!({ "name": shard.name, "url": shard.url, "schema": shard.schema, "state": shard.standing.name(), "has": has })
    };
    let migration = |info: &metasrv_ddl::MigrationInfo| {
        let metasrv_ddl::MigrationInfo { migration, state, at_ms, by, procedure, .. } = info;
        json!({ "version": migration.version, "file": migration.file, "state": state, "at": at_ms, "by": by, "procedure": procedure })
    };
    Ok(json!({
        "name": name,
        "seen": status.as_ref().map(|status| status.seen_ms),
        "concerns": status.iter().flat_map(|status| of_fleet(visit, status)).take(MAX_CONCERNS).collect::<Vec<_>>(),
        "charted": charted.iter().map(migration).collect::<Value>(),
        "shards": visit.slice("shards", shards, shard)?,
        "migrations": visit.slice("migrations", migrations.iter().rev(), migration)?,
    }))
}

pub(super) fn concerns(visit: &Visit) -> Result<Vec<Concern>> {
    Ok(visit.leader.fleets_last_seen()?.iter().flat_map(|status| of_fleet(visit, status)).collect())
}

fn of_fleet<'a>(visit: &'a Visit, fleet: &'a FleetStatus) -> impl Iterator<Item = Concern> {
    fleet.shards.iter().filter(|shard| shard.standing != Standing::Current).map(|shard| Concern {
        label: shard.standing.name(),
        subject: format!("Shard {} of {}", shard.name, fleet.database),
        predicate: match shard.standing {
            Standing::Behind => "lacks a change",
            Standing::Unreachable(_) => "cannot be reached",
            _ => "is not as the last change left it",
        }
        .into(),
        cause: shard.detail.clone(),
        link: json!(["fleet", { "name": fleet.database }]),
        moves: visit.moves([Move::new("See all that differs", format!("--db {} verify", shell_word(&fleet.database)))]),
        ..Concern::default()
    })
}

//! A shard joins a fleet, or leaves it. Either writes only the shard's record, unless the shard joins empty.

use std::sync::Arc;

use metasrv_catalog::MAX_NAME_BYTES;
use metasrv_catalog::fleet::{Depth, Order, ShardRecord, SiteReport, Survey, fleet_key};
use metasrv_catalog::job::Connection;
use metasrv_plan::PlanErrorKind::{AlreadyExists, InUse, Invalid, NotFound, TooLarge};
use metasrv_procedure::{Context, Status, StepError};
use serde_json::json;

use super::look::{Thoroughness, look, read_schema, survey};
use super::orders::Orders;
use super::repair::adoption;
use super::{Halted, Site, command, drift, key};
use crate::common::refuse;
use crate::limits::MAX_FLEET_SHARDS;
use crate::state::{Fleet, Seen, Shard, TermState};

pub(super) fn candidate(
    state: &TermState,
    fleet: &Fleet,
    name: &str,
    connection: &Connection,
    schema: &str,
) -> Arc<Shard> {
    let (id, connection) = (state.catalog.next_id(), connection.clone());
    Arc::new(Shard { id, database: fleet.id, name: name.to_owned(), connection, schema: schema.to_owned() })
}

fn overlap(one: &str, other: &str) -> bool {
    one.is_empty() || other.is_empty() || one == other
}

async fn survey_alone(
    state: &TermState,
    fleet: &Fleet,
    shard: &Arc<Shard>,
    depth: Depth,
) -> Result<SiteReport, Halted> {
    let shards = vec![(shard.schema.clone(), depth)];
    survey(state, fleet, &Site(vec![shard.clone()]), Survey { shards, in_full: true, entries_from: None }).await
}

pub(super) async fn add(
    state: &Arc<TermState>,
    context: &mut Context,
    fleet: &mut Fleet,
    shard: Arc<Shard>,
    by: &str,
) -> Result<Status, StepError> {
    check(fleet, &shard)?;
    let (site, own_key) = (Site(vec![shard.clone()]), fleet_key(&state.cluster_id, fleet.id));
    let mut report =
        survey_alone(state, fleet, &shard, Depth::Objects).await.map_err(|it| refuse(Invalid, it.to_string()))?;
    let evicted = strangers(state, fleet, &shard, &report).await?;
    let found = report.shards.remove(0);
    let (Some(digest), Some(objects)) = (found.digest, found.objects) else {
        let message = format!("shard {} has a prepared transaction of this fleet. End it by hand first", shard.name);
        return Err(refuse(InUse, message));
    };
    if fleet.log.digest_at(fleet.log.head()).is_none() && !fleet.shards.is_empty() {
        look(state, fleet, Thoroughness::Sampling).await.record_schema(state, context, fleet).await;
    }
    let expected = fleet.log.digest_at(fleet.log.head()).cloned();
    // A copy of a shard, or one that was removed while out of reach, knows where it stands.
    let known = found.record.filter(|record| record.fleet == own_key).map(|record| (record.position, record.procedure));
    let known =
        known.filter(|(at, procedure)| fleet.log.at(*at).is_some_and(|it| it.procedure.to_string() == *procedure));
    let position = match (&expected, known) {
        (Some(_), Some((at, _))) if fleet.log.digest_at(at).is_none_or(|then| *then == digest) => at,
        (Some(expected), _) if *expected == digest => fleet.log.head(),
        (None, _) if fleet.shards.is_empty() && (fleet.log.0.is_empty() || !objects.is_empty()) => {
            let entry = adoption(state, context, fleet, by, &[], &digest, &objects);
            state.stage_entry(context, fleet, entry);
            fleet.log.head()
        }
        (None, _) if !fleet.shards.is_empty() => {
            return Err(refuse(
                InUse,
                format!("no shard shows the fleet's schema. See: {}", command(&fleet.name, "verify")),
            ));
        }
        _ if objects.is_empty() => 0,
        _ => return Err(mismatch(state, fleet, &shard, "must have the fleet's schema, or be empty").await),
    };

    let procedure = fleet.log.at(position).map(|entry| entry.procedure.to_string()).unwrap_or_default();
    let record = Some(ShardRecord { fleet: own_key, name: shard.name.clone(), position, procedure, begun: None });
    let orders = Orders::begin(state, fleet, context).await?;
    orders
        .or_error(orders.give(&site, Order::Record { schema: shard.schema.clone(), record, evicted }, "").await)
        .await?;
    if position < fleet.log.head() {
        orders.or_error(orders.bring_forward(&[(shard.clone(), position)], 1, false).await).await?;
        let (digest, _) = orders.or_error(read_schema(state, fleet, &shard).await).await?;
        if expected.is_some_and(|expected| expected != digest) {
            return Err(mismatch(state, fleet, &shard, "could not be given all of the fleet's schema").await);
        }
    } else if let Some(stamp) = found.stamp {
        state.fleets.seen.lock().insert(shard.id, Seen { stamp, digest: Some(digest) });
    }
    drop(orders);
    state.stage_shard(context, shard, true);
    Ok(Status::done(json!({ "changed": true, "replayed": fleet.log.head() - position })))
}

fn check(fleet: &Fleet, Shard { name, connection, schema, .. }: &Shard) -> Result<(), StepError> {
    let is_plain = |text: &str| text.len() <= MAX_NAME_BYTES && !text.contains(char::is_control);
    if name.is_empty() || !is_plain(name) || !is_plain(schema) {
        let message =
            format!("the name of a shard or a schema has 1 to {MAX_NAME_BYTES} bytes, and no control character");
        return Err(refuse(Invalid, message));
    }
    if schema.starts_with("pg_") || ["metasrv", "information_schema"].contains(&schema.as_str()) {
        return Err(refuse(Invalid, format!("schema {schema} cannot be a shard")));
    }
    if fleet.shards.len() >= MAX_FLEET_SHARDS {
        return Err(refuse(TooLarge, format!("the fleet has {MAX_FLEET_SHARDS} shards, which is the limit")));
    }
    if let Some(rollout) = fleet.log.rollout() {
        return Err(refuse(
            InUse,
            format!("the rollout of procedure {} is unfinished. Finish it first", rollout.procedure),
        ));
    }
    let is_taken = |it: &&Arc<Shard>| it.name == *name || (it.connection == *connection && overlap(&it.schema, schema));
    match fleet.shards.iter().find(is_taken) {
        Some(other) if other.name == *name => Err(refuse(AlreadyExists, format!("shard {name} already exists"))),
        Some(other) => Err(refuse(AlreadyExists, format!("shard {} is that database or schema already", other.name))),
        None => Ok(()),
    }
}

/// The schemas whose records at the site mean nothing any more. A record that does refuses the shard.
async fn strangers(
    state: &TermState,
    fleet: &Fleet,
    shard: &Shard,
    site: &SiteReport,
) -> Result<Vec<String>, StepError> {
    let (mut evicted, mut is_copy, own_key) = (Vec::new(), false, fleet_key(&state.cluster_id, fleet.id));
    let members: std::collections::BTreeMap<_, _> = fleet.shards.iter().map(|it| (&it.name, it)).collect();
    for (schema, record) in &site.records {
        let is_gone = match members.get(&record.name) {
            _ if record.fleet != own_key => {
                let live = state.fleets.with_shards().into_iter().map(|id| fleet_key(&state.cluster_id, id));
                record.fleet.starts_with(&state.cluster_id) && !live.into_iter().any(|key| key == record.fleet)
            }
            Some(member) if member.connection == shard.connection => false,
            Some(member) if !is_copy => {
                let theirs = survey_alone(state, fleet, member, Depth::Record).await;
                if theirs.map_err(|it| refuse(InUse, format!("it may be the same database as {it}")))?.identity
                    == site.identity
                {
                    let message =
                        format!("shard {} is in the same database. Schemas of one database need one URL", member.name);
                    return Err(refuse(AlreadyExists, message));
                }
                is_copy = true;
                true
            }
            _ => true,
        };
        if is_gone {
            evicted.push(schema.clone());
        } else if overlap(schema, &shard.schema) {
            let message = format!(
                "it is shard {} of another fleet, {}. Remove it there. If that fleet is gone, delete its row in metasrv.shards",
                record.name, record.fleet
            );
            return Err(refuse(InUse, message));
        }
    }
    Ok(evicted)
}

async fn mismatch(state: &TermState, fleet: &Fleet, shard: &Arc<Shard>, predicate: &str) -> StepError {
    let differences = async {
        let expected = state.objects(fleet.id, fleet.log.digest_at(fleet.log.head())?).await.ok()??;
        Some(drift::summary(&drift::compare(&expected, &read_schema(state, fleet, shard).await.ok()?.1)))
    };
    let message = format!(
        "shard {} {predicate}: {}. Mend that by hand, as from `pg_dump --schema-only` of another shard, and add it again",
        shard.name,
        differences.await.unwrap_or_else(|| "it differs".to_owned())
    );
    refuse(Invalid, message)
}

/// What an empty shard was given stays. A site that cannot be reached keeps a record, which a later join ignores.
pub(super) async fn undo_add(
    state: &TermState,
    context: &mut Context,
    fleet: &Fleet,
    shard: Arc<Shard>,
) -> Result<(), StepError> {
    let record =
        survey_alone(state, fleet, &shard, Depth::Record).await.ok().and_then(|mut it| it.shards.remove(0).record);
    if record.is_some_and(|record| record.name == shard.name) && fleet.shards.iter().all(|it| it.name != shard.name) {
        let _ = let_go(state, context, fleet, &shard).await?;
    }
    Ok(())
}

pub(super) async fn remove(
    state: &Arc<TermState>,
    context: &mut Context,
    fleet: &Fleet,
    name: &str,
) -> Result<Status, StepError> {
    let missing = || refuse(NotFound, format!("fleet {} has no shard {name}", fleet.name));
    let shard = fleet.shards.iter().find(|shard| shard.name == name).ok_or_else(missing)?;
    if let Err(halted) = let_go(state, context, fleet, shard).await? {
        context.warn(format!("its schema metasrv is left there, and so is any prepared transaction: {halted}"));
    }
    if fleet.shards.len() == 1 {
        context.lift_poison(key(&fleet.name));
    }
    state.stage_shard(context, shard.clone(), false);
    Ok(Status::done(json!({ "changed": true })))
}

async fn let_go(
    state: &TermState,
    context: &mut Context,
    fleet: &Fleet,
    shard: &Arc<Shard>,
) -> Result<Result<(), Halted>, StepError> {
    let (orders, site) = (Orders::begin(state, fleet, context).await?, Site(vec![shard.clone()]));
    let leave = async {
        let SiteReport { prepared, records, .. } = survey_alone(state, fleet, shard, Depth::Record).await?;
        let begun = records.into_iter().filter_map(|(_, record)| record.begun);
        let commit = prepared.into_iter().chain(begun).filter(|change| fleet.log.has(change)).collect();
        orders.give(&site, Order::Settle { commit }, "").await?;
        let order = Order::Record { schema: shard.schema.clone(), record: None, evicted: Vec::new() };
        orders.give(&site, order, "").await.map(drop)
    };
    Ok(leave.await)
}

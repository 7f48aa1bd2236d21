//! Fleets: databases whose shards are the user's own PostgreSQL databases or schemas.
//!
//! The store's log is the only coordinator. A transaction is staged on every site, committed by its entry in the log, and
//! then finished. A shard's own record says how far it has come, so a shard that lacks an entry, for whatever reason, is
//! brought forward by running that entry there.
//!
//! | Module | Holds |
//! |---|---|
//! | `orders` | giving a site an order, and following it |
//! | `look`, `drift` | where each shard stands, and how its schema differs |
//! | `forward` | running the log on the shards that lack some of it |
//! | `change` | a file, in the four phases, or shard by shard |
//! | `membership`, `repair` | what an operator runs, as an `Operation` |

mod change;
mod drift;
mod forward;
mod look;
mod membership;
mod operation;
mod orders;
mod repair;

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::fleet::{Cause, Stop};
use metasrv_catalog::job::Connection;
use metasrv_plan::Resource;
use metasrv_procedure::{LockKey, PoisonKey, ProcedureInfo, Registry, StepError};
use serde::Deserialize;
use strum::VariantNames;

pub(crate) use self::change::{CANARY_DONE, FleetChange};
pub use self::change::{FleetRequest, Manner};
pub use self::drift::Difference;
pub(crate) use self::drift::differences;
pub(crate) use self::look::{Look, Thoroughness, look};
pub(crate) use self::operation::{Goal, Operation};
pub use self::orders::ShardActivity;
use crate::common::{TYPE_PREFIX, loader, shell_word};
use crate::limits::MAX_REPORTED_TERM;
use crate::state::{Fleet, Shard, TermState};

pub(crate) fn register(registry: Registry, state: &Arc<TermState>) -> Registry {
    let registry = registry.register(FleetChange::TYPE_NAME, loader(state, FleetChange::from_json));
    let add = |registry: Registry, name| {
        registry.register(format!("{TYPE_PREFIX}{name}"), loader(state, Operation::from_json))
    };
    Goal::VARIANTS.iter().fold(registry, add)
}

/// What each shard is doing for a live procedure, or did for one that is done.
pub fn shard_activity(procedure: &ProcedureInfo) -> Vec<ShardActivity> {
    let shards = procedure.report.as_deref().unwrap_or(&procedure.output).get("shards");
    shards.and_then(|shards| Vec::deserialize(shards).ok()).unwrap_or_default()
}

/// A procedure's dump as JSON, without the text of a fleet's file, which may hold passwords.
pub fn shown_dump(procedure: &ProcedureInfo) -> std::borrow::Cow<'_, str> {
    let json = procedure.detail.as_ref().map_or("null", |detail| detail.dump.json());
    if procedure.type_name != FleetChange::TYPE_NAME {
        return json.into();
    }
    let mut fields: BTreeMap<String, serde_json::Value> = serde_json::from_str(json).unwrap_or_default();
    fields.remove("scripts");
    serde_json::json!(fields).to_string().into()
}

/// The key of a fleet's lock and poison, and the resource that a procedure waits for while a shard is out of reach.
pub(crate) fn key(database: &str) -> String {
    Resource::Database(database.to_owned()).to_string()
}

fn lock_key(database: &str) -> LockKey {
    LockKey::new().exclusive(key(database))
}

fn poison_key(database: &str) -> PoisonKey {
    PoisonKey::new(key(database)).remedy(format!("Run: {}", command(database, "repair")))
}

fn command(database: &str, arguments: &str) -> String {
    format!("metasrv --db {} {arguments}", shell_word(database))
}

/// Shards that share a PostgreSQL database.
#[derive(Clone)]
struct Site(Vec<Arc<Shard>>);

impl Site {
    /// In the order of their first shards.
    fn all<'a>(shards: impl IntoIterator<Item = &'a Arc<Shard>>) -> Vec<Self> {
        let (mut sites, mut places) = (Vec::new(), BTreeMap::new());
        for shard in shards {
            let place = *places.entry(&shard.connection).or_insert(sites.len());
            sites.resize_with(sites.len().max(place + 1), || Self(Vec::new()));
            sites[place].0.push(shard.clone());
        }
        sites
    }

    fn connection(&self) -> &Connection {
        &self.0[0].connection
    }

    fn schemas(&self) -> Vec<String> {
        self.0.iter().map(|shard| shard.schema.clone()).collect()
    }

    fn name_of(&self, schema: Option<&str>) -> &String {
        &self.0.iter().find(|shard| Some(shard.schema.as_str()) == schema).unwrap_or(&self.0[0]).name
    }

    fn halted(&self, stop: Stop) -> Halted {
        Halted { shard: self.name_of(stop.schema.as_deref()).clone(), stop: Box::new(stop) }
    }
}

/// Why an order did not end well.
struct Halted {
    shard: String,
    stop: Box<Stop>,
}

impl Halted {
    /// Whether trying again will not help.
    fn is_final(&self) -> bool {
        matches!(self.stop.cause, Cause::Failed | Cause::RefusesTransaction(_))
    }

    async fn into_error(self, state: &TermState, fleet: &Fleet) -> StepError {
        match self.stop.cause {
            _ if self.is_final() => StepError::fatal(self),
            Cause::Unreachable => StepError::unreachable(key(&fleet.name), self),
            // Either there is a newer leader and this write fails, or the store went back in time.
            Cause::Fenced(term) if term > state.term.number() => {
                match state.term.pass(term.min(MAX_REPORTED_TERM)).await {
                    Ok(()) => StepError::superseded(self),
                    Err(error) => error.into(),
                }
            }
            _ => StepError::retry(self),
        }
    }
}

impl std::fmt::Display for Halted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "shard {}: ", self.shard)?;
        match &self.stop.place {
            Some((file, line)) if file.is_empty() => write!(f, "line {line}: ")?,
            Some((file, line)) => write!(f, "{file}:{line}: ")?,
            None => {}
        }
        let blocked = if self.stop.cause == Cause::Blocked { "blocked by " } else { "" };
        write!(f, "{blocked}{}", self.stop.message)
    }
}

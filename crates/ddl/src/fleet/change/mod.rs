//! FleetChange: one file on a fleet.
//!
//! | Phase | Step | Does | On failure |
//! |---|---|---|---|
//! | Plan | `Prepare` | checks the log and the shards, and brings any that lag forward | `failed` |
//! | Stage, Commit | `StageShards` | runs a transaction on every site, and then writes its entry to the log | undone |
//! | Finish | `CommitShards` | commits on every site, and runs it again where it was lost | poisoned, for `repair` |
//!
//! A file of several transactions takes the last two steps for each. A [`rollout`] writes its entry first, and then runs it
//! shard by shard.

mod plan;
mod rollout;
mod transaction;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::fleet::ShardScript;
use metasrv_procedure::{Context, Dump, LockKey, PoisonKey, Procedure, Status, StepError};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

use super::look::{Look, Thoroughness};
use super::orders::{Orders, ShardActivity};
use super::{Site, drift, look};
use crate::common::{self, DUMP_VERSION};
use crate::limits::{MAX_SHOWN_SHARDS, SEQUEL_GAP};
use crate::migration::{self, Done, Migration, Script};
use crate::state::{Fleet, TermState};

/// The step at which a rollout waits for an operator.
pub(crate) const CANARY_DONE: &str = "CanaryDone";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FleetRequest {
    pub database: String,
    /// Only a rehearsal has several. Once it is planned, the script is stored apart.
    pub scripts: Vec<ShardScript>,
    pub migration: Option<Migration>,
    pub manner: Manner,
    /// Another file comes at once, so the schema that this one leaves need not be read.
    pub more_follow: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Manner {
    /// On every shard or on none.
    #[default]
    Atomic,
    /// `wave` counts sites.
    Rolling {
        canary: Option<String>,
        wave: usize,
    },
    Rehearse,
}

impl FleetRequest {
    /// Tells a repeat of a rollout.
    pub(crate) fn checksum(&self) -> String {
        let statements = self.scripts.iter().flat_map(|script| &script.statements);
        let texts = statements.flat_map(|it| [it.text.as_str(), it.copy_data.as_deref().unwrap_or_default()]);
        migration::digest(self.migration.iter().map(|it| it.version.as_str()).chain(texts))
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
enum Step {
    #[default]
    Plan,
    Rehearse,
    Stage,
    Finish,
    Canary,
    CanaryDone,
    RollOut,
}

#[derive(Default, Serialize, Deserialize)]
struct Change {
    #[serde(flatten)]
    request: FleetRequest,
    by: String,
    step: Step,
    /// The id of the rollout's entry, if the request repeats a rollout that was unfinished when it came.
    repeats: Option<u64>,
    script: Option<Script>,
    /// How much of the file has committed, and whether this procedure has finished any of that.
    done: Done,
    has_kept_work: bool,
    /// The statements that PostgreSQL has refused in a transaction.
    refused: BTreeSet<usize>,
    /// The first shard of each site that may prepare its transaction.
    preparing: BTreeSet<u64>,
    /// What each shard has spent, in milliseconds.
    times: BTreeMap<String, u64>,
}

pub(crate) struct FleetChange {
    state: Arc<TermState>,
    change: Change,
    script: Option<Arc<ShardScript>>,
    sql: String,
}

impl FleetChange {
    pub const TYPE_NAME: &str = "metasrv-procedure::FleetChange";

    /// `sql` is the text as history may keep it.
    pub fn new(request: FleetRequest, sql: String, by: String, repeats: Option<u64>, state: &Arc<TermState>) -> Self {
        Self { state: state.clone(), change: Change { request, by, repeats, ..Change::default() }, script: None, sql }
    }

    pub(super) fn from_json(dump: &Dump, state: &Arc<TermState>) -> Result<Self, StepError> {
        Ok(Self { state: state.clone(), change: dump.read_any(1..=DUMP_VERSION)?, script: None, sql: String::new() })
    }

    fn fleet(&self) -> Result<Fleet, StepError> {
        self.state.fleet(&self.change.request.database).map_err(common::refusal)
    }

    async fn script(&mut self, fleet: &Fleet) -> Result<Arc<ShardScript>, StepError> {
        if let (None, Some(stored)) = (&self.script, self.change.script) {
            self.script = self.state.script(fleet.id, stored).await.map_err(StepError::retry)?.map(Arc::new);
        }
        self.script.clone().ok_or_else(|| StepError::fatal("the store has lost the text of the file"))
    }

    async fn orders<'a>(&'a self, fleet: &'a Fleet, context: &'a mut Context) -> Result<Orders<'a>, StepError> {
        let orders = Orders::begin(&self.state, fleet, context).await?;
        *orders.script.lock() = self.change.script.map(|script| script.id).zip(self.script.clone());
        Ok(orders)
    }

    fn go_to(&mut self, step: Step) -> Result<Status, StepError> {
        self.change.step = step;
        Ok(Status::next())
    }

    fn add_times(&mut self, shards: Vec<ShardActivity>) {
        for ShardActivity { shard, millis, .. } in shards {
            if self.change.times.len() < MAX_SHOWN_SHARDS || self.change.times.contains_key(&shard) {
                *self.change.times.entry(shard).or_default() += millis;
            }
        }
    }

    /// How to look at the shards once the whole file has run.
    fn closing_look(&self) -> Thoroughness {
        if self.change.request.more_follow { Thoroughness::Records } else { Thoroughness::Sampling }
    }

    /// Every shard has all of the file.
    async fn conclude(&mut self, context: &mut Context, fleet: &mut Fleet, look: Look) -> Result<Status, StepError> {
        if self.change.request.more_follow {
            self.state.fleets.sequels.lock().insert(fleet.id, Instant::now() + SEQUEL_GAP);
        } else {
            look.record_schema(&self.state, context, fleet).await;
            if let Some(objection) = drift::objection(&self.state, fleet, &look).await {
                context.warn(format!("the file has not had the same effect on every shard: {objection}"));
            }
        }
        self.state.fleets.statuses.lock().insert(fleet.id, look.status(&self.state, fleet).into());
        let row = |(shard, millis)| json!({ "shard": shard, "state": "done", "millis": millis });
        let shards: Vec<_> = self.change.times.iter().map(row).collect();
        Ok(Status::done(json!({ "changed": true, "position": fleet.log.head(), "shards": shards })))
    }

    /// Ends whatever the step is doing on the shards, and commits what the log has.
    async fn let_go(&self, context: &mut Context, fleet: &Fleet) -> Result<(), StepError> {
        let (orders, sites) = (self.orders(fleet, context).await?, Site::all(&fleet.shards));
        let outcomes =
            orders.settle(&sites, &fleet.log.0.last().map(|entry| entry.changes()).unwrap_or_default()).await;
        // An open transaction ends by itself, so only a site that may hold more must answer.
        let builds_index = self.change.step == Step::Stage && self.next_is_index();
        let matters = |site: &Site| builds_index || (self.change.step == Step::Stage && self.prepares(site));
        let needed = sites.iter().zip(outcomes).filter(|(site, _)| matters(site)).map(|(_, outcome)| outcome);
        orders.or_error(needed.collect()).await
    }

    fn prepares(&self, site: &Site) -> bool {
        self.change.preparing.contains(&site.0[0].id)
    }
}

#[async_trait]
impl Procedure for FleetChange {
    fn type_name(&self) -> &str {
        Self::TYPE_NAME
    }

    fn step(&self) -> &str {
        match self.change.step {
            Step::Plan => "Prepare",
            Step::Rehearse => "RehearseShards",
            Step::Stage => "StageShards",
            Step::Finish => "CommitShards",
            Step::Canary => "RunCanary",
            Step::CanaryDone => CANARY_DONE,
            Step::RollOut => "RollOut",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let fleet = &mut self.fleet()?;
        match self.change.step {
            Step::Plan => self.plan(context, fleet).await,
            Step::Rehearse => self.rehearse(context, fleet).await,
            Step::Stage => self.stage(context, fleet).await,
            Step::Finish => self.finish(context, fleet).await,
            Step::Canary | Step::RollOut => self.roll_out(context, fleet).await,
            Step::CanaryDone => self.go_to(Step::RollOut),
        }
    }

    /// An entry that no shard has is taken out of the log again. One that some shard has stays.
    async fn rollback(&mut self, context: &mut Context) -> Result<(), StepError> {
        let Ok(fleet) = &mut self.fleet() else { return Ok(()) };
        if self.change.step == Step::Stage {
            self.script(fleet).await?;
        }
        self.let_go(context, fleet).await?;
        if !matches!(self.change.step, Step::Plan | Step::Rehearse | Step::Stage) {
            self.withdraw_or_keep(context, fleet).await?;
        }
        if let Some(script) = self.change.script {
            self.state.stage_script_removal(context, fleet, script);
        }
        if self.change.step != Step::Plan
            && fleet.log.rollout().is_none()
            && fleet.log.digest_at(fleet.log.head()).is_none()
        {
            look(&self.state, fleet, Thoroughness::Sampling).await.record_schema(&self.state, context, fleet).await;
        }
        Ok(())
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    /// The application waits behind whatever is staged.
    async fn before_pause(&mut self, context: &mut Context) -> Result<(), StepError> {
        self.let_go(context, &self.fleet()?).await
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(DUMP_VERSION, &self.change)
    }

    fn keeps_dump(&self) -> bool {
        self.change.request.scripts.is_empty()
    }

    fn lock_key(&self) -> LockKey {
        super::lock_key(&self.change.request.database)
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        vec![super::poison_key(&self.change.request.database)]
    }

    fn summary(&self) -> String {
        let FleetRequest { database, scripts, migration, manner, .. } = &self.change.request;
        let what = match (migration, &scripts[..]) {
            (Some(migration), _) => migration.summary(),
            (None, [ShardScript { statements, .. }]) if statements.len() == 1 => statements[0].shown.clone(),
            (None, [ShardScript { file, statements, .. }]) if file.is_empty() => {
                format!("{} statements", statements.len())
            }
            (None, [ShardScript { file, statements, .. }]) => format!("{} statements from {file}", statements.len()),
            (None, _) => format!("{} files", scripts.len()),
        };
        let manner = match manner {
            Manner::Atomic => "",
            Manner::Rolling { .. } => "roll out ",
            Manner::Rehearse => "rehearse ",
        };
        format!("{manner}{what}, on fleet {database}")
    }

    fn sql(&self) -> String {
        self.sql.clone()
    }

    fn starts_in_memory(&self) -> bool {
        true
    }

    fn step_timeout(&self) -> Option<Duration> {
        Some(self.state.long_step_timeout())
    }
}

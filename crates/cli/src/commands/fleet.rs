//! `shard`, `repair` of a fleet, and the flags that `sql` and `migrate` have for fleets.

use clap::{Args, Subcommand, value_parser};
use metasrv_client::v1::{
    AddShardRequest, ListShardsRequest, Rehearsal, RemoveShardRequest, RepairFleetRequest, Rollout, ShardActivity,
};
use serde::Serialize;

use super::Context;
use super::follow::start_and_follow;
use crate::args::SubmitArgs;
use crate::error::{Error, Result};
use crate::output::{Listed, join};

#[derive(Subcommand)]
pub(crate) enum ShardCommand {
    /// Add a PostgreSQL database, or a schema of one, to the fleet that --db names
    ///
    /// The first shard is taken as it is. A later one must have the fleet's schema, or be empty and is then brought up
    /// to date.
    Add {
        name: String,
        /// postgres://USER@HOST:PORT/DATABASE, without a password
        #[arg(long)]
        url: String,
        /// Make only this schema the shard, as for a schema per tenant
        #[arg(long)]
        schema: Option<String>,
        /// The file in each datanode's --secrets-dir that holds the password
        #[arg(long, value_name = "NAME")]
        password_secret: Option<String>,
        #[command(flatten)]
        submit: SubmitArgs,
    },
    /// List the shards of every fleet, or of --db, and how each stands
    List,
    /// Let a shard go, with its data untouched
    Remove {
        name: String,
        #[command(flatten)]
        submit: SubmitArgs,
    },
}

#[derive(Args)]
pub(crate) struct FleetArgs {
    /// On a fleet: run it on the real rows, report its time, locks and rewrites, and roll back
    #[arg(long, conflicts_with_all = ["dry_run", "rolling"])]
    pub(crate) rehearse: bool,
    /// On a fleet: go shard by shard, each atomic by itself; repeat the command to go on after a stop
    #[arg(long)]
    rolling: bool,
    /// Take this shard first, and then pause
    #[arg(long, value_name = "SHARD", requires = "rolling")]
    canary: Option<String>,
    /// How many PostgreSQL databases to change at once [default: 1]
    #[arg(long, value_name = "N", requires = "rolling", value_parser = value_parser!(u32).range(1..))]
    wave: Option<u32>,
}

impl FleetArgs {
    pub(super) fn rollout(&self) -> Option<Rollout> {
        self.rolling.then(|| Rollout { canary: self.canary.clone(), wave: self.wave.unwrap_or(1) })
    }

    pub(super) fn rehearsal(&self) -> Option<Rehearsal> {
        self.rehearse.then(Rehearsal::default)
    }
}

pub(super) async fn run(context: &Context, command: ShardCommand) -> Result {
    let (database, client) = (context.database().to_owned(), &context.client);
    match command {
        ShardCommand::Add { name, url, schema, password_secret, submit } => {
            let request =
                |options| AddShardRequest { database, name, url, password_secret, schema, options: Some(options) };
            start_and_follow(context, submit, async |options| client.add_shard(request(options)).await).await
        }
        ShardCommand::Remove { name, submit } => {
            let request = |options| RemoveShardRequest { database, name, options: Some(options) };
            start_and_follow(context, submit, async |options| client.remove_shard(request(options)).await).await
        }
        ShardCommand::List => context.output.list(&shard_lines(context).await?, "no shards"),
    }
}

pub(super) async fn repair(context: &Context, adopt: bool, submit: SubmitArgs) -> Result {
    let database = context.db.clone().ok_or_else(|| Error::usage("name a table to repair, or a fleet with --db"))?;
    let request = |options| RepairFleetRequest { database, adopt, options: Some(options) };
    start_and_follow(context, submit, async |options| context.client.repair_fleet(request(options)).await).await
}

pub(super) async fn is_fleet(context: &Context) -> Result<bool> {
    let Some(name) = &context.db else { return Ok(false) };
    Ok(context.read(context.client.databases()).await?.iter().any(|database| database.fleet && database.name == *name))
}

#[derive(Serialize)]
pub(super) struct ShardLine {
    database: String,
    pub(super) name: String,
    url: String,
    schema: Option<String>,
    pub(super) state: String,
    version: Option<String>,
    position: Option<u64>,
    pub(super) detail: Option<String>,
}

impl Listed for ShardLine {
    const HEADER: &'static [&'static str] = &["FLEET", "NAME", "STATE", "VERSION", "URL", "SCHEMA", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let [version, schema, detail] =
            [&self.version, &self.schema, &self.detail].map(|it| it.clone().unwrap_or_default());
        vec![self.database.clone(), self.name.clone(), self.state.clone(), version, self.url.clone(), schema, detail]
    }
}

pub(super) async fn shard_lines(context: &Context) -> Result<Vec<ShardLine>> {
    let request = ListShardsRequest { database: context.db.clone().unwrap_or_default() };
    let lines = context.read(context.client.shards(request)).await?.into_iter().map(|shard| ShardLine {
        database: shard.database,
        name: shard.name,
        url: shard.url,
        schema: shard.schema,
        state: shard.state,
        version: shard.version,
        position: shard.position,
        detail: shard.detail,
    });
    Ok(lines.collect())
}

/// What a procedure is doing on a shard, or did there.
#[derive(Serialize)]
pub(super) struct ActivityLine<'a> {
    shard: &'a str,
    state: &'a str,
    seconds: f64,
    line: Option<u32>,
    statement: Option<&'a str>,
    blocker: Option<&'a str>,
    blocks_reads: &'a [String],
    blocks_writes: &'a [String],
    rewrites: &'a [String],
}

impl<'a> ActivityLine<'a> {
    pub(super) fn all(shards: &'a [ShardActivity]) -> Vec<Self> {
        let line = |it: &'a ShardActivity| Self {
            shard: &it.shard,
            state: &it.state,
            seconds: it
                .time
                .and_then(|time| std::time::Duration::try_from(time).ok())
                .unwrap_or_default()
                .as_secs_f64(),
            line: Some(it.line).filter(|line| *line > 0),
            statement: Some(it.statement.as_str()).filter(|text| !text.is_empty()),
            blocker: it.blocker.as_deref(),
            blocks_reads: &it.blocks_reads,
            blocks_writes: &it.blocks_writes,
            rewrites: &it.rewrites,
        };
        shards.iter().map(line).collect()
    }
}

impl Listed for ActivityLine<'_> {
    const HEADER: &'static [&'static str] = &["SHARD", "STATE", "TIME", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let tables = [
            ("blocks reads of", self.blocks_reads),
            ("blocks writes to", self.blocks_writes),
            ("rewrites", self.rewrites),
        ];
        let tables = tables
            .into_iter()
            .filter(|(_, names)| !names.is_empty())
            .map(|(verb, names)| format!("{verb} {}", join(names)));
        let statement = self.line.map(|line| format!("line {line}: {}", self.statement.unwrap_or_default()));
        let notes: Vec<_> =
            statement.into_iter().chain(self.blocker.map(|it| format!("blocked by {it}"))).chain(tables).collect();
        vec![self.shard.into(), self.state.into(), format!("{:.3} s", self.seconds), notes.join("; ")]
    }
}

//! The commands that talk to a running cluster, and what they share.

mod bench;
pub(crate) mod catalog;
mod cluster;
pub(crate) mod fleet;
mod follow;
mod job;
pub(crate) mod migrate;
mod procedure;
pub(crate) mod procedure_view;
pub(crate) mod query;
pub(crate) mod recovery;
mod reporter;
mod rows;
pub(crate) mod sql;
mod table;

use metasrv_client::{Client, v1};
use metasrv_types::{DEFAULT_DATABASE, QualifiedName};
use tokio::time::Instant;

use crate::args::{
    ClientCommand, DEFAULT_ADDRESS, Global, JobCommand, LeaderCommand, LockCommand, NodeCommand, PoisonCommand,
    RegionCommand, RowsCommand, StoreCommand, TableCommand,
};
use crate::error::{Error, Result};
use crate::limits::GRACE;
use crate::output::{Output, shell_word};

pub(crate) async fn run(command: ClientCommand, global: Global, output: Output) -> Result {
    let context = &Context::new(global, output)?;
    tokio::select! {
        biased;
        result = dispatch(context, command) => result,
        never = cluster::report_stalls(context) => match never {},
    }
}

async fn dispatch(context: &Context, command: ClientCommand) -> Result {
    match command {
        ClientCommand::Sql(args) => sql::run(context, args).await,
        ClientCommand::Migrate(args) => migrate::run(context, args).await,
        ClientCommand::Migration(migrate::MigrationCommand::List) => migrate::list(context).await,
        ClientCommand::Shard(command) => fleet::run(context, command).await,
        ClientCommand::Rows(RowsCommand::Put { table, file }) => rows::put(context, &table, &file).await,
        ClientCommand::Rows(RowsCommand::Scan { table }) => rows::scan(context, &table).await,
        ClientCommand::Table(TableCommand::List { dropped: false }) => table::list(context).await,
        ClientCommand::Table(TableCommand::List { dropped: true }) => table::list_dropped(context).await,
        ClientCommand::Table(TableCommand::Show { table }) => table::show(context, &table).await,
        ClientCommand::Region(RegionCommand::List { table }) => catalog::regions(context, table.as_deref()).await,
        ClientCommand::Region(RegionCommand::Migrate { region, to, submit }) => {
            cluster::migrate_region(context, region, to, submit).await
        }
        ClientCommand::Job(JobCommand::List) => job::list(context).await,
        ClientCommand::Job(JobCommand::Show { name }) => job::show(context, &name).await,
        ClientCommand::Job(JobCommand::Snapshot { name, submit }) => job::snapshot(context, &name, submit).await,
        ClientCommand::Node(NodeCommand::List) => cluster::nodes(context).await,
        ClientCommand::Node(NodeCommand::Drain(args)) => cluster::drain_node(context, args).await,
        ClientCommand::Node(NodeCommand::Undrain(args)) => cluster::undrain_node(context, args).await,
        ClientCommand::Node(NodeCommand::Remove { node, lose_data }) => {
            cluster::remove_node(context, node, lose_data).await
        }
        ClientCommand::Node(NodeCommand::Accept(args)) => recovery::accept(context, Some(args.node), args.submit).await,
        ClientCommand::Rebalance { dry_run, submit } => cluster::rebalance(context, dry_run, submit).await,
        ClientCommand::Freeze { reason, submit } => cluster::freeze(context, reason, submit).await,
        ClientCommand::Unfreeze(submit) => cluster::unfreeze(context, submit).await,
        ClientCommand::ListServers => cluster::servers(context).await,
        ClientCommand::Store(StoreCommand::Accept(submit)) => recovery::accept(context, None, submit).await,
        ClientCommand::Leader(LeaderCommand::Show) => cluster::leader(context).await,
        ClientCommand::Leader(LeaderCommand::Resign) => cluster::resign(context).await,
        ClientCommand::Procedure(command) => procedure::run(context, command).await,
        ClientCommand::Lock(LockCommand::List) => procedure::locks(context).await,
        ClientCommand::Poison(PoisonCommand::List) => procedure::poisons(context).await,
        ClientCommand::Poison(PoisonCommand::Clear { key, force, submit }) => {
            procedure::clear_poison(context, key, force, submit).await
        }
        ClientCommand::Repair(mut args) => match args.table.take() {
            None => fleet::repair(context, args.adopt, args.submit).await,
            Some(table) if args.adopt => recovery::adopt(context, &table, args).await,
            Some(table) => catalog::repair(context, &table, args.lose_data, args.submit).await,
        },
        ClientCommand::Backup { file } => recovery::backup(context, &file).await,
        ClientCommand::Region(RegionCommand::Drop(args)) => recovery::drop_regions(context, args).await,
        ClientCommand::Job(JobCommand::Resume(args)) => recovery::resume_job(context, args).await,
        ClientCommand::Dump { postgres } => catalog::dump(context, postgres).await,
        ClientCommand::Verify => catalog::verify(context).await,
        ClientCommand::Query(args) => query::run(context, args).await,
        ClientCommand::Bench(args) => bench::run(context, args).await,
    }
}

struct Context {
    client: Client,
    output: Output,
    /// `--db`, if it was given.
    db: Option<String>,
    timeout: Option<std::time::Duration>,
    /// How a suggested command starts, so that it reaches this cluster.
    program: String,
}

impl Context {
    fn new(global: Global, output: Output) -> Result<Self> {
        let connector = global.credentials.connector()?;
        let mut client = Client::new([&global.server])?.with_connector(connector).with_requester(&requester());
        if let Some(timeout) = global.timeout {
            client = client.with_timeout(timeout.max(GRACE));
        }
        let implied = std::env::var("METASRV_SERVER").unwrap_or_else(|_| DEFAULT_ADDRESS.to_owned());
        let program = match global.server == implied {
            true => "metasrv".to_owned(),
            false => format!("metasrv --server {}", shell_word(&global.server)),
        } + &global.credentials.flags();
        Ok(Self { client, output, db: global.db.filter(|db| !db.is_empty()), timeout: global.timeout, program })
    }

    fn database(&self) -> &str {
        self.db.as_deref().unwrap_or(DEFAULT_DATABASE)
    }

    /// Reads a table's name as SQL does: folded to lower case unless it is in double quotes.
    fn table_name(&self, text: &str) -> Result<QualifiedName> {
        QualifiedName::parse_in(text, self.database()).map_err(Error::usage)
    }

    /// When a wait that starts now gives up.
    fn deadline(&self) -> Option<Instant> {
        self.timeout.map(|timeout| Instant::now() + timeout)
    }

    /// Awaits a call that changes nothing, within `--timeout`.
    async fn read<T>(&self, call: impl Future<Output = metasrv_client::Result<T>>) -> Result<T> {
        self.bounded(call).await.unwrap_or_else(|| Err(Error::failed("the leader did not answer within --timeout")))
    }

    /// Awaits a call that makes a change, within `--timeout`.
    async fn change<T>(&self, call: impl Future<Output = metasrv_client::Result<T>>) -> Result<T> {
        let late = || Err(Error::unfinished("the outcome is unknown: the leader did not answer within --timeout"));
        self.bounded(call).await.unwrap_or_else(late)
    }

    async fn bounded<T>(&self, call: impl Future<Output = metasrv_client::Result<T>>) -> Option<Result<T>> {
        // The client's own time-out, which can say more, comes first.
        tokio::select! {
            result = call => Some(result.map_err(Error::from)),
            () = reach(self.deadline().map(|deadline| deadline + 2 * GRACE)) => None,
        }
    }
}

/// Sleeps until the deadline, or for ever without one.
async fn reach(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// `user@host`, for the procedures' records.
fn requester() -> String {
    let user = ["USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok());
    let user = user.unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()));
    let host = std::env::var("HOSTNAME").or_else(|_| std::fs::read_to_string("/etc/hostname"));
    host.map_or_else(|_| user.clone(), |host| format!("{user}@{}", host.trim()))
}

/// A name from the protocol, quoted as in SQL.
fn qualified(name: Option<&v1::Name>) -> String {
    name.map(|name| QualifiedName::new(&name.database, &name.schema, &name.name).to_string()).unwrap_or_default()
}

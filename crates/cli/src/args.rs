//! The command line: every command and flag, with its help.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};

use crate::commands::fleet::{FleetArgs, ShardCommand};
use crate::commands::migrate::{MigrateArgs, MigrationCommand};
use crate::commands::recovery::{DropRegionsArgs, RepairArgs, RestoreArgs, ResumeJobArgs};
use crate::limits::{MAX_BENCH_CLIENTS, MAX_DEV_DATANODES, MAX_DURATION};
use crate::security::{Credentials, GuardArgs};

pub(crate) const DEFAULT_ADDRESS: &str = "127.0.0.1:3002";
const NOT_A_DURATION: &str = "expected a positive duration, such as 500ms, 30s or 2h";

/// A metadata server that runs DDL as durable procedures
#[derive(Parser)]
#[command(
    name = "metasrv",
    version,
    after_help = "\
New here? Run: metasrv demo
Exit codes: 0 success, 1 failed or refused, 2 wrong usage, 3 still running or outcome unknown."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Global {
    /// Metadata servers, separated by commas; any member leads to the leader
    #[arg(long, global = true, env = "METASRV_SERVER", hide_env_values = true, value_name = "ADDRS")]
    #[arg(default_value = DEFAULT_ADDRESS)]
    pub(crate) server: String,
    /// The database of names that give none [default: default]
    #[arg(long, global = true, env = "METASRV_DB", value_name = "NAME")]
    pub(crate) db: Option<String>,
    /// Stop waiting after this long, such as 30s [default: wait while a leader answers]
    #[arg(long, global = true, env = "METASRV_TIMEOUT", value_name = "DURATION", value_parser = duration)]
    pub(crate) timeout: Option<Duration>,
    /// Print JSON Lines, one object for each item
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// A TOML file of flags; flags and METASRV_* variables win over it
    #[arg(long, global = true, env = "METASRV_CONFIG", value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) log: crate::logging::LogArgs,
    /// Exit when standard input closes, so that a parent process leaves no orphan
    #[arg(long, global = true, hide = true)]
    pub(crate) exit_with_stdin: bool,
    #[command(flatten)]
    pub(crate) credentials: Credentials,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Start a throwaway cluster, kill its server in the middle of a schema change, and watch it recover
    Demo {
        /// Apply this schema in place of the built-in one
        #[arg(short, long, value_name = "FILE")]
        file: Option<PathBuf>,
    },
    /// Run a durable cluster in one process
    Dev(DevArgs),
    /// Run a metadata server, or list a cluster's
    #[command(subcommand_negates_reqs = true)]
    Server {
        #[command(subcommand)]
        command: Option<ServerCommand>,
        #[command(flatten)]
        args: ServerArgs,
    },
    /// Run a datanode
    Datanode(DatanodeArgs),
    /// Fill an empty store from a backup, while no server runs on it
    Restore(RestoreArgs),
    #[command(flatten)]
    Client(ClientCommand),
    /// Test a datanode against the protocol, rule by rule; exit 1 if it breaks one
    Conformance {
        /// The datanode's HOST:PORT. It may be serving a cluster, or have joined none yet
        #[arg(value_name = "ADDR")]
        address: String,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// The commands that talk to a running cluster.
#[derive(Subcommand)]
pub(crate) enum ClientCommand {
    /// Run DDL: one statement, or a whole file as one transaction
    Sql(SqlArgs),
    /// Apply a folder of migrations: each file that is not yet applied, as one change
    Migrate(MigrateArgs),
    /// Inspect the migrations that are applied
    #[command(subcommand)]
    Migration(MigrationCommand),
    /// Add, list and remove a fleet's shards
    #[command(subcommand)]
    Shard(ShardCommand),
    /// Write and read a table's rows, as JSON Lines
    #[command(subcommand)]
    Rows(RowsCommand),
    /// Inspect tables
    #[command(subcommand)]
    Table(TableCommand),
    /// Inspect, move and drop regions
    #[command(subcommand)]
    Region(RegionCommand),
    /// Inspect stream jobs, and ask for snapshots
    #[command(subcommand)]
    Job(JobCommand),
    /// Inspect, drain, accept and remove datanodes
    #[command(subcommand)]
    Node(NodeCommand),
    /// Move regions until the datanodes hold about as many bytes, and as many regions, as each other
    Rebalance {
        /// Show the moves, and make none
        #[arg(long, conflicts_with = "no_wait")]
        dry_run: bool,
        #[command(flatten)]
        submit: SubmitArgs,
    },
    /// Refuse new DDL until `unfreeze`. Live procedures, rescue commands, drains and rows go on
    Freeze {
        /// Why; whoever is refused sees it
        #[arg(long, value_name = "TEXT")]
        reason: String,
        #[command(flatten)]
        submit: SubmitArgs,
    },
    /// Take DDL again
    Unfreeze(SubmitArgs),
    /// `server list`, which shares its first word with the service.
    #[command(skip)]
    ListServers,
    /// Settle a metadata store that went back in time
    #[command(subcommand)]
    Store(StoreCommand),
    /// Inspect and replace the leader
    #[command(subcommand)]
    Leader(LeaderCommand),
    /// Inspect and control procedures
    #[command(subcommand)]
    Procedure(ProcedureCommand),
    /// Inspect locks
    #[command(subcommand)]
    Lock(LockCommand),
    /// Inspect and clear poison, which marks a table or a fleet whose parts may differ
    #[command(subcommand)]
    Poison(PoisonCommand),
    /// Bring a table's regions, or a fleet's shards, in line with the catalog, and lift the poison
    Repair(RepairArgs),
    /// Write one consistent copy of the metadata to a file, while DDL runs
    Backup { file: PathBuf },
    /// Print the database's schema as SQL
    Dump {
        /// Print plain DDL that PostgreSQL loads
        #[arg(long)]
        postgres: bool,
    },
    /// Compare the catalog with what the engines and shards really hold; exit 1 if they differ
    Verify,
    /// Run a SELECT over procedures, locks, nodes, tables and jobs
    Query(crate::commands::query::QueryArgs),
    /// Measure a running cluster
    Bench(BenchArgs),
}

#[derive(Args)]
pub(crate) struct DevArgs {
    /// Where the metadata and the regions are kept
    #[arg(long, env = "METASRV_DATA_DIR", value_name = "DIR", default_value = "metasrv-data")]
    pub(crate) data_dir: PathBuf,
    /// How many datanodes to run
    #[arg(long, env = "METASRV_DATANODES", value_name = "N", default_value_t = 3)]
    #[arg(value_parser = value_parser!(u64).range(1..=MAX_DEV_DATANODES))]
    pub(crate) datanodes: u64,
    #[command(flatten)]
    pub(crate) folders: FolderArgs,
    #[command(flatten)]
    pub(crate) service: ServiceArgs,
}

#[derive(Args)]
pub(crate) struct ServerArgs {
    /// Where the metadata is kept: sqlite:FILE, postgres://USER@HOST/DATABASE or etcd://ADDR[,ADDR...][/PREFIX]
    #[arg(long, env = "METASRV_STORE", hide_env_values = true, required = true)]
    pub(crate) store: Option<String>,
    /// The address at which others reach this server [default: --listen]
    #[arg(long, env = "METASRV_ADVERTISE", value_name = "ADDR")]
    pub(crate) advertise: Option<String>,
    /// How long a silent leader keeps its place
    #[arg(long, env = "METASRV_LEASE_TTL", value_name = "DURATION", value_parser = duration, default_value = "3s")]
    pub(crate) lease_ttl: Duration,
    #[command(flatten)]
    pub(crate) service: ServiceArgs,
}

#[derive(Subcommand)]
pub(crate) enum ServerCommand {
    /// List the servers, with the leader and each one's version
    List,
}

/// What `server` and `dev` share.
#[derive(Args)]
pub(crate) struct ServiceArgs {
    /// The gRPC address
    #[arg(long, env = "METASRV_LISTEN", value_name = "ADDR", value_parser = socket, default_value = DEFAULT_ADDRESS)]
    pub(crate) listen: SocketAddr,
    /// The HTTP address, for /health, /ready and /metrics [default: 127.0.0.1:4000, if it is free]
    #[arg(long, env = "METASRV_HTTP", value_name = "ADDR", value_parser = socket)]
    pub(crate) http: Option<SocketAddr>,
    /// How many times a step is tried before its procedure pauses
    #[arg(long, env = "METASRV_MAX_ATTEMPTS", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) max_attempts: Option<u32>,
    /// How long one attempt at a step may take
    #[arg(long, env = "METASRV_STEP_TIMEOUT", value_name = "DURATION", value_parser = duration)]
    pub(crate) step_timeout: Option<Duration>,
    /// The same, for a step that may read or rewrite every row of a table
    #[arg(long, env = "METASRV_REWRITE_TIMEOUT", value_name = "DURATION", value_parser = duration)]
    pub(crate) rewrite_timeout: Option<Duration>,
    /// How long finished procedures, and their request ids, are kept
    #[arg(long, env = "METASRV_HISTORY_AGE", value_name = "DURATION", value_parser = duration)]
    pub(crate) history_age: Option<Duration>,
    /// How many finished procedures are kept
    #[arg(long, env = "METASRV_HISTORY_COUNT", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) history_count: Option<u32>,
    /// How long a dropped table can be brought back; with 0 it goes at once [default: 24h]
    #[arg(long, env = "METASRV_KEEP_DROPPED", value_name = "DURATION", value_parser = duration_or_zero)]
    pub(crate) keep_dropped: Option<Duration>,
    /// How long a datanode may be silent before it counts as dead
    #[arg(long, env = "METASRV_NODE_TIMEOUT", value_name = "DURATION", value_parser = duration)]
    pub(crate) node_timeout: Option<Duration>,
    #[command(flatten)]
    pub(crate) guard: GuardArgs,
}

#[derive(Args)]
pub(crate) struct DatanodeArgs {
    /// This node's number, unique in the cluster and kept for good
    #[arg(long, env = "METASRV_ID", value_name = "N")]
    pub(crate) id: u64,
    /// Where the regions are kept: sqlite:DIR or postgres://USER@HOST/DATABASE
    #[arg(long, env = "METASRV_ENGINE", hide_env_values = true)]
    pub(crate) engine: String,
    /// The gRPC address; port 0 picks a free one
    #[arg(long, env = "METASRV_LISTEN", value_name = "ADDR", value_parser = socket, default_value = "127.0.0.1:0")]
    pub(crate) listen: SocketAddr,
    /// The address at which servers and clients reach this node [default: --listen]
    #[arg(long, env = "METASRV_ADVERTISE", value_name = "ADDR")]
    pub(crate) advertise: Option<String>,
    /// An HTTP address, for /health, /ready and /metrics [default: none]
    #[arg(long, env = "METASRV_HTTP", value_name = "ADDR", value_parser = socket)]
    pub(crate) http: Option<SocketAddr>,
    #[command(flatten)]
    pub(crate) folders: FolderArgs,
    #[command(flatten)]
    pub(crate) guard: GuardArgs,
}

/// What `datanode` and `dev` share.
#[derive(Args)]
pub(crate) struct FolderArgs {
    /// The only folder in which JSON Lines sinks may write [default: none; for dev, sinks in --data-dir]
    #[arg(long, env = "METASRV_SINK_DIR", value_name = "DIR")]
    pub(crate) sink_dir: Option<PathBuf>,
    /// The folder of the files that password_secret names [default: none; for dev, secrets in --data-dir]
    #[arg(long, env = "METASRV_SECRETS_DIR", value_name = "DIR")]
    pub(crate) secrets_dir: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct SubmitArgs {
    /// Print the procedure's id once it is stored, and do not wait for its end
    #[arg(long)]
    pub(crate) no_wait: bool,
    /// A key that makes a repeat safe: the same key gives the first result, and nothing runs twice
    #[arg(long, value_name = "KEY", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(crate) request_id: Option<String>,
}

#[derive(Args)]
pub(crate) struct SqlArgs {
    /// The statements, or - for standard input
    #[arg(required_unless_present = "file", conflicts_with = "file")]
    pub(crate) sql: Option<String>,
    /// Read the statements from a file, or from standard input with -
    #[arg(short, long, value_name = "FILE")]
    pub(crate) file: Option<PathBuf>,
    /// Show what would run, on which regions, and what would lose data; change nothing
    #[arg(long, conflicts_with = "no_wait")]
    pub(crate) dry_run: bool,
    /// Skip and list what metasrv does not run (functions, triggers, views...), and what needs it, in place of refusing the file
    #[arg(long)]
    pub(crate) skip_unsupported: bool,
    #[command(flatten)]
    pub(crate) fleet: FleetArgs,
    #[command(flatten)]
    pub(crate) submit: SubmitArgs,
}

#[derive(Subcommand)]
pub(crate) enum RowsCommand {
    /// Upsert rows by primary key, or append them to a table without one
    Put {
        table: String,
        /// One JSON object on each line; - is standard input
        #[arg(default_value = "-")]
        file: PathBuf,
    },
    /// Print every row
    Scan { table: String },
}

#[derive(Subcommand)]
pub(crate) enum TableCommand {
    /// List the tables of every database, or of --db
    List {
        /// List those that were dropped, and that UNDROP TABLE can bring back
        #[arg(long)]
        dropped: bool,
    },
    /// Show a table's columns, constraints, indexes and regions, and what its engines do not enforce
    Show { table: String },
}

#[derive(Subcommand)]
pub(crate) enum RegionCommand {
    /// List the regions of a table, of --db, or of every database
    List { table: Option<String> },
    /// Move a region to another datanode, while it takes writes
    Migrate {
        /// Its id, from `region list`
        region: u64,
        /// The datanode to move it to
        #[arg(long, value_name = "NODE")]
        to: u64,
        #[command(flatten)]
        submit: SubmitArgs,
    },
    /// Delete orphan regions, which verify lists, with their rows
    Drop(DropRegionsArgs),
}

#[derive(Subcommand)]
pub(crate) enum JobCommand {
    /// List the streamed tables and sinks of every database, or of --db
    List,
    /// Show a job's progress, lag and fragments, and its last error with the fix
    Show { name: String },
    /// Start a job that a restore has stopped
    Resume(ResumeJobArgs),
    /// Copy a streamed table's source again, or a sink's table. It is the way on when a job's history is lost
    Snapshot {
        name: String,
        #[command(flatten)]
        submit: SubmitArgs,
    },
}

#[derive(Subcommand)]
pub(crate) enum NodeCommand {
    /// List the datanodes
    List,
    /// Move every region off a datanode, and keep new ones off it
    Drain(NodeArgs),
    /// Let a drained datanode take regions again
    Undrain(NodeArgs),
    /// Forget a datanode that will never return, or that a drain has emptied
    Remove {
        #[command(flatten)]
        node: NodeArgs,
        /// Give up the rows of its regions
        #[arg(long)]
        lose_data: bool,
    },
    /// Take a datanode's storage as it is: one that went back in time, had a twin, or was removed
    Accept(NodeArgs),
}

#[derive(Subcommand)]
pub(crate) enum StoreCommand {
    /// Take a store that went back in time as it is
    Accept(SubmitArgs),
}

#[derive(Args)]
pub(crate) struct NodeArgs {
    /// Its id, from `node list`
    pub(crate) node: u64,
    #[command(flatten)]
    pub(crate) submit: SubmitArgs,
}

#[derive(Subcommand)]
pub(crate) enum LeaderCommand {
    /// Show the leader's address and term
    Show,
    /// Make the leader hand over, and show its successor
    Resign,
}

#[derive(Subcommand)]
pub(crate) enum ProcedureCommand {
    /// Start a procedure of a type that the server's program has registered
    Submit {
        #[arg(value_name = "TYPE")]
        type_name: String,
        /// What the type takes
        #[arg(long, value_name = "JSON", default_value = "{}")]
        input: String,
        #[command(flatten)]
        submit: SubmitArgs,
    },
    /// List live and finished procedures, newest first
    List {
        /// Only those in this state
        #[arg(long, ignore_case = true)]
        state: Option<State>,
        /// Only those that touch this table
        #[arg(long)]
        table: Option<String>,
        /// At most this many [default: 50 for people, all with --json]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        limit: Option<u32>,
    },
    /// Show what a procedure is doing, what holds it up, and what to type
    Show { id: String },
    /// Wait until a procedure ends; exit 0 only if it is done
    Wait { id: String },
    /// Print procedures as they change, until Ctrl-C or --timeout
    Watch,
    /// Undo a procedure; exit 1 if it is too late to undo all of it
    Cancel { id: String },
    /// Stop a procedure before its next step; it keeps its locks
    Pause { id: String },
    /// Continue a paused procedure
    Resume { id: String },
    /// Skip a procedure's current back-off
    Retry { id: String },
    /// End a procedure where it stands, and poison whatever it may have touched
    Abandon {
        id: String,
        /// Why; kept in the procedure's history
        #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        reason: String,
    },
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum State {
    Queued,
    Running,
    Retrying,
    #[value(alias = "rolling-back")]
    RollingBack,
    Paused,
    Done,
    Failed,
    #[value(alias = "rolled-back")]
    RolledBack,
    Partial,
    Poisoned,
    Abandoned,
}

#[derive(Subcommand)]
pub(crate) enum LockCommand {
    /// List the locks that are held or waited for
    List,
}

#[derive(Subcommand)]
pub(crate) enum PoisonCommand {
    /// List the poisoned keys
    List,
    /// Lift a poison once its regions are verified to match the catalog
    Clear {
        key: String,
        /// Lift it even if they do not match; this is recorded
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        submit: SubmitArgs,
    },
}

#[derive(Args)]
pub(crate) struct BenchArgs {
    pub(crate) workload: Workload,
    /// How many operations run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=MAX_BENCH_CLIENTS))]
    pub(crate) clients: u64,
    /// How long to start new operations for
    #[arg(long, value_name = "S", default_value = "10", value_parser = duration)]
    pub(crate) seconds: Duration,
    /// Stop after this many operations, if that comes first
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub(crate) operations: Option<u64>,
    /// Regions of each table
    #[arg(long, value_name = "R", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub(crate) regions: u32,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Workload {
    /// Create tables of eight columns with a primary key, under unique names
    CreateTable,
    /// Add and drop a column in turn, each client on a table of its own
    AlterTable,
}

/// A positive duration such as `500ms` or `2m`. A bare number is seconds.
fn duration(text: &str) -> Result<Duration, String> {
    let positive = |duration: Duration| Some(duration).filter(|duration| !duration.is_zero());
    positive(duration_or_zero(text)?).ok_or_else(|| NOT_A_DURATION.to_owned())
}

fn duration_or_zero(text: &str) -> Result<Duration, String> {
    let parsed = match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    };
    match parsed {
        Some(duration) if duration > MAX_DURATION => Err("the limit is 100 years".to_owned()),
        parsed => parsed.ok_or_else(|| NOT_A_DURATION.to_owned()),
    }
}

/// `HOST:PORT`, or a port alone, which means loopback.
fn socket(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    if let Ok(port) = text.trim_start_matches(':').parse::<u16>() {
        return Ok(SocketAddr::from(([127, 0, 0, 1], port)));
    }
    let found =
        text.to_socket_addrs().map_err(|error| format!("{error}; expected HOST:PORT, such as {DEFAULT_ADDRESS}"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the host has no address".to_owned())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn durations_are_positive_and_bounded() {
        assert_eq!(duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(duration("2m"), Ok(Duration::from_secs(120)));
        for text in ["0", "0s", "-1", "NaN", "inf", "soon", "1e18"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_port_alone_means_loopback() {
        assert_eq!(socket(":3002").unwrap().to_string(), DEFAULT_ADDRESS);
    }
}

//! The calls that a leader makes to a datanode about one site, and their answers.

use std::sync::Arc;

use metasrv_types::{NodeId, ObjectId};
use serde::{Deserialize, Serialize};

use super::Part;
use crate::job::Connection;
use crate::region::Fence;

/// What a fleet is called in its shards' records.
pub fn fleet_key(cluster_id: &str, database: ObjectId) -> String {
    format!("{cluster_id}/{database}")
}

/// Names the transaction by which a procedure brings shards to a position.
pub fn change_id(procedure: impl std::fmt::Display, position: u64) -> String {
    format!("{procedure}:{position}")
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardCall {
    pub cluster_id: String,
    pub node: NodeId,
    pub fleet: ObjectId,
    pub connection: Connection,
    pub request: ShardRequest,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ShardRequest {
    /// Changes nothing.
    Survey(Arc<Survey>),
    /// Ends whatever an earlier order is doing at the site, on any datanode, and starts this one. The answer comes when
    /// it has ended, or after a moment.
    Start { ticket: Ticket, floor: Fence, order: Arc<Order> },
    /// Asks how an order stands. If the leader stops asking, the order is given up and its open transaction rolled back.
    Poll(Ticket),
}

/// Orders the orders. The site stores the highest that it has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    pub fence: Fence,
    pub serial: u64,
}

/// Here and below, the empty schema stands for the whole database.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Run(Work),
    /// Commits the staged transaction if it is one of these changes. Undoes all else that is staged.
    Settle {
        commit: Vec<String>,
    },
    /// Writes a shard's record, or removes it. The records of `evicted` schemas go too.
    Record {
        schema: String,
        record: Option<ShardRecord>,
        evicted: Vec<String>,
    },
}

/// Brings shards from one position to another. A shard that is there already is left alone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Work {
    pub mode: Mode,
    pub schemas: Vec<String>,
    /// Only a rehearsal has several. With none, only the record changes.
    pub parts: Arc<[Part]>,
    pub from: u64,
    pub to: u64,
    pub procedure: String,
    /// The entry of the fleet's log, by its first position. The site keeps it for a store that goes back in time.
    pub entry: (u64, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    /// One transaction for all the schemas, which is left prepared or open.
    Stage { prepares: bool },
    /// A transaction for each schema in turn, committed at once. Only a repair repeats a statement whose outcome is unknown.
    Apply { is_repair: bool },
    /// A transaction for each schema in turn, rolled back.
    Rehearse,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub shards: Vec<(String, Depth)>,
    /// Also asks for the site's identity, and every record there.
    pub in_full: bool,
    /// Also asks for the log's entries from this position on.
    pub entries_from: Option<u64>,
}

/// How much to find out about a shard. Each includes those before it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Depth {
    Record,
    Stamp,
    /// Left out if the shard still has this stamp.
    Digest {
        unless: Option<String>,
    },
    Objects,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ShardReply {
    Report(SiteReport),
    Running(Activity),
    Done(Vec<ShardRun>),
    Stopped(Stop),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SiteReport {
    pub can_prepare: bool,
    /// The fleet's changes that are prepared there. Their locks keep the schema from being read, so there are no digests.
    pub prepared: Vec<String>,
    /// In the order of the survey.
    pub shards: Vec<ShardReport>,
    /// The same through any URL, and another for any copy.
    pub identity: String,
    pub records: Vec<(String, ShardRecord)>,
    pub entries: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ShardReport {
    pub record: Option<ShardRecord>,
    /// Cheap to read, and changes with any DDL. It means nothing on another shard.
    pub stamp: Option<String>,
    /// Of `objects`. Shards with the same schema have the same.
    pub digest: Option<String>,
    /// By name.
    pub objects: Option<Vec<SchemaObject>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ShardRecord {
    pub fleet: String,
    pub name: String,
    pub position: u64,
    /// The one that brought it there.
    pub procedure: String,
    /// The change whose statement was started outside a transaction, and is not recorded as done.
    pub begun: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchemaObject {
    /// With its kind, as in `column orders.total`.
    pub name: String,
    pub parent: Option<String>,
    /// SQL that creates it, with `@schema@` for the shard's own schema. Empty for the rarer kinds. It may hold a password.
    pub definition: String,
    /// Objects mostly depend on those of a lower rank.
    pub rank: i32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub schema: String,
    pub line: u32,
    pub statement: String,
    /// Since this shard began.
    pub millis: u64,
    pub blocker: Option<String>,
    /// How many of the order's schemas are through.
    pub done: usize,
}

/// The lists name tables, and only a rehearsal fills them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ShardRun {
    pub schema: String,
    pub millis: u64,
    pub blocks_reads: Vec<String>,
    pub blocks_writes: Vec<String>,
    pub rewrites: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stop {
    pub cause: Cause,
    pub message: String,
    pub schema: Option<String>,
    /// The file and the line, if a statement was running.
    pub place: Option<(String, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    /// It could not have a lock soon. It has let go of those that it had.
    Blocked,
    /// Trying again will not help.
    Failed,
    /// The statement with this index in its file must run alone.
    RefusesTransaction(usize),
    Unreachable,
    /// The site has seen a higher ticket, of this term.
    Fenced(u64),
    /// The datanode no longer knows the order, or the shard is not where the order expects it.
    Lost,
}

impl Stop {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), schema: None, place: None }
    }
}

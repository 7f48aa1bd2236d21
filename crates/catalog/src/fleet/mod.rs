//! What a leader and a datanode agree on about a fleet, whose shards are the user's own PostgreSQL databases or schemas.
//!
//! A *site* is one PostgreSQL database. It is one shard, or holds several that are schemas of it. A shard's *position*
//! counts the transactions that the fleet has committed there.

mod call;
mod script;

pub use call::{
    Activity, Cause, Depth, Mode, Order, SchemaObject, ShardCall, ShardRecord, ShardReply, ShardReport, ShardRequest,
    ShardRun, SiteReport, Stop, Survey, Ticket, Work, change_id, fleet_key,
};
pub use script::{Part, ShardScript, ShardStatement, Span, StatementKind};

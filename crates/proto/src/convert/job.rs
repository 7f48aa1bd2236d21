//! Sources and jobs, and the tasks that make them. A password is refused here, before its task can be stored.

use metasrv_catalog::job::{
    Connection, ExternalName, Fragment, FragmentKind, Job, MaterializeFragment, MergeFragment, Position,
    ProjectFragment, SinkFragment, SinkSchema, SnapshotAssignment, SnapshotSplit, Source, SourceFragment,
    SplitAssignment, check_secret_name, check_url,
};
use metasrv_catalog::{AlterSource, CreateSink, CreateSource, SinkTarget, TableFeed};

use super::model::{Model, Result, message, oneof, wrapper};
use crate::{InvalidMessage, v1};

message!(Connection = v1::Connection { url, password_secret } where holds_no_password);
message!(ExternalName = v1::ExternalName { schema, name });
message!(Source = v1::Source { id, name, connection });

message!(Job = v1::Job { id, name, version, node as node_id, fragments, replaces });
message!(Fragment = v1::Fragment { id, kind });
oneof!(FragmentKind = fragment::Kind { Source(_), Materialize(_), Merge(_), Project(_), Sink(_) });
message!(SourceFragment = v1::SourceFragment {
    source as source_id, connection, table, relation, split, snapshot_requests, operator_request, snapshot,
});
message!(SplitAssignment = v1::SplitAssignment { slot, boundary });
message!(Position = v1::split_assignment::Boundary { lsn, change });
message!(SnapshotAssignment = v1::SnapshotAssignment { request, splits, splits_total, rows_copied, ready });
message!(SnapshotSplit = v1::SnapshotSplit { after, through });
message!(MaterializeFragment = v1::MaterializeFragment { table, input });
message!(MergeFragment = v1::MergeFragment { upstream, table, cursor, snapshots });
message!(ProjectFragment = v1::ProjectFragment { filter, outputs });
wrapper!(SinkFragment = v1::SinkFragment { target });
oneof!(SinkFragment = sink_fragment::Target {
    Jsonl { path, schema },
    Postgres { connection, table, schema },
    Table { downstream, table, columns, input },
});
message!(SinkSchema = v1::SinkSchema { columns, refresh_through });

message!(CreateSource = v1::CreateSource { name, if_not_exists, connection });
message!(AlterSource = v1::AlterSource { name, if_exists, url, password_secret } where sets_no_password);
message!(TableFeed = v1::TableFeed { source, table, all_columns, relation });
message!(CreateSink = v1::CreateSink { name, if_not_exists, from, columns, target });
oneof!(SinkTarget = create_sink::Target {
    Jsonl { path, auto_refresh_schema },
    Postgres { connection, table, auto_refresh_schema },
    Table { table, outputs, filter },
});

/// A bound of a split. A key has at least one column.
impl Model<Vec<String>> for Option<Vec<String>> {
    fn encode(&self) -> Vec<String> {
        self.clone().unwrap_or_default()
    }

    fn decode(key: Vec<String>) -> Result<Self> {
        Ok((!key.is_empty()).then_some(key))
    }
}

fn holds_no_password(connection: &Connection) -> Result<()> {
    connection.check().map_err(InvalidMessage::new)
}

fn sets_no_password(task: &AlterSource) -> Result<()> {
    task.url.as_deref().map_or(Ok(()), check_url).map_err(InvalidMessage::new)?;
    let secret = task.password_secret.as_deref().filter(|name| !name.is_empty());
    secret.map_or(Ok(()), check_secret_name).map_err(InvalidMessage::new)
}

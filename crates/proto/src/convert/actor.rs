//! The messages of `actor.proto`.

use metasrv_catalog::job::{
    ActorState, ActorStatus, InputState, JobError, SnapshotStatus, SourceColumn, SourceDescription, SourceQuery,
    SourceTable, StateTableKind, StreamAction, StreamCall,
};
use metasrv_catalog::region::{RegionError, RegionErrorKind};

use super::model::{Model, enumeration, message, oneof};
use super::region::lenient;
use crate::v1;

type Answer<T> = Result<T, RegionError>;

message!(StreamCall = v1::StreamCall { cluster_id, node as node_id, fence, floor, action });
oneof!(StreamAction = stream_call::Action {
    Attach { state as state_table_id, kind, regions as region_ids },
    Seal { state as state_table_id, regions as region_ids },
    Detach { state as state_table_id, regions as region_ids },
    Provision(_),
    Release { job, undo },
    Build(_),
    Start(_),
    Stop { job as job_id, actor as actor_id },
});
enumeration!(StateTableKind = v1::StateTableKind { Input, Feed, Cursor });
message!(InputState = v1::SealedInput { region as region_id, position, progress, truncated, is_emptied });

message!(ActorStatus = v1::ActorStatus {
    job as job_id, actor as actor_id, version, state, lag_bytes, retained_wal_bytes, is_stale, snapshot, error,
});
enumeration!(ActorState = v1::ActorState { Idle, Snapshotting, Running, Stopped });
message!(SnapshotStatus = v1::SnapshotStatus { splits_done, splits_total, rows_copied });
message!(JobError = v1::JobError { cause, fix });

message!(SourceQuery = v1::SourceQuery { connection, table, slot });
message!(SourceTable = v1::SourceTable { columns, primary_key });
message!(SourceColumn = v1::SourceColumn { name, data_type as r#type, not_null });

impl From<Answer<Vec<InputState>>> for v1::StreamCallResult {
    fn from(answer: Answer<Vec<InputState>>) -> Self {
        let (error, sealed) = encode(answer);
        Self { error, sealed }
    }
}

impl From<v1::StreamCallResult> for Answer<Vec<InputState>> {
    fn from(wire: v1::StreamCallResult) -> Self {
        decode(wire.error, wire.sealed)
    }
}

impl From<Answer<Vec<ActorStatus>>> for v1::ListActorsResponse {
    fn from(answer: Answer<Vec<ActorStatus>>) -> Self {
        let (error, actors) = encode(answer);
        Self { error, actors }
    }
}

impl From<v1::ListActorsResponse> for Answer<Vec<ActorStatus>> {
    fn from(wire: v1::ListActorsResponse) -> Self {
        decode(wire.error, wire.actors)
    }
}

impl From<Answer<SourceDescription>> for v1::DescribeSourceResponse {
    fn from(answer: Answer<SourceDescription>) -> Self {
        let (error, table) = encode(answer.map(|description| description.table));
        Self { error, table }
    }
}

impl From<v1::DescribeSourceResponse> for Answer<SourceDescription> {
    fn from(wire: v1::DescribeSourceResponse) -> Self {
        decode(wire.error, wire.table).map(|table| SourceDescription { table })
    }
}

fn encode<M: Model<W>, W: Default>(answer: Answer<M>) -> (Option<v1::RegionError>, W) {
    match answer {
        Ok(value) => (None, value.encode()),
        Err(error) => (Some((&error).into()), W::default()),
    }
}

fn decode<M: Model<W>, W>(error: Option<v1::RegionError>, wire: W) -> Answer<M> {
    if let Some(error) = error {
        return Err(lenient(error));
    }
    M::decode(wire).map_err(|error| RegionError::new(RegionErrorKind::Failed, format!("invalid answer: {error}")))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use metasrv_catalog::job::Job;
    use metasrv_catalog::region::Fence;
    use metasrv_types::{DataType, FragmentId, JobId, NodeId, QualifiedName, RegionId, StateTableId};

    use super::*;

    #[test]
    fn every_action_survives_the_wire() {
        use StreamAction::*;
        let (name, node, replaces) = (QualifiedName::new("d", "s", "t"), NodeId(2), Some(JobId(3)));
        let job = Arc::new(Job { id: JobId(4), name, version: 5, node, fragments: Vec::new(), replaces });
        let (state, regions) = (StateTableId(6), vec![RegionId(7)]);
        for action in [
            Attach { state, kind: StateTableKind::Feed, regions: regions.clone() },
            Seal { state, regions: regions.clone() },
            Detach { state, regions },
            Provision(job.clone()),
            Release { job: job.clone(), undo: true },
            Build(job.clone()),
            Start(job),
            Stop { job: JobId(4), actor: FragmentId(8) },
        ] {
            let (fence, floor) = (Fence { term: 2, sequence: 9 }, Fence { term: 2, sequence: 3 });
            let call = StreamCall { cluster_id: "c".into(), node, fence, floor, action };
            assert_eq!(StreamCall::try_from(v1::StreamCall::from(&call)), Ok(call));
        }
    }

    #[test]
    fn descriptions_and_refusals_survive_the_wire() {
        let data_type = DataType::Varchar(Some(3)).array().type_name();
        let columns = vec![SourceColumn { name: "a".into(), data_type, not_null: true }];
        let table = Some(SourceTable { columns, primary_key: vec!["a".into()] });
        let refusal = RegionError::new(RegionErrorKind::BadData, "no primary key");
        for answer in [Ok(SourceDescription { table }), Ok(SourceDescription::default()), Err(refusal)] {
            assert_eq!(Answer::from(v1::DescribeSourceResponse::from(answer.clone())), answer);
        }
    }
}

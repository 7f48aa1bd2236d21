//! The leader's calls in `move.proto`.

use metasrv_catalog::region::{
    GatherSource, Gathering, MoveAction, MoveCall, MovePhase, MoveProgress, MoveSource, RegionError, RegionMove,
};

use super::InvalidMessage;
use super::model::{Model, enumeration, message, oneof};
use super::region::lenient;
use crate::v1;

message!(MoveCall = v1::MoveCall {
    cluster_id, node as node_id, fence, floor, move_id, regions as region_ids, action
} where is_whole);
oneof!(MoveAction = move_call::Action { Check, Capture, Copy(_), Gather(_), Seal, Close, Finish, Activate, Release });
message!(MoveSource = v1::MoveSource { node as node_id, address, schemas });
message!(Gathering = v1::Gathering { sources, schema, partition, regions as region_ids, kept as kept_region_ids });
message!(GatherSource = v1::GatherSource { node as node_id, address, regions as region_ids });
message!(MoveProgress = v1::MoveProgress { rows_copied, lag_bytes, caught_up, rows_expected });
message!(RegionMove = v1::RegionMove { id as move_id, phase });
enumeration!(MovePhase = v1::MovePhase { Leaving, Sealed, Closed, Incoming, Complete });

fn is_whole(call: &MoveCall) -> Result<(), InvalidMessage> {
    match &call.action {
        MoveAction::Copy(source) if source.schemas.len() != call.regions.len() => {
            Err(InvalidMessage::new("must have one for each region").within("copy.schemas"))
        }
        MoveAction::Gather(gathering) if gathering.regions.len() != gathering.partition.region_count() => {
            Err(InvalidMessage::new("must have one for each partition").within("gather.region_ids"))
        }
        _ => Ok(()),
    }
}

impl From<Result<MoveProgress, RegionError>> for v1::MoveCallResult {
    fn from(result: Result<MoveProgress, RegionError>) -> Self {
        match result {
            Ok(progress) => Self { error: None, progress: progress.encode() },
            Err(error) => Self { error: error.encode(), progress: None },
        }
    }
}

impl From<v1::MoveCallResult> for Result<MoveProgress, RegionError> {
    fn from(result: v1::MoveCallResult) -> Self {
        let v1::MoveProgress { rows_copied, lag_bytes, caught_up, rows_expected } = result.progress.unwrap_or_default();
        result
            .error
            .map_or(Ok(MoveProgress { rows_copied, lag_bytes, caught_up, rows_expected }), |error| Err(lenient(error)))
    }
}

//! The log's line for each call of the leader. One that goes well, and quickly, is logged only at the debug level.

use metasrv_catalog::job::StreamAction;
use metasrv_catalog::region::{MoveAction, RegionError, RegionErrorKind, RegionOutcome};
use metasrv_proto::PROCEDURE_METADATA_KEY;
use metasrv_types::NodeId;
use tokio::time::Instant;
use tonic::Request;
use tracing::{Level, event};

use crate::limits::SLOW_CALL;

/// The procedure that a request says it is from.
pub(crate) fn procedure_of<T>(request: &Request<T>) -> Option<String> {
    Some(request.metadata().get(PROCEDURE_METADATA_KEY)?.to_str().ok()?.to_owned())
}

/// A call that has begun.
pub(crate) struct CallLog {
    procedure_id: Option<String>,
    node: NodeId,
    action: &'static str,
    started: Instant,
}

impl CallLog {
    pub fn begin(procedure_id: Option<String>, node: NodeId, action: &'static str) -> Self {
        Self { procedure_id, node, action, started: Instant::now() }
    }

    /// Names the first region that failed, or else the first region.
    pub fn end_on_regions(self, result: &Result<Vec<RegionOutcome>, RegionError>) {
        let outcomes = result.as_deref().unwrap_or_default();
        let telling = outcomes.iter().find(|outcome| outcome.result.is_err()).or(outcomes.first());
        let error = result.as_ref().err().or_else(|| telling?.result.as_ref().err());
        self.write(telling.map(|outcome| outcome.region.0), error);
    }

    pub fn end<T>(self, result: &Result<T, RegionError>) {
        self.write(None, result.as_ref().err());
    }

    fn write(self, region: Option<u64>, error: Option<&RegionError>) {
        let (procedure_id, took) = (self.procedure_id.as_deref(), self.started.elapsed());
        let (node, action, took_ms) = (self.node.0, self.action, took.as_millis() as u64);
        let detail = error.map(|error| error.message.as_str());
        macro_rules! at {
            ($level:expr, $message:literal) => {
                event!($level, procedure_id, node, action, region, took_ms, detail, $message)
            };
        }
        match error.map(|error| error.kind) {
            Some(RegionErrorKind::Failed | RegionErrorKind::Unavailable | RegionErrorKind::WrongNode) => {
                at!(Level::WARN, "a call failed")
            }
            Some(_) => at!(Level::INFO, "a call was refused"),
            None if took >= SLOW_CALL => at!(Level::INFO, "a slow call is done"),
            None => at!(Level::DEBUG, "a call is done"),
        }
    }
}

pub(crate) fn stream_action_name(action: &StreamAction) -> &'static str {
    match action {
        StreamAction::Attach { .. } => "job_attach",
        StreamAction::Seal { .. } => "job_seal",
        StreamAction::Detach { .. } => "job_detach",
        StreamAction::Provision(_) => "job_provision",
        StreamAction::Release { .. } => "job_release",
        StreamAction::Build(_) => "job_build",
        StreamAction::Start(_) => "job_start",
        StreamAction::Stop { .. } => "job_stop",
    }
}

pub(crate) fn move_action_name(action: &MoveAction) -> &'static str {
    match action {
        MoveAction::Check => "move_check",
        MoveAction::Capture => "move_capture",
        MoveAction::Copy(_) => "move_copy",
        MoveAction::Gather(_) => "move_gather",
        MoveAction::Close => "move_close",
        MoveAction::Seal => "move_seal",
        MoveAction::Finish => "move_finish",
        MoveAction::Activate => "move_activate",
        MoveAction::Release => "move_release",
    }
}

//! What a datanode's error means for the step that made the call.

use metasrv_catalog::region::{RegionError, RegionErrorKind};
use metasrv_procedure::StepError;
use metasrv_types::NodeId;

use crate::state::node_resource;

pub(crate) type Answer<T = ()> = Result<T, CallError>;

pub(crate) enum CallError {
    /// Trying again will not help. Unless the caller has a better way, the step fails for good.
    Refused(String),
    /// The step runs again, or the term ends.
    Interrupted(StepError),
}

/// Of several failures, the gravest decides. Waiting for one node cannot save a change that another refuses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Gravity {
    Busy,
    Unreachable,
    Refused,
    Superseded,
}

impl Gravity {
    pub fn of(error: &RegionError) -> Self {
        match error.kind {
            RegionErrorKind::Busy | RegionErrorKind::StaleFence => Self::Busy,
            RegionErrorKind::Unavailable | RegionErrorKind::WrongNode => Self::Unreachable,
            RegionErrorKind::BadData | RegionErrorKind::Failed => Self::Refused,
            RegionErrorKind::StaleTerm => Self::Superseded,
        }
    }
}

impl CallError {
    /// `message` tells the user of `error`, which came from `node`.
    pub fn new(node: NodeId, error: &RegionError, message: String) -> Self {
        match Gravity::of(error) {
            Gravity::Busy => StepError::retry(message).into(),
            Gravity::Unreachable => StepError::unreachable(node_resource(node), message).into(),
            Gravity::Refused => Self::Refused(message),
            Gravity::Superseded => StepError::superseded(error).into(),
        }
    }
}

/// For a caller that deals with a refusal itself: its cause, if the answer is one.
pub(crate) fn refusal_of<T>(answer: Answer<T>) -> Result<Option<String>, StepError> {
    match answer {
        Ok(_) => Ok(None),
        Err(CallError::Refused(cause)) => Ok(Some(cause)),
        Err(CallError::Interrupted(error)) => Err(error),
    }
}

/// How a failure's message starts, given the lines of the statements that may have caused it.
pub(crate) fn place(lines: &[u32]) -> String {
    match (lines.first(), lines.last()) {
        (Some(first), Some(last)) if first != last => format!("lines {first} to {last}: "),
        (Some(line), _) => format!("line {line}: "),
        (None, _) => String::new(),
    }
}

impl From<StepError> for CallError {
    fn from(error: StepError) -> Self {
        Self::Interrupted(error)
    }
}

impl From<CallError> for StepError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Refused(cause) => Self::fatal(cause),
            CallError::Interrupted(error) => error,
        }
    }
}

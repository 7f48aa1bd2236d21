//! What a status from a metasrv server means: how a follower points to the leader, and what is safe to send again.

use std::error::Error as _;

use tonic::metadata::MetadataValue;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::limits::MAX_STATUS_MESSAGE_BYTES;

/// The response metadata by which a server says that it does not lead. It holds the leader's address, or is empty.
pub const LEADER_METADATA_KEY: &str = "metasrv-leader";

macro_rules! reasons {
    ($($reason:ident $name:literal $code:ident,)*) => {
        /// Why a call was refused, for programs. docs/api.md explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = $name] $reason,)*
        }

        impl Reason {
            /// As it stands in `google.rpc.ErrorInfo`. It never changes.
            pub fn name(self) -> &'static str {
                match self { $(Self::$reason => $name,)* }
            }

            /// The code of a status with this reason.
            pub fn code(self) -> Code {
                match self { $(Self::$reason => Code::$code,)* }
            }

            /// The reason that a status carries, if this build knows it.
            pub fn of(status: &Status) -> Option<Self> {
                match &*status.get_details_error_info()?.reason { $($name => Some(Self::$reason),)* _ => None }
            }
        }
    };
}

reasons! {
    Invalid "INVALID" InvalidArgument,
    SyntaxError "SYNTAX_ERROR" InvalidArgument,
    Unsupported "UNSUPPORTED" Unimplemented,
    TooLarge "TOO_LARGE" OutOfRange,
    NotFound "NOT_FOUND" NotFound,
    AlreadyExists "ALREADY_EXISTS" AlreadyExists,
    RequestIdReused "REQUEST_ID_REUSED" AlreadyExists,
    InUse "IN_USE" FailedPrecondition,
    NoDatanode "NO_DATANODE" FailedPrecondition,
    Frozen "FROZEN" FailedPrecondition,
    WrongState "WRONG_STATE" FailedPrecondition,
    Overloaded "OVERLOADED" ResourceExhausted,
    NotLeader "NOT_LEADER" Unavailable,
    TermEnded "TERM_ENDED" Unavailable,
    TooSlow "TOO_SLOW" DeadlineExceeded,
    Cancelled "CANCELLED" Cancelled,
    Unauthenticated "UNAUTHENTICATED" Unauthenticated,
    WrongRole "WRONG_ROLE" PermissionDenied,
    Damaged "DAMAGED" DataLoss,
    Internal "INTERNAL" Internal,
}

impl Reason {
    /// A [`bounded`] status with this reason among its details.
    pub fn status(self, message: impl Into<String>) -> Status {
        let details = ErrorDetails::with_error_info(self.name(), "metasrv", []);
        Status::with_error_details(self.code(), bounded(self.code(), message).message(), details)
    }
}

/// The refusal of a server that does not lead, and the end of a stream whose server has stopped leading.
pub fn not_leader(leader: Option<&str>) -> Status {
    let message = match leader {
        Some(address) => format!("this server is not the leader; send the request to {address}"),
        None => "no server leads just now; try again shortly".to_owned(),
    };
    pointing_to(leader, message)
}

/// [`not_leader`], from a server that knows why nobody is elected.
pub fn no_election(cause: &str) -> Status {
    pointing_to(None, format!("no leader can be elected: {cause}"))
}

fn pointing_to(leader: Option<&str>, message: String) -> Status {
    let mut status = Reason::NotLeader.status(message);
    let address = leader.and_then(|address| address.parse().ok());
    status.metadata_mut().insert(LEADER_METADATA_KEY, address.unwrap_or(MetadataValue::from_static("")));
    status
}

/// The answer to a call that was under way when the server stopped leading.
pub fn term_ended() -> Status {
    Reason::TermEnded.status("the server stopped leading, and the outcome is unknown; send the same request again")
}

/// Whether `status` came from a server that does not lead, in which case the request had no effect.
pub fn is_not_leader(status: &Status) -> bool {
    status.code() == Code::Unavailable && status.metadata().contains_key(LEADER_METADATA_KEY)
}

/// The address that a server that does not lead pointed to. It may be out of date.
pub fn leader_address(status: &Status) -> Option<&str> {
    status.metadata().get(LEADER_METADATA_KEY)?.to_str().ok().filter(|address| !address.is_empty())
}

/// Whether the request should be sent again, unchanged and under the same request id. Any other status is a refusal
/// that had no effect.
pub fn is_retryable(status: &Status) -> bool {
    // Only a status made by the local transport has a source. Its code depends on where the connection broke.
    status.source().is_some()
        || matches!(status.code(), Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled | Code::Unknown)
}

/// A status whose message is cut to fit in a header, which a message that quotes its input might not.
pub fn bounded(code: Code, message: impl Into<String>) -> Status {
    const ELLIPSIS: &str = "...";
    let mut message = message.into();
    if message.len() > MAX_STATUS_MESSAGE_BYTES {
        let room = MAX_STATUS_MESSAGE_BYTES - ELLIPSIS.len();
        message.truncate((0..=room).rfind(|&end| message.is_char_boundary(end)).unwrap_or(0));
        message.push_str(ELLIPSIS);
    }
    Status::new(code, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_points_to_the_leader() {
        let status = not_leader(Some("10.0.0.7:3002"));
        assert!(is_not_leader(&status) && is_retryable(&status));
        assert_eq!(leader_address(&status), Some("10.0.0.7:3002"));

        let status = not_leader(None);
        assert!(is_not_leader(&status) && is_retryable(&status));
        assert_eq!(leader_address(&status), None);
        assert!(!is_not_leader(&term_ended()) && is_retryable(&term_ended()));
    }

    #[test]
    fn refusals_are_final_and_broken_connections_are_not() {
        for code in [Code::InvalidArgument, Code::NotFound, Code::ResourceExhausted, Code::Internal] {
            assert!(!is_retryable(&Status::new(code, "")));
        }
        assert!(is_retryable(&Status::from_error(Box::new(std::io::Error::other("broken pipe")))));
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let status = bounded(Code::InvalidArgument, "語".repeat(MAX_STATUS_MESSAGE_BYTES));
        assert!(status.message().len() <= MAX_STATUS_MESSAGE_BYTES);
        assert!(status.message().ends_with("語..."));
    }
}

//! The status of a request that is not valid protobuf.
//!
//! tonic answers `INTERNAL`, which would send the client to the server's log for a fault in its own request.

use axum::response::Response;
use tonic::{Code, Status};

/// prost's wording, which a test pins.
const UNDECODABLE: &str = "failed to decode Protobuf message";
const TOO_DEEP: &str = "recursion limit reached";

pub(super) async fn blame_the_request(response: Response) -> Response {
    match Status::from_header_map(response.headers()) {
        Some(status) if status.code() == Code::Internal && status.message().starts_with(UNDECODABLE) => {
            if status.message().ends_with(TOO_DEEP) {
                let limit = metasrv_types::MAX_EXPR_DEPTH;
                Status::out_of_range(format!("the request is nested too deeply; an expression may have {limit} levels"))
            } else {
                metasrv_proto::status::Reason::Invalid.status(status.message())
            }
            .into_http()
        }
        _ => response,
    }
}

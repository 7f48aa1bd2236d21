//! Why a datanode cannot start, or cannot go on.

use metasrv_types::NodeId;
use snafu::Snafu;

/// No message repeats the engine's URL, which may hold a password.
#[derive(Debug, Snafu)]
#[snafu(visibility(pub(crate)))]
pub enum Error {
    /// An option is malformed.
    #[snafu(display("{message}"))]
    Usage { message: String },

    /// The storage is out of reach, in use, damaged, too new, or another node's.
    #[snafu(display("cannot use {storage}: {reason}"))]
    Storage { storage: String, reason: String },

    /// The node must not serve this cluster.
    #[snafu(display("node {node} cannot join the cluster: {reason}"))]
    Refused { node: NodeId, reason: String },

    #[snafu(display("cannot serve gRPC: {source}"))]
    Serve { source: Box<dyn std::error::Error + Send + Sync> },
}

impl Error {
    /// Whether the command line is at fault.
    pub fn is_usage(&self) -> bool {
        matches!(self, Self::Usage { .. })
    }
}

//! The metasrv gRPC protocol: code generated from `proto/`, the conventions that clients and servers share, and
//! conversions to and from the `metasrv-catalog` model.
//!
//! Messages gain fields over time, so build them with `..Default::default()`.
//!
//! A model value becomes a message with `From<&Model>`. A message becomes a model value with `TryFrom<Message>`, which
//! validates it and fails with [`InvalidMessage`]. The model is internal to metasrv, and so are these conversions.
//!
//! A follower's refusal names the leader, to which the request can be sent again:
//!
//! ```
//! use metasrv_proto::status;
//!
//! let refusal = status::not_leader(Some("10.0.0.2:3002"));
//! assert!(status::is_retryable(&refusal));
//! assert_eq!(status::leader_address(&refusal), Some("10.0.0.2:3002"));
//! ```

mod address;
mod convert;
pub mod limits;
mod procedure;
pub mod status;

pub use address::is_address;
pub use convert::InvalidMessage;

/// Package `metasrv.v1`.
#[allow(clippy::large_enum_variant, clippy::doc_markdown, clippy::doc_lazy_continuation)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/metasrv.v1.rs"));
}

/// The request metadata by which a call to a datanode names its procedure, for the datanode's log.
pub const PROCEDURE_METADATA_KEY: &str = "metasrv-procedure";

/// The encoded descriptors of every file in the protocol, with their imports and comments, for gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptor.bin"));

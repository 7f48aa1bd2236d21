//! Conversions lose nothing on the wire, and refuse what is malformed by naming the field.

mod generated;
mod jobs;
mod refusals;

use std::fmt::Debug;

use metasrv_proto::InvalidMessage;
use prost::Message;

/// What the other end of a connection makes of `model`.
fn round_trip<Wire, Model>(model: &Model) -> Model
where
    Wire: Message + Default + for<'a> From<&'a Model>,
    Model: TryFrom<Wire, Error = InvalidMessage> + Debug,
{
    Wire::decode(Wire::from(model).encode_to_vec().as_slice()).unwrap().try_into().unwrap()
}

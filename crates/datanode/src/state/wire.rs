//! Accesses and their replies as the messages of `stream.proto`. Rows are moved, not copied.

use std::sync::Arc;
use std::time::Duration;

use metasrv_catalog::Route;
use metasrv_catalog::job::{Epoch, InputState, Lsn, Position};
use metasrv_catalog::region::{Fence, RegionSchema};
use metasrv_proto::v1::outbox_record::Change;
use metasrv_proto::v1::state_access_request::Request as Asked;
use metasrv_proto::v1::state_access_response::Reply as Answered;
use metasrv_proto::v1::{InputWriteKind, StateRefusalKind};
use metasrv_proto::{InvalidMessage, v1};
use metasrv_stream::regions::{
    Access, Batch, CursorState, OutboxChange, OutboxPage, OutboxRecord, RegionsError, RegionsErrorKind, Reply, Request,
    TextRow, TruncateId, Write, WriteOp,
};
use metasrv_types::{RegionId, StateTableId};

type Decoded<T> = Result<T, InvalidMessage>;

const REFUSALS: [(RegionsErrorKind, StateRefusalKind); 7] = [
    (RegionsErrorKind::Retry, StateRefusalKind::Retry),
    (RegionsErrorKind::Superseded, StateRefusalKind::Superseded),
    (RegionsErrorKind::Gone, StateRefusalKind::Gone),
    (RegionsErrorKind::Gap, StateRefusalKind::Gap),
    (RegionsErrorKind::SchemaVersion, StateRefusalKind::SchemaVersion),
    (RegionsErrorKind::BadData, StateRefusalKind::BadData),
    (RegionsErrorKind::OutboxFull, StateRefusalKind::OutboxFull),
];

pub(crate) fn encode_access(cluster_id: String, route: Route, access: Access) -> v1::StateAccessRequest {
    let Epoch { fence: Fence { term, sequence }, attempt } = access.epoch;
    let vouches = matches!(access.request, Request::Acknowledge { vouches: true, .. });
    let request = match access.request {
        Request::OpenInput => Asked::OpenInput(v1::StateOpen {}),
        Request::OpenCursor => Asked::OpenCursor(v1::StateOpen {}),
        Request::Write(batch) => Asked::Write(v1::InputBatch {
            follows: encode_position(batch.follows),
            position: encode_position(batch.position),
            schema_version: batch.version,
            progress: batch.progress,
            writes: batch.writes.into_iter().map(encode_write).collect(),
        }),
        Request::Read { after, wait } => {
            Asked::Read(v1::OutboxRead { after, wait_millis: wait.as_millis().try_into().unwrap_or(u32::MAX) })
        }
        Request::Acknowledge { through, .. } => Asked::Acknowledge(through),
    };
    v1::StateAccessRequest {
        cluster_id,
        node_id: route.node.0,
        region_id: route.region.0,
        state_table_id: access.state.0,
        epoch: Some(v1::StreamEpoch { fence: Some(v1::Fence { term, sequence }), attempt }),
        request: Some(request),
        vouches,
    }
}

pub(crate) fn decode_access(message: v1::StateAccessRequest) -> Decoded<Access> {
    let v1::StreamEpoch { fence, attempt } = required(message.epoch, "epoch")?;
    let v1::Fence { term, sequence } = fence.unwrap_or_default();
    let request = match message.request {
        Some(Asked::OpenInput(_)) => Request::OpenInput,
        Some(Asked::OpenCursor(_)) => Request::OpenCursor,
        Some(Asked::Write(batch)) => Request::Write(Batch {
            follows: decode_position(batch.follows),
            position: decode_position(batch.position),
            version: batch.schema_version,
            progress: batch.progress,
            writes: batch.writes.into_iter().map(decode_write).collect::<Decoded<_>>()?,
        }),
        Some(Asked::Read(read)) => {
            Request::Read { after: read.after, wait: Duration::from_millis(read.wait_millis.into()) }
        }
        Some(Asked::Acknowledge(through)) => Request::Acknowledge { through, vouches: message.vouches },
        _ => return required(None, "request"),
    };
    let epoch = Epoch { fence: Fence { term, sequence }, attempt };
    Ok(Access { state: StateTableId(message.state_table_id), epoch, request })
}

fn encode_write(Write { op, lsn, snapshot }: Write) -> v1::InputWrite {
    let (kind, key, row, position) = match op {
        WriteOp::Upsert(row) => (InputWriteKind::Upsert, None, Some(row), None),
        WriteOp::Rekey { old_key, row } => (InputWriteKind::Rekey, Some(old_key), Some(row), None),
        WriteOp::Delete(key) => (InputWriteKind::Delete, Some(key), None, None),
        WriteOp::Truncate(position) => (InputWriteKind::Truncate, None, None, encode_position(position)),
        WriteOp::Mark => (InputWriteKind::Mark, None, None, None),
        WriteOp::Sweep => (InputWriteKind::Sweep, None, None, None),
    };
    let (key, row) = (key.map(encode_row), row.map(encode_row));
    v1::InputWrite { kind: kind.into(), key, row, position, lsn: lsn.0, snapshot }
}

fn decode_write(write: v1::InputWrite) -> Decoded<Write> {
    let op = match write.kind() {
        InputWriteKind::Upsert => WriteOp::Upsert(decode_row(write.row)?),
        InputWriteKind::Rekey => WriteOp::Rekey { old_key: decode_row(write.key)?, row: decode_row(write.row)? },
        InputWriteKind::Delete => WriteOp::Delete(decode_row(write.key)?),
        InputWriteKind::Truncate => WriteOp::Truncate(decode_position(write.position)),
        InputWriteKind::Mark => WriteOp::Mark,
        InputWriteKind::Sweep => WriteOp::Sweep,
        _ => return required(None, "kind"),
    };
    Ok(Write { op, lsn: Lsn(write.lsn), snapshot: write.snapshot })
}

pub(super) fn encode_reply(reply: Result<Reply, RegionsError>) -> v1::StateAccessResponse {
    let reply = match reply {
        Ok(Reply::Done) => return v1::StateAccessResponse { reply: None },
        Ok(Reply::Input(InputState { position, progress, truncated, is_emptied, .. })) => {
            let (position, truncated) = (encode_position(position), truncated.and_then(encode_position));
            Answered::Input(v1::InputOpened { position, progress, truncated, is_emptied })
        }
        Ok(Reply::Cursor(CursorState { acknowledged, copied_rows, truncated, vouched })) => {
            let truncated = truncated.into_iter().map(|(input, position)| encode_truncate(input, position)).collect();
            Answered::Cursor(v1::CursorOpened { acknowledged, copied_rows, truncated, vouched })
        }
        Ok(Reply::Page(OutboxPage { schema, records, unread_bytes })) => Answered::Page(v1::OutboxPage {
            schema: Some((&*schema).into()),
            records: records.into_iter().map(encode_record).collect(),
            unread_bytes,
        }),
        Err(RegionsError { kind, message }) => {
            let kind = REFUSALS.iter().find(|pair| pair.0 == kind).map_or(StateRefusalKind::Retry, |pair| pair.1);
            Answered::Refusal(v1::StateRefusal { kind: kind.into(), message })
        }
    };
    v1::StateAccessResponse { reply: Some(reply) }
}

pub(super) fn decode_reply(region: RegionId, message: v1::StateAccessResponse) -> Result<Reply, RegionsError> {
    let reply = match message.reply {
        None => Ok(Reply::Done),
        Some(Answered::Input(v1::InputOpened { position, progress, truncated, is_emptied })) => {
            let (position, truncated) = (decode_position(position), truncated.map(Some).map(decode_position));
            Ok(Reply::Input(InputState { region, position, progress, truncated, is_emptied }))
        }
        Some(Answered::Cursor(v1::CursorOpened { acknowledged, copied_rows, truncated, vouched })) => {
            let truncated = truncated.into_iter().map(decode_truncate).collect();
            Ok(Reply::Cursor(CursorState { acknowledged, copied_rows, truncated, vouched }))
        }
        Some(Answered::Page(page)) => decode_page(page).map(Reply::Page),
        Some(Answered::Refusal(refusal)) => {
            let kind = REFUSALS.iter().find(|pair| pair.1 == refusal.kind());
            return Err(RegionsError::new(kind.map_or(RegionsErrorKind::Retry, |pair| pair.0), refusal.message));
        }
        Some(_) => required(None, "reply"),
    };
    let unreadable = |error| RegionsError::new(RegionsErrorKind::Retry, format!("its answer is unreadable: {error}"));
    reply.map_err(|error| unreadable(error).in_region(region))
}

fn decode_page(page: v1::OutboxPage) -> Decoded<OutboxPage> {
    Ok(OutboxPage {
        schema: Arc::new(RegionSchema::try_from(required(page.schema, "schema")?)?),
        records: page.records.into_iter().map(decode_record).collect::<Decoded<_>>()?,
        unread_bytes: page.unread_bytes,
    })
}

fn encode_record(OutboxRecord { change, lsn, snapshot }: OutboxRecord) -> v1::OutboxRecord {
    let change = match change {
        OutboxChange::Insert(row) => Change::Insert(encode_row(row)),
        OutboxChange::Update { old, new } => {
            Change::Update(v1::OutboxUpdate { old_row: Some(encode_row(old)), new_row: Some(encode_row(new)) })
        }
        OutboxChange::Delete(row) => Change::Delete(encode_row(row)),
        OutboxChange::Truncate(TruncateId::Statement(id)) => Change::StatementTruncate(id),
        OutboxChange::Truncate(TruncateId::Input(input, position)) => {
            Change::InputTruncate(encode_truncate(input, position))
        }
        OutboxChange::Barrier(schema) => Change::Barrier((&*schema).into()),
    };
    v1::OutboxRecord { lsn: lsn.0, snapshot, change: Some(change) }
}

fn decode_record(record: v1::OutboxRecord) -> Decoded<OutboxRecord> {
    let change = match record.change {
        Some(Change::Insert(row)) => OutboxChange::Insert(row.into_texts()),
        Some(Change::Update(update)) => {
            OutboxChange::Update { old: decode_row(update.old_row)?, new: decode_row(update.new_row)? }
        }
        Some(Change::Delete(row)) => OutboxChange::Delete(row.into_texts()),
        Some(Change::StatementTruncate(id)) => OutboxChange::Truncate(TruncateId::Statement(id)),
        Some(Change::InputTruncate(truncate)) => {
            let (input, position) = decode_truncate(truncate);
            OutboxChange::Truncate(TruncateId::Input(input, position))
        }
        Some(Change::Barrier(schema)) => OutboxChange::Barrier(Arc::new(schema.try_into()?)),
        _ => return required(None, "change"),
    };
    Ok(OutboxRecord { change, lsn: Lsn(record.lsn), snapshot: record.snapshot })
}

fn encode_truncate(input: StateTableId, position: Position) -> v1::InputTruncate {
    v1::InputTruncate { state_table_id: input.0, position: encode_position(position) }
}

fn decode_truncate(truncate: v1::InputTruncate) -> (StateTableId, Position) {
    (StateTableId(truncate.state_table_id), decode_position(truncate.position))
}

fn encode_position(Position { lsn, change }: Position) -> Option<v1::StreamPosition> {
    Some(v1::StreamPosition { lsn: lsn.0, change })
}

fn decode_position(position: Option<v1::StreamPosition>) -> Position {
    let v1::StreamPosition { lsn, change } = position.unwrap_or_default();
    Position { lsn: Lsn(lsn), change }
}

fn encode_row(row: TextRow) -> v1::RegionRow {
    row.into_iter().collect()
}

fn decode_row(row: Option<v1::RegionRow>) -> Decoded<TextRow> {
    required(row, "row").map(v1::RegionRow::into_texts)
}

fn required<T>(field: Option<T>, name: &str) -> Decoded<T> {
    field.ok_or_else(|| InvalidMessage::new("is missing, or of a kind that this metasrv does not know").within(name))
}

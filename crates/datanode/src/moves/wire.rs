//! Chunks as the messages of `move.proto`.

use metasrv_catalog::Route;
use metasrv_proto::v1::move_piece::Piece as Sent;
use metasrv_proto::{InvalidMessage, v1};
use metasrv_stream::regions::state::{Chunk, Log, Mark};
use metasrv_types::{NodeId, RegionId, StateTableId};

use super::CopyChunk;
use crate::engine::TextRow;
use crate::state::wire::{decode_access, encode_access};

pub(super) fn encode(region: RegionId, chunk: CopyChunk) -> v1::MovePiece {
    let rows = |rows: Vec<TextRow>| v1::MoveRows { rows: rows.into_iter().map(v1::RegionRow::from_iter).collect() };
    let chunk = match chunk {
        CopyChunk::Begin { version } => Sent::Begin(version),
        CopyChunk::Rows(texts) => Sent::Rows(rows(texts)),
        CopyChunk::Ledger(ledger) => Sent::Ledger(ledger),
        CopyChunk::Records(log, Chunk { last, start_bytes, body }) => {
            let state_table_id = if let Log::Copy(cursor) = log { Some(cursor.0) } else { None };
            Sent::Chunk(v1::MoveChunk { state_table_id, last, start_bytes, body })
        }
        CopyChunk::Marks(input, marks) => Sent::Marks(v1::MoveMarks {
            state_table_id: input.0,
            marks: marks.into_iter().map(|Mark { key, body }| v1::MoveMark { key, body }).collect(),
        }),
        CopyChunk::End => Sent::End(()),
        CopyChunk::Put(texts) => Sent::Put(rows(texts)),
        CopyChunk::Delete(keys) => Sent::Delete(rows(keys)),
        CopyChunk::Access(access) => {
            Sent::Access(encode_access(String::new(), Route { region, node: NodeId::default() }, access))
        }
        CopyChunk::FinalLedger(ledger) => Sent::FinalLedger(ledger),
    };
    v1::MovePiece { region_id: region.0, piece: Some(chunk) }
}

pub(super) fn decode(message: v1::MovePiece) -> Result<CopyChunk, InvalidMessage> {
    let rows = |rows: v1::MoveRows| rows.rows.into_iter().map(v1::RegionRow::into_texts).collect();
    Ok(match message.piece {
        Some(Sent::Begin(version)) => CopyChunk::Begin { version },
        Some(Sent::Rows(texts)) => CopyChunk::Rows(rows(texts)),
        Some(Sent::Ledger(ledger)) => CopyChunk::Ledger(ledger),
        Some(Sent::Chunk(v1::MoveChunk { state_table_id, last, start_bytes, body })) => {
            let log = state_table_id.map_or(Log::Outbox, |cursor| Log::Copy(StateTableId(cursor)));
            CopyChunk::Records(log, Chunk { last, start_bytes, body })
        }
        Some(Sent::Marks(v1::MoveMarks { state_table_id, marks })) => {
            let marks = marks.into_iter().map(|v1::MoveMark { key, body }| Mark { key, body });
            CopyChunk::Marks(StateTableId(state_table_id), marks.collect())
        }
        Some(Sent::End(())) => CopyChunk::End,
        Some(Sent::Put(texts)) => CopyChunk::Put(rows(texts)),
        Some(Sent::Delete(keys)) => CopyChunk::Delete(rows(keys)),
        Some(Sent::Access(access)) => CopyChunk::Access(decode_access(access)?),
        Some(Sent::FinalLedger(ledger)) => CopyChunk::FinalLedger(ledger),
        _ => return Err(InvalidMessage::new("is of a kind that this metasrv does not know").within("piece")),
    })
}

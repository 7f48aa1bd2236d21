//! Decodes version 1 of pgoutput into [`ChangeEvent`]s, with rows already in the streamed table's column order.

use std::sync::Arc;

use metasrv_catalog::job::{ChangeEvent, EventColumn, EventRow, EventTable, EventType, Lsn, ReplicaIdentity};
use metasrv_types::{DataType, Value};
use pgwire_replication::ReplicationEvent;
use tokio_postgres::types::Type;

use super::Received;
use crate::{Error, Result, postgres};

/// From the Unix epoch to PostgreSQL's.
const EPOCH_OFFSET_MICROS: i64 = 946_684_800_000_000;

/// Which table to decode, and which of its columns.
#[derive(Clone, Debug)]
pub struct Projection {
    pub relation_oid: u32,
    pub key_columns: Vec<String>,
    /// The names, and the values that stand in for a column that the log lacks.
    pub blank_row: EventRow,
}

pub(super) struct Decoder {
    projection: Projection,
    relation: Option<Relation>,
    /// Of the change that is being decoded.
    lacks_value: bool,
}

struct Relation {
    table: Arc<EventTable>,
    /// For each column in the log: where it goes, and its type if its JSON form is not a string.
    columns: Vec<Option<(usize, Option<DataType>)>>,
}

impl Decoder {
    pub fn new(projection: Projection) -> Self {
        Self { projection, relation: None, lacks_value: false }
    }

    /// `None` for a change of another table.
    pub fn decode(&mut self, message: ReplicationEvent) -> Result<Option<Received>> {
        let bytes = match &message {
            ReplicationEvent::XLogData { data, .. } | ReplicationEvent::Message { content: data, .. } => data.len(),
            _ => 0,
        };
        let unix = |micros: i64| micros.saturating_add(EPOCH_OFFSET_MICROS);
        let (event_type, lsn) = match message {
            ReplicationEvent::XLogData { wal_start, data, .. } => match self.other_relation(Bytes(&data))? {
                Some(other) => return Ok(Some(other)),
                None => (self.decode_data(Bytes(&data))?, wal_start),
            },
            ReplicationEvent::Begin { final_lsn: lsn, xid: transaction_id, commit_time_micros: time } => {
                (Some(EventType::Begin { transaction_id, final_lsn: Lsn(lsn.0), commit_time_micros: unix(time) }), lsn)
            }
            ReplicationEvent::Commit { lsn, end_lsn, commit_time_micros: time } => {
                let (commit_lsn, end_lsn) = (Lsn(lsn.0), Lsn(end_lsn.0));
                (Some(EventType::Commit { commit_lsn, end_lsn, commit_time_micros: unix(time) }), lsn)
            }
            ReplicationEvent::Message { transactional, lsn, prefix, content } => {
                (Some(EventType::Message { transactional, prefix, content: content.into() }), lsn)
            }
            ReplicationEvent::KeepAlive { wal_end, .. } => return Ok(Some(Received::Reached(Lsn(wal_end.0)))),
            ReplicationEvent::StoppedAt { .. } => return Ok(None),
        };
        if std::mem::take(&mut self.lacks_value) {
            return Ok(Some(Received::Incomplete));
        }
        Ok(event_type.map(|event_type| Received::Event(ChangeEvent::new(event_type, Lsn(lsn.0)), bytes)))
    }

    fn other_relation(&self, mut data: Bytes<'_>) -> Result<Option<Received>> {
        let oid = if data.byte()? == b'R' { data.u32()? } else { return Ok(None) };
        let (_schema, _name, identity) = (data.name()?, data.name()?, data.identity()?);
        Ok((oid != self.projection.relation_oid).then_some(Received::OtherRelation(oid, identity)))
    }

    fn decode_data(&mut self, mut data: Bytes<'_>) -> Result<Option<EventType>> {
        Ok(Some(match data.byte()? {
            tag @ (b'R' | b'I' | b'U' | b'D') => match (tag, data.u32()? == self.projection.relation_oid) {
                (_, false) => return Ok(None),
                (b'R', _) => self.decode_relation(data)?,
                _ => self.decode_change(tag, data)?,
            },
            b'T' => {
                let (count, _options) = (data.u32()?, data.byte()?);
                let oids = (0..count).map(|_| data.u32()).collect::<Result<Vec<_>>>()?;
                if !oids.contains(&self.projection.relation_oid) {
                    return Ok(None);
                }
                let EventTable { schema, name, .. } = EventTable::clone(&self.relation()?.table);
                EventType::Truncate {
                    tables: vec![postgres::quoted(&metasrv_catalog::job::ExternalName { schema, name })],
                }
            }
            b'Y' => EventType::Type { type_oid: data.u32()?, schema: data.name()?, name: data.name()? },
            b'O' => EventType::Origin { origin_lsn: Lsn(u64::from_be_bytes(data.array()?)), name: data.name()? },
            _ => return Err(unreadable("a message of an unknown kind")),
        }))
    }

    fn decode_relation(&mut self, mut data: Bytes<'_>) -> Result<EventType> {
        let table = Arc::new(EventTable {
            schema: data.name()?,
            name: data.name()?,
            relation_oid: self.projection.relation_oid.into(),
            replica_identity: data.identity()?,
            key_columns: self.projection.key_columns.clone(),
        });
        let columns = (0..data.u16()?).map(|_| {
            let _flags = data.byte()?;
            Ok(EventColumn { name: data.name()?, type_oid: data.u32()?, type_modifier: data.u32()?.cast_signed() })
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let place = |column: &EventColumn| {
            let index = self.projection.blank_row.columns.iter().position(|name| *name == column.name)?;
            Some((index, bare_type(column.type_oid)))
        };
        self.relation = Some(Relation { table: table.clone(), columns: columns.iter().map(place).collect() });
        Ok(EventType::Relation { table, columns })
    }

    fn decode_change(&mut self, tag: u8, mut data: Bytes<'_>) -> Result<EventType> {
        let table = self.relation()?.table.clone();
        let is_old = data.byte()? != b'N';
        let first = self.decode_row(&mut data, None)?;
        Ok(match tag {
            b'I' => EventType::Insert { table, data: first },
            b'D' => EventType::Delete { table, old_data: first },
            _ if is_old => {
                let _new = data.byte()?;
                EventType::Update { table, new_data: self.decode_row(&mut data, Some(&first))?, old_data: Some(first) }
            }
            _ => EventType::Update { table, old_data: None, new_data: first },
        })
    }

    fn decode_row(&mut self, data: &mut Bytes<'_>, old: Option<&EventRow>) -> Result<EventRow> {
        let (relation, mut lacks_value) = (self.relation()?, false);
        if usize::from(data.u16()?) != relation.columns.len() {
            return Err(unreadable("a row that does not match its relation"));
        }
        let mut row = self.projection.blank_row.clone();
        for column in &relation.columns {
            let kind = data.byte()?;
            let length = if kind == b't' { data.u32()? } else { 0 };
            let text = data.take(length as usize)?;
            let Some((index, bare_type)) = column else { continue };
            row.values[*index] = match (kind, old) {
                (b't', _) => value(bare_type.as_ref(), text)?,
                (b'n', _) => Value::Null,
                // A TOASTed value that did not change. An old row that has only its key has a null there.
                (b'u', Some(old)) if !old.values[*index].is_null() => old.values[*index].clone(),
                _ => {
                    lacks_value = true;
                    continue;
                }
            };
        }
        self.lacks_value |= lacks_value;
        Ok(row)
    }

    fn relation(&self) -> Result<&Relation> {
        self.relation.as_ref().ok_or_else(|| unreadable("a change ahead of its relation"))
    }
}

fn bare_type(oid: u32) -> Option<DataType> {
    match Type::from_oid(oid)? {
        Type::BOOL => Some(DataType::Boolean),
        Type::INT2 | Type::INT4 | Type::INT8 => Some(DataType::BigInt),
        Type::FLOAT4 => Some(DataType::Real),
        Type::FLOAT8 => Some(DataType::Double),
        _ => None,
    }
}

/// Most values stay text, which is what regions take and check.
fn value(bare_type: Option<&DataType>, bytes: &[u8]) -> Result<Value> {
    let text = str::from_utf8(bytes).map_err(|_| unreadable("text that is not UTF-8"))?;
    let bare = match bare_type {
        Some(DataType::BigInt) => text.parse().ok().map(Value::Integer),
        Some(data_type) => Value::parse(data_type, text).ok(),
        None => None,
    };
    Ok(bare.unwrap_or_else(|| Value::Text(text.to_owned())))
}

fn unreadable(what: &str) -> Error {
    Error::refused(format!("the source sent {what}"), "Use stock PostgreSQL")
}

struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or_else(|| unreadable("a message that ends early"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn identity(&mut self) -> Result<ReplicaIdentity> {
        Ok(match self.byte()? {
            b'f' => ReplicaIdentity::Full,
            b'd' => ReplicaIdentity::Default,
            b'i' => ReplicaIdentity::Index,
            _ => ReplicaIdentity::Nothing,
        })
    }

    fn name(&mut self) -> Result<String> {
        let length = self.0.iter().take_while(|byte| **byte != 0).count();
        let name = str::from_utf8(&self.take(length + 1)?[..length]);
        Ok(name.map_err(|_| unreadable("a name that is not UTF-8"))?.to_owned())
    }
}

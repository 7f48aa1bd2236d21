//! One event of a change stream, as a reader decodes it from PostgreSQL's log and as a JSON Lines sink writes it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use metasrv_types::Value;
use serde::de::{self, MapAccess, Visitor};
use serde::ser::{self, SerializeMap};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::Lsn;

/// In JSON it is one flat object, whose `event_type` says which other fields it has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangeEvent {
    #[serde(flatten)]
    pub event_type: EventType,
    pub lsn: Lsn,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, serde_json::Value>,
}

/// Times are microseconds since the Unix epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event_type", rename_all = "snake_case")]
pub enum EventType {
    Insert {
        #[serde(flatten)]
        table: Arc<EventTable>,
        data: EventRow,
    },
    Update {
        #[serde(flatten)]
        table: Arc<EventTable>,
        /// As much of the old row as the replica identity gives.
        old_data: Option<EventRow>,
        new_data: EventRow,
    },
    Delete {
        #[serde(flatten)]
        table: Arc<EventTable>,
        old_data: EventRow,
    },
    Begin {
        transaction_id: u32,
        /// Where the commit record starts.
        final_lsn: Lsn,
        commit_time_micros: i64,
    },
    Commit {
        commit_lsn: Lsn,
        end_lsn: Lsn,
        commit_time_micros: i64,
    },
    Truncate {
        /// Each as `schema.table`.
        tables: Vec<String>,
    },
    /// The shape of the table's rows from here on.
    Relation {
        #[serde(flatten)]
        table: Arc<EventTable>,
        columns: Vec<EventColumn>,
    },
    /// Names a type that is not built in, ahead of the relation that uses it.
    Type {
        type_oid: u32,
        schema: String,
        name: String,
    },
    /// The transaction was replayed from another server, where it committed at `origin_lsn`.
    Origin {
        name: String,
        origin_lsn: Lsn,
    },
    /// From `pg_logical_emit_message`.
    Message {
        transactional: bool,
        prefix: String,
        content: Vec<u8>,
    },
}

/// What all the events of one table share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventTable {
    pub schema: String,
    #[serde(rename = "table")]
    pub name: String,
    /// PostgreSQL's OID, or the id of a metasrv table.
    pub relation_oid: u64,
    pub replica_identity: ReplicaIdentity,
    pub key_columns: Vec<String>,
}

/// What an update or a delete tells of the old row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplicaIdentity {
    /// Its primary key.
    Default,
    Nothing,
    Full,
    /// The columns of a chosen unique index.
    Index,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventColumn {
    pub name: String,
    pub type_oid: u32,
    /// PostgreSQL's `atttypmod`: -1 for none.
    pub type_modifier: i32,
}

/// A row, which is a JSON object in the form of [`row_to_json`](metasrv_types::row_to_json).
///
/// JSON does not keep column types: what is read back is null, a boolean, a number or text. Rows are therefore equal
/// when their JSON is.
#[derive(Clone, Debug)]
pub struct EventRow {
    pub columns: Arc<[String]>,
    pub values: Vec<Value>,
}

impl ChangeEvent {
    pub fn new(event_type: EventType, lsn: Lsn) -> Self {
        Self { event_type, lsn, metadata: BTreeMap::new() }
    }

    pub fn insert(table: Arc<EventTable>, data: EventRow, lsn: Lsn) -> Self {
        Self::new(EventType::Insert { table, data }, lsn)
    }

    pub fn update(table: Arc<EventTable>, old_data: Option<EventRow>, new_data: EventRow, lsn: Lsn) -> Self {
        Self::new(EventType::Update { table, old_data, new_data }, lsn)
    }

    pub fn delete(table: Arc<EventTable>, old_data: EventRow, lsn: Lsn) -> Self {
        Self::new(EventType::Delete { table, old_data }, lsn)
    }

    pub fn truncate(tables: Vec<String>, lsn: Lsn) -> Self {
        Self::new(EventType::Truncate { tables }, lsn)
    }

    pub fn with_metadata(mut self, key: impl Into<String>, value: impl Into<serde_json::Value>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// The table of a row's event, or of a relation.
    pub fn table(&self) -> Option<&EventTable> {
        match &self.event_type {
            EventType::Insert { table, .. }
            | EventType::Update { table, .. }
            | EventType::Delete { table, .. }
            | EventType::Relation { table, .. } => Some(table),
            _ => None,
        }
    }

    pub fn key_columns(&self) -> Option<&[String]> {
        self.table().map(|table| table.key_columns.as_slice())
    }

    pub fn replica_identity(&self) -> Option<ReplicaIdentity> {
        self.table().map(|table| table.replica_identity)
    }

    /// The `event_type` of its JSON.
    pub fn event_type_str(&self) -> &'static str {
        match self.event_type {
            EventType::Insert { .. } => "insert",
            EventType::Update { .. } => "update",
            EventType::Delete { .. } => "delete",
            EventType::Begin { .. } => "begin",
            EventType::Commit { .. } => "commit",
            EventType::Truncate { .. } => "truncate",
            EventType::Relation { .. } => "relation",
            EventType::Type { .. } => "type",
            EventType::Origin { .. } => "origin",
            EventType::Message { .. } => "message",
        }
    }
}

impl EventRow {
    pub fn new(columns: Arc<[String]>, values: Vec<Value>) -> Self {
        Self { columns, values }
    }

    pub fn get(&self, column: &str) -> Option<&Value> {
        self.values.get(self.columns.iter().position(|name| name == column)?)
    }
}

impl PartialEq for EventRow {
    fn eq(&self, other: &Self) -> bool {
        let is_float = |value: &Value| matches!(value, Value::Real(_) | Value::Double(_));
        let same = |(a, b): (&Value, &Value)| {
            let (a_json, b_json) = (a.to_json(), b.to_json());
            // `real` and `double precision` turn to exponents at different sizes.
            a_json == b_json
                || is_float(a) && is_float(b) && a_json.parse::<f64>().is_ok_and(|a| b_json.parse() == Ok(a))
        };
        self.columns == other.columns
            && self.values.len() == other.values.len()
            && self.values.iter().zip(&other.values).all(same)
    }
}

impl Serialize for EventRow {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.values.len()))?;
        for (name, value) in self.columns.iter().zip(&self.values) {
            match value {
                Value::Integer(number) => map.serialize_entry(name, number)?,
                Value::Text(text) => map.serialize_entry(name, text)?,
                _ => map.serialize_entry(name, &RawValue::from_string(value.to_json()).map_err(ser::Error::custom)?)?,
            }
        }
        map.end()
    }
}

impl<'de> Deserialize<'de> for EventRow {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(RowVisitor)
    }
}

struct RowVisitor;

impl<'de> Visitor<'de> for RowVisitor {
    type Value = EventRow;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a row such as {\"id\": 1}")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<EventRow, A::Error> {
        use serde_json::Value as Json;
        let (mut columns, mut values) = (Vec::new(), Vec::new());
        while let Some((name, json)) = map.next_entry::<String, Json>()? {
            values.push(match json {
                Json::Null => Value::Null,
                Json::Bool(value) => Value::Boolean(value),
                Json::Number(number) => (number.as_i64().map(Value::Integer))
                    .or(number.as_f64().map(Value::Double))
                    .ok_or_else(|| de::Error::custom(format!("column {name:?}: {number} is out of range")))?,
                Json::String(text) => Value::Text(text),
                Json::Array(_) | Json::Object(_) => Value::Json(json.to_string()),
            });
            columns.push(name);
        }
        Ok(EventRow::new(columns.into(), values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use metasrv_types::{DataType, row_to_json};

    #[test]
    fn an_event_is_one_flat_object_with_rows_as_a_scan_prints_them() {
        let cells = [
            ("z", DataType::BigInt, "9223372036854775807"),
            ("total", DataType::Numeric(None), "1.50"),
            ("big", DataType::Real, "1e10"),
            ("odd", DataType::Double, "NaN"),
            ("a \"note\"", DataType::Text, "two\nlines"),
        ];
        let values = cells.iter().map(|(_, data_type, text)| Value::parse(data_type, text).unwrap());
        let row = EventRow::new(cells.iter().map(|cell| cell.0.to_owned()).collect(), values.collect());
        let scanned = row_to_json(cells.iter().map(|cell| cell.0), &row.values);
        let table = EventTable {
            schema: "public".into(),
            name: "orders".into(),
            relation_oid: 7,
            replica_identity: ReplicaIdentity::Full,
            key_columns: vec!["z".into()],
        };
        let event = ChangeEvent::insert(Arc::new(table), row, Lsn(0x1_0000_00AB)).with_metadata("snapshot", true);

        let json = serde_json::to_string(&event).unwrap();
        let head = r#""event_type":"insert","schema":"public","table":"orders","relation_oid":7"#;
        let identity = r#""replica_identity":"full","key_columns":["z"]"#;
        let tail = r#""lsn":"1/AB","metadata":{"snapshot":true}"#;
        assert_eq!(json, format!("{{{head},{identity},\"data\":{scanned},{tail}}}"));
        assert_eq!(serde_json::from_str::<ChangeEvent>(&json).unwrap(), event);
    }
}

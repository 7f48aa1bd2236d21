//! Names, with their defaults, and the other messages of `common.proto`.

use metasrv_types::{DEFAULT_DATABASE, DEFAULT_SCHEMA, QualifiedName, SchemaName};

use super::InvalidMessage;
use super::model::{Model, Result, expose};
use crate::v1;

fn or_default(part: String, default: &str) -> String {
    if part.is_empty() { default.to_owned() } else { part }
}

impl Model<v1::Name> for QualifiedName {
    fn encode(&self) -> v1::Name {
        v1::Name { database: self.database.clone(), schema: self.schema.clone(), name: self.name.clone() }
    }

    fn decode(v1::Name { database, schema, name }: v1::Name) -> Result<Self> {
        if name.is_empty() {
            return Err(InvalidMessage::new("a name is required"));
        }
        Ok(Self { database: or_default(database, DEFAULT_DATABASE), schema: or_default(schema, DEFAULT_SCHEMA), name })
    }
}
expose!(QualifiedName = v1::Name);

impl Model<v1::SchemaName> for SchemaName {
    fn encode(&self) -> v1::SchemaName {
        v1::SchemaName { database: self.database.clone(), schema: self.schema.clone() }
    }

    // The schema has no default, lest a forgotten field drop `public`.
    fn decode(v1::SchemaName { database, schema }: v1::SchemaName) -> Result<Self> {
        if schema.is_empty() {
            return Err(InvalidMessage::new("a schema is required"));
        }
        Ok(Self { database: or_default(database, DEFAULT_DATABASE), schema })
    }
}
expose!(SchemaName = v1::SchemaName);

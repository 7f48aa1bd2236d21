//! Tasks on sequences and enums.

use metasrv_types::{QualifiedName, TypeName};
use serde::{Deserialize, Serialize};

use crate::object::is_default;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CreateSequence {
    pub name: QualifiedName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_not_exists: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: SequenceOptions,
}

/// The clauses of `CREATE SEQUENCE` and `ALTER SEQUENCE`. One that is absent keeps its default, or its old value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SequenceOptions {
    #[serde(skip_serializing_if = "is_default")]
    pub data_type: Option<TypeName>,
    #[serde(skip_serializing_if = "is_default")]
    pub increment: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub min: Option<i64>,
    /// `NO MINVALUE`: back to the default.
    #[serde(skip_serializing_if = "is_default")]
    pub no_min: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub max: Option<i64>,
    /// `NO MAXVALUE`: back to the default.
    #[serde(skip_serializing_if = "is_default")]
    pub no_max: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub start: Option<i64>,
    /// A bare `RESTART`: the next value is the start value.
    #[serde(skip_serializing_if = "is_default")]
    pub restart: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub restart_with: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub cache: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub cycle: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub owned_by: Option<OwnedBy>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OwnedBy {
    None,
    Column { table: QualifiedName, column: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AlterSequence {
    pub name: QualifiedName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_exists: bool,
    pub action: SequenceAction,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SequenceAction {
    Options(Box<SequenceOptions>),
    /// `setval`: the next value is the one after `value` if `is_called`, and else `value` itself.
    SetValue {
        value: i64,
        is_called: bool,
    },
    Rename(String),
    SetSchema(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CreateEnum {
    pub name: QualifiedName,
    pub labels: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AlterEnum {
    pub name: QualifiedName,
    pub action: EnumAction,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EnumAction {
    AddValue { label: String, if_not_exists: bool, position: LabelPosition },
    RenameValue { from: String, to: String },
    Rename(String),
    SetSchema(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LabelPosition {
    #[default]
    Last,
    Before(String),
    After(String),
}

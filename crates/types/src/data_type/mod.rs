//! Column types: PostgreSQL's built-in types with their modifiers, arrays and enums.

mod builtin;
mod widening;

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{EnumId, QualifiedName, quote_identifier};

/// A resolved type. It holds all that is needed to check a value, so a datanode or client needs no catalog.
///
/// `Display` is PostgreSQL's `format_type` with an empty search path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DataType {
    Boolean,
    SmallInt,
    Integer,
    BigInt,
    Real,
    Double,
    /// Precision and scale.
    Numeric(Option<(u16, i16)>),
    Money,
    Text,
    Varchar(Option<u32>),
    /// Without a length this is `bpchar`; a plain `char` has length 1.
    Char(Option<u32>),
    Bytea,
    Date,
    /// This and the next four carry their digits of fractional seconds.
    Time(Option<u8>),
    TimeTz(Option<u8>),
    Timestamp(Option<u8>),
    TimestampTz(Option<u8>),
    Interval(Option<IntervalFields>, Option<u8>),
    Uuid,
    Json,
    Jsonb,
    Inet,
    Cidr,
    MacAddr,
    Bit(Option<u32>),
    VarBit(Option<u32>),
    /// A built-in type whose values are kept as text.
    Opaque(OpaqueType),
    /// The element is never an array: as in PostgreSQL, dimensions belong to values.
    Array(Box<DataType>),
    Enum(Arc<EnumRef>),
}

/// An enum type, with its labels in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnumRef {
    pub id: EnumId,
    pub name: QualifiedName,
    pub labels: Vec<String>,
}

/// A type as written. The planner resolves it to a built-in type or an enum.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TypeName {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
    /// Several words are joined by single spaces: `timestamp with time zone`, `interval day to second`.
    pub name: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub modifiers: Vec<i64>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub array_dimensions: u32,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

macro_rules! named {
    ($(#[$doc:meta])* $kind:ident { $($variant:ident = $name:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum $kind { $(#[serde(rename = $name)] $variant),* }

        impl $kind {
            /// How SQL spells it, in lower case.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// The inverse of [`Self::name`].
            pub fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }
        }
    };
}
pub(crate) use named;

named!(
    /// The fields that an interval type keeps.
    IntervalFields {
        Year = "year", Month = "month", Day = "day", Hour = "hour", Minute = "minute", Second = "second",
        YearToMonth = "year to month", DayToHour = "day to hour", DayToMinute = "day to minute",
        DayToSecond = "day to second", HourToMinute = "hour to minute", HourToSecond = "hour to second",
        MinuteToSecond = "minute to second",
    }
);

named!(
    /// The built-in types that metasrv keeps as text, and has no operators for.
    OpaqueType {
        TsVector = "tsvector", TsQuery = "tsquery", Xml = "xml", JsonPath = "jsonpath", Point = "point",
        Line = "line", Lseg = "lseg", Box = "box", Path = "path", Polygon = "polygon", Circle = "circle",
        Oid = "oid", Name = "name", Char = "\"char\"", Xid = "xid", Xid8 = "xid8", Tid = "tid", PgLsn = "pg_lsn",
        PgSnapshot = "pg_snapshot", TxidSnapshot = "txid_snapshot", MacAddr8 = "macaddr8", RegClass = "regclass",
        RegConfig = "regconfig", RegType = "regtype", RegProc = "regproc", RegRole = "regrole",
        RegNamespace = "regnamespace", Int4Range = "int4range", Int8Range = "int8range", NumRange = "numrange",
        TsRange = "tsrange", TsTzRange = "tstzrange", DateRange = "daterange", Int4MultiRange = "int4multirange",
        Int8MultiRange = "int8multirange", NumMultiRange = "nummultirange", TsMultiRange = "tsmultirange",
        TsTzMultiRange = "tstzmultirange", DateMultiRange = "datemultirange",
    }
);

impl OpaqueType {
    /// The type of the bounds, if this is a range or a multirange.
    pub fn range_bound(self) -> Option<DataType> {
        Some(match self {
            Self::Int4Range | Self::Int4MultiRange => DataType::Integer,
            Self::Int8Range | Self::Int8MultiRange => DataType::BigInt,
            Self::NumRange | Self::NumMultiRange => DataType::Numeric(None),
            Self::TsRange | Self::TsMultiRange => DataType::Timestamp(None),
            Self::TsTzRange | Self::TsTzMultiRange => DataType::TimestampTz(None),
            Self::DateRange | Self::DateMultiRange => DataType::Date,
            _ => return None,
        })
    }

    /// Whether equal values always have the same text. `[1.0,2)` and `[1,2)` are equal, and both are kept as written.
    pub fn has_one_spelling(self) -> bool {
        matches!(self, Self::Oid | Self::Name | Self::Char | Self::PgLsn | Self::MacAddr8)
            || self.range_bound().is_some_and(|bound| bound != DataType::Numeric(None))
    }
}

impl DataType {
    /// An array of this type. An array of arrays is the same type.
    pub fn array(self) -> Self {
        if matches!(self, Self::Array(_)) { self } else { Self::Array(Box::new(self)) }
    }

    /// The element of an array, or else the type itself.
    pub fn element(&self) -> &Self {
        if let Self::Array(element) = self { element } else { self }
    }

    /// The enum that this type is, or is an array of.
    pub fn enum_ref(&self) -> Option<&Arc<EnumRef>> {
        if let Self::Enum(reference) = self.element() { Some(reference) } else { None }
    }

    /// Like [`Self::enum_ref`], to follow a change of the enum.
    pub fn enum_ref_mut(&mut self) -> Option<&mut Arc<EnumRef>> {
        match self {
            Self::Enum(reference) => Some(reference),
            Self::Array(element) => element.enum_ref_mut(),
            _ => None,
        }
    }

    pub fn is_integer(&self) -> bool {
        self.integer_range().is_some()
    }

    /// The least and greatest value of an integer type.
    pub fn integer_range(&self) -> Option<(i64, i64)> {
        match self {
            Self::SmallInt => Some((i16::MIN.into(), i16::MAX.into())),
            Self::Integer => Some((i32::MIN.into(), i32::MAX.into())),
            Self::BigInt => Some((i64::MIN, i64::MAX)),
            _ => None,
        }
    }

    /// Whether this is `text`, `varchar` or `char`.
    pub fn is_string(&self) -> bool {
        matches!(self, Self::Text | Self::Varchar(_) | Self::Char(_))
    }

    /// The type without its length or precision.
    pub fn unconstrained(&self) -> Self {
        match self {
            Self::Numeric(_) => Self::Numeric(None),
            Self::Varchar(_) => Self::Varchar(None),
            Self::Char(_) => Self::Char(None),
            Self::Time(_) => Self::Time(None),
            Self::TimeTz(_) => Self::TimeTz(None),
            Self::Timestamp(_) => Self::Timestamp(None),
            Self::TimestampTz(_) => Self::TimestampTz(None),
            Self::Interval(..) => Self::Interval(None, None),
            Self::Bit(_) => Self::Bit(None),
            Self::VarBit(_) => Self::VarBit(None),
            Self::Array(element) => element.unconstrained().array(),
            other => other.clone(),
        }
    }

    /// The name that resolves back to this type.
    pub fn type_name(&self) -> TypeName {
        fn sized(name: &str, size: Option<impl Into<i64>>) -> TypeName {
            TypeName { modifiers: size.map(Into::into).into_iter().collect(), ..TypeName::new(name) }
        }
        match self {
            Self::Boolean => TypeName::new("boolean"),
            Self::SmallInt => TypeName::new("smallint"),
            Self::Integer => TypeName::new("integer"),
            Self::BigInt => TypeName::new("bigint"),
            Self::Real => TypeName::new("real"),
            Self::Double => TypeName::new("double precision"),
            Self::Numeric(None) => TypeName::new("numeric"),
            Self::Numeric(Some((precision, scale))) => {
                TypeName { modifiers: vec![(*precision).into(), (*scale).into()], ..TypeName::new("numeric") }
            }
            Self::Money => TypeName::new("money"),
            Self::Text => TypeName::new("text"),
            Self::Varchar(length) => sized("character varying", *length),
            Self::Char(None) => TypeName::new("bpchar"),
            Self::Char(length) => sized("character", *length),
            Self::Bytea => TypeName::new("bytea"),
            Self::Date => TypeName::new("date"),
            Self::Time(precision) => sized("time without time zone", *precision),
            Self::TimeTz(precision) => sized("time with time zone", *precision),
            Self::Timestamp(precision) => sized("timestamp without time zone", *precision),
            Self::TimestampTz(precision) => sized("timestamp with time zone", *precision),
            Self::Interval(None, precision) => sized("interval", *precision),
            Self::Interval(Some(fields), precision) => sized(&format!("interval {}", fields.name()), *precision),
            Self::Uuid => TypeName::new("uuid"),
            Self::Json => TypeName::new("json"),
            Self::Jsonb => TypeName::new("jsonb"),
            Self::Inet => TypeName::new("inet"),
            Self::Cidr => TypeName::new("cidr"),
            Self::MacAddr => TypeName::new("macaddr"),
            // A plain `bit` has length 1, so PostgreSQL writes the unbounded one in quotes.
            Self::Bit(None) => TypeName::new("\"bit\""),
            Self::Bit(length) => sized("bit", *length),
            Self::VarBit(length) => sized("bit varying", *length),
            Self::Opaque(opaque) => TypeName::new(opaque.name()),
            Self::Array(element) => TypeName { array_dimensions: 1, ..element.type_name() },
            Self::Enum(reference) => {
                TypeName { schema: Some(reference.name.schema.clone()), ..TypeName::new(&reference.name.name) }
            }
        }
    }
}

impl TypeName {
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Writes a built-in type's name, with the modifiers where the grammar wants them.
    fn write_builtin(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (head, tail) = self.name.split_at(self.name.find(" with").unwrap_or(self.name.len()));
        f.write_str(head)?;
        self.write_modifiers(f)?;
        f.write_str(tail)
    }

    fn write_user_defined(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(schema) = &self.schema {
            write!(f, "{}.", quote_identifier(schema))?;
        }
        f.write_str(&quote_identifier(&self.name))?;
        self.write_modifiers(f)
    }

    fn write_modifiers(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.modifiers.is_empty() {
            return Ok(());
        }
        write!(f, "({})", self.modifiers.iter().map(i64::to_string).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Array(element) => write!(f, "{element}[]"),
            Self::Enum(_) => self.type_name().write_user_defined(f),
            _ => self.type_name().write_builtin(f),
        }
    }
}

impl fmt::Display for TypeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Ok(Some(builtin)) = self.builtin() {
            return builtin.fmt(f);
        }
        self.write_user_defined(f)?;
        f.write_str(if self.array_dimensions > 0 { "[]" } else { "" })
    }
}

//! Which types can take another's values without changing them.

use super::DataType;

impl DataType {
    /// Whether every value of this type is a value of `to`, with the same text. An enum may gain labels.
    pub fn widens_to(&self, to: &Self) -> bool {
        use DataType::*;
        fn within<T: PartialOrd>(old: &Option<T>, new: &Option<T>) -> bool {
            new.is_none() || (old.is_some() && old <= new)
        }
        match (self, to) {
            (SmallInt, Integer | BigInt) | (Integer, BigInt) | (Varchar(_), Text) | (Text, Varchar(None)) => true,
            (Varchar(old), Varchar(new)) | (VarBit(old), VarBit(new)) => within(old, new),
            (Time(old), Time(new))
            | (TimeTz(old), TimeTz(new))
            | (Timestamp(old), Timestamp(new))
            | (TimestampTz(old), TimestampTz(new)) => within(old, new),
            (Numeric(_), Numeric(None)) => true,
            (Numeric(Some(old)), Numeric(Some(new))) => old.0 <= new.0 && old.1 == new.1,
            (Array(old), Array(new)) => old.widens_to(new),
            (Enum(old), Enum(new)) => {
                let mut labels = new.labels.iter();
                old.id == new.id && old.labels.iter().all(|label| labels.any(|kept| kept == label))
            }
            _ => self == to,
        }
    }

    /// Whether a column of this type can be fed the text of any value of `source`, which is text for an enum. The
    /// value may then be spelled otherwise.
    pub fn holds(&self, source: &Self) -> bool {
        use DataType::*;
        match (self, source) {
            _ if source.widens_to(self) || *self == source.unconstrained() => true,
            (_, Text) if self.enum_ref().is_some() => true,
            (Array(own), Array(source)) => own.holds(source),
            (Text | Varchar(None), _) | (Double, Real) | (Jsonb, Json) | (Json, Jsonb) => true,
            (Numeric(None), SmallInt | Integer | BigInt) => true,
            (Numeric(Some((digits, scale))), Numeric(Some((source_digits, source_scale)))) => {
                scale >= source_scale
                    && i32::from(*digits) - i32::from(*scale) >= i32::from(*source_digits) - i32::from(*source_scale)
            }
            _ => false,
        }
    }
}

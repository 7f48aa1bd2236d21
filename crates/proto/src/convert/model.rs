//! The one trait behind every conversion, and the macros that derive both directions from one list of fields.
//!
//! The macros name every field and variant on both sides, so one that is added to either side alone does not compile.

use std::sync::Arc;

use arcstr::ArcStr;
use metasrv_catalog::job::Lsn;
use metasrv_types::{
    ColumnId, EnumId, FragmentId, JobId, NodeId, ObjectId, RegionId, SequenceId, SourceId, StateTableId, TableId,
};

use super::InvalidMessage;

pub(crate) type Result<T> = std::result::Result<T, InvalidMessage>;

/// A model value that travels as `Wire`.
pub(crate) trait Model<Wire>: Sized {
    /// A oneof's own name appears in no request, so errors leave it out of their path.
    const IS_ONEOF: bool = false;

    fn encode(&self) -> Wire;
    fn decode(wire: Wire) -> Result<Self>;
}

/// Decodes a field, naming it in any error.
pub(crate) fn field<M: Model<W>, W>(name: &str, wire: W) -> Result<M> {
    M::decode(wire).map_err(|error| if M::IS_ONEOF { error } else { error.within(&field_name(name)) })
}

/// The protobuf name of a Rust field or variant.
pub(crate) fn field_name(rust: &str) -> String {
    let mut name = String::new();
    for letter in rust.trim_start_matches("r#").chars() {
        if letter.is_ascii_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}

macro_rules! scalars {
    ($($scalar:ty),*) => {$(
        impl Model<$scalar> for $scalar {
            fn encode(&self) -> Self {
                self.to_owned()
            }
            fn decode(wire: Self) -> Result<Self> {
                Ok(wire)
            }
        }
    )*};
}
scalars!(bool, u32, u64, i64, String);

macro_rules! ids {
    ($($id:ident($wire:ty)),*) => {$(
        impl Model<$wire> for $id {
            fn encode(&self) -> $wire {
                self.0
            }
            fn decode(wire: $wire) -> Result<Self> {
                Ok(Self(wire))
            }
        }
    )*};
}
ids!(ObjectId(u64), TableId(u64), SequenceId(u64), EnumId(u64), RegionId(u64), NodeId(u64), ColumnId(u32));
ids!(SourceId(u64), JobId(u64), FragmentId(u64), StateTableId(u64), Lsn(u64));

impl Model<String> for ArcStr {
    fn encode(&self) -> String {
        self.to_string()
    }
    fn decode(wire: String) -> Result<Self> {
        Ok(wire.into())
    }
}

impl Model<u32> for u8 {
    fn encode(&self) -> u32 {
        (*self).into()
    }
    fn decode(wire: u32) -> Result<Self> {
        wire.try_into().map_err(|_| InvalidMessage::new(format!("{wire} is too large")))
    }
}

impl<M: Model<W>, W> Model<Vec<W>> for Vec<M> {
    fn encode(&self) -> Vec<W> {
        self.iter().map(M::encode).collect()
    }
    fn decode(wire: Vec<W>) -> Result<Self> {
        let item = |(index, item)| M::decode(item).map_err(|error| error.within(&format!("[{index}]")));
        wire.into_iter().enumerate().map(item).collect()
    }
}

impl<M: Model<W>, W> Model<Option<W>> for Option<M> {
    const IS_ONEOF: bool = M::IS_ONEOF;

    fn encode(&self) -> Option<W> {
        self.as_ref().map(M::encode)
    }
    fn decode(wire: Option<W>) -> Result<Self> {
        wire.map(M::decode).transpose()
    }
}

macro_rules! pointers {
    ($($pointer:ident),*) => {$(
        impl<M: Model<W>, W> Model<W> for $pointer<M> {
            const IS_ONEOF: bool = M::IS_ONEOF;

            fn encode(&self) -> W {
                M::encode(self)
            }
            fn decode(wire: W) -> Result<Self> {
                M::decode(wire).map(Self::new)
            }
        }
    )*};
}
pointers!(Box, Arc);

/// Given `Model<Message>`, adds the public `From` and `TryFrom`, and lets the message be a field. An absent field
/// reads as an empty message.
macro_rules! expose {
    ($model:ty = $wire:ty) => {
        const _: () = {
            use $crate::convert::model::{Model, Result};

            impl Model<Option<$wire>> for $model {
                fn encode(&self) -> Option<$wire> {
                    Some(self.into())
                }
                fn decode(wire: Option<$wire>) -> Result<Self> {
                    wire.unwrap_or_default().try_into()
                }
            }
            impl From<&$model> for $wire {
                fn from(model: &$model) -> Self {
                    model.encode()
                }
            }
            impl TryFrom<$wire> for $model {
                type Error = $crate::InvalidMessage;
                fn try_from(wire: $wire) -> Result<Self> {
                    Self::decode(wire)
                }
            }
        };
    };
}

/// A struct and a message: `message!(Route = v1::Route { region as region_id, node as node_id })`.
/// The fields `without (a, b)` do not travel. `where check` runs a `fn(&Model) -> Result<()>` on what was decoded.
macro_rules! message {
    (
        $model:ty = $wire:ty { $($field:ident $(as $renamed:ident)?),* $(,)? }
        $(without ($($unsent:ident),*))? $(where $check:ident)?
    ) => {
        $crate::convert::model::message!(
            @pairs $model, $wire, ($($($unsent)*)?) $([$field $($renamed)? $field])* $($check)?
        );
    };
    (@pairs $model:ty, $wire:ty, ($($unsent:ident)*) $([$field:ident $name:ident $($unused:ident)?])* $($check:ident)?) => {
        const _: () = {
            use $crate::convert::model::{Model, Result, field};
            type Wire = $wire;

            impl Model<Wire> for $model {
                fn encode(&self) -> Wire {
                    Wire { $($name: self.$field.encode()),* }
                }
                fn decode(wire: Wire) -> Result<Self> {
                    let model = Self { $($field: field(stringify!($name), wire.$name)?,)* $($unsent: Default::default(),)* };
                    $($check(&model)?;)?
                    Ok(model)
                }
            }
        };
        $crate::convert::model::expose!($model = $wire);
    };
}

/// A plain enum and a protobuf enum with the same variants. `else Variant` is what an unspecified value means.
macro_rules! enumeration {
    ($model:ty = $wire:ty { $($variant:ident),* $(,)? } $(else $default:ident)?) => {
        const _: () = {
            use $crate::convert::model::{Model, Result};
            type Wire = $wire;

            impl From<$model> for Wire {
                fn from(model: $model) -> Self {
                    match model { $(<$model>::$variant => Self::$variant),* }
                }
            }
            impl Model<i32> for $model {
                fn encode(&self) -> i32 {
                    Wire::from(*self).into()
                }
                fn decode(wire: i32) -> Result<Self> {
                    match Wire::try_from(wire) {
                        $(Ok(Wire::$variant) => Ok(Self::$variant),)*
                        $(Ok(Wire::Unspecified) => Ok(Self::$default),)?
                        _ => {
                            let names = [$(Wire::$variant.as_str_name()),*].join(", ");
                            Err($crate::InvalidMessage::new(format!("must be one of {names}")))
                        }
                    }
                }
            }
        };
    };
}

/// An enum with data and the oneof `v1::module::Name`, which has the same variants:
///
/// | Written | Travels as |
/// |---|---|
/// | `Variant` | `google.protobuf.Empty` |
/// | `Variant(_)` | whatever its one field travels as |
/// | `Variant { a, b as c }` | the nested message `v1::module::Variant` |
///
/// `else Variant` adds a variant that travels as no field set.
macro_rules! oneof {
    (
        $model:ty = $module:ident $(::$path:ident)+ { $($variant:ident $(($hole:tt))? $({ $($fields:tt)* })?),* $(,)? }
        $(else $unset:ident)? $(without ($($unsent:ident),*))?
    ) => {
        const _: () = {
            use $crate::convert::model::{Model, Result, field_name, variant};
            use $crate::v1::$module$(::$path)+ as Wire;

            impl Model<Option<Wire>> for $model {
                const IS_ONEOF: bool = true;

                fn encode(&self) -> Option<Wire> {
                    match self {
                        $(variant!(pattern inner $variant $(($hole))? $({ $($fields)* })?) => Some(Wire::$variant(
                            variant!(encode inner $module $variant $(($hole))? $({ $($fields)* })?),
                        )),)*
                        $(Self::$unset => None,)?
                        $($(Self::$unsent(_) => None,)*)?
                    }
                }

                #[allow(unreachable_patterns)]
                fn decode(wire: Option<Wire>) -> Result<Self> {
                    match wire {
                        $(Some(Wire::$variant(inner)) => {
                            let decode = || Ok(variant!(decode inner $variant $(($hole))? $({ $($fields)* })?));
                            decode().map_err(|error: $crate::InvalidMessage| {
                                error.within(&field_name(stringify!($variant)))
                            })
                        })*
                        $(None => Ok(Self::$unset),)?
                        None => {
                            let names = [$(stringify!($variant)),*].map(field_name).join(", ");
                            Err($crate::InvalidMessage::new(format!("set one of {names}")))
                        }
                    }
                }
            }
        };
    };
}

/// The parts of one variant of a [`oneof!`].
macro_rules! variant {
    (pattern $inner:ident $variant:ident) => { Self::$variant };
    (pattern $inner:ident $variant:ident (_)) => { Self::$variant($inner) };
    (pattern $inner:ident $variant:ident { $($field:ident $(as $name:ident)?),* }) => {
        Self::$variant { $($field),* }
    };

    (encode $inner:ident $module:ident $variant:ident) => { () };
    (encode $inner:ident $module:ident $variant:ident (_)) => { $inner.encode() };
    (encode $inner:ident $module:ident $variant:ident { $($field:ident $(as $name:ident)?),* }) => {
        variant!(encode $module $variant $([$field $($name)? $field])*)
    };
    (encode $module:ident $variant:ident $([$field:ident $name:ident $($unused:ident)?])*) => {
        // prost boxes the recursive ones.
        $crate::v1::$module::$variant { $($name: $field.encode()),* }.into()
    };

    (decode $inner:ident $variant:ident) => {{ let () = $inner; Self::$variant }};
    (decode $inner:ident $variant:ident (_)) => { Self::$variant(Model::decode($inner)?) };
    (decode $inner:ident $variant:ident { $($field:ident $(as $name:ident)?),* }) => {
        variant!(decode $inner $variant $([$field $($name)? $field])*)
    };
    (decode $inner:ident $variant:ident $([$field:ident $name:ident $($unused:ident)?])*) => {
        Self::$variant { $($field: $crate::convert::model::field(stringify!($name), $inner.$name)?),* }
    };
}

/// An enum with data and a message that holds nothing but its [`oneof!`]: `wrapper!(Task = v1::Task { task })`.
macro_rules! wrapper {
    ($model:ty = $wire:ty { $oneof:ident }) => {
        const _: () = {
            use $crate::convert::model::{Model, Result};
            type Wire = $wire;

            impl Model<Wire> for $model {
                fn encode(&self) -> Wire {
                    Wire { $oneof: self.encode() }
                }
                fn decode(wire: Wire) -> Result<Self> {
                    Self::decode(wire.$oneof)
                }
            }
        };
        $crate::convert::model::expose!($model = $wire);
    };
}

pub(crate) use {enumeration, expose, message, oneof, variant, wrapper};

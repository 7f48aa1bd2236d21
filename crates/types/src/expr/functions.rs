//! Binds calls of the functions that metasrv evaluates, and says how far a result may vary.

use std::cmp::Ordering;

use super::bind::{Binder, Operand};
use super::evaluate::Node;
use super::operators::is_foreign;
use super::scalar::{SIGNATURES, Scalar, Signature};
use super::{Expr, IsTest, SpecialForm, ValueKeyword};
use crate::value::calendar::{self, SECOND_MICROS};
use crate::value::datetime::relative_days;
use crate::value::error::Result;
use crate::{CastContext, DataType, Value, ValueError, quote_identifier};

/// How far a result may vary for one row.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stability {
    Immutable,
    Stable,
    Volatile,
}

/// The stability of one node, whatever its operands.
pub(super) fn stability(expr: &Expr) -> Stability {
    match expr {
        Expr::NextVal(_) | Expr::NextValText { .. } => Stability::Volatile,
        Expr::Function { name, .. } => match name.as_str() {
            "gen_random_uuid" | "uuid_generate_v1" | "uuid_generate_v1mc" | "uuid_generate_v4" | "uuidv4"
            | "uuidv7" | "random" | "clock_timestamp" | "timeofday" | "nextval" | "currval" | "lastval" | "setval" => {
                Stability::Volatile
            }
            "now"
            | "transaction_timestamp"
            | "statement_timestamp"
            | "current_setting"
            | "current_database"
            | "current_schema"
            | "txid_current"
            | "to_char"
            | "to_date"
            | "concat"
            | "concat_ws" => Stability::Stable,
            _ => Stability::Immutable,
        },
        Expr::Keyword { .. } => Stability::Stable,
        _ if clock_reading(expr).is_some() => Stability::Stable,
        _ => Stability::Immutable,
    }
}

/// A value that derives from the current time.
#[derive(Clone, Debug)]
pub(super) struct ClockReading {
    pub data_type: DataType,
    /// If set, the midnight this many days after today's.
    days: Option<i64>,
}

impl ClockReading {
    /// The reading that `'now'`, `'today'` and the like stand for.
    pub(super) fn from_word(word: &str, data_type: &DataType) -> Option<Self> {
        relative_days(data_type, word).map(|days| Self { data_type: data_type.clone(), days })
    }

    pub(super) fn at(&self, mut now: Value) -> Result<Value> {
        if let (Value::TimestampTz(micros), Some(days)) = (&mut now, self.days) {
            *micros = calendar::timestamp(i64::from(calendar::timestamp_to_date(*micros)) + days, 0)?;
        }
        now.cast(&DataType::TimestampTz(None), &self.data_type, CastContext::Explicit)
    }
}

fn is_builtin(schema: Option<&str>) -> bool {
    schema.is_none_or(|schema| schema == "pg_catalog")
}

/// What the node reads from the clock, if that is all it does.
pub(super) fn clock_reading(expr: &Expr) -> Option<ClockReading> {
    let data_type = match expr {
        Expr::Function { schema, name, args } if is_builtin(schema.as_deref()) && args.is_empty() => {
            let names = ["now", "transaction_timestamp", "statement_timestamp", "clock_timestamp"];
            names.contains(&name.as_str()).then_some(DataType::TimestampTz(None))?
        }
        Expr::Keyword { keyword, precision } => match keyword {
            ValueKeyword::CurrentTimestamp => DataType::TimestampTz(precision.map(|digits| digits.min(6))),
            ValueKeyword::LocalTimestamp => DataType::Timestamp(precision.map(|digits| digits.min(6))),
            ValueKeyword::CurrentTime => DataType::TimeTz(precision.map(|digits| digits.min(6))),
            ValueKeyword::LocalTime => DataType::Time(precision.map(|digits| digits.min(6))),
            ValueKeyword::CurrentDate => DataType::Date,
            _ => return None,
        },
        // Old schemas write ('now'::text)::timestamp.
        Expr::Cast { expr, to } => {
            let word = match &**expr {
                Expr::Cast { expr, to } if to.data_type() == Some(DataType::Text) => expr,
                _ => expr,
            };
            let Expr::String(word) = &**word else { return None };
            return ClockReading::from_word(word, &to.data_type()?);
        }
        _ => return None,
    };
    Some(ClockReading { data_type, days: None })
}

fn type_names(args: &[Operand<'_>]) -> String {
    let name_of = |arg: &Operand<'_>| arg.data_type().map_or("unknown".to_owned(), |t| t.unconstrained().to_string());
    args.iter().map(name_of).collect::<Vec<_>>().join(", ")
}

fn no_function(name: &str, args: &[Operand<'_>]) -> ValueError {
    ValueError::invalid(format!("function {name}({}) does not exist; check its arguments", type_names(args)))
}

impl<'a> Binder<'a> {
    pub(super) fn function(&mut self, schema: Option<&str>, name: &str, args: &'a [Expr]) -> Result<Operand<'a>> {
        // uuid-ossp's generator lives in whichever schema the extension was put.
        if args.is_empty() && matches!(name, "gen_random_uuid" | "uuid_generate_v4") {
            return Ok(Operand::Typed(Node::RandomUuid, DataType::Uuid));
        }
        let what = format!("the function {}()", quote_identifier(name));
        match (name, args) {
            _ if !is_builtin(schema) => self.only_record(&what, args.iter().collect()),
            ("coalesce", [_, ..]) => self.choice("COALESCE", args, Node::Coalesce),
            ("greatest", [_, ..]) => self.choice("GREATEST", args, |nodes| Node::Extreme(Ordering::Greater, nodes)),
            ("least", [_, ..]) => self.choice("LEAST", args, |nodes| Node::Extreme(Ordering::Less, nodes)),
            ("nullif", [left, right]) => self.null_if(left, right),
            ("timezone", [zone, value]) => self.at_time_zone(value, zone),
            ("count" | "sum" | "avg" | "min" | "max" | "array_agg" | "string_agg", _) => {
                Err(ValueError::invalid(format!("the aggregate function {name}() is not allowed here")))
            }
            ("date_part", [field, value]) => self.epoch(&what, field, value, DataType::Double),
            ("date_trunc", [field, value]) => self.date_trunc(field, value),
            ("cardinality", [array]) => self.cardinality(array),
            ("num_nulls" | "num_nonnulls", [_, ..]) => self.count_nulls(args, name == "num_nonnulls"),
            ("random", []) => Ok(Operand::Typed(Node::Random, DataType::Double)),
            ("uuidv4", []) => Ok(Operand::Typed(Node::RandomUuid, DataType::Uuid)),
            ("uuidv7", []) => Ok(Operand::Typed(Node::TimedUuid, DataType::Uuid)),
            ("now" | "gen_random_uuid" | "coalesce" | "nullif" | "greatest" | "least", _) => {
                Err(no_function(name, &self.bind_all(args)?))
            }
            _ => self.bind_all(args).and_then(|args| self.call(&what, name, args)),
        }
    }

    pub(super) fn special(&mut self, form: SpecialForm, args: &'a [Expr]) -> Result<Operand<'a>> {
        let what = form.name().to_uppercase();
        let name = match (form, args) {
            (SpecialForm::AtTimeZone, [value, zone]) => return self.at_time_zone(value, zone),
            (SpecialForm::Extract, [field, value]) => return self.epoch(&what, field, value, DataType::Numeric(None)),
            (SpecialForm::Position, [part, text]) => {
                return self.bind_all([text, part]).and_then(|args| self.call(&what, "strpos", args));
            }
            (SpecialForm::Substring, _) => "substring",
            (SpecialForm::TrimBoth, _) => "btrim",
            (SpecialForm::TrimLeading, _) => "ltrim",
            (SpecialForm::TrimTrailing, _) => "rtrim",
            _ => return self.only_record(&what, args.iter().collect()),
        };
        self.bind_all(args).and_then(|args| self.call(&what, name, args))
    }

    /// Calls one of the [`SIGNATURES`]. PostgreSQL has more overloads of most, so a mismatch is seldom a sure mistake.
    pub(super) fn call(&mut self, what: &str, name: &str, args: Vec<Operand<'a>>) -> Result<Operand<'a>> {
        let is_literal = |arg: &Operand| matches!(arg, Operand::Literal(_));
        // With a literal, `substring` takes a regular expression, and the operators of json are ambiguous.
        let is_another = match name {
            "substring" => args.iter().skip(1).any(is_literal),
            "->" | "->>" | "?" => args.first().is_some_and(is_literal),
            _ => false,
        };
        if is_another || args.iter().any(is_foreign) || SIGNATURES.iter().all(|(names, ..)| !names.contains(&name)) {
            return Ok(self.unsupported(what, None));
        }
        let Some((_, parameters, result, scalar)) = resolve(name, &args) else {
            return match (name, &args[..]) {
                ("lower" | "upper" | "md5" | "abs" | "char_length" | "character_length", _) => {
                    Err(no_function(name, &args))
                }
                ("length" | "octet_length", [Operand::Typed(_, of)])
                    if !matches!(of, DataType::Bit(_) | DataType::VarBit(_)) =>
                {
                    Err(no_function(name, &args))
                }
                _ => Ok(self.unsupported(format!("{what} on ({})", type_names(&args)), None)),
            };
        };
        let scalar = match scalar {
            Scalar::Lower(_) => Scalar::Lower(self.locale(what)),
            Scalar::Upper(_) => Scalar::Upper(self.locale(what)),
            other => *other,
        };
        let nodes = args.into_iter().zip(*parameters).map(|(arg, to)| self.implicit(arg, to));
        Ok(Operand::call(scalar, result.clone(), nodes.collect::<Result<_>>()?))
    }

    /// The other fields depend on the time zone, or on a calendar's rules.
    fn epoch(&mut self, what: &str, field: &'a Expr, value: &'a Expr, result: DataType) -> Result<Operand<'a>> {
        Ok(match (self.field(field)?.as_deref(), self.bind(value)?) {
            (Some("epoch"), Operand::Typed(node, DataType::Timestamp(_) | DataType::TimestampTz(_))) => {
                Operand::call(Scalar::Epoch(result != DataType::Double), result, vec![node])
            }
            _ => self.unsupported(format!("{what} for anything but the epoch of a timestamp"), None),
        })
    }

    fn date_trunc(&mut self, field: &'a Expr, value: &'a Expr) -> Result<Operand<'a>> {
        let (field, value) = (self.field(field)?, self.bind(value)?);
        // Time zones differ by whole seconds.
        let unit = match (field.as_deref().map(|field| field.strip_suffix('s').unwrap_or(field)), value.data_type()) {
            (Some("millisecond"), Some(DataType::Timestamp(_) | DataType::TimestampTz(_))) => SECOND_MICROS / 1000,
            (Some("second"), Some(DataType::Timestamp(_) | DataType::TimestampTz(_))) => SECOND_MICROS,
            (Some("minute"), Some(DataType::Timestamp(_))) => calendar::MINUTE_MICROS,
            (Some("hour"), Some(DataType::Timestamp(_))) => calendar::HOUR_MICROS,
            (Some("day"), Some(DataType::Timestamp(_))) => calendar::DAY_MICROS,
            _ => return Ok(self.unsupported("the function date_trunc() for this field and type", None)),
        };
        let Operand::Typed(node, data_type) = value else { return Ok(value) };
        Ok(Operand::call(Scalar::Truncate(unit), data_type.unconstrained(), vec![node]))
    }

    /// The name of a field of a timestamp, if it is a constant.
    fn field(&mut self, field: &'a Expr) -> Result<Option<String>> {
        let node = self.bind(field).and_then(|field| self.implicit(field, &DataType::Text))?;
        Ok(self.fold(node).and_then(|name| name.to_text()).map(|name| name.to_ascii_lowercase()))
    }

    fn cardinality(&mut self, array: &'a Expr) -> Result<Operand<'a>> {
        Ok(match self.bind(array)? {
            Operand::Typed(node, DataType::Array(_)) => {
                Operand::call(Scalar::Cardinality, DataType::Integer, vec![node])
            }
            _ => self.unsupported("the function cardinality() on anything but an array", None),
        })
    }

    fn count_nulls(&mut self, args: &'a [Expr], negated: bool) -> Result<Operand<'a>> {
        let test = |node| if negated { Node::Not(Box::new(node)) } else { node };
        let tests = args.iter().map(|arg| self.is(arg, IsTest::Null).map(test)).collect::<Result<_>>()?;
        Ok(Operand::call(Scalar::CountTrue, DataType::Integer, tests))
    }

    fn choice(&mut self, name: &str, args: &'a [Expr], node: impl FnOnce(Vec<Node>) -> Node) -> Result<Operand<'a>> {
        let operands = self.bind_all(args)?;
        let (nodes, Some(common)) = self.unify(name, operands)? else { return Ok(Operand::Unchecked) };
        let node = node(nodes);
        let has_no_order = matches!(common.element(), DataType::Json | DataType::Jsonb | DataType::Opaque(_));
        if has_no_order && matches!(node, Node::Extreme(..)) {
            self.unsupported(format!("{name} on {common}"), None);
        } else if common.element().is_string() && matches!(node, Node::Extreme(..)) {
            self.locale(name);
        }
        Ok(Operand::Typed(node, common))
    }

    fn null_if(&mut self, left: &'a Expr, right: &'a Expr) -> Result<Operand<'a>> {
        let (left, right) = (self.bind(left)?, self.bind(right)?);
        let Some(common) = self.comparable("=", &left, &right)? else { return Ok(Operand::Unchecked) };
        // The result has the type that the operator takes on its left, and some operators take mixed types.
        let family = |data_type: &DataType| match data_type {
            DataType::SmallInt | DataType::Integer | DataType::BigInt => Some(DataType::BigInt),
            DataType::Real | DataType::Double => Some(DataType::Double),
            DataType::Date | DataType::Timestamp(_) | DataType::TimestampTz(_) => Some(DataType::Date),
            _ => None,
        };
        let own = left.data_type().filter(|own| family(own).is_some() && family(own) == family(&common));
        let result = own.map_or(common, DataType::unconstrained);
        let left = Operand::Typed(self.implicit(left, &result)?, result.clone());
        let node = self.sharing(left, |binder, left| {
            let equal = binder.compare("=", left.clone(), right)?;
            Ok(Node::Case(vec![(equal, Node::Constant(Value::Null))], Box::new(binder.implicit(left, &result)?)))
        })?;
        Ok(Operand::Typed(node, result))
    }

    fn at_time_zone(&mut self, value: &'a Expr, zone: &'a Expr) -> Result<Operand<'a>> {
        let (value, zone) = (self.bind(value)?, self.bind(zone)?);
        let (from, to) = (DataType::TimestampTz(None), DataType::Timestamp(None));
        let (from, to) = match (value.data_type(), zone.data_type()) {
            (Some(DataType::Time(_) | DataType::TimeTz(_)), _)
            | (_, Some(DataType::Interval(..) | DataType::Time(_))) => {
                return Ok(self.unsupported("AT TIME ZONE with a time or an interval", None));
            }
            _ if value.is_unchecked() => return Ok(Operand::Unchecked),
            (Some(DataType::Timestamp(_)), _) => (to, from),
            _ => (from, to),
        };
        let args = vec![self.implicit(value, &from)?, self.implicit(zone, &DataType::Text)?];
        Ok(Operand::call(Scalar::AtTimeZone, to, args))
    }
}

/// The overload that PostgreSQL would pick: one whose parameters the arguments have, or else can be cast to.
fn resolve(name: &str, args: &[Operand<'_>]) -> Option<&'static Signature> {
    let find = |fits: fn(&DataType, &DataType) -> bool| {
        SIGNATURES.iter().find(|(names, parameters, ..)| {
            let takes = |(arg, to): (&Operand, _)| arg.data_type().is_none_or(|from| fits(from, to));
            names.contains(&name) && parameters.len() == args.len() && args.iter().zip(*parameters).all(takes)
        })
    };
    find(DataType::same_base).or_else(|| find(|from, to| from.can_cast(to, CastContext::Implicit)))
}

//! The functions that metasrv knows: a few that it evaluates, and a few more whose types it checks.

use std::cmp::Ordering;

use super::bind::{Binder, Operand};
use super::evaluate::Node;
use super::{Expr, SpecialForm, ValueKeyword};
use crate::value::calendar::{self, SECOND_MICROS};
use crate::value::datetime::{Zone, relative_days};
use crate::value::error::{Result, check_size, excerpt, overflow};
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
            "gen_random_uuid" | "uuid_generate_v1" | "uuid_generate_v1mc" | "uuid_generate_v4" | "random"
            | "clock_timestamp" | "timeofday" | "nextval" | "currval" | "lastval" | "setval" => Stability::Volatile,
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

/// A function that gives NULL for any NULL argument.
#[derive(Clone, Copy, Debug)]
pub(super) enum Scalar {
    Concatenate,
    AtTimeZone,
}

impl Scalar {
    pub(super) fn apply(self, args: &[Value]) -> Result<Value> {
        match (self, args) {
            (Self::Concatenate, [Value::Text(left), Value::Text(right)]) => {
                check_size(left.len() + right.len())?;
                Ok(Value::Text(format!("{left}{right}")))
            }
            (Self::AtTimeZone, [Value::Timestamp(local), Value::Text(zone)]) => {
                shift(*local, zone, |zone| Some(-zone.offset_at_local(*local)?)).map(Value::TimestampTz)
            }
            (Self::AtTimeZone, [Value::TimestampTz(utc), Value::Text(zone)]) => {
                shift(*utc, zone, |zone| zone.offset_at(*utc)).map(Value::Timestamp)
            }
            _ => Err(ValueError::invalid("the row's values do not have the types of its columns")),
        }
    }
}

fn shift(micros: i64, zone: &str, seconds: impl FnOnce(Zone) -> Option<i32>) -> Result<i64> {
    if calendar::is_infinite(micros) {
        return Ok(micros);
    }
    let zone = Zone::named(zone).ok_or_else(|| ValueError::unsupported(format!("the time zone {}", excerpt(zone))))?;
    let seconds = seconds(zone).ok_or_else(|| overflow("timestamp"))?;
    calendar::timestamp(0, micros.saturating_add(i64::from(seconds) * SECOND_MICROS))
}

fn no_function(name: &str, args: &[Operand<'_>]) -> ValueError {
    let name_of = |arg: &Operand<'_>| arg.data_type().map_or("unknown".to_owned(), |t| t.unconstrained().to_string());
    let types = args.iter().map(name_of).collect::<Vec<_>>().join(", ");
    ValueError::invalid(format!("function {name}({types}) does not exist; check its arguments"))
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
            _ => {
                self.unsupported(&what, None);
                let result = result_type(name, &self.bind_all(args)?)?;
                Ok(self.unsupported(what, result))
            }
        }
    }

    pub(super) fn special(&mut self, form: SpecialForm, args: &'a [Expr]) -> Result<Operand<'a>> {
        match (form, args) {
            (SpecialForm::AtTimeZone, [value, zone]) => self.at_time_zone(value, zone),
            _ => self.only_record(&form.name().to_uppercase(), args.iter().collect()),
        }
    }

    fn choice(&mut self, name: &str, args: &'a [Expr], node: impl FnOnce(Vec<Node>) -> Node) -> Result<Operand<'a>> {
        let operands = self.bind_all(args)?;
        let (nodes, Some(common)) = self.unify(name, operands)? else { return Ok(Operand::Unchecked) };
        let node = node(nodes);
        let has_no_order = matches!(common.element(), DataType::Json | DataType::Jsonb | DataType::Opaque(_));
        if has_no_order && matches!(node, Node::Extreme(..)) {
            self.unsupported(format!("{name} on {common}"), None);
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
        Ok(Operand::Typed(Node::Call(Scalar::AtTimeZone, args), to))
    }
}

/// The result type of a common function that metasrv does not evaluate, or `None` if it cannot tell.
fn result_type(name: &str, args: &[Operand<'_>]) -> Result<Option<DataType>> {
    use DataType::*;
    let first = args.first().and_then(Operand::data_type);
    if args.iter().any(|arg| arg.is_unchecked() || matches!(arg.data_type(), Some(Opaque(_)))) {
        return Ok(None);
    }
    let is_text = first.is_none_or(DataType::is_string);
    let result = match (name, args.len()) {
        ("random", 0) => Some(Double),
        ("lower" | "upper" | "initcap", 1) => is_text.then_some(Text),
        ("md5", 1) => (is_text || first == Some(&Bytea)).then_some(Text),
        ("char_length" | "character_length", 1) => is_text.then_some(Integer),
        ("length" | "octet_length", 1) => {
            (is_text || matches!(first, Some(Bytea | Bit(_) | VarBit(_)))).then_some(Integer)
        }
        ("abs", 1) => first.map_or(Some(Double), |number| number.number_rank().map(|_| number.unconstrained())),
        ("now" | "gen_random_uuid" | "coalesce" | "nullif" | "greatest" | "least", _) => None,
        _ => return Ok(None),
    };
    result.map(Some).ok_or_else(|| no_function(name, args))
}

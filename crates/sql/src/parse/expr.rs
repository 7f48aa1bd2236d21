//! sqlparser's expressions to the catalog's. Every field of a node is either carried over or refused.

use metasrv_types::{
    Expr, IsTest, LikeKind, MAX_EXPR_DEPTH, QualifiedName, SpecialForm, TypeName, ValueKeyword, split_name,
};
use sqlparser::ast::{self, BinaryOperator, Expr as Sql};
use sqlparser::tokenizer::Location;

use super::Session;
use super::words::fold;
use crate::error::{Refusal, Result, excerpt};

pub(super) fn lower(expr: &Sql, session: &Session) -> Result<Expr> {
    Lowering { session, depth: 0 }.expr(expr)
}

pub(super) fn value_keyword(word: &str) -> Option<ValueKeyword> {
    ValueKeyword::from_name(&word.to_ascii_lowercase())
}

/// The caller knows where the whole expression starts, and fills that in.
fn unsupported<T>(what: impl std::fmt::Display) -> Result<T> {
    Err(Refusal::unsupported(Location::empty(), what))
}

fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Refusal::syntax(Location::empty(), message))
}

#[derive(Clone, Copy)]
struct Lowering<'a> {
    session: &'a Session<'a>,
    depth: usize,
}

impl Lowering<'_> {
    fn deeper(self) -> Self {
        Self { depth: self.depth + 1, ..self }
    }

    fn expr(self, expr: &Sql) -> Result<Expr> {
        if self.depth >= MAX_EXPR_DEPTH {
            return Err(Refusal::too_deep(Location::empty()));
        }
        self.deeper().operand(bare(expr))
    }

    fn boxed(self, expr: &Sql) -> Result<Box<Expr>> {
        self.expr(expr).map(Box::new)
    }

    fn optional(self, expr: &Option<Box<Sql>>) -> Result<Option<Box<Expr>>> {
        expr.as_deref().map(|expr| self.boxed(expr)).transpose()
    }

    fn list<'e>(self, exprs: impl IntoIterator<Item = &'e Sql>) -> Result<Vec<Expr>> {
        exprs.into_iter().map(|expr| self.expr(expr)).collect()
    }

    fn operand(self, expr: &Sql) -> Result<Expr> {
        match expr {
            Sql::Value(value) => literal(&value.value),
            Sql::Identifier(ident) => Ok(Expr::Column(name(ident))),
            Sql::CompoundIdentifier(parts) if parts.len() <= 4 => self.qualified_column(parts),
            Sql::Cast { kind: _, expr, data_type, format: None } => {
                Ok(self.expr(expr)?.cast_named(self.session.qualify_type(type_name(data_type)?)))
            }
            Sql::UnaryOp { op, expr } => self.unary(op, expr),
            Sql::BinaryOp { op: op @ BinaryOperator::And, .. } => self.chain(op, expr).map(Expr::And),
            Sql::BinaryOp { op: op @ BinaryOperator::Or, .. } => self.chain(op, expr).map(Expr::Or),
            Sql::BinaryOp { left, op, right } => self.binary(left, operator(op)?, right),
            Sql::Function(function) => self.function(function),
            Sql::Case { case_token: _, end_token: _, operand, conditions, else_result } => {
                let inner = self.deeper();
                let branch =
                    |ast::CaseWhen { condition, result }: &_| Ok((inner.expr(condition)?, inner.expr(result)?));
                let branches = conditions.iter().map(branch).collect::<Result<_>>()?;
                Ok(Expr::Case { operand: inner.optional(operand)?, branches, otherwise: inner.optional(else_result)? })
            }
            Sql::Array(ast::Array { elem, named: _ }) => self.list(elem).map(Expr::Array),
            Sql::Tuple(fields) => self.list(fields).map(Expr::Row),
            Sql::CompoundFieldAccess { root, access_chain } => self.subscripts(root, access_chain),
            Sql::Collate { expr, collation } => {
                Ok(Expr::Collate { expr: self.boxed(expr)?, collation: builtin_name(names(collation)?, "collation")? })
            }
            _ => self.predicate(expr),
        }
    }

    /// An expression sees one table, so a qualifier adds nothing.
    fn qualified_column(self, parts: &[ast::Ident]) -> Result<Expr> {
        let mut qualifier: Vec<_> = parts.iter().map(name).collect();
        let column = qualifier.pop().unwrap_or_default();
        match &self.session.row_name {
            Some(row) if !row.ends_with(&qualifier) => {
                let (written, row) = (qualifier.join("."), row.last().map_or("", String::as_str));
                invalid(format!("{written} is not the table that is updated: write {row}.{column}, or just {column}"))
            }
            _ => Ok(Expr::Column(column)),
        }
    }

    fn predicate(self, expr: &Sql) -> Result<Expr> {
        let is = |expr, test, negated| Ok(Expr::Is { expr: self.boxed(expr)?, test, negated });
        let distinct =
            |left, right, negated| Ok(Expr::Distinct { left: self.boxed(left)?, right: self.boxed(right)?, negated });
        match expr {
            Sql::IsNull(expr) => is(expr, IsTest::Null, false),
            Sql::IsNotNull(expr) => is(expr, IsTest::Null, true),
            Sql::IsTrue(expr) => is(expr, IsTest::True, false),
            Sql::IsNotTrue(expr) => is(expr, IsTest::True, true),
            Sql::IsFalse(expr) => is(expr, IsTest::False, false),
            Sql::IsNotFalse(expr) => is(expr, IsTest::False, true),
            Sql::IsUnknown(expr) => is(expr, IsTest::Unknown, false),
            Sql::IsNotUnknown(expr) => is(expr, IsTest::Unknown, true),
            Sql::IsDistinctFrom(left, right) => distinct(left, right, false),
            Sql::IsNotDistinctFrom(left, right) => distinct(left, right, true),
            Sql::In { expr, target: ast::InTarget::List(list), negated, global: false } => {
                Ok(Expr::In { expr: self.boxed(expr)?, list: self.list(list)?, negated: *negated })
            }
            Sql::Between { expr, negated, low, high } => {
                let (low, symmetric) = match &**low {
                    Sql::Prefixed { prefix, value } if prefix.value == "SYMMETRIC" => (value, true),
                    _ => (low, false),
                };
                let (expr, low, high) = (self.boxed(expr)?, self.boxed(low)?, self.boxed(high)?);
                Ok(Expr::Between { expr, low, high, negated: *negated, symmetric })
            }
            Sql::Like { negated, any: false, expr, pattern, escape_char } => {
                self.like(LikeKind::Like, expr, pattern, escape_char, *negated)
            }
            Sql::ILike { negated, any: false, expr, pattern, escape_char } => {
                self.like(LikeKind::ILike, expr, pattern, escape_char, *negated)
            }
            Sql::SimilarTo { negated, expr, pattern, escape_char } => {
                self.like(LikeKind::SimilarTo, expr, pattern, escape_char, *negated)
            }
            _ => self.special(expr),
        }
    }

    fn binary(self, left: &Sql, op: String, right: &Sql) -> Result<Expr> {
        Ok(match right {
            Sql::Prefixed { prefix, value } => {
                Expr::Quantified { op, left: self.boxed(left)?, array: self.boxed(value)?, all: prefix.value == "ALL" }
            }
            _ => Expr::binary(self.expr(left)?, op, self.expr(right)?),
        })
    }

    fn like(self, kind: LikeKind, expr: &Sql, pattern: &Sql, escape: &Option<Box<Sql>>, negated: bool) -> Result<Expr> {
        if let (LikeKind::Like | LikeKind::ILike, Sql::Prefixed { .. }, None) = (kind, pattern, escape) {
            let op = format!("{}~~{}", if negated { "!" } else { "" }, if kind == LikeKind::ILike { "*" } else { "" });
            return self.binary(expr, op, pattern);
        }
        let (expr, pattern, escape) = (self.boxed(expr)?, self.boxed(pattern)?, self.optional(escape)?);
        Ok(Expr::Like { kind, expr, pattern, escape, negated })
    }

    fn special(self, expr: &Sql) -> Result<Expr> {
        let (form, args): (_, Vec<&Sql>) = match expr {
            Sql::AtTimeZone { timestamp, time_zone } => (SpecialForm::AtTimeZone, vec![timestamp, time_zone]),
            Sql::Position { expr, r#in } => (SpecialForm::Position, vec![expr, r#in]),
            Sql::Extract { field, syntax: _, expr } => {
                let field = match field {
                    ast::DateTimeField::Custom(ident) => name(ident),
                    keyword => keyword.to_string().to_ascii_lowercase(),
                };
                return Ok(Expr::Special {
                    form: SpecialForm::Extract,
                    args: vec![Expr::String(field), self.expr(expr)?],
                });
            }
            Sql::Substring { expr, substring_from, substring_for, special: with_commas, shorthand: _ } => {
                let mut args =
                    self.list([&**expr].into_iter().chain(substring_from.as_deref()).chain(substring_for.as_deref()))?;
                if *with_commas {
                    return Ok(Expr::function("substring", args));
                }
                if substring_from.is_none() {
                    args.insert(1, Expr::integer(1));
                }
                return Ok(Expr::Special { form: SpecialForm::Substring, args });
            }
            Sql::Overlay { expr, overlay_what, overlay_from, overlay_for } => (
                SpecialForm::Overlay,
                [expr, overlay_what, overlay_from].into_iter().chain(overlay_for).map(Box::as_ref).collect(),
            ),
            Sql::Trim { trim_where, trim_what, expr, trim_characters } => {
                let form = match trim_where {
                    Some(ast::TrimWhereField::Both) | None => SpecialForm::TrimBoth,
                    Some(ast::TrimWhereField::Leading) => SpecialForm::TrimLeading,
                    Some(ast::TrimWhereField::Trailing) => SpecialForm::TrimTrailing,
                };
                (
                    form,
                    [&**expr].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten()).collect(),
                )
            }
            Sql::In { .. } | Sql::Subquery(_) | Sql::Exists { .. } => return unsupported("a subquery"),
            _ if self.session.is_redacted => return unsupported("this kind of expression"),
            other => return unsupported(format_args!("the expression `{}`", excerpt(&other.to_string()))),
        };
        Ok(Expr::Special { form, args: self.list(args)? })
    }

    /// Flattens `a AND b AND c`, which leans left, without recursion.
    fn chain(self, joint: &BinaryOperator, mut expr: &Sql) -> Result<Vec<Expr>> {
        let mut operands = Vec::new();
        while let Sql::BinaryOp { left, op, right } = bare(expr)
            && op == joint
        {
            operands.push(&**right);
            expr = left;
        }
        operands.push(expr);
        self.list(operands.into_iter().rev())
    }

    fn unary(self, op: &ast::UnaryOperator, operand: &Sql) -> Result<Expr> {
        Ok(match (op, self.expr(operand)?) {
            (ast::UnaryOperator::Not, operand) => Expr::Not(Box::new(operand)),
            (ast::UnaryOperator::Minus, Expr::Number(digits)) => {
                Expr::Number(digits.strip_prefix('-').map_or_else(|| format!("-{digits}"), str::to_owned))
            }
            (op, operand) => Expr::Unary { op: op.to_string(), expr: Box::new(operand) },
        })
    }

    fn subscripts(self, root: &Sql, accesses: &[ast::AccessExpr]) -> Result<Expr> {
        let inner = Self { depth: self.depth + accesses.len().saturating_sub(1), ..self };
        accesses.iter().try_fold(inner.expr(root)?, |expr, access| match access {
            ast::AccessExpr::Subscript(ast::Subscript::Index { index }) => {
                Ok(Expr::Subscript { expr: Box::new(expr), index: inner.boxed(index)? })
            }
            ast::AccessExpr::Subscript(ast::Subscript::Slice { .. }) => unsupported("an array slice"),
            ast::AccessExpr::Dot(_) => unsupported("selecting a field of a value"),
        })
    }

    fn function(self, function: &ast::Function) -> Result<Expr> {
        let ast::Function {
            name: written,
            uses_odbc_syntax: false,
            parameters: ast::FunctionArguments::None,
            args,
            within_group,
            filter: None,
            null_treatment: None,
            over: None,
        } = function
        else {
            return unsupported("an aggregate or window function");
        };
        let args = match args {
            ast::FunctionArguments::None => Vec::new(),
            ast::FunctionArguments::List(ast::FunctionArgumentList { duplicate_treatment: None, args, clauses })
                if clauses.is_empty() && within_group.is_empty() =>
            {
                args.iter().map(|argument| self.argument(argument)).collect::<Result<_>>()?
            }
            _ => return unsupported("an aggregate or window function"),
        };
        if let [ast::ObjectNamePart::Identifier(ast::Ident { value, quote_style: None, span: _ })] = &written.0[..] {
            if let Some(keyword) = value_keyword(value) {
                return keyword_call(keyword, &args);
            }
            if value.eq_ignore_ascii_case("row") {
                return Ok(Expr::Row(args));
            }
        }
        let mut parts = names(written)?;
        let (name, schema) = (parts.pop().unwrap_or_default(), parts.pop());
        if !parts.is_empty() {
            return invalid("syntax error: too many dots in a function's name");
        }
        let is_nextval = name == "nextval" && schema.as_deref().is_none_or(|schema| schema == "pg_catalog");
        if is_nextval
            && let [argument] = &args[..]
            && let Some(call) = next_value(argument, self.session)?
        {
            return Ok(call);
        }
        Ok(Expr::Function { schema, name, args })
    }

    fn argument(self, argument: &ast::FunctionArg) -> Result<Expr> {
        match argument {
            ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(expr)) => self.expr(expr),
            ast::FunctionArg::Unnamed(_) => unsupported("`*` as an argument"),
            ast::FunctionArg::Named { .. } | ast::FunctionArg::ExprNamed { .. } => unsupported("a named argument"),
        }
    }
}

fn bare(mut expr: &Sql) -> &Sql {
    while let Sql::Nested(inner) = expr {
        expr = inner;
    }
    expr
}

fn name(ident: &ast::Ident) -> String {
    fold(&ident.value, ident.quote_style)
}

fn names(dotted: &ast::ObjectName) -> Result<Vec<String>> {
    dotted
        .0
        .iter()
        .map(|part| part.as_ident().map_or_else(|| invalid("syntax error in a name"), |it| Ok(name(it))))
        .collect()
}

/// The name of a collation, operator or operator class, of which only the built-in ones exist.
pub(super) fn builtin_name(mut parts: Vec<String>, kind: &str) -> Result<String> {
    match &mut parts[..] {
        [name] => Ok(std::mem::take(name)),
        [schema, name] if schema == "pg_catalog" => Ok(std::mem::take(name)),
        _ => unsupported(format_args!("the user-defined {kind} {}", excerpt(&parts.join(".")))),
    }
}

fn literal(value: &ast::Value) -> Result<Expr> {
    let bits = |digits: &str, radix: u32| {
        let width = radix.ilog2() as usize;
        let bits =
            digits.chars().map(|digit| Some(format!("{:0width$b}", digit.to_digit(radix)?))).collect::<Option<_>>();
        bits.map_or_else(
            || invalid(format!("'{}' is not a valid bit string", excerpt(digits))),
            |bits| Ok(Expr::Bits(bits)),
        )
    };
    match value {
        ast::Value::Null => Ok(Expr::Null),
        ast::Value::Boolean(truth) => Ok(Expr::Boolean(*truth)),
        ast::Value::Number(digits, _) => Ok(Expr::Number(digits.clone())),
        ast::Value::SingleQuotedString(text) => Ok(Expr::String(text.clone())),
        ast::Value::SingleQuotedByteStringLiteral(digits) => bits(digits, 2),
        ast::Value::HexStringLiteral(digits) => bits(digits, 16),
        _ => unsupported("this kind of value"),
    }
}

fn operator(op: &BinaryOperator) -> Result<String> {
    match op {
        BinaryOperator::PGCustomBinaryOperator(parts) => builtin_name(parts.clone(), "operator"),
        BinaryOperator::Overlaps => unsupported("OVERLAPS"),
        symbols => Ok(symbols.to_string()),
    }
}

/// Undoes the dialect's packing of a type name.
fn type_name(data_type: &ast::DataType) -> Result<TypeName> {
    match data_type {
        ast::DataType::Array(ast::ArrayElemTypeDef::SquareBracket(element, None)) => {
            Ok(TypeName { array_dimensions: 1, ..type_name(element)? })
        }
        ast::DataType::Custom(dotted, modifiers) => {
            let mut parts = dotted.0.iter().rev().filter_map(|part| Some(part.as_ident()?.value.clone()));
            let modifiers = modifiers.iter().filter_map(|number| number.to_string().parse().ok()).collect();
            Ok(TypeName {
                name: parts.next().unwrap_or_default(),
                schema: parts.next(),
                modifiers,
                array_dimensions: 0,
            })
        }
        other => unsupported(format_args!("the type {other}")),
    }
}

fn keyword_call(keyword: ValueKeyword, args: &[Expr]) -> Result<Expr> {
    use ValueKeyword::*;
    let precision = match (keyword, args) {
        (_, []) => None,
        (CurrentTimestamp | CurrentTime | LocalTimestamp | LocalTime, [Expr::Number(digits)])
            if digits.parse::<u8>().is_ok() =>
        {
            digits.parse().ok()
        }
        _ => return invalid(format!("syntax error: {} does not take these arguments", keyword.name())),
    };
    Ok(Expr::Keyword { keyword, precision })
}

/// The text of `'name'`, under any casts to `regclass` or `text`, and whether one was to `text`.
pub(super) fn relation_literal(argument: &Expr) -> Option<(&str, bool)> {
    use metasrv_types::CastType::Named;
    match argument {
        Expr::String(text) => Some((text, false)),
        Expr::Cast { expr, to } => match &**to {
            Named(to) if to.name == "regclass" => relation_literal(expr),
            Named(to) if to.name == "text" => Some((relation_literal(expr)?.0, true)),
            _ => None,
        },
        _ => None,
    }
}

/// Resolves a name that is written inside a string.
pub(super) fn relation_name(text: &str, session: &Session) -> Result<QualifiedName> {
    let parts = split_name(text).or_else(|error| invalid(excerpt(&error.to_string())))?;
    session.qualify(parts.iter().map(|part| fold(part, Some('"'))).collect(), Location::empty())
}

fn next_value(argument: &Expr, session: &Session) -> Result<Option<Expr>> {
    Ok(match relation_literal(argument) {
        None => None,
        Some((text, false)) => Some(Expr::next_val(relation_name(text, session)?)),
        Some((text, true)) => {
            // PostgreSQL looks this name up at each call, so a dump leaves it bare even under an empty search path.
            let usual = Session::new(session.database);
            let sequence = relation_name(text, if session.schema.is_some() { session } else { &usual })?;
            Some(Expr::NextValText { sequence: Box::new(sequence), written: text.to_owned() })
        }
    })
}

//! Prints an expression as PostgreSQL's SQL.
//!
//! Every compound operand gets parentheses, so precedence never matters. No field can escape its place in the text,
//! even in a tree that would fail [`Expr::validate`].

use std::fmt;

use super::validate::{is_number, is_operator};
use super::visit::sequence_text;
use super::{CastType, Expr, SpecialForm};
use crate::{DataType, quote_identifier, quote_literal};

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to_sql(&DataType::to_string))
    }
}

impl Expr {
    /// Like `Display`, with the caller's spelling of resolved types.
    pub fn to_sql(&self, type_sql: &dyn Fn(&DataType) -> String) -> String {
        Printer { type_sql }.print(self)
    }

    /// Like `Display`, in the parentheses that the grammar of `DEFAULT` needs.
    pub fn to_default_sql(&self) -> String {
        if self.is_atom() || matches!(self, Self::Number(_)) { self.to_string() } else { format!("({self})") }
    }

    /// Whether the printed form binds at least as tightly as `::`.
    fn is_atom(&self) -> bool {
        match self {
            Self::Number(text) => !text.starts_with('-'),
            Self::Special { form, .. } => *form != SpecialForm::AtTimeZone,
            Self::Unary { .. }
            | Self::Binary { .. }
            | Self::And(_)
            | Self::Or(_)
            | Self::Not(_)
            | Self::Is { .. }
            | Self::Distinct { .. }
            | Self::In { .. }
            | Self::Between { .. }
            | Self::Like { .. }
            | Self::Quantified { .. }
            | Self::Collate { .. } => false,
            _ => true,
        }
    }
}

struct Printer<'a> {
    type_sql: &'a dyn Fn(&DataType) -> String,
}

fn not(negated: &bool) -> &'static str {
    if *negated { "NOT " } else { "" }
}

fn operator(op: &str) -> String {
    if is_operator(op) { op.to_owned() } else { format!("OPERATOR({})", quote_literal(op)) }
}

impl Printer<'_> {
    fn print(&self, expr: &Expr) -> String {
        let operand = |expr| self.operand(expr);
        match expr {
            Expr::Null => "NULL".to_owned(),
            Expr::Boolean(value) => value.to_string(),
            Expr::Number(text) if is_number(text) => text.clone(),
            Expr::Number(text) => format!("{}::numeric", quote_literal(text)),
            Expr::String(text) => quote_literal(text),
            Expr::Bits(bits) if bits.bytes().all(|bit| bit.is_ascii_digit()) => format!("B'{bits}'"),
            Expr::Bits(bits) => format!("{}::varbit", quote_literal(bits)),
            Expr::Column(name) => quote_identifier(name).into_owned(),
            Expr::Cast { expr, to } => match &**to {
                CastType::Named(name) => format!("{}::{name}", operand(expr)),
                CastType::Resolved(data_type) => format!("{}::{}", operand(expr), (self.type_sql)(data_type)),
            },
            Expr::Unary { op, expr } => format!("{} {}", operator(op), operand(expr)),
            Expr::Binary { op, left, right } => format!("{} {} {}", operand(left), operator(op), operand(right)),
            Expr::And(list) => self.connect(list, " AND "),
            Expr::Or(list) => self.connect(list, " OR "),
            Expr::Not(expr) => format!("NOT {}", operand(expr)),
            Expr::Is { expr, test, negated } => {
                format!("{} IS {}{}", operand(expr), not(negated), test.name().to_uppercase())
            }
            Expr::Distinct { left, right, negated } => {
                format!("{} IS {}DISTINCT FROM {}", operand(left), not(negated), operand(right))
            }
            Expr::In { expr, list, negated } => format!("{} {}IN ({})", operand(expr), not(negated), self.list(list)),
            Expr::Between { expr, low, high, negated, symmetric } => {
                let keyword = if *symmetric { "BETWEEN SYMMETRIC" } else { "BETWEEN" };
                format!("{} {}{keyword} {} AND {}", operand(expr), not(negated), operand(low), operand(high))
            }
            Expr::Like { kind, expr, pattern, escape, negated } => {
                let (keyword, escape) = (kind.name().to_uppercase(), self.clause("ESCAPE", escape.as_deref()));
                format!("{} {}{keyword} {}{escape}", operand(expr), not(negated), operand(pattern))
            }
            Expr::Quantified { op, left, array, all } => {
                let quantifier = if *all { "ALL" } else { "ANY" };
                format!("{} {} {quantifier} ({})", operand(left), operator(op), self.print(array))
            }
            Expr::Function { schema, name, args } => self.call(schema.as_deref(), name, args),
            Expr::Special { form, args } => self.special(*form, args),
            Expr::Keyword { keyword, precision: None } => keyword.name().to_uppercase(),
            Expr::Keyword { keyword, precision: Some(digits) } => {
                format!("{}({digits})", keyword.name().to_uppercase())
            }
            Expr::NextVal(sequence) => format!("nextval({}::regclass)", quote_literal(&sequence_text(sequence))),
            Expr::NextValText { written, .. } => format!("nextval(({}::text)::regclass)", quote_literal(written)),
            Expr::Case { operand, branches, otherwise } => {
                self.case(operand.as_deref(), branches, otherwise.as_deref())
            }
            Expr::Array(list) => format!("ARRAY[{}]", self.list(list)),
            Expr::Row(list) => format!("ROW({})", self.list(list)),
            Expr::Subscript { expr, index } => match **expr {
                Expr::Column(_) | Expr::Subscript { .. } => format!("{}[{}]", self.print(expr), self.print(index)),
                _ => format!("({})[{}]", self.print(expr), self.print(index)),
            },
            Expr::Collate { expr, collation } => format!("{} COLLATE {}", operand(expr), quote_identifier(collation)),
        }
    }

    fn operand(&self, expr: &Expr) -> String {
        if expr.is_atom() { self.print(expr) } else { format!("({})", self.print(expr)) }
    }

    fn list(&self, list: &[Expr]) -> String {
        list.iter().map(|expr| self.print(expr)).collect::<Vec<_>>().join(", ")
    }

    fn connect(&self, list: &[Expr], connective: &str) -> String {
        list.iter().map(|expr| self.operand(expr)).collect::<Vec<_>>().join(connective)
    }

    fn clause(&self, keyword: &str, expr: Option<&Expr>) -> String {
        expr.map_or_else(String::new, |expr| format!(" {keyword} {}", self.operand(expr)))
    }

    fn call(&self, schema: Option<&str>, name: &str, args: &[Expr]) -> String {
        let args = self.list(args);
        match (schema, name) {
            (None, "coalesce" | "nullif" | "greatest" | "least") => format!("{}({args})", name.to_uppercase()),
            (None, _) => format!("{}({args})", quote_identifier(name)),
            (Some(schema), _) => format!("{}.{}({args})", quote_identifier(schema), quote_identifier(name)),
        }
    }

    fn case(&self, operand: Option<&Expr>, branches: &[(Expr, Expr)], otherwise: Option<&Expr>) -> String {
        let branch = |(when, then): &(Expr, Expr)| format!(" WHEN {} THEN {}", self.print(when), self.print(then));
        let branches: String = branches.iter().map(branch).collect();
        let operand = operand.map_or_else(String::new, |operand| format!(" {}", self.operand(operand)));
        format!("CASE{operand}{branches}{} END", self.clause("ELSE", otherwise))
    }

    fn special(&self, form: SpecialForm, args: &[Expr]) -> String {
        if !form.arity().contains(&args.len()) {
            return self.call(None, form.name(), args);
        }
        let first = self.operand(&args[0]);
        let clause = |keyword, index| self.clause(keyword, args.get(index));
        match form {
            SpecialForm::AtTimeZone => format!("{first}{}", clause("AT TIME ZONE", 1)),
            SpecialForm::Extract => match &args[0] {
                Expr::String(field) if quote_identifier(field) == *field => {
                    format!("EXTRACT({field}{})", clause("FROM", 1))
                }
                _ => format!("EXTRACT({first}{})", clause("FROM", 1)),
            },
            SpecialForm::Position => format!("POSITION({first}{})", clause("IN", 1)),
            SpecialForm::Substring => format!("SUBSTRING({first}{}{})", clause("FROM", 1), clause("FOR", 2)),
            SpecialForm::Overlay => {
                format!("OVERLAY({first}{}{}{})", clause("PLACING", 1), clause("FROM", 2), clause("FOR", 3))
            }
            SpecialForm::TrimBoth | SpecialForm::TrimLeading | SpecialForm::TrimTrailing => {
                let side = form.name().trim_start_matches("trim ").to_uppercase();
                let characters = args.get(1).map_or_else(String::new, |set| format!(" {}", self.operand(set)));
                format!("TRIM({side}{characters} FROM {first})")
            }
        }
    }
}

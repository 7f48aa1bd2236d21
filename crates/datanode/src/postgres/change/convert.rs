//! Writes the PL/pgSQL function that takes one row through a change's steps.
//!
//! The copy, the trigger and the change's own inserts all call it. Each value that a column takes is a variable of
//! the column's type, so PostgreSQL casts and refuses just as its own ALTER TABLE and UPDATE would. The arguments are:
//!
//! | Name | For a row of the live table | For a row that step `n` inserts |
//! |---|---|---|
//! | `live`, `link` | the row and its `ctid` | null |
//! | `entry` | 0 | `n + 1`, the first version that has it |
//! | `given` | null | the text of its values |
//! | `is_timely` | true | false after the first try, since a row that passed a check may expire |
//!
//! It returns the row of the next table, or null for a row that is truncated or skipped.

use std::collections::HashMap;

use metasrv_catalog::region::{ColumnSource, OnConflict, RegionColumn, RegionSchema, RegionStep, SerialFill};
use metasrv_types::{ColumnId, DataType, EnumRef, Expr, quote_literal};
use tokio_postgres::error::DbError;

use super::rewrite::Rewrite;
use crate::change::{needed_by_rows, relabels};
use crate::fault::Fault;
use crate::postgres::objects::{Object, objects, violation};
use crate::postgres::site::{Naming, Relation, Site};

pub(super) struct Function {
    body: String,
    /// By line of the body.
    origins: HashMap<usize, Origin>,
}

/// What a line of the function is about.
struct Origin {
    step: usize,
    column: Option<String>,
    /// The refusal that the line raises. Without one, PostgreSQL's own message is used.
    refusal: Option<Fault>,
}

/// The setting that counts the rows which have reached a serial fill.
pub(super) fn counter(fill: usize) -> String {
    format!("metasrv.fill_{fill}")
}

impl Function {
    pub fn new(rewrite: &Rewrite) -> Self {
        let (site, versions) = (rewrite.site(), &rewrite.versions);
        let mut writer = Writer {
            rewrite,
            site: &site,
            step: 0,
            fills: 0,
            declarations: Vec::new(),
            variables: HashMap::new(),
            lines: Vec::new(),
        };
        writer.read_live_row();
        while let Some(step) = versions.steps.get(writer.step) {
            if let RegionStep::Insert { on_conflict, .. } = step {
                writer.insert(on_conflict);
            } else {
                writer.line(format!("IF entry <= {} THEN", writer.step));
                match step {
                    RegionStep::Alter { sources, serial_fills, .. } => writer.alter(sources, serial_fills),
                    RegionStep::Update { assignments, filter } => writer.update(assignments, filter.as_ref()),
                    _ => writer.line("RETURN NULL;"),
                }
                let version = writer.step + 1;
                writer.fill_witnesses(|first, _| first == version);
                writer.line("END IF;");
            }
            writer.step += 1;
        }
        let values: String = versions.target().schema.columns.iter().map(|it| writer.value(it.id) + ", ").collect();
        writer.line(format!("RETURN ROW({values}link);"));

        let mut body = format!("DECLARE labels text[]; ordinal numeric; {} BEGIN\n", writer.declarations.concat());
        let (mut number, mut origins) = (1 + body.matches('\n').count(), HashMap::new());
        for (line, origin) in writer.lines {
            origins.insert(number, origin);
            number += 1 + line.matches('\n').count();
            body += &(line + "\n");
        }
        Self { body: body + "END", origins }
    }

    pub fn create(&self, site: &Site) -> String {
        format!(
            "CREATE FUNCTION {}(live record, link tid, entry integer, given text[], is_timely boolean)
             RETURNS {} LANGUAGE plpgsql AS {}",
            Self::name(site),
            site.qualified(Relation::Next),
            quote_literal(&self.body)
        )
    }

    pub fn name(site: &Site) -> String {
        format!("{}.{}", site.namespace, site.staged("convert"))
    }

    /// Words an error that was raised inside the function. PostgreSQL gives the line in the error's context, as the
    /// first number after the signature in every language.
    pub fn explain(&self, site: &Site, error: &DbError, fault: Fault) -> Option<Fault> {
        let (_, frame) = error.where_()?.split_once(&format!("{}(record,", site.staged("convert")))?;
        let line = frame.split(|letter: char| !letter.is_ascii_digit()).find_map(|digits| digits.parse().ok())?;
        let Origin { step, column, refusal } = self.origins.get(&line)?;
        let fault = match (fault, refusal) {
            (Fault::Misfit(_), Some(refusal)) if error.code().code().starts_with("23") => refusal.clone(),
            (Fault::Misfit(misfit), _) => Fault::misfit(column.as_deref(), misfit.reason),
            (other, _) => other,
        };
        Some(fault.at_step(*step))
    }
}

struct Writer<'a> {
    rewrite: &'a Rewrite<'a>,
    site: &'a Site<'a>,
    step: usize,
    /// How many serial fills are written.
    fills: usize,
    declarations: Vec<String>,
    /// The variable that holds each column's latest value.
    variables: HashMap<ColumnId, String>,
    lines: Vec<(String, Origin)>,
}

impl<'a> Writer<'a> {
    fn read_live_row(&mut self) {
        self.line("IF entry = 0 THEN");
        for column in &self.before().columns {
            let variable = self.declare(column);
            self.line(format!("{variable} := live.\"{}\";", column.name.replace('"', "\"\"")));
            self.variables.insert(column.id, variable);
        }
        self.fill_witnesses(|first, _| first == 0);
        self.line("END IF;");
    }

    fn alter(&mut self, sources: &[ColumnSource], fills: &[SerialFill]) {
        let (before, after, rewrite, step) = (self.before(), self.after(), self.rewrite, self.step);
        let (mut changed, mut recomputed) = (Vec::new(), Vec::new());
        for column in after.columns.iter().filter(|column| rewrite.changes(step, column.id)) {
            let source = sources.iter().find(|source| source.column == column.id);
            let fill = fills.iter().position(|fill| fill.column == column.id);
            let old = before.column(column.id);
            let enums = old.and_then(|old| old.data_type.enum_ref()).zip(column.data_type.enum_ref());
            let same_enum = enums.filter(|(old, new)| old.id == new.id && source.is_none());
            let value = match (source, fill, same_enum) {
                (Some(source), ..) => self.computed(&source.expr, Some(column)),
                (_, Some(fill), _) => self.number(&fills[fill], self.fills + fill),
                (.., Some((old, new))) => self.relabel(column, old, new),
                _ if old.is_some() => self.value(column.id),
                _ => "NULL".to_owned(),
            };
            changed.push((column.id, self.assign(column, &value)));
            recomputed.extend(same_enum.is_none().then_some(column.id));
        }
        self.fills += fills.len();
        self.variables.extend(changed);
        let was_not_null = |id| before.column(id).is_some_and(|old| old.not_null);
        self.check_nulls(|id| recomputed.contains(&id) || !was_not_null(id));
        let version = self.step + 1;
        for span in &self.rewrite.spans {
            if let Some(check @ Object::Check(_)) = span.at(version)
                && !check.is_not_valid()
                && (span.first == version || check.columns(after).iter().any(|id| recomputed.contains(id)))
            {
                self.check(check);
            }
        }
    }

    fn update(&mut self, assignments: &[ColumnSource], filter: Option<&Expr>) {
        let schema = self.before();
        let condition = filter.map_or_else(|| "true".to_owned(), |filter| self.computed(filter, None));
        self.line(format!("IF {condition} THEN"));
        let (mut assigned, mut otherwise) = (Vec::new(), String::new());
        for ColumnSource { column, expr } in assignments {
            let Some(column) = schema.column(*column) else { continue };
            let value = self.computed(expr, Some(column));
            let variable = self.assign(column, &value);
            otherwise += &format!("{variable} := {}; ", self.value(column.id));
            assigned.push((column.id, variable));
        }
        self.variables.extend(assigned);
        self.check_nulls(|id| assignments.iter().any(|source| source.column == id));
        self.check_all();
        self.line(format!("ELSE {otherwise}END IF;"));
    }

    /// Covers all the inserts in a row that treat conflicts alike, since a file may have thousands.
    fn insert(&mut self, on_conflict: &OnConflict) {
        let (rewrite, schema) = (self.rewrite, self.before());
        let is_alike =
            |step: &&RegionStep| matches!(step, RegionStep::Insert { on_conflict: it, .. } if it == on_conflict);
        let count = rewrite.versions.steps[self.step..].iter().take_while(is_alike).count();
        let version = self.step + 1;
        self.line(format!("IF entry BETWEEN {version} AND {} THEN", self.step + count));
        for (position, column) in schema.columns.iter().enumerate() {
            let line = format!("{} := given[{}];", self.value(column.id), position + 1);
            self.line_about(line, Some(&column.name), None);
        }
        self.check_nulls(|_| true);
        self.check_all();
        let is_arbiter = |object: Option<Object>| object.is_some_and(|object| object.arbitrates(on_conflict));
        if *on_conflict != OnConflict::Refuse {
            self.line("BEGIN");
            self.fill_witnesses(|_, object_at| is_arbiter(object_at(version)));
            self.line("EXCEPTION WHEN unique_violation THEN RETURN NULL; END;");
        }
        self.fill_witnesses(|_, object_at| object_at(version).is_some() && !is_arbiter(object_at(version)));
        self.line("END IF;");
        self.step += count - 1;
    }

    /// Adds the row to the witnesses that `wanted` picks, by their first version and their object at any version.
    fn fill_witnesses(&mut self, wanted: impl Fn(usize, &dyn Fn(usize) -> Option<Object<'a>>) -> bool) {
        for (table, span) in self.rewrite.witnesses(self.site) {
            if wanted(span.first, &|version| span.at(version)) {
                let columns = self.rewrite.witness_columns(span);
                let values: String = columns.iter().map(|column| self.value(column.id) + ", ").collect();
                self.line(format!("INSERT INTO {} VALUES ({values}link);", self.site.qualified(table.relation)));
            }
        }
    }

    fn check_nulls(&mut self, is_in_doubt: impl Fn(ColumnId) -> bool) {
        for column in self.after().columns.iter().filter(|column| column.not_null && is_in_doubt(column.id)) {
            let line = format!("IF {} IS NULL THEN RAISE not_null_violation; END IF;", self.value(column.id));
            self.line_about(line, None, Some(Fault::null(&column.name)));
        }
    }

    /// A row that is written must pass every check, even one that is NOT VALID.
    fn check_all(&mut self) {
        objects(self.after()).for_each(|object| self.check(object));
    }

    fn check(&mut self, object: Object) {
        let Object::Check(check) = object else { return };
        let timely = if object.can_expire() { "is_timely AND " } else { "" };
        let line =
            format!("IF {timely}NOT {} THEN RAISE check_violation; END IF;", self.expr(&check.expr, self.after()));
        self.line_about(line, None, Some(violation(self.after(), object)));
    }

    /// The next number of a fill, as [`SerialFill::number`] gives it.
    fn number(&mut self, fill: &SerialFill, position: usize) -> String {
        let (counter, first, increment) = (counter(position), self.rewrite.first_value(position), fill.increment);
        self.line(format!(
            "ordinal := set_config('{counter}', (current_setting('{counter}')::bigint + 1)::text, true)::numeric - 1;"
        ));
        let plain = format!("({first}) + ({increment}) * ordinal");
        let Some((min, max)) = fill.cycle else { return plain };
        let (start, end) = if increment > 0 { (min, max) } else { (max, min) };
        let values_from = |from: i64| ((i128::from(end) - i128::from(from)) / i128::from(increment)).max(0) + 1;
        let (unwrapped, period) = (values_from(first), values_from(start));
        let wrapped = format!("({start}) + ({increment}) * mod(ordinal - {unwrapped}, {period})");
        format!("(CASE WHEN ordinal < {unwrapped} THEN {plain} ELSE {wrapped} END)")
    }

    /// Carries a value from one version of an enum to the next, by way of its text.
    fn relabel(&mut self, column: &RegionColumn, old: &EnumRef, new: &EnumRef) -> String {
        let (value, data_type) = (self.value(column.id), self.site.data_type(&column.data_type));
        let is_array = matches!(column.data_type, DataType::Array(_));
        self.line(if is_array {
            format!("labels := {value}::text[];")
        } else {
            format!("labels := ARRAY[{value}::text];")
        });
        // Two labels may be trading names, so each goes by way of a text that is too long to be a label.
        let renamed = old.labels.iter().zip(&new.labels).filter(|(from, to)| from != to && relabels(old, new));
        let passes =
            renamed.enumerate().map(|(number, (from, to))| (from.clone(), format!("{number:064}"), to.clone()));
        let (first, then): (Vec<_>, Vec<_>) = passes.map(|(from, via, to)| ((from, via.clone()), (via, to))).unzip();
        for (from, to) in first.into_iter().chain(then) {
            self.line(format!("labels := array_replace(labels, {}, {});", quote_literal(&from), quote_literal(&to)));
        }
        format!("{}::{data_type}", if is_array { "labels" } else { "labels[1]" })
    }

    /// Returns the new variable. It does not stand for the column yet, since a step's expressions see the old row.
    fn assign(&mut self, column: &RegionColumn, value: &str) -> String {
        let variable = self.declare(column);
        self.line_about(format!("{variable} := {value};"), Some(&column.name), None);
        variable
    }

    fn declare(&mut self, column: &RegionColumn) -> String {
        let variable = format!("v{}", self.declarations.len());
        self.declarations.push(format!("{variable} {}; ", self.site.column_type(column)));
        variable
    }

    fn value(&self, column: ColumnId) -> String {
        Naming::Variables(&self.variables).name(column)
    }

    /// The new value of a column, or else an update's filter. Only what the evaluator knows is sure to mean here what
    /// it meant in its file, whose settings this session lacks.
    fn computed(&mut self, expr: &Expr, column: Option<&RegionColumn>) -> String {
        let columns: Vec<_> = self.before().columns.iter().map(|it| (it.name.as_str(), &it.data_type)).collect();
        match expr.check(&columns, Some(column.map_or(&DataType::Boolean, |column| &column.data_type))) {
            Err(error) if error.is_unsupported() => {
                let refusal = Fault::misfit(column.map(|column| column.name.as_str()), needed_by_rows(&error));
                self.line_about("RAISE check_violation;".to_owned(), None, Some(refusal));
                "NULL".to_owned()
            }
            _ => self.expr(&with_portable_uuids(expr), self.before()),
        }
    }

    fn expr(&self, expr: &Expr, schema: &RegionSchema) -> String {
        format!("({})", self.site.renamed(expr, schema, Naming::Variables(&self.variables)))
    }

    fn before(&self) -> &'a RegionSchema {
        self.rewrite.versions.schemas[self.step]
    }

    fn after(&self) -> &'a RegionSchema {
        self.rewrite.versions.schemas[self.step + 1]
    }

    fn line(&mut self, line: impl Into<String>) {
        self.line_about(line.into(), None, None);
    }

    fn line_about(&mut self, line: String, column: Option<&str>, refusal: Option<Fault>) {
        self.lines.push((line, Origin { step: self.step, column: column.map(str::to_owned), refusal }));
    }
}

/// `uuidv4()` and `uuidv7()` came with PostgreSQL 18, and `uuid_generate_v4()` needs an extension.
fn with_portable_uuids(expr: &Expr) -> Expr {
    let (call, mut expr) = (Expr::function, expr.clone());
    expr.walk_mut(&mut |node| {
        let Expr::Function { name, .. } = node else { return };
        match name.as_str() {
            "uuidv4" | "uuid_generate_v4" => *node = call("gen_random_uuid", vec![]),
            "uuidv7" => {
                let seconds = call("date_part", vec![Expr::string("epoch"), call("clock_timestamp", vec![])]);
                let millis =
                    call("floor", vec![Expr::binary(seconds, "*", Expr::integer(1000))]).cast(DataType::BigInt);
                let time = call("lpad", vec![call("to_hex", vec![millis]), Expr::integer(12), Expr::string("0")]);
                let random =
                    call("substr", vec![call("gen_random_uuid", vec![]).cast(DataType::Text), Expr::integer(16)]);
                *node = call("concat", vec![time, Expr::string("7"), random]).cast(DataType::Uuid);
            }
            _ => {}
        }
    });
    expr
}

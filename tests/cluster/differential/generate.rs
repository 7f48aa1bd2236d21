//! The steps of one seed. They follow the tables that exist, so that most statements meet real columns and rows.

use std::fmt;

use fastrand::Rng;
use metasrv_testing::Grammar;
use serde_json::{Map, Value};

use super::reference::{Column, Table, literal};

/// A type, values that fit it, and values that do not. Many suit other types too, so that a change of type may succeed.
const TYPES: &[(&str, &[&str], &[&str])] = &[
    ("integer", &["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "-4", "12", "70000"], &["x", "3000000000", "1.5"]),
    ("bigint", &["1", "2", "3", "4", "5", "6", "7", "-8", "10", "3000000000"], &["", "9223372036854775808"]),
    ("smallint", &["0", "1", "2", "3", "4", "5", "6", "-7", "32000"], &["32768"]),
    ("numeric(6,2)", &["1", "2", "2.5", "3.499", "-0.005", "4", "9999.99"], &["10000", "1,5"]),
    ("numeric", &["1", "1.0", "1.00", "2.5", "3", "-7.125", "1e3", "NaN"], &["e"]),
    ("real", &["0", "1", "2", "2.5", "0.1", "3.5", "1e10"], &["1e39"]),
    ("double precision", &["1", "2", "-0", "0", "0.1", "2.5", "1e100", "NaN", "-Infinity"], &["1e400"]),
    ("text", &["1", "2", "3", " 4 ", "x", "y", "X", "it's", "", "é\\", "2024-02-29", "rather long"], &[]),
    ("character varying(8)", &["1", "2", "3", "4", "x", "y", "x ", "éééééééé", "5         "], &["123456789"]),
    ("character(3)", &["1", "2", "3", "x", "x ", "y", "abc"], &["abcd"]),
    ("boolean", &["true", "false", "yes", "0"], &["maybe"]),
    ("date", &["2024-02-29", "1999-01-08", "2024-03-01", "Jan 5 2020", "infinity"], &["2023-02-29"]),
    ("timestamp with time zone", &["2024-02-29", "2024-02-29 02:00+02", "2024-02-29 23:59:59.6", "epoch"], &["25:00"]),
    ("timestamp(0) without time zone", &["2024-02-29", "2024-02-29 10:20:30.5", "1999-01-08 04:05"], &["soon"]),
    ("interval", &["1 day", "24 hours", "1 mon", "30 days", "-1.5 seconds", "2"], &["1 moon"]),
    ("uuid", &["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "00000000000000000000000000000001"], &["a0ee"]),
    ("bytea", &["\\x00ff", "1", "x", ""], &["\\x0"]),
    ("inet", &["10.0.0.1", "10.0.0.1/32", "10.0.0.0/8", "::1"], &["10.0.0.256"]),
    ("json", &["1", "2", "{\"b\": 1,  \"a\": 2}", "null", "\"x\""], &["{"]),
    ("jsonb", &["1", "1.0", "2", "{\"b\": 1,  \"a\": 2}", "[true]", "null"], &["x"]),
    ("integer[]", &["{}", "{1}", "{1,2}", "{1,NULL}", "{{1},{2}}"], &["{x}", "1"]),
    ("text[]", &["{}", "{1}", "{x,y}", "{\"a b\",NULL}"], &["{"]),
];

/// What is added to the planner's grammar.
const RULES: &[(&str, &[&str])] = &[
    (
        "statement",
        &[
            "ALTER TABLE <table> <row_action>",
            "ALTER TABLE <table> <row_action>",
            "ALTER TABLE <table> <row_action>",
            "ALTER TABLE <table> <row_action>",
            "ALTER TABLE <table> <row_action>, <row_action>",
            "ALTER TABLE <table> <row_action>, <action>",
            "ALTER TABLE <table> <row_action>, <row_action>, <row_action>",
            "ALTER TABLE <table> RENAME <column> TO <new_column>",
            "CREATE UNIQUE INDEX ON <table> (lower(<column>))",
            "CREATE UNIQUE INDEX ON <table> (<column>) WHERE <condition>",
            "<enum_change>",
        ],
    ),
    (
        "row_action",
        &[
            "ADD <new_column> <filled>",
            "ADD <new_column> <filled> NOT NULL",
            "ADD <new_column> <definition>",
            "ADD <new_column> <numbered>",
            "DROP <column>",
            "ALTER <column> TYPE <common_type>",
            "ALTER <column> TYPE <common_type>",
            "ALTER <conversion>",
            "ALTER <conversion>",
            "ALTER <column> TYPE <common_type> USING <computed>",
            "ALTER <new_default>",
            "ALTER <column> SET NOT NULL",
            "ALTER <column> DROP NOT NULL",
            "ADD <key> (<column>)",
            "ADD <key> (<column>, <column>)",
            "ADD UNIQUE NULLS NOT DISTINCT (<column>)",
            "ADD CHECK (<condition>)",
            "ADD CHECK (<condition>) NOT VALID",
            "DROP CONSTRAINT <constraint_name>",
        ],
    ),
    (
        "create",
        &[
            "CREATE TABLE <fresh_table> (a <first>, b <filled>, c <type>, d <common_type>)",
            "CREATE TABLE <fresh_table> (a <first>, b <type>, c <enum>)",
            "CREATE TABLE <fresh_table> (a <type>, b <common_type>, c <type>, <key> (a, b)) <hashed>",
            "CREATE TABLE <fresh_table> (a <first>, b <common_type>, c <type>) <hashed>",
            "CREATE TABLE <fresh_table> (a <ordered> <key>, b <type>) PARTITION ON COLUMNS (a) (a < '3', a >= '3')",
        ],
    ),
    (
        "enum_change",
        &[
            "CREATE TYPE <enum> AS ENUM ('x', 'y')",
            "ALTER TYPE <enum> ADD VALUE <if_new> <label>",
            "ALTER TYPE <enum> ADD VALUE '1' BEFORE <label>",
            "ALTER TYPE <enum> RENAME VALUE <label> TO <label>",
        ],
    ),
    ("drop", &["TRUNCATE <table>", "TRUNCATE <table>, <table> CASCADE"]),
    ("other", &["ALTER SEQUENCE <sequence> RESTART WITH 20", "COMMENT ON TABLE <table> IS 'it''s'"]),
    ("sequence_option", &["MINVALUE 2 START 2 RESTART", "START 7"]),
    ("first", &["int PRIMARY KEY", "int", "<numbered>", "<numbered> PRIMARY KEY", "<common_type> <key>"]),
    ("numbered", &["serial", "smallserial", "bigint GENERATED ALWAYS AS IDENTITY (START 5 INCREMENT 3)"]),
    ("common_type", &["int", "bigint", "smallint", "numeric", "numeric(6,2)", "text", "text", "varchar(8)", "<type>"]),
    ("computed", &["<column> + 1", "<column> || 'x'", "coalesce(<column>, '1')", "nullif(<column>, '1')", "<using>"]),
    (
        "assignment",
        &["<constant>", "<constant>", "<copy>", "<copy>", "<column> = (<computed>)", "<column> = (<choice>)"],
    ),
    ("choice", &["CASE WHEN <condition> THEN <column> END", "<column> * 1000", "10 / <column>", "<column> IS NULL"]),
    ("assignments", &["<assignment>", "<assignment>", "<assignment>, <assignment>"]),
    ("filter", &["", "", " WHERE <condition>", " WHERE <column> IS NULL", " WHERE <match>", " WHERE NOT <match>"]),
    ("fresh_table", &["t", "u", "v", "s.t"]),
    ("new_column", &["b", "d", "f", "g", "h", "m", "n"]),
    ("hashed", &["PARTITION BY HASH (a) PARTITIONS 3"]),
    ("ordered", &["int", "serial", "numeric", "text", "varchar(8)"]),
];

pub struct Step {
    /// What PostgreSQL runs.
    pub sql: String,
    pub request: Request,
    /// The table that it most likely changes, as it is before the step.
    pub table: Option<Table>,
}

/// What metasrv gets.
pub enum Request {
    Sql(String),
    Put(Vec<String>),
}

impl Step {
    pub fn is_update(&self) -> bool {
        self.sql.starts_with("UPDATE ")
    }

    pub fn converts_rows(&self) -> bool {
        self.is_update() || self.sql.starts_with("ALTER TABLE ") && self.sql.contains(" USING ")
    }

    /// Whether it is an UPDATE that may give different rows different values.
    pub fn computes_values(&self) -> bool {
        self.is_update() && self.sql.contains(" = (")
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.request, &self.table) {
            (Request::Put(rows), Some(table)) => write!(f, "rows put {} {}", table.qualified(), rows.join(" ")),
            (Request::Put(_), None) => unreachable!("rows go to a table"),
            (Request::Sql(sql), _) => f.write_str(sql),
        }
    }
}

pub struct Generator {
    rng: Rng,
    grammar: Grammar,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        let mut grammar = Grammar::ddl();
        RULES.iter().for_each(|(rule, texts)| grammar.add(rule, *texts));
        grammar.add("type", TYPES.iter().map(|(name, ..)| name));
        grammar.add("type", ["<enum>", "<enum>[]"]);
        // No now(): the two sides would read their clocks at different times.
        grammar.set("default", ["1", "'1'", "<label>", "NULL", "true", "2.5", "1 + 2", "nextval('<sequence>')"]);
        for (name, good, _) in TYPES {
            grammar.add("filled", good.iter().take(3).map(|text| format!("{name} DEFAULT {}", literal(Some(text)))));
        }
        grammar.add("filled", ["<enum> DEFAULT <label>"; 6]);
        Self { rng: Rng::with_seed(seed), grammar }
    }

    pub fn step(&mut self, tables: &[Table]) -> Step {
        let table = self.rng.choice(tables).filter(|table| !table.columns.is_empty());
        let (sql, request) = match (table, self.rng.usize(..100)) {
            (None, ..40) => self.statement("CREATE TYPE <enum> AS ENUM ('x', 'y')", None),
            (None, _) | (_, ..4) => self.statement("<create>", None),
            (Some(table), ..24) => self.put(table),
            (Some(table), ..42) => self.insert(table),
            (Some(table), _) => self.statement("<statement>", Some(table)),
        };
        Step { sql, request, table: table.cloned() }
    }

    /// It favours one table, so that a file often has several steps for the same regions.
    pub fn statement_of_file(&mut self, tables: &[Table]) -> Step {
        let table = if self.rng.bool() { tables.first() } else { self.rng.choice(tables) };
        let table = table.filter(|table| !table.columns.is_empty());
        let (sql, request) = match (table, self.rng.usize(..100)) {
            (None, ..40) => self.statement("CREATE TYPE <enum> AS ENUM ('x', 'y')", None),
            (None, _) | (_, ..3) => self.statement("<create>", None),
            (Some(table), ..25) => self.insert(table),
            (Some(table), ..50) => self.update(table),
            (Some(table), _) => self.statement("<statement>", Some(table)),
        };
        Step { sql, request, table: table.cloned() }
    }

    fn update(&mut self, table: &Table) -> (String, Request) {
        let mut grammar = self.grammar.clone();
        grammar.set("column", table.columns.iter().map(|column| &column.name));
        for column in &table.columns {
            let Column { name, data_type, .. } = column;
            grammar.add("constant", [format!("{name} = {}", literal(self.value(column)))]);
            // Neither side promises the order in which rows draw from a sequence.
            grammar.add("constant", (!table.uses_sequences).then(|| format!("{name} = DEFAULT")));
            grammar.add("copy", [format!("{name} = (<column>)"), format!("{name} = (<column>::text::{data_type})")]);
            grammar.add("match", [format!("{name} <= {}", literal(self.value(column)))]);
        }
        let sql = grammar.expand(&format!("UPDATE {} SET <assignments><filter>", table.qualified()), &mut self.rng);
        (sql.clone(), Request::Sql(sql))
    }

    fn statement(&mut self, text: &str, table: Option<&Table>) -> (String, Request) {
        let mut grammar = self.grammar.clone();
        if let Some(table) = table {
            let often = |names: &[String]| [names; 8].concat();
            let names: Vec<_> = table.columns.iter().map(|column| column.name.clone()).collect();
            grammar.add("table", vec![table.qualified(); 40]);
            grammar.add("column", often(&often(&names)));
            grammar.add("constraint_name", often(&table.constraints));
            grammar.add("relation", often(&table.indexes));
            for column in &table.columns {
                let (name, to) = (&column.name, grammar.expand("<common_type>", &mut self.rng));
                grammar.add("conversion", [format!("{name} TYPE {to} USING {name}::{to}")]);
                grammar.add("conversion", [format!("{name} TYPE {to} USING {name}::text::{to}")]);
                grammar.add("new_default", [format!("{name} SET DEFAULT {}", literal(self.value(column)))]);
            }
        }
        let sql = grammar.expand(text, &mut self.rng);
        (sql.split(" PARTITION ").next().unwrap().to_owned(), Request::Sql(sql))
    }

    fn value<'a>(&mut self, column: &'a Column) -> Option<&'a str> {
        let (good, bad): (Vec<&str>, &[&str]) = match TYPES.iter().find(|(name, ..)| *name == column.data_type) {
            Some((_, good, bad)) => (good.to_vec(), bad),
            None if column.labels.is_empty() => (vec!["{}", "{x}", "{y,x}"], &["{w}"]),
            None => (column.labels.iter().map(String::as_str).collect(), &["w"]),
        };
        match self.rng.usize(..50) {
            0 => self.rng.choice(bad).copied(),
            1..4 => None,
            _ => self.rng.choice(good),
        }
    }

    /// At least one.
    fn given_columns<'a>(&mut self, table: &'a Table) -> Vec<&'a Column> {
        let mut is_given = |column: &&Column| match (column.is_generated_always, column.has_default) {
            (true, _) => self.rng.usize(..15) == 0,
            (_, true) => self.rng.usize(..3) == 0,
            _ => self.rng.usize(..15) > 0,
        };
        let given: Vec<_> = table.columns.iter().filter(&mut is_given).collect();
        if given.is_empty() { vec![&table.columns[0]] } else { given }
    }

    fn insert(&mut self, table: &Table) -> (String, Request) {
        let columns = self.given_columns(table);
        let mut rows = Vec::new();
        for _ in 0..self.rng.usize(1..4) {
            let cells = columns.iter().map(|column| match self.rng.usize(..30) {
                0 => "DEFAULT".to_owned(),
                1 => self.grammar.expand("<default>", &mut self.rng),
                _ => literal(self.value(column)),
            });
            rows.push(format!("({})", cells.collect::<Vec<_>>().join(", ")));
        }
        // PostgreSQL refuses ON CONFLICT beside a deferrable key, as metasrv does, but overlooks the key when it meets a
        // conflict in another first.
        let may_skip = !table.has_deferrable_key;
        let conflict = if self.rng.usize(..3) == 0 && may_skip { " ON CONFLICT DO NOTHING" } else { "" };
        let overriding = if self.rng.usize(..8) == 0 { " OVERRIDING SYSTEM VALUE" } else { "" };
        let (name, columns, rows) = (table.qualified(), names(&columns), rows.join(", "));
        let sql = format!("INSERT INTO {name} ({columns}){overriding} VALUES {rows}{conflict}");
        (sql.clone(), Request::Sql(sql))
    }

    /// There is no transaction across regions, so a partitioned table gets one row at a time.
    fn put(&mut self, table: &Table) -> (String, Request) {
        let (mut statements, mut rows) = (Vec::new(), Vec::new());
        for _ in 0..if table.is_partitioned { 1 } else { self.rng.usize(1..4) } {
            let columns = self.given_columns(table);
            let values: Vec<_> = columns.iter().map(|column| self.value(column)).collect();
            let fields = columns.iter().zip(&values).map(|(column, text)| (column.name.clone(), json(column, *text)));
            rows.push(Value::Object(fields.collect::<Map<_, _>>()).to_string());
            statements.push(upsert(table, &columns, &values));
        }
        (statements.join("; "), Request::Put(rows))
    }
}

fn names(columns: &[&Column]) -> String {
    columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
}

fn json(column: &Column, text: Option<&str>) -> Value {
    match (column.data_type.as_str(), text.and_then(|text| serde_json::from_str(text).ok())) {
        ("integer" | "bigint" | "smallint" | "real", Some(native @ Value::Number(_)))
        | ("boolean", Some(native @ Value::Bool(_))) => native,
        _ => text.into(),
    }
}

/// What a put of one row means, in SQL.
fn upsert(table: &Table, given: &[&Column], values: &[Option<&str>]) -> String {
    let (name, values) = (table.qualified(), values.iter().map(|text| literal(*text)).collect::<Vec<_>>());
    let insert = format!("INSERT INTO {name} ({}) VALUES ({})", names(given), values.join(", "));
    let Some(key) = table.primary_key.as_ref().filter(|_| given.iter().all(|column| !column.is_generated_always))
    else {
        return insert;
    };
    let all: Vec<_> = table.columns.iter().map(|column| format!("{0} = excluded.{0}", column.name)).collect();
    // Replacing a row replaces its identity too, which UPDATE may not do.
    let generate = |when| {
        let always = table.columns.iter().filter(|column| column.is_generated_always);
        always
            .map(|column| format!("ALTER TABLE {name} ALTER {} SET GENERATED {when};", column.name))
            .collect::<String>()
    };
    let (before, after) = (generate("BY DEFAULT"), generate("ALWAYS"));
    format!("{before} {insert} ON CONFLICT ON CONSTRAINT {key} DO UPDATE SET {}; {after}", all.join(", "))
}

//! Random statements on a few names, so that they collide.

use fastrand::Rng;
use metasrv_catalog::{DEFAULT_DATABASE, DEFAULT_SCHEMA, QualifiedName as Name, SchemaName};

use super::op::{Kind, Op};
use crate::Model;

const OTHER_DATABASE: &str = "other";
const TABLES: &[&str] = &["t0", "t1", "t2"];
const COLUMNS: &[&str] = &["a", "b", "c"];
const INDEXES: &[&str] = &["i0", "i1"];

type Maker = fn(&mut Generator) -> Op;

/// Each statement, with how often it is made.
const MAKERS: &[(u32, Maker)] = &[
    (2, |_| Op::CreateDatabase(OTHER_DATABASE.into())),
    (1, |_| Op::DropDatabase(OTHER_DATABASE.into())),
    (4, |g| Op::CreateSchema(g.schema())),
    (1, |g| Op::DropSchema(g.schema())),
    (12, |g| Op::CreateTable { table: g.table(), regions: g.random.usize(1..5), column: g.column(), kind: g.kind() }),
    (4, |g| Op::DropTable(g.table())),
    (2, |g| Op::RenameTable { table: g.table(), to: g.pick(TABLES) }),
    (8, |g| Op::AddColumn { table: g.table(), column: g.column(), kind: g.kind() }),
    (5, |g| Op::DropColumn { table: g.table(), column: g.column() }),
    (3, |g| Op::RenameColumn { table: g.table(), column: g.column(), to: g.column() }),
    (1, |g| Op::Comment { table: g.table(), text: format!("note {}", g.unique()) }),
    (3, |g| Op::CreateIndex { table: g.table(), index: g.pick(INDEXES) }),
    (3, |g| Op::RenameIndex { index: g.name(INDEXES), to: g.pick(INDEXES) }),
    (4, |g| Op::DropIndex(g.name(INDEXES))),
    (7, |g| Op::Insert { table: g.table(), keys: [g.unique(), g.unique()] }),
    (2, |g| Op::Truncate(g.table())),
    (6, |g| Op::CreateEnum(g.enum_name())),
    (6, |g| Op::AddLabel { name: g.enum_name(), label: format!("label {}", g.unique()) }),
    (1, |g| Op::DropEnum(g.enum_name())),
    (2, |g| Op::CreateSequence(g.name(&["counter"]))),
    (1, |g| Op::SetIncrement { sequence: g.name(&["counter"]), increment: g.random.i64(1..5) }),
    (1, |g| Op::DropSequence(g.name(&["counter"]))),
];

pub(crate) struct Generator {
    random: Rng,
    /// Each seed favours other statements.
    weights: Vec<u32>,
    database: &'static str,
    last_unique: i64,
}

impl Generator {
    pub(crate) fn new(mut random: Rng) -> Self {
        let weights = MAKERS.iter().map(|(weight, _)| weight * [1, 1, 1, 5][random.usize(..4)]).collect();
        Self { random, weights, database: DEFAULT_DATABASE, last_unique: 0 }
    }

    /// A database and one statement or a script, mostly of statements that `model` would accept.
    pub(crate) fn request(&mut self, mut model: Model) -> (String, Vec<Op>) {
        let elsewhere = model.has_database(OTHER_DATABASE) && self.random.u32(..4) == 0;
        self.database = if elsewhere { OTHER_DATABASE } else { DEFAULT_DATABASE };
        let count = if self.random.u32(..8) == 0 { self.random.usize(2..5) } else { 1 };
        (self.database.into(), (0..count).map(|_| self.likely_op(&mut model)).collect())
    }

    fn likely_op(&mut self, model: &mut Model) -> Op {
        let tries = if self.random.u32(..8) == 0 { 0 } else { 12 };
        (0..tries).find_map(|_| Some(self.op()).filter(|op| model.apply(op))).unwrap_or_else(|| self.op())
    }

    fn op(&mut self) -> Op {
        let (mut draw, mut index) = (self.random.u32(..self.weights.iter().sum::<u32>()), 0);
        while let Some(rest) = draw.checked_sub(self.weights[index]) {
            (draw, index) = (rest, index + 1);
        }
        MAKERS[index].1(self)
    }

    fn pick(&mut self, names: &[&str]) -> String {
        names[self.random.usize(..names.len())].into()
    }

    fn unique(&mut self) -> i64 {
        self.last_unique += 1;
        self.last_unique
    }

    fn schema(&mut self) -> SchemaName {
        SchemaName::new(self.database, self.pick(&[DEFAULT_SCHEMA, DEFAULT_SCHEMA, DEFAULT_SCHEMA, "side"]))
    }

    fn name(&mut self, names: &[&str]) -> Name {
        self.schema().object(self.pick(names))
    }

    fn table(&mut self) -> Name {
        self.name(TABLES)
    }

    fn enum_name(&mut self) -> Name {
        self.name(&["mood"])
    }

    fn column(&mut self) -> String {
        self.pick(COLUMNS)
    }

    fn kind(&mut self) -> Kind {
        match self.random.u32(..4) {
            0 => Kind::Plain,
            1 => Kind::Serial,
            _ => Kind::Enum(self.enum_name()),
        }
    }
}

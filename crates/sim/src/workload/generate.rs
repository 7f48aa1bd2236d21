//! Random statements on a few names, so that they collide.

use fastrand::Rng;
use metasrv_types::{DEFAULT_DATABASE, DEFAULT_SCHEMA, QualifiedName as Name, SchemaName};

use super::op::{KEPT, Kind, Op};
use crate::Model;

const OTHER_DATABASE: &str = "other";
const TABLES: &[&str] = &["t0", "t1", "t2"];
const COLUMNS: &[&str] = &["a", "b", "c"];
const INDEXES: &[&str] = &["i0", "i1"];
const SOURCE: &str = "feed";
const TARGET: &str = "g";
const FED: &[&str] = &["f0", "f1"];
const STREAMED: &[&str] = &["f0", "f0", "f1", TARGET];
const SINKS: &[&str] = &["k0", "k1", "k2"];

type Maker = fn(&mut Generator) -> Op;

/// Each statement, with how often it is made.
const MAKERS: &[(u32, Maker)] = &[
    (2, |_| Op::CreateDatabase(OTHER_DATABASE.into())),
    (1, |_| Op::DropDatabase(OTHER_DATABASE.into())),
    (4, |g| Op::CreateSchema(g.schema())),
    (1, |g| Op::DropSchema(g.schema())),
    (12, |g| Op::CreateTable { table: g.table(), regions: g.random.usize(1..5), column: g.column(), kind: g.kind() }),
    (8, |g| Op::CreateLogical { table: g.table(), on: g.table() }),
    (4, |g| Op::DropTable(g.table())),
    (5, |g| Op::Repartition { table: g.table(), regions: g.random.usize(2..6) }),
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
    (2, |g| Op::Update { table: g.table(), column: g.column() }),
    (6, |g| Op::CreateEnum(g.enum_name())),
    (6, |g| Op::AddLabel { name: g.enum_name(), label: format!("label {}", g.unique()) }),
    (1, |g| Op::DropEnum(g.enum_name())),
    (2, |g| Op::CreateSequence(g.name(&["counter"]))),
    (1, |g| Op::SetIncrement { sequence: g.name(&["counter"]), increment: g.random.i64(1..5) }),
    (1, |g| Op::DropSequence(g.name(&["counter"]))),
];

const KEEPING_MAKERS: &[(u32, Maker)] = &[
    (6, |_| Op::DropTable(public(KEPT))),
    (12, |_| Op::Undrop),
    (1, |_| Op::Purge),
    (3, |g| Op::Insert { table: public(KEPT), keys: [g.unique(), g.unique()] }),
    (2, |g| Op::Repartition { table: public(KEPT), regions: g.random.usize(2..6) }),
];

/// Jobs have tables of their own, on which every statement made here is one that a running job can follow.
const JOB_MAKERS: &[(u32, Maker)] = &[
    (4, |_| Op::CreateSource(public(SOURCE))),
    (5, |g| Op::MoveSource { source: public(SOURCE), url: format!("postgres://source{}/app", g.unique()) }),
    (1, |_| Op::DropSource(public(SOURCE))),
    (12, |g| Op::CreateFed { table: g.public(FED), source: public(SOURCE), regions: g.random.usize(2..4) }),
    (6, |g| Op::CreateTable { table: public(TARGET), regions: 2, column: g.column(), kind: Kind::Plain }),
    (20, |g| Op::AddColumn { table: g.public(STREAMED), column: g.column(), kind: Kind::Plain }),
    (15, |g| Op::DropColumn { table: g.public(STREAMED), column: g.column() }),
    (2, |_| Op::Truncate(public(TARGET))),
    (8, |g| Op::Repartition { table: g.public(STREAMED), regions: g.random.usize(2..5) }),
    (4, |g| Op::DropConnector(g.public(FED))),
    (4, |g| Op::DropTable(g.public(STREAMED))),
    (10, |g| Op::CreateSink { sink: g.public(SINKS), from: g.public(STREAMED), into: None }),
    (10, |g| Op::CreateSink { sink: g.public(SINKS), from: g.public(FED), into: Some(public(TARGET)) }),
    (6, |g| Op::DropSink(g.public(SINKS))),
];

fn public(name: &str) -> Name {
    Name::new(DEFAULT_DATABASE, DEFAULT_SCHEMA, name)
}

pub(crate) struct Generator {
    random: Rng,
    /// Each seed favours other statements.
    makers: Vec<(u32, Maker)>,
    has_jobs: bool,
    database: &'static str,
    last_unique: i64,
}

impl Generator {
    pub(crate) fn new(mut random: Rng) -> Self {
        let has_jobs = random.u32(..3) == 0;
        let makers = MAKERS.iter().chain(KEEPING_MAKERS).chain(JOB_MAKERS.iter().filter(|_| has_jobs));
        let makers = makers.map(|(weight, make)| (weight * [1, 1, 1, 5][random.usize(..4)], *make)).collect();
        Self { random, makers, has_jobs, database: DEFAULT_DATABASE, last_unique: 0 }
    }

    /// Two tables that share an enum, an index, and perhaps a job with a sink, so that the first statements can collide.
    pub(crate) fn furniture(&self) -> Vec<Op> {
        let kind = Kind::Enum(public("mood"));
        let table =
            |name, regions| Op::CreateTable { table: public(name), regions, column: "a".into(), kind: kind.clone() };
        let mut ops = vec![Op::CreateEnum(public("mood")), table("t0", 3), table("t1", 1)];
        ops.push(Op::CreateIndex { table: public("t1"), index: INDEXES[0].into() });
        ops.push(Op::Insert { table: public("t0"), keys: [-1, -2] });
        ops.push(Op::CreateTable { table: public(KEPT), regions: 2, column: "a".into(), kind: Kind::Serial });
        ops.push(Op::Insert { table: public(KEPT), keys: [-3, -4] });
        if self.has_jobs {
            ops.push(Op::CreateSource(public(SOURCE)));
            ops.push(Op::CreateFed { table: public(FED[0]), source: public(SOURCE), regions: 3 });
            ops.push(Op::CreateSink { sink: public(SINKS[0]), from: public(FED[0]), into: None });
        }
        ops
    }

    /// A database and one statement or a file, mostly of statements that `model` would accept. The model has no
    /// rows, so a file may also fail at the statement that asks the datanodes about them.
    pub(crate) fn request(&mut self, mut model: Model) -> (String, Vec<Op>) {
        let elsewhere = model.has_database(OTHER_DATABASE) && self.random.u32(..4) == 0;
        self.database = if elsewhere { OTHER_DATABASE } else { DEFAULT_DATABASE };
        let count = if self.random.u32(..3) == 0 { self.random.usize(2..7) } else { 1 };
        let (probe, commit) = (self.random.usize(..2 * count), self.random.usize(1..4 * count));
        let mut ops = Vec::new();
        for position in 0..count {
            ops.extend((position == commit).then_some(Op::Commit));
            if position == probe && count > 1 {
                ops.extend((0..4).find_map(|_| Some(Op::RequireEmpty(self.table())).filter(|op| model.apply(op))));
            }
            ops.push(self.likely_op(&mut model));
        }
        (self.database.into(), ops)
    }

    fn likely_op(&mut self, model: &mut Model) -> Op {
        let tries = if self.random.u32(..8) == 0 { 0 } else { 12 };
        (0..tries).find_map(|_| Some(self.op()).filter(|op| model.apply(op))).unwrap_or_else(|| self.op())
    }

    fn op(&mut self) -> Op {
        // Statements name only schemas, and jobs and the kept table live in the default database.
        let makers = &self.makers[..if self.database == DEFAULT_DATABASE { self.makers.len() } else { MAKERS.len() }];
        let (mut draw, mut index) = (self.random.u32(..makers.iter().map(|(weight, _)| weight).sum::<u32>()), 0);
        while let Some(rest) = draw.checked_sub(makers[index].0) {
            (draw, index) = (rest, index + 1);
        }
        makers[index].1(self)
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

    fn public(&mut self, names: &[&str]) -> Name {
        public(&self.pick(names))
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

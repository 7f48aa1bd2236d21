//! A table in memory that runs steps one after another, as PostgreSQL would, and makes random ones.
//!
//! Every value is a whole number, whatever its column's type, so that the model needs no casts.

use std::collections::HashSet;

use fastrand::Rng;
use metasrv_catalog::region::*;
use metasrv_types::{ColumnId, DataType, Expr, Value};

pub type Row = Vec<Option<i64>>;

/// Some differ only in case, and some are SQLite's names for a row's id.
const NAMES: &[&str] = &["a", "A", "b", "oid", "rowid", "_rowid_", "ROWID", "it's \"c\"", "_metasrv_dropped_1"];
const TYPES: &[DataType] = &[DataType::SmallInt, DataType::BigInt, DataType::Text, DataType::Numeric(None)];

#[derive(Clone)]
pub struct Table {
    pub schema: RegionSchema,
    pub rows: Vec<Row>,
    last_id: u32,
}

/// A step, and what the model needs to run it.
pub struct Step {
    pub step: RegionStep,
    formulas: Vec<(ColumnId, Formula)>,
    /// Updates the rows in which this is above 2.
    filter: Option<Formula>,
}

#[derive(Clone, Copy)]
enum Formula {
    Constant(Option<i64>),
    Plus(ColumnId, i64),
}

fn pick<'a, T>(random: &mut Rng, items: &'a [T]) -> &'a T {
    &items[random.usize(..items.len())]
}

fn value(random: &mut Rng) -> Option<i64> {
    match random.u8(..40) {
        0 => Some(40_000),
        1..5 => None,
        _ => Some(random.i64(0..12)),
    }
}

impl Formula {
    fn random(random: &mut Rng, schema: &RegionSchema) -> Self {
        match random.u8(..3) {
            0 => Self::Constant(value(random)),
            _ => Self::Plus(pick(random, &schema.columns).id, random.i64(0..3)),
        }
    }

    fn expr(self, schema: &RegionSchema) -> Expr {
        match self {
            Self::Constant(value) => value.map_or(Expr::Null, Expr::integer),
            Self::Plus(id, number) => {
                let column = Expr::column(&schema.column(id).unwrap().name).cast(DataType::BigInt);
                Expr::binary(column, "+", Expr::integer(number))
            }
        }
    }

    fn of(self, schema: &RegionSchema, row: &Row) -> Option<i64> {
        match self {
            Self::Constant(value) => value,
            Self::Plus(id, number) => Some(row[schema.position(id).unwrap()]? + number),
        }
    }
}

impl Table {
    pub fn new(schema: RegionSchema) -> Self {
        Self { last_id: schema.columns.iter().map(|column| column.id.0).max().unwrap(), schema, rows: Vec::new() }
    }

    pub fn random_row(&self, random: &mut Rng) -> Row {
        self.schema.columns.iter().map(|_| value(random)).collect()
    }

    /// The table after a write, unless that is refused.
    pub fn put(&self, row: &Row) -> Option<Self> {
        let mut table = self.clone();
        table.rows.retain(|old| self.schema.primary_key.is_none() || old[0] != row[0]);
        table.rows.push(row.clone());
        table.is_sound().then_some(table)
    }

    /// The table after the steps, or the position of the one that refuses.
    pub fn run(&self, steps: &[Step]) -> Result<Self, usize> {
        steps.iter().enumerate().try_fold(self.clone(), |table, (number, step)| table.after(step).ok_or(number))
    }

    fn after(mut self, Step { step, formulas, filter }: &Step) -> Option<Self> {
        let old = self.schema.clone();
        let convert = |schema: &RegionSchema, row: &Row| {
            let value = |column: &RegionColumn| match formulas.iter().find(|(id, _)| *id == column.id) {
                Some((_, formula)) => formula.of(&old, row),
                None => row[old.position(column.id)?],
            };
            schema.columns.iter().map(value).collect()
        };
        match step {
            RegionStep::Alter { schema, .. } => {
                self.rows = self.rows.iter().map(|row| convert(schema, row)).collect();
                self.schema = schema.clone();
            }
            RegionStep::Update { .. } => {
                let passes = |row: &&mut Row| filter.is_none_or(|filter| filter.of(&old, row) > Some(2));
                self.rows.iter_mut().filter(passes).for_each(|row| *row = convert(&old, row));
            }
            RegionStep::Insert { rows, on_conflict } => {
                for row in rows {
                    let row: Row = row.iter().map(|value| value.to_text().map(|text| text.parse().unwrap())).collect();
                    self.fits(&row).then_some(())?;
                    let skips = self.keys().any(|key| {
                        let is_named = matches!(on_conflict, OnConflict::DoNothing(named)
                            if named.is_empty() || HashSet::<&ColumnId>::from_iter(named) == HashSet::from_iter(key.0));
                        let entry = self.entry(key, &row);
                        is_named && entry.is_some() && self.rows.iter().any(|held| self.entry(key, held) == entry)
                    });
                    self.rows.extend((!skips).then_some(row));
                }
            }
            RegionStep::Truncate => self.rows.clear(),
        }
        self.is_sound().then_some(self)
    }

    fn keys(&self) -> impl Iterator<Item = (&[ColumnId], bool)> {
        self.schema.keys().map(|key| (key.columns.as_slice(), key.nulls_not_distinct))
    }

    fn entry(&self, (columns, nulls_not_distinct): (&[ColumnId], bool), row: &Row) -> Option<Row> {
        let entry: Row = columns.iter().map(|id| row[self.schema.position(*id).unwrap()]).collect();
        (nulls_not_distinct || !entry.contains(&None)).then_some(entry)
    }

    fn fits(&self, row: &Row) -> bool {
        self.schema.columns.iter().zip(row).all(|(column, value)| match value {
            None => !column.not_null,
            Some(number) => column.data_type != DataType::SmallInt || i16::try_from(*number).is_ok(),
        })
    }

    fn is_sound(&self) -> bool {
        let is_unique = |key| {
            let mut seen = HashSet::new();
            self.rows.iter().filter_map(|row| self.entry(key, row)).all(|entry| seen.insert(entry))
        };
        self.rows.iter().all(|row| self.fits(row)) && self.keys().all(is_unique)
    }

    /// A change of up to six steps. Most steps that the rows would refuse are drawn again, so that long changes pass.
    pub fn random_change(&mut self, random: &mut Rng) -> (RegionChange, Vec<Step>) {
        let (mut table, mut steps, length) = (self.clone(), Vec::new(), random.usize(1..7));
        table.schema.version += 1;
        while steps.len() < length {
            let step = table.random_step(random, &mut self.last_id);
            let is_possible = Self { rows: Vec::new(), ..table.clone() }.after(&step);
            match (table.clone().after(&step), is_possible) {
                (Some(next), _) => table = next,
                (None, Some(next)) if random.u8(..4) == 0 => table = next,
                (None, _) => continue,
            }
            steps.push(step);
        }
        let region_steps = steps.iter().map(|step| step.step.clone()).collect();
        (
            RegionChange {
                from_version: self.schema.version,
                target: table.schema,
                steps: region_steps,
                references: None,
            },
            steps,
        )
    }

    fn random_step(&self, random: &mut Rng, last_id: &mut u32) -> Step {
        let schema = &self.schema;
        let (mut formulas, mut filter) = (Vec::new(), None);
        let step = match random.u8(..20) {
            0 => RegionStep::Truncate,
            1..6 => {
                let row = |random: &mut Rng| {
                    let values = schema.columns.iter().zip(self.random_row(random));
                    let parse =
                        |data_type, number: i64| Value::parse(data_type, &(number % 40_000).to_string()).unwrap();
                    values.map(|(column, value)| value.map_or(Value::Null, |it| parse(&column.data_type, it))).collect()
                };
                let keys: Vec<_> = self.keys().map(|key| key.0.to_vec()).chain([Vec::new()]).collect();
                let skip = OnConflict::DoNothing(pick(random, &keys).clone());
                let on_conflict = if random.u8(..3) == 0 { OnConflict::Refuse } else { skip };
                RegionStep::Insert { rows: (0..random.usize(1..4)).map(|_| row(random)).collect(), on_conflict }
            }
            6..10 => {
                let targets = HashSet::from([0; 2].map(|_| pick(random, &schema.columns[1..]).id));
                let targets = schema.columns.iter().filter(|column| targets.contains(&column.id));
                formulas = targets.map(|column| (column.id, Formula::random(random, schema))).collect();
                filter = random.bool().then(|| Formula::Plus(pick(random, &schema.columns).id, 0));
                let filter = filter.map(|filter| Expr::binary(filter.expr(schema), ">", Expr::integer(2)));
                RegionStep::Update { assignments: self.sources(&formulas), filter }
            }
            _ => {
                let next = self.random_schema(random, last_id, &mut formulas);
                RegionStep::Alter { schema: next, sources: self.sources(&formulas), serial_fills: Vec::new() }
            }
        };
        // PostgreSQL refuses a constant that does not fit even if no row gets it, which the model does not know.
        let is_large = |(_, formula): &(_, Formula)| matches!(formula, Formula::Constant(Some(40_000)));
        if formulas.iter().any(is_large) { self.random_step(random, last_id) } else { Step { step, formulas, filter } }
    }

    fn sources(&self, formulas: &[(ColumnId, Formula)]) -> Vec<ColumnSource> {
        formulas.iter().map(|&(column, formula)| ColumnSource { column, expr: formula.expr(&self.schema) }).collect()
    }

    /// The first column is the primary key if there is one, and keeps its values.
    fn random_schema(
        &self,
        random: &mut Rng,
        last_id: &mut u32,
        formulas: &mut Vec<(ColumnId, Formula)>,
    ) -> RegionSchema {
        let mut schema = self.schema.clone();
        let (position, data_type) = (random.usize(1..schema.columns.len()), pick(random, TYPES).clone());
        let (id, other) = (schema.columns[position].id, pick(random, &schema.columns).id);
        let columns = if id == other || random.bool() { vec![id] } else { vec![id, other] };
        *last_id += 1;
        let name = format!("k{last_id}");
        match random.u8(..12) {
            0 | 1 => {
                let (id, not_null) = (ColumnId(*last_id), random.u8(..3) == 0);
                schema.columns.push(RegionColumn { id, name, data_type, not_null, collation: None });
                formulas.extend(random.bool().then(|| (id, Formula::Constant(value(random)))));
            }
            2 if schema.columns.len() > 2 => {
                schema.columns.remove(position);
                schema.unique_keys.retain(|key| !key.columns.contains(&id));
                schema.indexes.retain(|index| !index.plain_columns().unwrap().contains(&id));
            }
            3 => schema.columns[position].not_null ^= true,
            4 => {
                schema.columns[position].data_type = data_type;
                formulas.push((id, Formula::Plus(other, random.i64(0..2))));
            }
            5 if schema.columns[position].data_type != DataType::Text => schema.columns[position].data_type = data_type,
            6 | 7 => {
                let nulls_not_distinct = random.u8(..3) == 0;
                schema.unique_keys.push(RegionKey { name, columns, nulls_not_distinct, ..RegionKey::default() });
            }
            8 => {
                let key = |id: &ColumnId| RegionIndexKey {
                    descending: id.0.is_multiple_of(2),
                    ..RegionIndexKey::new(RegionIndexTarget::Column(*id))
                };
                schema.indexes.push(RegionIndex {
                    name,
                    keys: columns.iter().map(key).collect(),
                    ..RegionIndex::default()
                });
            }
            9 => {
                schema.unique_keys.retain(|_| random.bool());
                schema.indexes.retain(|_| random.bool());
            }
            _ => {
                // If another column has the name, the two swap.
                let name = (*pick(random, NAMES)).to_owned();
                let old = std::mem::take(&mut schema.columns[position].name);
                schema
                    .columns
                    .iter_mut()
                    .filter(|column| column.name == name)
                    .for_each(|column| column.name = old.clone());
                schema.columns[position].name = name;
            }
        }
        schema
    }
}

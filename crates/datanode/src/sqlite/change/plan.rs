//! Decides which side tables a change needs, and how it will be swapped in.

use std::collections::{HashMap, HashSet};

use metasrv_catalog::region::{RegionChange, RegionSchema, RegionStep};

use super::side_table_name;
use crate::constraints::ComputedKey;
use crate::fault::Result;
use crate::limits::SQLITE_MAX_COLUMNS;
use crate::row_function::{RowFunction, Shape, Slot};
use crate::sqlite::cell;
use crate::sqlite::layout::{self, Index, Layout, Role};

pub(super) struct Plan<'a> {
    pub function: RowFunction<'a>,
    pub live: Layout<'a>,
    pub target: Layout<'a>,
    /// How many steps the live rows go through: those before the first truncate.
    pub live_steps: usize,
    pub swap: Swap,
    pub sides: Vec<Side<'a>>,
    homes: HashMap<IndexId, Home>,
    /// The fingerprints of the computed indexes that the live table has, and that the change neither drops nor makes
    /// again. Live rows that break one of these are let be.
    pub inherited: HashSet<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Swap {
    /// The live table's cells are right as they are. It gets a new definition, and the side tables' indexes.
    InPlace,
    /// The last side table replaces it.
    Copy,
    /// An empty table replaces it.
    Empty,
}

/// A table with one row for each live row, under the same row id, as that row is in one shape.
pub(super) struct Side<'a> {
    pub shape: usize,
    pub layout: Layout<'a>,
}

/// Two indexes with the same id have the same entries, whichever shapes they belong to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct IndexId {
    name: String,
    /// Each column's slot, and whether a key column stands in for it.
    columns: Vec<(Slot, bool)>,
}

/// Where an index has its entries for the live rows.
#[derive(Clone, Copy)]
struct Home {
    /// `None` is the live table.
    side: Option<usize>,
    first_shape: usize,
}

impl IndexId {
    pub fn new(shape: &Shape, index: &Index) -> Self {
        let column = |position: usize| {
            let data_type = &shape.schema.columns[position].data_type;
            (shape.slots[position], index.unique && cell::has_several_spellings(data_type))
        };
        Self { name: index.name(), columns: index.positions(shape.schema).map(column).collect() }
    }
}

impl<'a> Plan<'a> {
    /// `file_columns` counts the live table's columns in the file, dropped ones included.
    pub fn new(
        from: &'a RegionSchema,
        change: &'a RegionChange,
        first_values: &[i64],
        file_columns: usize,
    ) -> Result<Self> {
        let truncate = change.steps.iter().position(|step| matches!(step, RegionStep::Truncate));
        let mut plan = Self {
            function: RowFunction::new(from, change, first_values)?,
            live: Layout::new(from),
            target: Layout::new(&change.target),
            live_steps: truncate.unwrap_or(change.steps.len()),
            swap: Swap::Empty,
            sides: Vec::new(),
            homes: HashMap::new(),
            inherited: HashSet::new(),
        };
        plan.inherited = plan.live.computed().map(|(_, key)| key.fingerprint).filter(|it| plan.keeps(*it)).collect();
        if truncate.is_none() {
            plan.swap = if plan.fits_in_place(file_columns) { Swap::InPlace } else { Swap::Copy };
        }
        plan.place_indexes();
        Ok(plan)
    }

    /// Whether staging must read the live rows.
    pub fn visits_rows(&self) -> bool {
        !self.sides.is_empty() || self.function.may_refuse(self.live_steps)
    }

    /// The table that has this index, filled with the live rows. `None` for an index that comes after a truncate.
    pub fn home(&self, id: &IndexId) -> Option<&Layout<'a>> {
        Some(self.homes.get(id)?.side.map_or(&self.live, |side| &self.sides[side].layout))
    }

    /// The step that makes an index of a side table, or gives its columns their values.
    pub fn step_of(&self, side: &Side, index: &Index) -> usize {
        let home = self.homes.get(&IndexId::new(&self.function.shapes[side.shape], index));
        home.map_or(side.shape, |home| home.first_shape).saturating_sub(1)
    }

    /// The role that a column of the target has in the live table, if its cells are there.
    pub fn live_role(&self, role: Role) -> Option<Role> {
        let slots = &self.function.last().slots;
        let before = match role {
            Role::Value(position) => Role::Value(slots[position]),
            Role::Key(position) => Role::Key(slots[position]),
            Role::Computed(fingerprint) => {
                let id = |layout: &Layout, shape| Some(IndexId::new(shape, layout.computed_by(fingerprint)?.0));
                let is_same = id(&self.live, &self.function.shapes[0]) == id(&self.target, self.function.last());
                return (is_same && self.inherited.contains(&fingerprint)).then_some(role);
            }
            Role::Filler => Role::Filler,
        };
        self.live.columns.iter().any(|column| column.role == before).then_some(before)
    }

    /// The `DEFAULT` that gives every live row its cell in a new column of the target, if one can.
    pub fn default_for(&self, role: Role) -> Option<String> {
        match role {
            Role::Value(position) => self.function.constant(self.function.last().slots[position]).map(cell::literal),
            Role::Key(_) | Role::Computed(_) => None,
            Role::Filler => Some("NULL".to_owned()),
        }
    }

    fn keeps(&self, fingerprint: u64) -> bool {
        let count = |schema: &RegionSchema| {
            let keys = schema.indexes.iter().filter_map(|index| ComputedKey::new(schema, index));
            keys.filter(|key| key.fingerprint == fingerprint).count()
        };
        let mut alters = self.function.steps.iter().filter(|step| matches!(step.action, RegionStep::Alter { .. }));
        alters.all(|step| (1..=count(step.from)).contains(&count(step.to)))
    }

    fn fits_in_place(&self, file_columns: usize) -> bool {
        let roles = self.target.columns.iter().map(|column| column.role);
        let added: Vec<_> = roles.filter(|role| self.live_role(*role).is_none()).collect();
        file_columns + added.len() <= SQLITE_MAX_COLUMNS && added.iter().all(|role| self.default_for(*role).is_some())
    }

    /// Gives a home to each unique index that the live rows meet on their way, and to each index of the target.
    fn place_indexes(&mut self) {
        let (shapes, last) = (&self.function.shapes, self.function.steps.len());
        let of_target = self.target.indexes.iter().map(|index| IndexId::new(&shapes[last], index));
        let of_copy: Vec<_> = of_target.filter(|_| self.swap == Swap::Copy).collect();
        let mut in_copy = HashMap::new();
        for (number, shape) in shapes[..=self.live_steps].iter().enumerate() {
            let mut new = Vec::new();
            for index in layout::indexes(shape.schema) {
                let id = IndexId::new(shape, &index);
                if self.homes.contains_key(&id) {
                    continue;
                }
                if number == 0 {
                    self.homes.insert(id, Home { side: None, first_shape: 0 });
                } else if of_copy.contains(&id) {
                    in_copy.entry(id).or_insert(number);
                } else if index.unique || number == last {
                    self.homes.insert(id, Home { side: Some(self.sides.len()), first_shape: number });
                    new.push(index);
                }
            }
            if !new.is_empty() {
                let table = side_table_name(shape.schema, self.sides.len());
                self.sides.push(Side { shape: number, layout: Layout::of_indexes(shape.schema, table, new) });
            }
        }
        if self.swap == Swap::Copy {
            let (schema, side) = (self.target.schema, self.sides.len());
            self.homes
                .extend(in_copy.into_iter().map(|(id, first_shape)| (id, Home { side: Some(side), first_shape })));
            let layout = Layout { table: side_table_name(schema, side), ..Layout::new(schema) };
            self.sides.push(Side { shape: last, layout });
        }
    }
}

//! The schemas that a change passes through, and how long each constraint and index lasts among them.

use metasrv_catalog::region::{RegionChange, RegionSchema, RegionStep};
use metasrv_types::EnumId;

use crate::change::{self, Origin, relabels};
use crate::fault::{Fault, Result};
use crate::postgres::enums;
use crate::postgres::objects::{Object, Table, objects};
use crate::postgres::site::{Naming, Site};

/// Version 0 is the live schema, and step `n` leads from version `n` to version `n + 1`.
#[derive(Clone)]
pub(super) struct Versions<'a> {
    pub site: &'a Site<'a>,
    pub steps: &'a [RegionStep],
    pub schemas: Vec<&'a RegionSchema>,
    /// For each step, where the columns of the version after it get their values.
    pub origins: Vec<Vec<Origin<'a>>>,
}

/// A constraint or index, through the consecutive versions in which only names change in its definition.
#[derive(Clone)]
pub(super) struct Span<'a> {
    pub first: usize,
    /// As each version has it, from the first on.
    pub objects: Vec<Object<'a>>,
}

impl<'a> Span<'a> {
    pub fn last(&self) -> usize {
        self.first + self.objects.len() - 1
    }

    pub fn opening(&self) -> Object<'a> {
        self.objects[0]
    }

    pub fn closing(&self) -> Object<'a> {
        self.objects[self.objects.len() - 1]
    }

    pub fn at(&self, version: usize) -> Option<Object<'a>> {
        self.objects.get(version.checked_sub(self.first)?).copied()
    }
}

impl<'a> Versions<'a> {
    pub fn new(site: &'a Site<'a>, from: &'a RegionSchema, change: &'a RegionChange) -> Result<Self> {
        let (mut schemas, mut origins) = (vec![from], Vec::new());
        for step in change::steps(from, change)? {
            if let RegionStep::Insert { rows, .. } = step.action
                && rows.iter().any(|row| row.len() != step.to.columns.len())
            {
                return Err(Fault::failed("malformed change: a row has the wrong number of values"));
            }
            schemas.push(step.to);
            origins.push(step.origins);
        }
        Ok(Self { site, steps: &change.steps, schemas, origins })
    }

    /// The number of the last version.
    pub fn end(&self) -> usize {
        self.steps.len()
    }

    pub fn live(&self) -> Table<'a> {
        Table::rows(self.site, self.schemas[0])
    }

    pub fn target(&self) -> Table<'a> {
        Table::rows(self.site, self.schemas[self.end()])
    }

    pub fn spans(&self) -> Vec<Span<'a>> {
        let mut spans: Vec<_> = objects(self.schemas[0]).map(|it| Span { first: 0, objects: vec![it] }).collect();
        let mut open = Vec::from_iter(0..spans.len());
        for (step, pair) in self.schemas.windows(2).enumerate() {
            let (before, after) = (pair[0], pair[1]);
            if std::ptr::eq(before, after) {
                for &number in &open {
                    let object = spans[number].closing();
                    spans[number].objects.push(object);
                }
                continue;
            }
            let relabelled = relabelled_enums(before, after);
            let identity = |schema: &RegionSchema, object: Object| {
                // A renamed label changes the text of the expressions that mention it, and not their meaning.
                if enums::of_object(schema, object).any(|it| relabelled.contains(&it.id)) {
                    return (object.kind(), object.label().to_owned());
                }
                (object.kind(), Table::rows(self.site, schema).definition(object, Naming::ById))
            };
            let mut left: Vec<_> = open.drain(..).map(|it| (it, identity(before, spans[it].closing()))).collect();
            for object in objects(after) {
                let wanted = identity(after, object);
                let same = (0..left.len()).filter(|&position| left[position].1 == wanted);
                let number = match same.min_by_key(|&it| spans[left[it].0].closing().label() != object.label()) {
                    Some(position) => left.remove(position).0,
                    None => {
                        spans.push(Span { first: step + 1, objects: Vec::new() });
                        spans.len() - 1
                    }
                };
                spans[number].objects.push(object);
                open.push(number);
            }
        }
        spans
    }
}

fn relabelled_enums(before: &RegionSchema, after: &RegionSchema) -> Vec<EnumId> {
    let old = enums::of_schema(before);
    let new = enums::of_schema(after).into_values();
    new.filter(|new| old.get(&new.id).is_some_and(|old| relabels(old, new))).map(|new| new.id).collect()
}

//! A change that leaves every stored row as it is, and so is staged on the live table itself.
//!
//! Each new index and check is added under a staged name, and so binds writes from then on. PostgreSQL then builds or
//! validates it without blocking them. A new NOT NULL is staged as a check, which spares `SET NOT NULL` its scan. The
//! swap only drops, renames and adds columns.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use metasrv_catalog::region::{RegionColumn, RegionStep};
use metasrv_types::{ColumnId, DataType, EnumId, PureContext, Value, quote_identifier};

use super::Progress;
use super::versions::{Span, Versions};
use crate::change::Origin;
use crate::fault::{Fault, Misfit, Result};
use crate::limits::POSTGRES_SMALL_TABLE_BYTES;
use crate::postgres::dependents::Behavior;
use crate::postgres::objects::{Object, Table, set_nullability, violation};
use crate::postgres::site::{Naming, Site};
use crate::postgres::{builds, enums, rows};

pub(super) struct InPlace<'a> {
    versions: Versions<'a>,
    spans: Vec<Span<'a>>,
    /// Each added column as its last version has it, with the value that every row gets.
    added: BTreeMap<ColumnId, (&'a RegionColumn, Value)>,
    staged: Vec<Staged<'a>>,
}

/// Something that must hold for every row.
struct Staged<'a> {
    name: String,
    /// The step that asks for it.
    step: usize,
    rule: Rule<'a>,
}

#[derive(Clone, Copy)]
enum Rule<'a> {
    Object(Object<'a>),
    NotNull(&'a RegionColumn),
}

impl<'a> InPlace<'a> {
    /// `None` if rows must be rewritten, or if PostgreSQL would read them during the swap.
    pub fn new(versions: &Versions<'a>) -> Option<Self> {
        let site = versions.site;
        let (mut added, mut not_null) = (BTreeMap::new(), BTreeMap::new());
        let (mut widened, mut recollated) = (BTreeSet::new(), BTreeSet::new());
        for (step, kind) in versions.steps.iter().enumerate() {
            let RegionStep::Alter { schema, .. } = kind else { return None };
            if schema.wal != versions.schemas[0].wal {
                return None;
            }
            for (column, &origin) in schema.columns.iter().zip(&versions.origins[step]) {
                let old = versions.schemas[step].column(column.id);
                match (origin, old) {
                    (Origin::Kept(_) | Origin::Relabelled(_), Some(old)) => {
                        if site.data_type(&old.data_type) != site.data_type(&column.data_type) {
                            // A wider integer takes more bytes, and PostgreSQL converts an array element by element.
                            if column.data_type.is_integer() || matches!(column.data_type, DataType::Array(_)) {
                                return None;
                            }
                            widened.insert(column.id);
                        }
                        recollated.extend((old.collation != column.collation).then_some(column.id));
                        added.entry(column.id).and_modify(|(last, _)| *last = column);
                    }
                    (Origin::Added(source), _) if origin.is_constant() => {
                        let value = source.map(|expr| expr.evaluate_as(&column.data_type, &mut PureContext));
                        added.insert(column.id, (column, value.unwrap_or(Ok(Value::Null)).ok()?));
                    }
                    _ => return None,
                }
                let is_filled = added.get(&column.id).is_some_and(|(_, value)| !value.is_null());
                if column.not_null && !is_filled && old.is_none_or(|old| !old.not_null) {
                    not_null.entry(column.id).or_insert((step, column));
                }
            }
        }

        let (spans, varying) = (versions.spans(), varying_enums(versions)?);
        let varies = |data_type: &DataType| data_type.enum_ref().is_some_and(|it| varying.contains(&it.id));
        if added.values().any(|(column, value)| !value.is_null() && varies(&column.data_type)) {
            return None;
        }
        let mut staged = Vec::new();
        for (id, (step, column)) in not_null {
            staged.push(Staged { name: site.staged(format_args!("null{id}")), step, rule: Rule::NotNull(column) });
        }
        for (number, span) in spans.iter().enumerate().filter(|(_, it)| it.first > 0 || it.last() == versions.end()) {
            let (schema, object) = (versions.schemas[span.first], span.opening());
            // When a column's type changes, PostgreSQL keeps its plain indexes, and rebuilds or rechecks all else.
            let is_redone = |id: &ColumnId| recollated.contains(id) || (widened.contains(id) && !object.is_plain());
            // A label that is added cannot be taken back, so labels change only in the swap.
            let needs_labels = span.first > 0 && enums::of_object(schema, object).any(|it| varying.contains(&it.id));
            if needs_labels || object.columns(schema).iter().any(is_redone) {
                return None;
            }
            if span.first > 0 && !object.is_not_valid() {
                staged.push(Staged { name: span_name(site, number), step: span.first - 1, rule: Rule::Object(object) });
            }
        }
        staged.sort_by_key(|staged| staged.step);
        Some(Self { versions: versions.clone(), spans, added, staged })
    }

    pub async fn advance(&self) -> Result<Progress> {
        if self.staged.is_empty() {
            return Ok(Progress::Ready { rows: 0 });
        }
        let (site, found) = (self.versions.site, self.find().await?);
        let unfinished: Vec<_> = self.staged.iter().filter(|it| found.get(&it.name) != Some(&true)).collect();
        let (rows, bytes) = site.size().await?;
        if unfinished.is_empty() {
            return Ok(Progress::Ready { rows });
        }
        if unfinished.iter().any(|staged| !found.contains_key(&staged.name)) {
            self.set_up(&found).await?;
        }
        // A concurrent build waits for every older transaction in the database, which a small table is not worth.
        if bytes <= POSTGRES_SMALL_TABLE_BYTES {
            builds::end_session(site).await?;
            for staged in unfinished {
                self.finish(staged, "").await?;
            }
            return Ok(Progress::Ready { rows });
        }
        let (share_done, blocker) = builds::observe(site).await?;
        let share_left = (unfinished.len() as f64 - share_done) / self.staged.len() as f64;
        Ok(Progress::Building { rows, rows_left: (rows as f64 * share_left) as u64, blocker })
    }

    pub async fn build(&self) -> Result<()> {
        let found = self.find().await?;
        for staged in self.staged.iter().filter(|staged| found.get(&staged.name) != Some(&true)) {
            self.finish(staged, "CONCURRENTLY").await?;
        }
        Ok(())
    }

    /// What is staged so far, by name, and whether PostgreSQL counts it as valid.
    async fn find(&self) -> Result<HashMap<String, bool>> {
        let site = self.versions.site;
        let sql = format!(
            "SELECT conname, convalidated FROM pg_constraint WHERE conrelid = {0}
             UNION ALL SELECT relname, indisvalid FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = {0}
             UNION ALL SELECT attname, true FROM pg_attribute WHERE attrelid = {0} AND attnum > 0",
            site.oid()
        );
        Ok(site.session.table(&sql).await?.into_iter().map(|[name, is_valid]| (name, is_valid == "t")).collect())
    }

    /// Adds the checks that are missing, unvalidated, and whatever they and the indexes refer to.
    async fn set_up(&self, found: &HashMap<String, bool>) -> Result<()> {
        let site = self.versions.site;
        let mut new_enums = enums::Enums::new();
        self.versions.schemas.iter().for_each(|schema| new_enums.extend(enums::of_schema(schema)));
        enums::of_schema(self.versions.schemas[0]).keys().for_each(|id| drop(new_enums.remove(id)));
        enums::conform(site, &new_enums).await?;
        if self.stages_columns() && self.added.keys().all(|id| !found.contains_key(&self.naming().name(*id))) {
            site.run(&format!("{}; {}", site.lock("ACCESS EXCLUSIVE"), self.add_columns())).await?;
        }
        for staged in self.staged.iter().filter(|staged| !found.contains_key(&staged.name)) {
            let definition = match staged.rule {
                Rule::NotNull(column) => format!("CHECK ({} IS NOT NULL)", self.column(column.id)),
                Rule::Object(check @ Object::Check(_)) => self.definition(staged, check),
                Rule::Object(_) => continue,
            };
            let add = self.alter([format!("ADD CONSTRAINT {} {definition} NOT VALID", staged.name)]);
            self.run(staged, &format!("{}; {add}", site.lock("ACCESS EXCLUSIVE"))).await?;
        }
        Ok(())
    }

    /// Validates a check or builds an index.
    async fn finish(&self, staged: &Staged<'_>, concurrently: &str) -> Result<()> {
        let (site, name) = (self.versions.site, &staged.name);
        let Rule::Object(object @ (Object::Key { .. } | Object::Index(_))) = staged.rule else {
            return self.run(staged, &self.alter([format!("VALIDATE CONSTRAINT {name}")])).await;
        };
        // An interrupted build leaves an invalid index.
        site.run(&format!("DROP INDEX {concurrently} IF EXISTS {}.{name}", site.namespace)).await?;
        let index = object.index();
        let definition = self.definition(staged, Object::Index(&index));
        let (unique, rest) = definition.strip_prefix("UNIQUE ").map_or(("", &*definition), |rest| ("UNIQUE", rest));
        self.run(staged, &format!("CREATE {unique} INDEX {concurrently} {name} ON {} {rest}", site.table())).await
    }

    async fn run(&self, staged: &Staged<'_>, sql: &str) -> Result<()> {
        let Err(error) = self.versions.site.session.client.batch_execute(sql).await else { return Ok(()) };
        Err(self.explain(&error).unwrap_or_else(|| match (Fault::from(error), staged.rule) {
            (Fault::Misfit(Misfit { reason, .. }), Rule::Object(object)) => {
                Fault::misfit(None, format!("{} \"{}\": {reason}", object.kind(), object.label())).at_step(staged.step)
            }
            (other, _) => other,
        }))
    }

    pub fn explain(&self, error: &tokio_postgres::Error) -> Option<Fault> {
        let error = error.as_db_error().filter(|error| error.code().code().starts_with("23"))?;
        let staged = self.staged.iter().find(|staged| error.constraint() == Some(&staged.name))?;
        let fault = match staged.rule {
            Rule::NotNull(column) => Fault::null(&column.name),
            Rule::Object(object) => violation(self.versions.schemas[staged.step + 1], object),
        };
        Some(fault.at_step(staged.step))
    }

    pub async fn swap(&self, behavior: Behavior) -> Result<()> {
        let (site, live, end) = (self.versions.site, self.versions.live(), self.versions.end());
        let mut script = vec![site.lock("ACCESS EXCLUSIVE")];
        for (number, span) in self.spans.iter().enumerate().filter(|(_, span)| span.last() < end) {
            script.push(match span.opening() {
                object if span.first == 0 => live.drop(object.kind(), &live.name(object)) + behavior.sql(),
                Object::Check(_) => live.drop("constraint", &span_name(site, number)),
                Object::Key { .. } | Object::Index(_) => live.drop("index", &span_name(site, number)),
            });
        }
        site.run(&script.join(";")).await?;
        let mut labels: Vec<_> = self.versions.schemas.iter().map(|schema| enums::of_schema(schema)).collect();
        labels.dedup();
        for wanted in &labels[1..] {
            enums::conform(site, wanted).await?;
        }
        site.run(&[self.swap_columns(behavior), self.name_objects()].concat().join(";")).await
    }

    fn swap_columns(&self, behavior: Behavior) -> Vec<String> {
        let (site, from, to) = (self.versions.site, self.versions.live().schema, self.versions.target().schema);
        let mut script = Vec::from_iter((!self.stages_columns()).then(|| self.add_columns()));
        let filled = self.added.iter().filter(|(_, (_, value))| !value.is_null());
        script.push(self.alter(filled.map(|(id, _)| format!("ALTER COLUMN {} DROP DEFAULT", self.column(*id)))));
        // The staged checks are what prove NOT NULL, so they go only after it is set.
        let differs = |new: &&RegionColumn| new.not_null != from.column(new.id).is_some_and(|old| old.not_null);
        let set = |new: &RegionColumn| set_nullability(&self.naming().name(new.id), new.not_null);
        script.push(self.alter(to.columns.iter().filter(differs).map(set)));
        let proofs = self.staged.iter().filter(|staged| matches!(staged.rule, Rule::NotNull(_)));
        script.push(self.alter(proofs.map(|staged| format!("DROP CONSTRAINT {}", staged.name))));

        let present = from.columns.iter().map(|column| column.id).chain(self.added.keys().copied());
        let dropped = present.filter(|id| to.column(*id).is_none());
        script.push(self.alter(dropped.map(|id| format!("DROP COLUMN {}{}", self.column(id), behavior.sql()))));
        let kept = || to.columns.iter().filter_map(|new| Some((from.column(new.id)?, new)));
        let retyped = kept().filter(|(old, new)| site.column_type(old) != site.column_type(new));
        let retype = |(_, new): (_, &RegionColumn)| {
            format!("ALTER COLUMN {} TYPE {}", self.column(new.id), site.column_type(new))
        };
        script.push(self.alter(retyped.map(retype)));

        // Two columns may be trading names, so each goes by way of a third name.
        let rename = |from: &str, to: &str| {
            self.alter([format!("RENAME COLUMN {} TO {}", quote_identifier(from), quote_identifier(to))])
        };
        let renamed = kept().filter(|(old, new)| old.name != new.name);
        script.extend(renamed.map(|(old, _)| rename(&old.name, &site.staged_column(old.id))));
        let unnamed = to.columns.iter().filter(|new| from.column(new.id).is_none_or(|old| old.name != new.name));
        script.extend(unnamed.map(|new| rename(&site.staged_column(new.id), &new.name)));
        script
    }

    /// Gives every constraint and index of the target its name.
    fn name_objects(&self) -> Vec<String> {
        let (live, target) = (self.versions.live(), self.versions.target());
        let (mut first, mut then) = (Vec::new(), Vec::new());
        for (number, span) in self.spans.iter().enumerate().filter(|(_, span)| span.last() == self.versions.end()) {
            let (staged, object) = (span_name(live.site, number), span.closing());
            let name = target.name(object);
            match object {
                _ if span.first == 0 && span.opening().label() == object.label() => {}
                _ if span.first == 0 => {
                    first.push(live.rename(object, &live.name(span.opening()), &staged));
                    then.push(target.rename(object, &staged, &name));
                }
                _ if object.is_not_valid() => then.push(target.add(object)),
                Object::Key { is_primary, .. } => {
                    let kind = if is_primary { "PRIMARY KEY" } else { "UNIQUE" };
                    then.push(self.alter([format!("ADD {kind} USING INDEX {staged}")]));
                    then.push(target.rename(object, &staged, &name));
                }
                Object::Check(_) | Object::Index(_) => then.push(target.rename(object, &staged, &name)),
            }
        }
        [first, then].concat()
    }

    /// Whether the added columns must be there before the swap, because something staged reads one.
    fn stages_columns(&self) -> bool {
        let read = |staged: &Staged| match staged.rule {
            Rule::NotNull(column) => vec![column.id],
            Rule::Object(object) => object.columns(self.versions.schemas[staged.step + 1]),
        };
        self.staged.iter().flat_map(read).any(|id| self.added.contains_key(&id))
    }

    /// PostgreSQL stores a constant default once, for all the rows that are there.
    fn add_columns(&self) -> String {
        self.alter(self.added.values().map(|(column, value)| {
            let mut add = format!("ADD COLUMN {} {}", self.column(column.id), self.versions.site.column_type(column));
            if !value.is_null() {
                add += &format!(" DEFAULT {}{}", rows::literal(value), if column.not_null { " NOT NULL" } else { "" });
            }
            add
        }))
    }

    fn alter(&self, actions: impl IntoIterator<Item = String>) -> String {
        let actions = Vec::from_iter(actions).join(", ");
        if actions.is_empty() { actions } else { format!("ALTER TABLE {} {actions}", self.versions.site.table()) }
    }

    fn naming(&self) -> Naming<'a> {
        Naming::Staged(self.versions.site, self.versions.schemas[0])
    }

    fn column(&self, id: ColumnId) -> String {
        quote_identifier(&self.naming().name(id)).into_owned()
    }

    fn definition(&self, staged: &Staged, object: Object) -> String {
        Table::rows(self.versions.site, self.versions.schemas[staged.step + 1]).definition(object, self.naming())
    }
}

fn span_name(site: &Site, number: usize) -> String {
    site.staged(format_args!("object{number}"))
}

/// The enums whose labels change. `None` if some version lacks one of them: its history is then unknown.
fn varying_enums(versions: &Versions) -> Option<BTreeSet<EnumId>> {
    let each: Vec<_> = versions.schemas.iter().map(|schema| enums::of_schema(schema)).collect();
    let (mut seen, mut varying) = (enums::Enums::new(), BTreeSet::new());
    for (id, reference) in each.iter().flatten() {
        if seen.entry(*id).or_insert_with(|| reference.clone()).labels != reference.labels {
            varying.insert(*id);
        }
    }
    each.iter().all(|enums| varying.iter().all(|id| enums.contains_key(id))).then_some(varying)
}

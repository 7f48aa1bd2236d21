//! A change that alters stored rows, and so is staged as a second table.
//!
//! The next table is made empty, with its indexes and checks. A trigger on the live table sends it each write, and the
//! rows that were there are copied a few pages at a time. Both go through one [function](super::convert). Until the
//! swap, each row of the next table has a link, the `ctid` of its live row, so a table needs no key.
//!
//! A key may hold only between two steps, or an `ON CONFLICT` may need to ask it. Such a key gets a witness: a table of
//! just its columns, as they are at those steps.

use std::sync::Arc;
use std::time::Instant;

use metasrv_catalog::region::{PreparedChange, RegionColumn, RegionStep};
use metasrv_types::{ColumnId, EnumRef, Value, quote_identifier, quote_literal};

use super::convert::{Function, counter};
use super::versions::{Span, Versions};
use super::{Progress, handover};
use crate::drift::ColumnFacts;
use crate::engine::TextRow;
use crate::fault::{Fault, Result};
use crate::limits::{POSTGRES_CHUNK_PAGES, POSTGRES_CHUNK_TIME};
use crate::postgres::dependents::{self, Behavior};
use crate::postgres::objects::{Object, Table, objects};
use crate::postgres::pool::rehearsal;
use crate::postgres::site::{Naming, Relation, Site};
use crate::postgres::{enums, guard, rows};

/// Plans are made while the staged tables are still empty, and a sequential scan would then look cheapest.
const PLANNER_SETTINGS: [&str; 2] = ["enable_seqscan = off", "jit = off"];

pub(super) struct Rewrite<'a> {
    pub versions: Versions<'a>,
    pub spans: Vec<Span<'a>>,
    prepared: &'a PreparedChange,
    /// The versions of enums that the live table does not have. Each is staged as a type of its own.
    enums: Vec<Arc<EnumRef>>,
    /// The keys and indexes that need a witness, each for as long as the values under it stay the same.
    witnessed: Vec<Span<'a>>,
}

/// The one row of `stagedID_progress`.
struct Copied {
    next_page: u64,
    /// The live table's size when the trigger was made. Rows beyond it come through the trigger.
    end_page: u64,
    rows: u64,
    is_ready: bool,
}

impl<'a> Rewrite<'a> {
    pub fn new(versions: Versions<'a>, prepared: &'a PreparedChange) -> Self {
        let live = enums::of_schema(versions.schemas[0]);
        let mut enums: Vec<Arc<EnumRef>> = Vec::new();
        for reference in enums::in_steps(&prepared.change) {
            if !live.values().chain(&enums).any(|known| enums::is_same(known, reference)) {
                enums.push(reference.clone());
            }
        }
        let mut rewrite = Self { spans: versions.spans(), versions, prepared, enums, witnessed: Vec::new() };
        let may_refuse = |span: &&Span| match span.opening() {
            Object::Check(_) => false,
            object => object.is_unique() || !object.expressions().is_empty(),
        };
        let parts = rewrite.spans.iter().filter(may_refuse).flat_map(|span| rewrite.split(span));
        rewrite.witnessed = parts.filter(|part| rewrite.needs_witness(part)).collect();
        rewrite
    }

    /// Whether a step gives a column a new value or a new type.
    pub fn changes(&self, step: usize, id: ColumnId) -> bool {
        let site = self.site();
        let data_type = |version: usize| self.versions.schemas[version].column(id).map(|it| site.column_type(it));
        match &self.versions.steps[step] {
            RegionStep::Alter { sources, .. } => {
                sources.iter().any(|source| source.column == id) || data_type(step) != data_type(step + 1)
            }
            RegionStep::Update { assignments, .. } => assignments.iter().any(|source| source.column == id),
            RegionStep::Insert { .. } => false,
            RegionStep::Truncate => true,
        }
    }

    /// Divides a span at each step that changes the values under it.
    fn split(&self, span: &Span<'a>) -> Vec<Span<'a>> {
        let columns = span.opening().columns(self.versions.schemas[span.first]);
        let mut parts: Vec<Span> = Vec::new();
        for (version, object) in (span.first..).zip(&span.objects) {
            match parts.last_mut() {
                Some(part) if !columns.iter().any(|id| self.changes(version - 1, *id)) => part.objects.push(*object),
                _ => parts.push(Span { first: version, objects: vec![*object] }),
            }
        }
        parts
    }

    /// The live table already holds a key that starts with it, and the next table will hold one that ends with it.
    fn needs_witness(&self, span: &Span) -> bool {
        let mut inserts = self.versions.steps[span.first..span.last()].iter().filter_map(|step| match step {
            RegionStep::Insert { on_conflict, .. } => Some(on_conflict),
            _ => None,
        });
        if span.last() == self.versions.end() {
            inserts.any(|on_conflict| span.opening().arbitrates(on_conflict))
        } else {
            span.first > 0 || inserts.next().is_some()
        }
    }

    /// The region, with the staged enums in place of those that they will replace.
    pub fn site(&self) -> Site<'_> {
        Site { staged_enums: &self.enums, ..*self.versions.site }
    }

    pub fn witnesses<'s>(&'s self, site: &'s Site<'s>) -> impl Iterator<Item = (Table<'s>, &'s Span<'s>)> {
        self.witnessed.iter().enumerate().map(move |(number, span)| {
            (Table { site, schema: self.versions.schemas[span.first], relation: Relation::Witness(number) }, span)
        })
    }

    pub fn witness_columns(&self, span: &Span) -> Vec<&'a RegionColumn> {
        let schema = self.versions.schemas[span.first];
        let read = span.opening().columns(schema);
        schema.columns.iter().filter(|column| read.contains(&column.id)).collect()
    }

    pub fn first_value(&self, fill: usize) -> i64 {
        self.prepared.first_values.get(fill).copied().unwrap_or_default()
    }

    fn next<'s>(&'s self, site: &'s Site<'s>) -> Table<'s> {
        Table { site, schema: self.versions.target().schema, relation: Relation::Next }
    }

    pub async fn advance(&self, pages: u64) -> Result<Progress> {
        let site = self.versions.site;
        if self.prepared.awaits_first_values() {
            site.run(&format!("{}; {}", site.lock("SHARE ROW EXCLUSIVE"), self.create_trigger())).await?;
            let rows = site.session.number(&format!("SELECT count(*) FROM {}", site.table())).await?;
            return Ok(Progress::Ready { rows });
        }
        let mut copied = match self.copied().await? {
            Some(copied) if copied.is_ready => return Ok(Progress::Ready { rows: copied.rows }),
            Some(copied) => copied,
            None => self.set_up().await?,
        };
        let (until, started) = (copied.end_page.min(copied.next_page + pages), Instant::now());
        if until > copied.next_page {
            copied.rows += self.copy(&copied, until).await?;
        }
        // Writers wait for a chunk, so its size follows how long the last one took.
        let pace = POSTGRES_CHUNK_TIME.div_duration_f64(started.elapsed()).min(2.0);
        let next_pages =
            ((pages as f64 * pace).round() as u64).clamp(*POSTGRES_CHUNK_PAGES.start(), *POSTGRES_CHUNK_PAGES.end());
        let Copied { end_page, rows, .. } = copied;
        let (progress, is_ready) = (site.qualified(Relation::Progress), until == end_page);
        site.run(&format!("UPDATE {progress} SET next_page = {until}, rows = {rows}, is_ready = {is_ready}")).await?;
        if is_ready {
            self.rehearse_inserts(rows).await?;
            return Ok(Progress::Ready { rows });
        }
        let rows_left = rows * (end_page - until) / until;
        Ok(Progress::Copying { rows: rows + rows_left, rows_left, next_pages })
    }

    /// `None` if the copy must start, or start again. VACUUM FULL gives the live rows other `ctid`s, and a crash of
    /// PostgreSQL empties unlogged tables, the progress among them.
    async fn copied(&self) -> Result<Option<Copied>> {
        let site = self.versions.site;
        let progress = site.qualified(Relation::Progress);
        if site.session.text(&format!("SELECT to_regclass('{progress}')")).await?.is_none() {
            return Ok(None);
        }
        let sql = format!(
            "LOCK TABLE {} IN ACCESS SHARE MODE;
             SELECT next_page, end_page, rows, is_ready::int FROM {progress} WHERE file = pg_relation_filenode({})",
            site.table(),
            site.oid()
        );
        let row = site.session.table(&sql).await?.pop().map(|row| row.map(|cell| cell.parse().unwrap_or_default()));
        Ok(row.map(|[next_page, end_page, rows, ready]| Copied { next_page, end_page, rows, is_ready: ready == 1 }))
    }

    async fn set_up(&self) -> Result<Copied> {
        let (site, live) = (&self.site(), self.versions.live());
        super::remove(site, Some(live.schema)).await?;
        let create_enum = |it: &Arc<EnumRef>| enums::create(&site.data_type_of_enum(it), &it.labels) + ";";
        site.run(&self.enums.iter().map(create_enum).collect::<String>()).await?;

        let next = self.next(site);
        self.create_table(next, next.columns(), Some(live.site.table())).await?;
        for span in self.spans.iter().filter(|it| it.last() == self.versions.end() && !it.closing().exempts_rows()) {
            let is_old_index = span.first == 0 && !matches!(span.opening(), Object::Check(_));
            let old =
                is_old_index.then(|| format!("{}.{}", site.namespace, quote_identifier(&live.name(span.opening()))));
            let added = next.run(&format!("{}; {}", handover::use_tablespace_of(old), next.add(span.closing()))).await;
            added.map_err(|fault| fault.at_step(self.last_step_on(span)))?;
        }
        for (table, span) in self.witnesses(site) {
            // A column may lose NOT NULL while its key lasts, so nulls are left to the function.
            let column =
                |it: &RegionColumn| ColumnFacts { name: Naming::ById.name(it.id), not_null: false, ..site.column(it) };
            self.create_table(table, self.witness_columns(span).into_iter().map(column).collect(), None).await?;
            table.run(&table.add(span.opening())).await.map_err(|fault| fault.at_step(span.first.saturating_sub(1)))?;
        }

        let keeps_rows = self.versions.steps[0] != RegionStep::Truncate;
        let unlogged = if live.schema.wal.skip_wal || next.schema.wal.skip_wal { "UNLOGGED" } else { "" };
        let progress = site.qualified(Relation::Progress);
        let sql = format!(
            "{}; {}; {}; {}; {};
             CREATE {unlogged} TABLE {progress}
                 (file oid, next_page bigint, end_page bigint, rows bigint, is_ready boolean);
             INSERT INTO {progress}
             SELECT pg_relation_filenode({oid}), 0,
                    {keeps_rows}::int * pg_relation_size({oid}) / current_setting('block_size')::int, 0, false
             RETURNING end_page",
            Function::new(self).create(site),
            site.lock("SHARE ROW EXCLUSIVE"),
            guard::create(site, Relation::Rows),
            guard::create(site, Relation::Next),
            if keeps_rows { self.create_trigger() } else { String::new() },
            oid = site.oid(),
        );
        let end_page = site.session.number(&sql).await?;
        handover::revoke_default_grants(site).await?;
        Ok(Copied { next_page: 0, end_page, rows: 0, is_ready: false })
    }

    /// Autovacuum is kept off the table, since its lock would be in the swap's way.
    async fn create_table(&self, table: Table<'_>, mut columns: Vec<ColumnFacts>, like: Option<String>) -> Result<()> {
        let (site, link) = (table.site, table.site.staged("link"));
        columns.push(ColumnFacts { name: link.clone(), data_type: "tid".to_owned(), not_null: false });
        let (create, name) = (table.create(columns), site.qualified(table.relation));
        let tablespace = handover::use_tablespace_of(like);
        site.run(&format!("{tablespace}; {create} WITH (autovacuum_enabled = off); CREATE INDEX ON {name} ({link})"))
            .await
    }

    /// Only the datanode can write to the table, so the trigger has its rights and settings.
    fn create_trigger(&self) -> String {
        let site = &self.site();
        let body = if self.prepared.holds_writes() {
            "BEGIN RAISE lock_not_available USING MESSAGE = 'the rows are being numbered for a new column'; END"
                .to_owned()
        } else {
            format!(
                "BEGIN
                     IF TG_OP <> 'INSERT' THEN {} END IF;
                     IF TG_OP <> 'DELETE' THEN {}; END IF;
                     RETURN NULL;
                 END",
                self.forget("= OLD.ctid"),
                self.store(&format!("SELECT {}(NEW, NEW.ctid, 0, NULL, true)", Function::name(site))),
            )
        };
        let (name, table) = (site.staged("follow"), site.table());
        let function = format!("{}.{name}()", site.namespace);
        let settings: String = PLANNER_SETTINGS.iter().map(|it| format!("SET {it} ")).collect();
        format!(
            "CREATE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql {settings} AS {};
             CREATE TRIGGER {name} AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION {function};
             ALTER TABLE {table} ENABLE ALWAYS TRIGGER {name}",
            quote_literal(&body)
        )
    }

    /// Copies the live rows up to a page, and returns their number. Writers wait meanwhile, for the region's
    /// manifest row. The trigger may have sent some of the rows already.
    async fn copy(&self, copied: &Copied, until: u64) -> Result<u64> {
        let site = &self.site();
        let range = format!("BETWEEN '({},0)' AND '({},65535)'", copied.next_page, until - 1);
        let (table, convert) = (site.table(), Function::name(site));
        let settings: String = PLANNER_SETTINGS.iter().map(|setting| format!("SET LOCAL {setting};")).collect();
        let sql = format!(
            "{settings} {} {} {};
             SELECT count(*) FROM {table} WHERE ctid {range}",
            self.forget(&range),
            self.set_counters(copied.rows),
            self.store(&format!(
                "SELECT {convert}(live.*, live.ctid, 0, NULL, true) FROM {table} live WHERE ctid {range}"
            )),
        );
        let answer = site.session.try_rows(&sql).await.map_err(|error| self.fault(error))?;
        Ok(answer.into_iter().flatten().flatten().last().and_then(|count| count.parse().ok()).unwrap_or_default())
    }

    /// Deletes what is staged for the live rows whose `ctid` meets a condition. The next table comes last.
    fn forget(&self, condition: &str) -> String {
        let site = self.versions.site;
        let relations = (0..self.witnessed.len()).map(Relation::Witness).chain([Relation::Next]);
        let link = site.staged("link");
        relations.map(|it| format!("DELETE FROM {} WHERE {link} {condition};", site.qualified(it))).collect()
    }

    /// Stores the results of a query that calls the function.
    fn store(&self, query: &str) -> String {
        format!(
            "INSERT INTO {} SELECT (converted).* FROM ({query} OFFSET 0) results (converted)
              WHERE converted IS DISTINCT FROM NULL",
            self.versions.site.qualified(Relation::Next)
        )
    }

    /// Tells each serial fill that `rows` live rows have passed. None of them reaches a fill that follows a truncate.
    fn set_counters(&self, mut rows: u64) -> String {
        let mut counts = Vec::new();
        for step in self.versions.steps {
            match step {
                RegionStep::Alter { serial_fills, .. } => counts.extend(serial_fills.iter().map(|_| rows)),
                RegionStep::Truncate => rows = 0,
                RegionStep::Update { .. } | RegionStep::Insert { .. } => {}
            }
        }
        counts.iter().enumerate().map(|(fill, rows)| format!("SET LOCAL {} = {rows};", counter(fill))).collect()
    }

    /// A statement for each insert, with its step.
    fn inserts(&self, is_timely: bool) -> impl Iterator<Item = (usize, String)> {
        let site = self.versions.site;
        self.versions.steps.iter().enumerate().filter_map(move |(step, kind)| {
            let RegionStep::Insert { rows, .. } = kind else { return None };
            let row = |row: &Vec<Value>| format!("(ARRAY[{}]::text[])", rows::literals(row));
            let values = rows.iter().map(row).collect::<Vec<_>>().join(", ");
            let call =
                format!("{}(NULL::{}, NULL, {}, given, {is_timely})", Function::name(site), site.table(), step + 1);
            (!rows.is_empty())
                .then(|| (step, self.store(&format!("SELECT {call} FROM (VALUES {values}) rows (given)"))))
        })
    }

    async fn rehearse_inserts(&self, live_rows: u64) -> Result<()> {
        let site = self.versions.site;
        site.run(&format!("SAVEPOINT inserts; {}", self.set_counters(live_rows))).await?;
        for (step, insert) in self.inserts(true) {
            if let Err(error) = site.session.client.batch_execute(&insert).await {
                return Err(match self.fault(error) {
                    Fault::Misfit(misfit) if misfit.step > u32::try_from(step).ok() => Fault::Misfit(misfit),
                    fault => fault.at_step(step),
                });
            }
        }
        site.run("ROLLBACK TO inserts; RELEASE inserts").await
    }

    /// Until the copy is complete, it is unknown which inserted rows will be skipped.
    pub async fn insert_trial(&self) -> Result<String> {
        let inserts: String = self.inserts(false).map(|(_, insert)| insert + ";").collect();
        let may_clash = !inserts.is_empty() && self.spans.iter().any(|span| span.opening().is_unique());
        let is_ready = may_clash && self.copied().await?.is_some_and(|copied| copied.is_ready);
        Ok(if is_ready { rehearsal(&inserts) } else { String::new() })
    }

    /// Completes the next table, and returns the rows that this added.
    pub async fn insert_rows(&self) -> Result<Vec<TextRow>> {
        let (site, returning) = (self.versions.site, rows::returning(self.versions.target().schema));
        let inserts: String = self.inserts(false).map(|(_, insert)| insert + &returning + ";").collect();
        site.run(&site.lock("ACCESS EXCLUSIVE")).await?;
        let copied = self.copied().await?.ok_or_else(|| Fault::busy("its table was rewritten during the change"))?;
        let answer = site.session.try_rows(&(self.set_counters(copied.rows) + &inserts)).await;
        Ok(rows::returned(answer.map_err(|error| self.fault(error))?))
    }

    /// Rows that are only being counted have no numbers yet.
    pub fn can_swap(&self) -> bool {
        !self.prepared.awaits_first_values()
    }

    pub async fn swap(&self, behavior: Behavior) -> Result<()> {
        let (site, live, target) = (&self.site(), self.versions.live(), self.versions.target());
        let (next, table) = (self.next(site), site.table());
        site.run(&site.lock("ACCESS EXCLUSIVE")).await?;
        dependents::require_replaceable(live, behavior).await?;
        let kept = self.spans.iter().filter(|span| span.first == 0 && span.last() == self.versions.end());
        let kept: Vec<_> = kept.map(|span| (live.name(span.opening()), target.name(span.closing()))).collect();
        let settings = handover::settings(live, target.schema, &kept).await?;

        let mut script = vec![
            format!("DROP TABLE {table}{}", behavior.sql()),
            format!("ALTER TABLE {} RENAME TO {}", site.qualified(Relation::Next), site.bare(Relation::Rows)),
            format!("ALTER TABLE {table} DROP COLUMN {}, RESET (autovacuum_enabled)", site.staged("link")),
        ];
        let (old_enums, in_namespace) = (enums::of_schema(live.schema), format!("{}.", site.namespace));
        for (id, reference) in enums::of_schema(target.schema) {
            let (staged, name) = (site.data_type_of_enum(&reference), site.enum_type(id));
            if staged != name {
                // A witness may still use the old type, so it is removed with the rest of what is staged.
                let retire = format!("ALTER TYPE {name} RENAME TO {}", site.staged(format_args!("old{id}")));
                script.extend(old_enums.contains_key(&id).then_some(retire));
                script.push(format!("ALTER TYPE {staged} RENAME TO {}", name.trim_start_matches(&in_namespace)));
            }
        }
        script.extend(objects(target.schema).filter_map(|object| match object {
            Object::Check(_) => object.exempts_rows().then(|| target.add_unverified(object)),
            _ => Some(target.rename(object, &next.name(object), &target.name(object))),
        }));
        site.run(&[script, settings].concat().join(";")).await?;
        super::remove(site, Some(target.schema)).await
    }

    pub fn explain(&self, error: &tokio_postgres::Error) -> Option<Fault> {
        let (site, refusal) = (&self.site(), error.as_db_error()?);
        let next = self.next(site);
        let in_next = self.spans.iter().filter(|span| span.last() == self.versions.end());
        let in_next = in_next.map(|span| (next, span.closing(), self.last_step_on(span)));
        let in_witness =
            self.witnesses(site).map(|(table, span)| (table, span.opening(), span.first.saturating_sub(1)));
        for (table, object, step) in in_next.chain(in_witness) {
            if refusal.constraint() == Some(&table.name(object))
                && let Some(fault) = table.explain(error)
            {
                return Some(fault.at_step(step));
            }
        }
        Function::new(self).explain(site, refusal, refusal.into())
    }

    fn fault(&self, error: tokio_postgres::Error) -> Fault {
        self.explain(&error).unwrap_or_else(|| error.into())
    }

    /// The step that adds a constraint or index, or that last changes the values under it.
    fn last_step_on(&self, span: &Span<'a>) -> usize {
        self.split(span).last().map_or(0, |part| part.first.saturating_sub(1))
    }
}

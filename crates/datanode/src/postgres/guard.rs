//! Prepares a change by trying it on a side table, which readers of the region never wait for.
//!
//! The side table has only the columns at risk, with their new types, constraints and indexes. The region's rows go
//! into it, and so does every later write, so it is PostgreSQL itself that says whether the change will succeed.

use metasrv_catalog::region::RegionColumn;
use metasrv_types::{ColumnId, quote_identifier};

use super::alter::ObjectChanges;
use super::objects::{Object, Table};
use super::site::{Naming, Relation, Site};
use super::{enums, mend, rows};
use crate::change::{Migration, Origin};
use crate::drift::ColumnFacts;
use crate::fault::{Fault, Misfit, Result};
use crate::limits::MAX_COLUMNS;

pub(super) struct Guard<'a> {
    pub table: Table<'a>,
    migration: &'a Migration<'a>,
    columns: Vec<(&'a RegionColumn, Origin<'a>)>,
    objects: Vec<Object<'a>>,
    /// Today's primary key, by which a replaced row gives up its keys in the side table.
    link: Vec<&'a RegionColumn>,
}

impl<'a> Guard<'a> {
    /// `None` if no row can make the change fail.
    pub fn new(site: &'a Site<'a>, migration: &'a Migration<'a>) -> Option<Self> {
        let (from, to) = (migration.from, migration.to);
        if migration.changes_rows() || changes_labels(migration) {
            return None;
        }
        let objects = ObjectChanges::new(site, migration).added;
        let read: Vec<ColumnId> = objects.iter().flat_map(|object| object.columns(to)).collect();
        // The server may lack the collation.
        let is_recollated = |column: &RegionColumn| {
            column.collation.is_some() && from.column(column.id).is_none_or(|old| old.collation != column.collation)
        };
        let at_risk = migration.columns().filter(|(column, origin)| {
            read.contains(&column.id) || migration.may_refuse(column, *origin) || is_recollated(column)
        });
        let columns: Vec<_> = at_risk.collect();
        let key = from.primary_key.iter().filter(|_| objects.iter().any(|object| object.is_unique()));
        let link = key.flat_map(|key| &key.columns).filter_map(|id| from.column(*id)).collect();
        let table = Table { site, schema: to, relation: Relation::Guard };
        (!columns.is_empty() || !objects.is_empty()).then_some(Self { table, migration, columns, objects, link })
    }

    async fn install(&self) -> Result<()> {
        let site = self.table.site;
        let link = self.link.iter().map(|column| ColumnFacts { name: link_name(column), ..site.column(column) });
        let own = self
            .columns
            .iter()
            .map(|(column, _)| ColumnFacts { name: Naming::ById.name(column.id), ..site.column(column) });
        site.run(&self.table.create(link.chain(own))).await?;
        let fill = format!("SAVEPOINT fill; {} WHERE {}; RELEASE fill", self.copy_from(&site.table()), self.suspects());
        if let Err(fault) = self.table.run(&fill).await {
            return Err(self.blame_column(fault).await);
        }
        for object in &self.objects {
            self.table.run(&self.table.add(*object)).await.map_err(|fault| blame_object(fault, *object))?;
        }
        if self.link.is_empty() {
            return Ok(());
        }
        site.run(&format!(
            "CREATE UNIQUE INDEX k{} ON {} ({})",
            site.region,
            site.qualified(Relation::Guard),
            self.link_list()
        ))
        .await
    }

    /// Extends an INSERT into the region's table so that its rows reach the side table too.
    pub fn extend(&self, insert: &str) -> String {
        let mut sql = format!("WITH written AS ({insert} RETURNING *) {}", self.copy_from("written"));
        if !self.link.is_empty() {
            let set =
                self.columns.iter().map(|(column, _)| format!("{0} = excluded.{0}", Naming::ById.name(column.id)));
            let set = set.chain(self.link.iter().map(|column| format!("{0} = excluded.{0}", link_name(column))));
            sql += &format!(" ON CONFLICT ({}) DO UPDATE SET {}", self.link_list(), set.collect::<Vec<_>>().join(", "));
        }
        sql
    }

    fn copy_from(&self, source: &str) -> String {
        let link = self.link.iter().map(|column| quote_identifier(&column.name).into_owned());
        let values: Vec<_> = link.chain(self.columns.iter().map(|(_, origin)| self.value(*origin))).collect();
        format!("INSERT INTO {} SELECT {} FROM {source}", self.table.site.qualified(Relation::Guard), values.join(", "))
    }

    /// Inserting it assigns it to the new type, just as ALTER TABLE will.
    fn value(&self, origin: Origin) -> String {
        match origin {
            Origin::Kept(old) | Origin::Relabelled(old) | Origin::Retyped(old, None) => {
                quote_identifier(&self.migration.from.columns[old].name).into_owned()
            }
            Origin::Retyped(_, Some(expr)) | Origin::Added(Some(expr)) => format!("({})", self.table.site.expr(expr)),
            Origin::Added(None) => "NULL".to_owned(),
            Origin::Serial(_) => "row_number() OVER ()".to_owned(),
        }
    }

    /// Which rows to copy. Where a condition can tell those that will be refused, the rest are spared.
    fn suspects(&self) -> String {
        let Migration { from, to, .. } = self.migration;
        let mut conditions = vec!["false".to_owned()];
        for &(column, origin) in &self.columns {
            if !self.migration.keeps(column.id) && !origin.is_constant() {
                return "true".to_owned();
            }
            if column.not_null {
                conditions.push(format!("{} IS NULL", self.value(origin)));
            }
        }
        let column_type = |column| self.table.site.column_type(column);
        let is_unchanged = |id| from.column(id).map(column_type) == to.column(id).map(column_type);
        for object in &self.objects {
            match object {
                Object::Check(check) if check.not_valid => {}
                Object::Check(check) if object.columns(to).into_iter().all(is_unchanged) => {
                    conditions.push(format!("NOT ({})", self.table.site.renamed(&check.expr, to, Naming::As(from))));
                }
                _ => return "true".to_owned(),
            }
        }
        conditions.join(" OR ")
    }

    /// PostgreSQL does not say in which column a conversion failed, so each is then tried alone.
    async fn blame_column(&self, fault: Fault) -> Fault {
        let Fault::Misfit(Misfit { column: None, .. }) = fault else { return fault };
        let site = self.table.site;
        let converted: Vec<_> = self
            .columns
            .iter()
            .filter(|(_, origin)| matches!(origin, Origin::Retyped(..) | Origin::Added(Some(_))))
            .collect();
        for (column, origin) in &converted {
            let alone = format!(
                "ROLLBACK TO fill; CREATE UNLOGGED TABLE {0} (value {1}); INSERT INTO {0} SELECT {2} FROM {3}",
                site.qualified(Relation::Scratch),
                site.column_type(column),
                self.value(*origin),
                site.table()
            );
            let tried = if converted.len() == 1 { Err(fault.clone()) } else { site.run(&alone).await };
            if let Err(Fault::Misfit(Misfit { reason, .. })) = tried {
                return Fault::misfit(Some(&column.name), reason);
            }
        }
        fault
    }

    fn link_list(&self) -> String {
        self.link.iter().map(|column| link_name(column)).collect::<Vec<_>>().join(", ")
    }
}

fn link_name(column: &RegionColumn) -> String {
    format!("k{}", column.id)
}

fn blame_object(fault: Fault, object: Object) -> Fault {
    match fault {
        Fault::Misfit(Misfit { column: None, reason, .. }) if !reason.contains(object.label()) => {
            Fault::misfit(None, format!("{} \"{}\": {reason}", object.kind(), object.label()))
        }
        other => other,
    }
}

/// Adding or renaming an enum's labels suits any rows, and cannot be tried without doing it.
fn changes_labels(migration: &Migration) -> bool {
    let old = enums::of_schema(migration.from);
    enums::of_schema(migration.to).iter().any(|(id, new)| old.get(id).is_some_and(|old| old.labels != new.labels))
}

pub(super) async fn prepare(site: &Site<'_>, migration: &Migration<'_>) -> Result<()> {
    let current = Table::rows(site, migration.from);
    mend::require_columns(current).await?;
    if migration.change.truncates() || !migration.changes_rows() {
        // Meeting a long transaction here, and not in Apply, leaves the operator free to cancel.
        site.run(&rehearsal(&format!("LOCK TABLE {} IN ACCESS EXCLUSIVE MODE", site.table()))).await?;
    }
    if migration.change.inserted_rows().next().is_some() {
        return current.run(&rehearsal(&rows::change_rows(current, migration.change))).await;
    }
    check_room(site, migration).await?;
    let Some(guard) = Guard::new(site, migration) else { return Ok(()) };
    enums::conform(site, &enums::of_change(migration.change)).await?;
    guard.install().await
}

/// Dropped columns count against PostgreSQL's limit for ever.
async fn check_room(site: &Site<'_>, migration: &Migration<'_>) -> Result<()> {
    let added = migration.origins.iter().filter(|origin| origin.old_position().is_none()).count();
    if added == 0 {
        return Ok(());
    }
    let used: usize =
        site.session.number(&format!("SELECT relnatts FROM pg_class WHERE oid = '{}'::regclass", site.table())).await?;
    if used + added > MAX_COLUMNS {
        return Err(Fault::misfit(
            None,
            format!("tables can have at most {MAX_COLUMNS} columns, dropped ones included"),
        ));
    }
    Ok(())
}

pub(super) async fn remove(site: &Site<'_>) -> Result<()> {
    site.run(&format!("DROP TABLE IF EXISTS {}", site.qualified(Relation::Guard))).await
}

/// Runs `sql` and takes it back, locks included.
pub(super) fn rehearsal(sql: &str) -> String {
    format!("SAVEPOINT rehearsal; {sql}; ROLLBACK TO rehearsal; RELEASE rehearsal")
}

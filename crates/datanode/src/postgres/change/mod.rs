//! Stages a change beside a region's live table, and swaps it in.
//!
//! | Steps | Staging | Swap |
//! |---|---|---|
//! | inserts and truncates alone: [`statements`] | runs them and rolls back | runs them |
//! | alters that change no stored row: [`in_place`] | builds indexes and validates checks | edits `pg_catalog` |
//! | any others: [`rewrite`] | fills a second table | replaces the live table with it |
//!
//! The name of whatever is staged starts with `stagedID_`, and `pg_catalog` says how far staging has come. So staging
//! goes on after a crash, and [`remove`] needs no record of what to remove.

mod convert;
mod handover;
mod in_place;
mod rewrite;
mod statements;
mod versions;

use metasrv_catalog::region::{PreparedChange, RegionChange, RegionSchema, RegionStep};

use self::in_place::InPlace;
use self::rewrite::Rewrite;
use self::versions::Versions;
use super::dependents::{self, Behavior};
use super::objects::Table;
use super::pool::array;
use super::site::Site;
use super::{builds, enums, mend};
use crate::engine::TextRow;
use crate::fault::{Fault, Result};

/// How far staging has come. `rows` is an estimate until it is ready.
pub(super) enum Progress {
    Ready {
        rows: u64,
    },
    /// Another [`Change::advance`] copies more. It should take `next_pages`.
    Copying {
        rows: u64,
        rows_left: u64,
        next_pages: u64,
    },
    /// [`Change::build`] has work to do. `blocker` says whom it has long been waiting for.
    Building {
        rows: u64,
        rows_left: u64,
        blocker: Option<String>,
    },
}

/// A change of one region.
pub(super) struct Change<'a> {
    live: Table<'a>,
    change: &'a RegionChange,
    method: Method<'a>,
}

enum Method<'a> {
    Statements,
    InPlace(InPlace<'a>),
    Rewrite(Rewrite<'a>),
}

impl<'a> Change<'a> {
    pub fn new(site: &'a Site<'a>, from: &'a RegionSchema, prepared: &'a PreparedChange) -> Result<Self> {
        let change = &*prepared.change;
        let versions = Versions::new(site, from, change)?;
        let method = if change.steps.iter().all(|it| matches!(it, RegionStep::Insert { .. } | RegionStep::Truncate)) {
            Method::Statements
        } else if let Some(in_place) = InPlace::new(&versions) {
            Method::InPlace(in_place)
        } else {
            Method::Rewrite(Rewrite::new(versions, prepared))
        };
        Ok(Self { live: Table::rows(site, from), change, method })
    }

    /// Refuses a change that must not start. It comes before the first [`Self::advance`].
    pub async fn begin(&self) -> Result<()> {
        mend::require_columns(self.live).await?;
        match &self.method {
            Method::Statements => statements::rehearse(self.live, self.change).await,
            Method::InPlace(_) => Ok(()),
            Method::Rewrite(_) => dependents::require_replaceable(self.live, Behavior::Restrict).await,
        }
    }

    /// Does the next part of staging that fits in a short transaction. A copy takes up to `pages` of the live table.
    pub async fn advance(&self, pages: u64) -> Result<Progress> {
        match &self.method {
            Method::Statements => Ok(Progress::Ready { rows: 0 }),
            Method::InPlace(in_place) => in_place.advance().await,
            Method::Rewrite(rewrite) => rewrite.advance(pages).await,
        }
    }

    /// Does the part of staging that takes long and blocks nobody. It runs outside any transaction.
    pub async fn build(&self) -> Result<()> {
        match &self.method {
            Method::InPlace(in_place) => in_place.build().await,
            Method::Statements | Method::Rewrite(_) => Ok(()),
        }
    }

    /// Swaps and rolls back. Someone's view, a name that is taken or a long transaction then shows while the change
    /// can still be undone.
    pub async fn rehearse_swap(&self) -> Result<()> {
        let site = self.live.site;
        site.run("SAVEPOINT swap").await?;
        self.swap_schema(Behavior::Restrict).await?;
        site.run("ROLLBACK TO swap; RELEASE swap").await
    }

    /// Makes the staged version the live one, and returns the rows that the change has inserted and kept.
    pub async fn swap(&self) -> Result<Vec<TextRow>> {
        mend::require_columns(self.live).await?;
        dependents::despite_latecomers(self.live.site, Some(self.live.schema), |behavior| self.try_swap(behavior)).await
    }

    async fn try_swap(&self, behavior: Behavior) -> Result<Vec<TextRow>> {
        let inserted = match &self.method {
            Method::Statements => statements::apply(self.live, self.change).await?,
            Method::InPlace(_) => Vec::new(),
            Method::Rewrite(rewrite) => rewrite.insert_rows().await?,
        };
        self.swap_schema(behavior).await?;
        Ok(inserted)
    }

    async fn swap_schema(&self, behavior: Behavior) -> Result<()> {
        match &self.method {
            Method::InPlace(in_place) => in_place.swap(behavior).await?,
            Method::Rewrite(rewrite) if rewrite.can_swap() => rewrite.swap(behavior).await?,
            Method::Statements | Method::Rewrite(_) => return Ok(()),
        }
        if enums::of_schema(self.live.schema).is_empty() && enums::in_steps(self.change).next().is_none() {
            return Ok(());
        }
        enums::drop_unused(self.live.site, &enums::of_schema(&self.change.target)).await
    }

    /// Inserted rows are not stored until the swap, because a write that arrives before it may take one of their
    /// keys. This SQL, run after a write, fails if that write would make the inserts fail.
    pub async fn insert_trial(&self) -> Result<String> {
        match &self.method {
            Method::Statements => Ok(statements::trial(self.live, self.change)),
            Method::InPlace(_) => Ok(String::new()),
            Method::Rewrite(rewrite) => rewrite.insert_trial().await,
        }
    }

    /// Words an error that something staged has raised, in the schema's own names.
    pub fn explain(&self, error: &tokio_postgres::Error) -> Option<Fault> {
        match &self.method {
            Method::Statements => self.live.explain(error),
            Method::InPlace(in_place) => in_place.explain(error),
            Method::Rewrite(rewrite) => rewrite.explain(error),
        }
    }
}

/// Removes all that is staged. `live` is the live table's schema, whose own names may look like staged ones.
pub(super) async fn remove(site: &Site<'_>, live: Option<&RegionSchema>) -> Result<()> {
    builds::end_session(site).await?;
    let (namespace, table, prefix) = (site.namespace, site.table(), site.staged(""));
    let columns = array(live.iter().flat_map(|schema| &schema.columns).map(|column| &column.name));
    let checks = array(live.iter().flat_map(|schema| &schema.checks).map(|check| &check.name));
    let sql = format!(
        "SELECT statement FROM (
             SELECT 1, format('DROP FUNCTION %s CASCADE', oid::regprocedure) FROM pg_proc
              WHERE proname ~ '^{prefix}' AND pronamespace = '{namespace}'::regnamespace
             UNION ALL
             SELECT 2, format('DROP TABLE %s', oid::regclass) FROM pg_class
              WHERE relname ~ '^{prefix}' AND relnamespace = '{namespace}'::regnamespace AND relkind = 'r'
             UNION ALL
             SELECT 3, format('DROP TYPE %s', oid::regtype) FROM pg_type
              WHERE typname ~ '^{prefix}' AND typnamespace = '{namespace}'::regnamespace AND typtype = 'e'
             UNION ALL
             SELECT 4, format('DROP INDEX %s', oid::regclass) FROM pg_index JOIN pg_class ON oid = indexrelid
              WHERE relname ~ '^{prefix}' AND indrelid = to_regclass('{table}')
             UNION ALL
             SELECT 5, format('ALTER TABLE {table} DROP CONSTRAINT %I', conname) FROM pg_constraint
              WHERE conname ~ '^{prefix}' AND conrelid = to_regclass('{table}') AND contype = 'c'
                AND conname <> ALL ({checks})
             UNION ALL
             SELECT 6, format('ALTER TABLE {table} DROP COLUMN %I', attname) FROM pg_attribute
              WHERE attname ~ '^{prefix}' AND attrelid = to_regclass('{table}') AND attname <> ALL ({columns})
         ) staged (place, statement) ORDER BY place"
    );
    site.run_generated(&sql).await
}

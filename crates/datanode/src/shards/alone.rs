//! A statement that refuses a transaction. The record says that it is begun before it runs, and done after.

use metasrv_catalog::fleet::{Cause, Mode, Part, ShardStatement, StatementKind, Work, change_id};
use metasrv_types::quote_literal as literal;
use tokio_postgres::error::SqlState;

use super::link::{Halt, Result};
use super::record::{self, CLEAR_BEGUN, array};
use super::run::Runner;

/// A concurrent build waits for every older transaction, and holds up nobody meanwhile.
const PATIENT: &str = "SET lock_timeout = 0;";

/// What an interrupted `REINDEX CONCURRENTLY` leaves.
const REINDEX_LEFTOVERS: &str = "
    SELECT i.indexrelid::regclass FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
     WHERE NOT i.indisvalid AND c.relname ~ '_cc(new|old)[0-9]*$' AND pg_has_role(c.relowner, 'USAGE')
       AND has_schema_privilege(c.relnamespace, 'USAGE')";

impl Runner<'_> {
    pub(super) async fn run_alone(
        &self,
        work: &Work,
        schema: &String,
        (part, statement): (&Part, &ShardStatement),
        was_begun: bool,
    ) -> Result<()> {
        self.watch.start(part, statement);
        if was_begun && statement.kind == StatementKind::Unrepeatable && work.mode != (Mode::Apply { is_repair: true })
        {
            let message = "the statement was interrupted outside a transaction, so some of it may be done. \
                           `repair` runs it again, and `repair --adopt` takes it as done";
            return Err(Halt::new(Cause::Failed, message));
        }
        if !was_begun {
            self.note_begun(work, schema, part, statement).await?;
        }
        if !self.drop_leftovers(schema, statement, was_begun).await? {
            self.enter(PATIENT, part, schema).await?;
            let ran = self.execute(part, statement, None).await;
            let was_reset = self.link.batch_execute(&self.link.reset).await;
            let is_gone = |halt: &Halt| halt.0.message.contains(SqlState::UNDEFINED_OBJECT.code());
            match ran {
                Err(halt) if was_begun && statement.kind == StatementKind::Concurrent && is_gone(&halt) => {}
                Err(halt) if halt.0.cause == Cause::Failed => {
                    self.drop_leftovers(schema, statement, true).await?;
                    // What an earlier, interrupted run did is still unknown.
                    if !was_begun || statement.kind != StatementKind::Unrepeatable {
                        self.clear_begun(schema).await?;
                    }
                    return Err(halt);
                }
                ran => ran?,
            }
            was_reset?;
        }
        match work.mode {
            Mode::Apply { .. } => self.advance("", work, std::slice::from_ref(schema), true).await,
            Mode::Stage { .. } | Mode::Rehearse => Ok(()),
        }
    }

    /// For an index, it notes those that the table has already, which tells the new one apart even without a name.
    async fn note_begun(&self, work: &Work, schema: &str, part: &Part, statement: &ShardStatement) -> Result<()> {
        let mut marks = format!("begun = {}", literal(&change_id(&work.procedure, work.to)));
        if let StatementKind::BuildIndex { table, name } = &statement.kind {
            self.enter("", part, schema).await?;
            let find =
                format!("SELECT pg_catalog.to_regclass({})::pg_catalog.oid; {}", literal(table), self.link.reset);
            let table = self.link.text(&find).await?.unwrap_or_else(|| "NULL".to_owned());
            marks += &format!(
                ", begun_table = {table}::oid::regclass::text, begun_index = {}, earlier_indexes = ARRAY(
                     SELECT relname FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = {table}::oid)",
                name.as_deref().map_or_else(|| "NULL".to_owned(), literal)
            );
        }
        let sql = format!("UPDATE metasrv.shards SET {marks} WHERE schema = {}", literal(schema));
        Ok(self.link.batch_execute(&sql).await?)
    }

    async fn clear_begun(&self, schema: &str) -> Result<()> {
        let sql = format!("UPDATE metasrv.shards SET {CLEAR_BEGUN} WHERE schema = {}", literal(schema));
        Ok(self.link.batch_execute(&sql).await?)
    }

    /// Drops the invalid indexes that would be in the statement's way. Returns whether it has built its index already.
    async fn drop_leftovers(&self, schema: &str, statement: &ShardStatement, has_run: bool) -> Result<bool> {
        match statement.kind {
            StatementKind::BuildIndex { .. } => {
                let (valid, invalid): (Vec<_>, _) =
                    self.built(schema).await?.into_iter().partition(|[_, is]| is == "t");
                self.drop_indexes(invalid.into_iter().map(|[name, _]| name)).await?;
                return Ok(!valid.is_empty());
            }
            StatementKind::Concurrent if has_run => {
                self.drop_indexes(self.link.table(REINDEX_LEFTOVERS).await?.into_iter().map(|[name]| name)).await?;
            }
            _ => {}
        }
        Ok(false)
    }

    /// The indexes that the begun statement has made, and whether each is valid. An invalid index of its name counts
    /// too, since `IF NOT EXISTS` would take that for done.
    async fn built(&self, schema: &str) -> Result<Vec<[String; 2]>> {
        let sql = format!(
            "SELECT i.indexrelid::regclass, i.indisvalid
               FROM metasrv.shards s JOIN pg_index i ON i.indrelid = to_regclass(s.begun_table)
               JOIN pg_class c ON c.oid = i.indexrelid
              WHERE s.schema = {} AND c.relname = coalesce(s.begun_index, c.relname)
                AND (c.relname <> ALL (s.earlier_indexes) OR NOT i.indisvalid AND s.begun_index IS NOT NULL)",
            literal(schema)
        );
        self.link.table(&sql).await
    }

    async fn drop_indexes(&self, names: impl Iterator<Item = String>) -> Result<()> {
        for name in names {
            let sql = format!("DROP INDEX CONCURRENTLY IF EXISTS {name}");
            self.watch.wait_for_good(&sql);
            for sql in [PATIENT, &sql, &self.link.reset] {
                self.link.batch_execute(sql).await?;
            }
        }
        Ok(())
    }

    /// Drops the indexes that any change but these has begun to build.
    pub(super) async fn undo_index_builds(&self, kept: &[String]) -> Result<()> {
        let sql = format!(
            "SELECT schema FROM metasrv.shards WHERE fleet = {} AND earlier_indexes IS NOT NULL AND begun <> ALL ({})",
            literal(self.fleet),
            array(kept)
        );
        for (index, [schema]) in record::rows(self.link, &sql).await?.into_iter().enumerate() {
            self.watch.begin(&schema, index);
            self.undo_index_build(&schema).await?;
        }
        Ok(())
    }

    pub(super) async fn undo_index_build(&self, schema: &str) -> Result<()> {
        self.drop_indexes(self.built(schema).await?.into_iter().map(|[name, _]| name)).await?;
        self.clear_begun(schema).await
    }
}

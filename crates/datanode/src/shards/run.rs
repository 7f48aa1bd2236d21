//! Carries an order out, and runs a file's statements in a transaction.

use std::collections::BTreeMap;
use std::io::Cursor;
use std::sync::atomic::Ordering::Relaxed;

use futures::SinkExt;
use metasrv_catalog::fleet::{Cause, Mode, Order, Part, ShardRun, ShardStatement, Ticket, Work, change_id};
use metasrv_types::{quote_identifier, quote_literal as literal};
use tokio_postgres::error::{ErrorPosition, SqlState};

use super::link::{Halt, Link, Result};
use super::record;
use super::watch::Watch;

/// The deferred triggers run under the file's own settings, and fail here rather than at the commit.
const RUN_DEFERRED: &str = "SET CONSTRAINTS ALL IMMEDIATE;";

pub(super) struct Runner<'a> {
    pub link: &'a Link,
    pub fleet: &'a str,
    pub ticket: Ticket,
    pub watch: &'a Watch,
}

/// A transaction that waits for the leader's decision.
pub(super) struct Staged {
    pub change: String,
    /// Its name, if it is prepared.
    prepared_as: Option<String>,
}

impl Staged {
    pub async fn end(&self, link: &Link, commits: bool) -> Result<()> {
        let verb = if commits { "COMMIT" } else { "ROLLBACK" };
        let name = self.prepared_as.as_ref().map(|name| format!(" PREPARED {}", literal(name)));
        Ok(link.batch_execute(&format!("{verb}{}", name.unwrap_or_default())).await?)
    }
}

impl Runner<'_> {
    pub async fn obey(&self, order: &Order) -> Result<(Vec<ShardRun>, Option<Staged>)> {
        match order {
            Order::Run(work) => return self.run(work).await,
            Order::Record { schema, record: Some(record), evicted } => self.join(schema, record, evicted).await?,
            _ if !self.take_over(false).await? => {}
            Order::Record { schema, .. } => self.leave(schema).await?,
            Order::Settle { commit } => {
                self.end_prepared(commit).await?;
                self.undo_index_builds(commit).await?;
                self.link.kept_for.lock().take_if(|_| commit.is_empty());
            }
        }
        Ok((Vec::new(), None))
    }

    async fn run(&self, work: &Work) -> Result<(Vec<ShardRun>, Option<Staged>)> {
        let (schemas, begun) = self.lacking(work).await?;
        let has_sequel = work.mode != Mode::Rehearse && work.parts.last().is_some_and(|part| part.has_sequel);
        let earlier = std::mem::replace(&mut *self.link.kept_for.lock(), has_sequel.then(|| work.procedure.clone()));
        if earlier.is_some_and(|procedure| procedure != work.procedure) {
            self.link.batch_execute("CLOSE ALL; DISCARD TEMP").await?;
        }
        let lone = work.parts.first().and_then(|part| Some((part, part.lone()?)));
        if let (Mode::Stage { prepares }, None, false) = (work.mode, lone, schemas.is_empty()) {
            return self.stage(work, &schemas, prepares).await;
        }
        let mut runs = Vec::new();
        for (index, schema) in schemas.iter().enumerate() {
            self.watch.begin(schema, index);
            let mut run = ShardRun { schema: schema.clone(), ..ShardRun::default() };
            match (work.mode, lone) {
                (Mode::Rehearse, _) => self.rehearse(work, &mut run).await?,
                (_, Some(lone)) => self.run_alone(work, schema, lone, begun.contains(schema)).await?,
                (_, None) => {
                    self.run_parts("BEGIN;", &work.parts, schema, index > 0).await?;
                    // The last commit flushes the log for all.
                    let hurry = if index + 1 < schemas.len() { "SET LOCAL synchronous_commit = off;" } else { "" };
                    let closing = format!("{RUN_DEFERRED}{}{hurry}", self.link.reset);
                    self.advance(&closing, work, std::slice::from_ref(schema), index == 0).await?;
                    self.link.batch_execute("COMMIT").await?;
                }
            }
            runs.push(ShardRun { millis: self.watch.activity().millis, ..run });
        }
        Ok((runs, None))
    }

    /// Takes the site over. Returns the schemas that lack the work, and those of them where it was begun.
    async fn lacking(&self, work: &Work) -> Result<(Vec<String>, Vec<String>)> {
        let moved = |schema: &str, message: &str| {
            let mut halt = Halt::new(Cause::Lost, message);
            halt.0.schema = Some(schema.to_owned());
            halt
        };
        let is_member = self.take_over(work.mode != Mode::Rehearse).await?;
        let (rolled_back, records) = tokio::join!(self.end_prepared(&[]), record::read(self.link, Some(&work.schemas)));
        let records = rolled_back.and(records)?;
        let (records, change) = (BTreeMap::from_iter(records), change_id(&work.procedure, work.to));
        let (mut lacking, mut begun) = (Vec::new(), Vec::new());
        for schema in &work.schemas {
            let record = records.get(schema).filter(|record| is_member && record.fleet == self.fleet);
            let record = record.ok_or_else(|| moved(schema, "it has lost its record in the schema metasrv"))?;
            let has_it = match work.mode {
                Mode::Apply { .. } => record.position >= work.to,
                Mode::Stage { .. } | Mode::Rehearse => record.position == work.to && record.procedure == work.procedure,
            };
            if record.position == work.from {
                lacking.push(schema.clone());
                begun.extend((record.begun.as_ref() == Some(&change)).then(|| schema.clone()));
            } else if !has_it {
                let message =
                    format!("it is at position {}, and the change starts from {}", record.position, work.from);
                return Err(moved(schema, &message));
            }
        }
        // A shard that was restored may still hold the index of a change that has since been undone.
        let is_stale = |schema| records[schema].begun.as_ref().is_some_and(|begun| *begun != change);
        if work.mode != Mode::Rehearse {
            for schema in lacking.iter().filter(|schema| is_stale(*schema)) {
                self.undo_index_build(schema).await?;
            }
        }
        Ok((lacking, begun))
    }

    async fn stage(&self, work: &Work, schemas: &[String], prepares: bool) -> Result<(Vec<ShardRun>, Option<Staged>)> {
        let change = change_id(&work.procedure, work.to);
        let runs = self.open(work, schemas).await?;
        if !prepares {
            return Ok((runs, Some(Staged { change, prepared_as: None })));
        }
        // Names are unique in a server, which may have many of the fleet's databases.
        let name = format!("metasrv {} {change} {}", self.fleet, self.link.process);
        let unpreparable =
            [SqlState::FEATURE_NOT_SUPPORTED, SqlState::OUT_OF_MEMORY, SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE];
        match self.link.batch_execute(&format!("PREPARE TRANSACTION {}", literal(&name))).await {
            Ok(()) => Ok((runs, Some(Staged { change, prepared_as: Some(name) }))),
            // It used a temporary table, say, or there is no room. The refusal has rolled it back.
            Err(error) if error.code().is_some_and(|code| unpreparable.contains(code)) => {
                Ok((self.open(work, schemas).await?, Some(Staged { change, prepared_as: None })))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Runs the work on every schema in one transaction, and leaves that open.
    async fn open(&self, work: &Work, schemas: &[String]) -> Result<Vec<ShardRun>> {
        let mut runs = Vec::new();
        for (index, schema) in schemas.iter().enumerate() {
            self.watch.begin(schema, index);
            let opening = if index == 0 { "BEGIN;" } else { &self.link.reset };
            let ran = async {
                self.run_parts(opening, &work.parts, schema, index > 0).await?;
                if index + 1 < schemas.len() { self.run_deferred_of(schema).await } else { Ok(()) }
            };
            ran.await.map_err(|mut halt| {
                if index > 0 && halt.0.message.contains(SqlState::OUT_OF_MEMORY.code()) {
                    halt.0.message += ". These are too many schemas for one transaction: add --rolling";
                }
                halt
            })?;
            runs.push(ShardRun { schema: schema.clone(), millis: self.watch.activity().millis, ..ShardRun::default() });
        }
        let closing = format!("{RUN_DEFERRED}{}", self.link.reset);
        self.advance(&closing, work, schemas, true).await?;
        self.require_fence_free().await?;
        Ok(runs)
    }

    /// Like [`RUN_DEFERRED`], for a transaction that goes on. Constraints are named, so that the rest keep their modes.
    pub(super) async fn run_deferred_of(&self, schema: &str) -> Result<()> {
        let sql = format!(
            "SELECT string_agg(name, ','), string_agg(name, ',') FILTER (WHERE condeferred) FROM (
                 SELECT format('%I.%I', n.nspname, c.conname) AS name, c.condeferred
                   FROM pg_catalog.pg_constraint c JOIN pg_catalog.pg_namespace n ON n.oid = c.connamespace
                  WHERE c.condeferrable AND {} IN ('', n.nspname) AND NOT pg_is_other_temp_schema(n.oid)
                    AND has_schema_privilege(n.oid, 'USAGE')) deferrable_constraints",
            literal(schema)
        );
        let lists: [String; 2] = self.link.table(&sql).await?.pop().unwrap_or_default();
        let modes = lists.iter().zip(["IMMEDIATE", "DEFERRED"]).filter(|(names, _)| !names.is_empty());
        let sql: String = modes.map(|(names, mode)| format!("SET CONSTRAINTS {names} {mode};")).collect();
        Ok(self.link.batch_execute(&sql).await?)
    }

    /// `follows` says that the session has just run the same on another schema.
    pub(super) async fn run_parts(&self, opening: &str, parts: &[Part], schema: &str, follows: bool) -> Result<()> {
        let Some(part) = parts.first() else { return Ok(self.link.batch_execute(opening).await?) };
        let deallocate = if self.link.is_spoiled.load(Relaxed) { "DEALLOCATE ALL;" } else { "" };
        let forget = if follows { format!("CLOSE ALL; DISCARD TEMP; {deallocate}") } else { String::new() };
        self.enter(&format!("{opening}{forget}"), part, schema).await?;
        for (index, statement) in (part.start..).zip(&part.statements) {
            self.execute(part, statement, Some(index)).await?;
        }
        self.watch.end_of(part);
        Ok(())
    }

    /// Puts in force the settings that the part starts with.
    pub(super) async fn enter(&self, opening: &str, part: &Part, schema: &str) -> Result<()> {
        let path = match (schema, self.link.search_path.trim_matches([' ', '"'])) {
            ("", _) => "RESET search_path".to_owned(),
            (schema, "") => format!("SET search_path = {}", quote_identifier(schema)),
            (schema, _) => format!("SET search_path = {}, {}", quote_identifier(schema), self.link.search_path),
        };
        self.link.batch_execute(&format!("{opening} RESET statement_timeout; {path}")).await?;
        for setting in &part.settings {
            self.execute(part, setting, None).await?;
        }
        Ok(())
    }

    /// `index` is the statement's in its file, if it runs in a transaction.
    pub(super) async fn execute(&self, part: &Part, statement: &ShardStatement, index: Option<usize>) -> Result<()> {
        self.watch.start(part, statement);
        let starts = |word: &str| statement.text.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word));
        if ["PREPARE", "DEALLOCATE", "DISCARD"].into_iter().any(starts) {
            self.link.is_spoiled.store(true, Relaxed);
        }
        let ran = match &statement.copy_data {
            None => self.link.batch_execute(&statement.text).await,
            Some(rows) => self.copy(&statement.text, rows).await,
        };
        let Err(error) = ran else { return Ok(()) };
        let (code, mut line) = (error.code().cloned(), statement.line);
        if let Some(ErrorPosition::Original(position)) = error.as_db_error().and_then(|error| error.position()) {
            line +=
                statement.text.chars().take(position.saturating_sub(1) as usize).filter(|c| *c == '\n').count() as u32;
        }
        let mut halt = Halt::from(error);
        let refusals = [SqlState::ACTIVE_SQL_TRANSACTION, SqlState::INVALID_TRANSACTION_TERMINATION];
        if let Some(index) = index.filter(|_| code.is_some_and(|code| refusals.contains(&code)) && !starts("SET")) {
            halt.0.cause = Cause::RefusesTransaction(index);
        }
        halt.0.place = Some((part.file.clone(), line));
        for secret in &statement.secrets {
            halt.0.message = halt.0.message.replace(secret, "***").replace(&secret.replace('\'', "''"), "***");
        }
        Err(halt)
    }

    async fn copy(&self, statement: &str, rows: &str) -> Result<(), tokio_postgres::Error> {
        let mut sink = std::pin::pin!(self.link.copy_in(statement).await?);
        sink.send(Cursor::new(rows.as_bytes().to_vec())).await?;
        sink.finish().await.map(drop)
    }
}

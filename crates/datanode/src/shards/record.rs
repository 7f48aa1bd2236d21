//! The schema `metasrv` at a site: where each shard stands, and the fence.
//!
//! An order first raises the fence, and then takes an advisory lock, ending the session that holds it. So once an order
//! acts, no earlier one can, and the records are to be trusted.

use metasrv_catalog::fleet::{Cause, ShardRecord, Work};
use metasrv_types::quote_literal as literal;
use sha2::{Digest, Sha256};
use tokio_postgres::error::SqlState;

use super::link::{Halt, Link, Result};
use super::run::Runner;

const FORMAT: u32 = 1;

const TABLES: &str = "
    CREATE SCHEMA IF NOT EXISTS metasrv;
    CREATE TABLE IF NOT EXISTS metasrv.fences (fleet text PRIMARY KEY, format integer NOT NULL, fence bigint[] NOT NULL);
    CREATE TABLE IF NOT EXISTS metasrv.shards (
        schema text PRIMARY KEY, fleet text NOT NULL, name text NOT NULL, position bigint NOT NULL,
        procedure_id text NOT NULL, begun text, begun_table text, begun_index text, earlier_indexes text[]);
    CREATE TABLE IF NOT EXISTS metasrv.changes (
        fleet text, position bigint, entry jsonb NOT NULL, PRIMARY KEY (fleet, position));";

/// Two fleets may join one database at the same moment.
const LOCK_TABLES: &str = "SELECT pg_advisory_xact_lock(1835365473, 0);";

pub(super) const CLEAR_BEGUN: &str = "begun = NULL, begun_table = NULL, begun_index = NULL, earlier_indexes = NULL";

pub(super) fn array<'a>(texts: impl IntoIterator<Item = &'a String>) -> String {
    format!("ARRAY[{}]::text[]", texts.into_iter().map(|text| literal(text)).collect::<Vec<_>>().join(","))
}

/// The rows of a query on the records. A site without them has none.
pub(super) async fn rows<const N: usize>(link: &Link, sql: &str) -> Result<Vec<[String; N]>> {
    match link.try_rows(sql).await {
        Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Ok(Vec::new()),
        rows => Ok(rows?.into_iter().map(metasrv_pg::cells).collect()),
    }
}

/// The records of these schemas, or of all.
pub(super) async fn read(link: &Link, schemas: Option<&[String]>) -> Result<Vec<(String, ShardRecord)>> {
    let filter = schemas.map(|schemas| format!("WHERE schema = ANY ({})", array(schemas))).unwrap_or_default();
    let sql = format!(
        "SELECT schema, fleet, name, position, procedure_id, begun, (SELECT max(format) FROM metasrv.fences)
           FROM metasrv.shards {filter}"
    );
    let record = |[schema, fleet, name, position, procedure, begun, format]: [String; 7]| {
        check_format(&format)?;
        let (position, begun) = (position.parse().unwrap_or(0), Some(begun).filter(|begun| !begun.is_empty()));
        Ok((schema, ShardRecord { fleet, name, position, procedure, begun }))
    };
    rows(link, &sql).await?.into_iter().map(record).collect()
}

fn check_format(format: &str) -> Result<()> {
    if format.parse().is_ok_and(|format: u32| format > FORMAT) {
        let message = format!("its schema metasrv has format {format}, and this build reads up to {FORMAT}");
        return Err(Halt::new(Cause::Failed, message + ": run a newer build"));
    }
    Ok(())
}

/// The name of each of the fleet's prepared transactions, and its change.
pub(super) async fn prepared(link: &Link, fleet: &str) -> Result<Vec<[String; 2]>> {
    let prefix = literal(&format!("metasrv {fleet} "));
    let sql = format!(
        "SELECT gid, split_part(gid, ' ', 3) FROM pg_prepared_xacts
          WHERE database = current_database() AND starts_with(gid, {prefix})"
    );
    link.table(&sql).await
}

impl Runner<'_> {
    fn fence(&self) -> String {
        format!("'{{{},{},{}}}'::bigint[]", self.ticket.fence.term, self.ticket.fence.sequence, self.ticket.serial)
    }

    /// The two halves of the key of the fleet's advisory lock.
    fn lock(&self) -> [u32; 2] {
        let hash = Sha256::digest(self.fleet);
        [0, 4].map(|at| u32::from_be_bytes([hash[at], hash[at + 1], hash[at + 2], hash[at + 3]]) >> 1)
    }

    /// Returns false if the fleet has no record here. An order that will commit or prepare flushes the fence with that.
    pub(super) async fn take_over(&self, flushes_later: bool) -> Result<bool> {
        let (fleet, fence, [high, low]) = (literal(self.fleet), self.fence(), self.lock());
        let hurry = if flushes_later { "SET LOCAL synchronous_commit = off;" } else { "" };
        let raise = format!(
            "{hurry} UPDATE metasrv.fences SET fence = greatest(fence, {fence}) WHERE fleet = {fleet}
             RETURNING format, fence[1], CASE WHEN fence = {fence} THEN pg_try_advisory_lock({high}, {low}) END"
        );
        let end_predecessor = format!(
            "SELECT pg_terminate_backend(pid), pg_sleep(0.01) FROM pg_locks
              WHERE locktype = 'advisory' AND (classid, objid, objsubid) = ({high}, {low}, 2) AND granted
                AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                AND (SELECT fence FROM metasrv.fences WHERE fleet = {fleet}) = {fence}"
        );
        loop {
            let Some([format, term, is_locked]) = rows(self.link, &raise).await?.pop() else { return Ok(false) };
            check_format(&format)?;
            match is_locked.as_str() {
                "t" => return Ok(true),
                "f" => self.link.batch_execute(&end_predecessor).await?,
                _ => return Err(Halt::new(Cause::Fenced(term.parse().unwrap_or(0)), "a later order has reached it")),
            }
        }
    }

    pub(super) async fn end_prepared(&self, commit: &[String]) -> Result<()> {
        for [name, change] in prepared(self.link, self.fleet).await? {
            let verb = if commit.contains(&change) { "COMMIT" } else { "ROLLBACK" };
            self.link.batch_execute(&format!("{verb} PREPARED {}", literal(&name))).await?;
        }
        Ok(())
    }

    /// Moves the records on, in the work's own transaction. `first` runs before, in the same round trip.
    pub(super) async fn advance(&self, first: &str, work: &Work, schemas: &[String], logs: bool) -> Result<()> {
        let (Work { from, to, entry: (start, entry), .. }, fleet) = (work, literal(self.fleet));
        let (procedure, fence, [high, low]) = (literal(&work.procedure), self.fence(), self.lock());
        let log = logs.then(|| {
            format!(
                "INSERT INTO metasrv.changes VALUES ({fleet}, {start}, {})
                 ON CONFLICT (fleet, position) DO UPDATE SET entry = excluded.entry;",
                literal(entry)
            )
        });
        // The file may have let go of the advisory lock, so that an undo did not find this session.
        let sql = format!(
            "{first} {} UPDATE metasrv.shards SET position = {to}, procedure_id = {procedure}, {CLEAR_BEGUN}
              WHERE schema = ANY ({}) AND fleet = {fleet} AND position = {from}
             RETURNING pg_try_advisory_lock({high}, {low}) AND (SELECT fence FROM metasrv.fences WHERE fleet = {fleet}) = {fence}",
            log.unwrap_or_default(),
            array(schemas)
        );
        let moved: Vec<[String; 1]> = self.link.table(&sql).await?;
        if moved.len() != schemas.len() {
            return Err(Halt::new(Cause::Failed, "the file changes the records in the schema metasrv. Leave it out"));
        }
        match moved.iter().all(|[holds_site]| holds_site == "t") {
            true => Ok(()),
            false => Err(Halt::new(Cause::Lost, "a later order has reached it")),
        }
    }

    /// A staged transaction that had locked the fence would keep out every order that could end it.
    pub(super) async fn require_fence_free(&self) -> Result<()> {
        const QUERY: &str = "
            SELECT 1 FROM pg_locks WHERE pid = pg_backend_pid() AND mode NOT IN ('AccessShareLock', 'ShareUpdateExclusiveLock')
               AND (relation = 'metasrv.fences'::regclass OR relation = 'metasrv.shards'::regclass AND mode <> 'RowExclusiveLock')";
        match self.link.text(QUERY).await? {
            None => Ok(()),
            Some(_) => Err(Halt::new(Cause::Failed, "the file changes the tables in the schema metasrv. Leave it out")),
        }
    }

    pub(super) async fn join(&self, schema: &str, record: &ShardRecord, evicted: &[String]) -> Result<()> {
        let (fleet, name, procedure) = (literal(self.fleet), literal(&record.name), literal(&record.procedure));
        let enter = format!("INSERT INTO metasrv.fences VALUES ({fleet}, {FORMAT}, '{{0}}') ON CONFLICT DO NOTHING");
        self.link.batch_execute(&format!("{LOCK_TABLES}{TABLES}{enter}")).await?;
        self.take_over(true).await?;
        let quoted = literal(schema);
        let is_absent =
            format!("SELECT 1 WHERE {quoted} <> '' AND NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = {quoted})");
        let create = self
            .link
            .text(&is_absent)
            .await?
            .map(|_| format!("CREATE SCHEMA {};", metasrv_types::quote_identifier(schema)));
        let sql = format!(
            "{} DELETE FROM metasrv.shards WHERE schema = ANY ({}) OR schema = {quoted};
             INSERT INTO metasrv.shards VALUES ({quoted}, {fleet}, {name}, {}, {procedure})",
            create.unwrap_or_default(),
            array(evicted),
            record.position
        );
        Ok(self.link.batch_execute(&sql).await?)
    }

    /// The last shard to leave takes the schema along, unless someone has put more into it.
    pub(super) async fn leave(&self, schema: &str) -> Result<()> {
        let (schema, fleet) = (literal(schema), literal(self.fleet));
        let sql = format!(
            "BEGIN; {LOCK_TABLES}
             DELETE FROM metasrv.shards WHERE schema = {schema} AND fleet = {fleet};
             DELETE FROM metasrv.fences f WHERE NOT EXISTS (SELECT FROM metasrv.shards WHERE fleet = f.fleet);
             DELETE FROM metasrv.changes c WHERE NOT EXISTS (SELECT FROM metasrv.fences WHERE fleet = c.fleet);
             DO $$ BEGIN
                 IF NOT EXISTS (SELECT FROM metasrv.shards) THEN
                     DROP TABLE metasrv.fences, metasrv.shards, metasrv.changes;
                     DROP SCHEMA metasrv;
                 END IF;
             EXCEPTION WHEN dependent_objects_still_exist OR insufficient_privilege THEN END $$;
             COMMIT"
        );
        Ok(self.link.batch_execute(&sql).await?)
    }
}

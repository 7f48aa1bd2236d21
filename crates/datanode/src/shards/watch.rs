//! What an order is doing, and what it is waiting for.
//!
//! The application queues behind a statement that waits for a lock, so the statement must soon give way. A second session
//! sees to that, and `lock_timeout` does not: a file can turn it off or catch its error, and it names no blocker.

use std::collections::BTreeSet;
use std::time::Duration;

use metasrv_catalog::fleet::{Activity, Cause, Part, ShardStatement, StatementKind};
use metasrv_pg::Session;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Site;
use super::link::{Halt, Links, Result};
use crate::limits::{SHARD_AUTOVACUUM_WAIT, SHARD_LOCK_WAIT, SHARD_WATCH_PERIOD};

#[derive(Default)]
pub(super) struct Watch(Mutex<Doing>);

#[derive(Default)]
struct Doing {
    activity: Activity,
    began: Option<Instant>,
    file: Option<String>,
    /// Counts the statements.
    turn: u64,
    /// The statement cannot be cut short, or holds up nobody while it waits.
    is_patient: bool,
}

impl Watch {
    pub fn activity(&self) -> Activity {
        let doing = self.0.lock();
        let millis = doing.began.map_or(0, |began| began.elapsed().as_millis() as u64);
        Activity { millis, ..doing.activity.clone() }
    }

    /// The order comes to a schema, after `done` others.
    pub fn begin(&self, schema: &str, done: usize) {
        let mut doing = self.0.lock();
        let activity = Activity { schema: schema.to_owned(), done, ..Activity::default() };
        *doing = Doing { activity, began: Some(Instant::now()), turn: doing.turn + 1, ..Doing::default() };
    }

    pub fn start(&self, part: &Part, statement: &ShardStatement) {
        let is_patient = statement.kind.runs_alone() && statement.kind != StatementKind::Maintenance;
        self.turn_to(Some((&part.file, statement.line)), &statement.shown, is_patient);
    }

    /// A deferred constraint fails here.
    pub fn end_of(&self, part: &Part) {
        self.turn_to(part.statements.last().map(|last| (&part.file, last.line)), "the end of the transaction", false);
    }

    pub fn wait_for_good(&self, statement: &str) {
        self.turn_to(None, statement, true);
    }

    fn turn_to(&self, place: Option<(&String, u32)>, statement: &str, is_patient: bool) {
        let doing = &mut *self.0.lock();
        (doing.file, doing.activity.line) = place.map_or((None, 0), |(file, line)| (Some(file.clone()), line));
        (doing.activity.statement, doing.activity.blocker) = (statement.to_owned(), None);
        (doing.turn, doing.is_patient) = (doing.turn + 1, is_patient);
    }

    /// Says where the order stopped, unless the error knows better.
    pub fn locate(&self, mut halt: Halt) -> Halt {
        let doing = self.0.lock();
        halt.0.schema = halt.0.schema.or_else(|| doing.began.map(|_| doing.activity.schema.clone()));
        halt.0.place = halt.0.place.or_else(|| Some((doing.file.clone()?, doing.activity.line)));
        halt
    }

    /// Returns once it has ended the server's process, for waiting too long.
    pub async fn give_way(&self, links: &Links, site: &Site, process: i32) -> Halt {
        let (mut observer, mut last_turn) = (None, None);
        // Since when the statement has waited for one of these processes.
        let (mut since, mut awaited) = (Instant::now(), BTreeSet::new());
        loop {
            sleep(SHARD_WATCH_PERIOD).await;
            let turn = self.0.lock().turn;
            if last_turn.replace(turn) != Some(turn) {
                awaited.clear();
                continue;
            }
            let look = async {
                let session = match observer.take() {
                    Some(session) => session,
                    None => links.connect(&site.connection).await?,
                };
                blockers(&session, process).await.map(|blockers| (blockers, session))
            };
            let Ok((blockers, session)) = look.await else {
                sleep(10 * SHARD_WATCH_PERIOD).await;
                continue;
            };
            awaited.retain(|process| blockers.iter().any(|blocker| blocker.process == *process));
            if awaited.is_empty() {
                (since, awaited) = (Instant::now(), blockers.iter().map(|blocker| blocker.process.clone()).collect());
            }
            let must_end = {
                let mut doing = self.0.lock();
                doing.activity.blocker = blockers.first().map(|blocker| blocker.description.clone());
                let waited_out =
                    |blocker: &&Blocker| awaited.contains(&blocker.process) && since.elapsed() >= blocker.patience;
                blockers.iter().find(waited_out).filter(|_| doing.turn == turn && !doing.is_patient)
            };
            if let Some(blocker) = must_end {
                let _ = session.batch_execute(&format!("SELECT pg_catalog.pg_terminate_backend({process})")).await;
                return Halt::new(Cause::Blocked, &blocker.description);
            }
            observer = Some(session);
        }
    }
}

struct Blocker {
    process: String,
    /// Without its query, which may hold anything.
    description: String,
    patience: Duration,
}

/// The oldest transaction first.
async fn blockers(session: &Session<Halt>, process: i32) -> Result<Vec<Blocker>> {
    let sql = format!(
        "SELECT blocker, a.pid IS NOT NULL AND a.usesysid IS NULL,
                concat_ws(', ', 'user ' || a.usename, nullif(a.application_name, ''), a.state,
                          'began ' || round(extract(epoch FROM now() - a.xact_start)) || ' s ago')
           FROM unnest(pg_catalog.pg_blocking_pids({process})) blocker
           LEFT JOIN pg_catalog.pg_stat_activity a ON a.pid = blocker ORDER BY a.xact_start"
    );
    let blocker = |[process, is_autovacuum, facts]: [String; 3]| {
        let (description, patience) = match (process.as_str(), is_autovacuum.as_str()) {
            ("0", _) => ("a prepared transaction".to_owned(), SHARD_LOCK_WAIT),
            (_, "t") => (format!("pid {process} (autovacuum)"), SHARD_AUTOVACUUM_WAIT),
            _ => (format!("pid {process} ({facts})"), SHARD_LOCK_WAIT),
        };
        Blocker { process, description, patience }
    };
    Ok(session.table(&sql).await?.into_iter().map(blocker).collect())
}

//! How the PostgreSQL engine stages a change and swaps it in. This module has what those tests share.

mod dependents;
mod interruptions;
mod oracle;
mod steps;

use std::sync::Arc;

use metasrv_catalog::region::RegionErrorKind::{BadData, Busy, Failed};
use metasrv_catalog::region::{RegionAction, RegionCall, RegionChange, RegionDone, RegionError, RegionStep};
use metasrv_testing::{PATIENCE, Postgres, until_async};
use tokio_postgres::{Client, NoTls};

use crate::rig::{Leader, Rig, Storage, assert_has};

/// Statements about `t`, planned as one change.
struct Transaction {
    id: String,
    change: Arc<RegionChange>,
    /// The leader, once the change is committed.
    after: Leader,
}

fn planned_steps(rig: &mut Rig, sql: &str) -> Option<Vec<RegionStep>> {
    let planned = rig.try_plan(sql).ok()?;
    let calls = rig.calls(&planned, RegionAction::Prepare);
    rig.commit(&planned);
    let steps =
        |call: RegionCall| if let RegionAction::Prepare(change) = call.action { change.steps.clone() } else { vec![] };
    Some(calls.into_iter().flat_map(steps).collect())
}

/// `None` if the planner refuses a statement.
fn try_plan(rig: &mut Rig, script: &str) -> Option<Transaction> {
    let (before, from_version) = (rig.leader.clone(), rig.table().region_schema().version);
    let steps: Option<Vec<_>> = script.split(';').map(|sql| planned_steps(rig, sql)).collect();
    let target = rig.table().region_schema();
    let after = std::mem::replace(&mut rig.leader, before);
    rig.leader.fence = after.fence;
    let mut steps = steps?.concat();
    for step in &mut steps {
        if let RegionStep::Alter { schema, .. } = step {
            schema.version = target.version;
        }
    }
    Some(Transaction {
        id: format!("file {}", after.fence),
        change: RegionChange { from_version, target, steps, references: None }.into(),
        after,
    })
}

fn plan(rig: &mut Rig, script: &str) -> Transaction {
    try_plan(rig, script).unwrap_or_else(|| panic!("the planner refuses: {script}"))
}

impl Transaction {
    /// Serial fills start at 1.
    fn call(&self, rig: &mut Rig, action: RegionAction) -> RegionCall {
        let mut call = rig.call(&self.id, action, &[rig.region()]);
        call.regions[0].first_values = vec![1; self.change.serial_fills().count()];
        call
    }

    async fn slice(&self, rig: &mut Rig) -> Result<RegionDone, RegionError> {
        let call = RegionCall { in_slices: true, ..self.call(rig, RegionAction::Prepare(self.change.clone())) };
        rig.node.execute(call).await?.remove(0).result
    }

    async fn prepare(&self, rig: &mut Rig) -> Result<(), RegionError> {
        let call = self.call(rig, RegionAction::Prepare(self.change.clone()));
        rig.send(&[call]).await.map(drop)
    }

    async fn apply(&self, rig: &mut Rig) -> Result<(), RegionError> {
        let call = self.call(rig, RegionAction::Apply(self.change.clone()));
        rig.send(&[call]).await?;
        rig.leader.fence = std::mem::replace(&mut rig.leader, self.after.clone()).fence;
        Ok(())
    }

    async fn undo(&self, rig: &mut Rig) {
        let call = rig.call(&self.id, RegionAction::Undo, &[rig.region()]);
        rig.send(&[call]).await.unwrap();
    }
}

async fn run(rig: &mut Rig, script: &str) {
    let transaction = plan(rig, script);
    transaction.prepare(rig).await.unwrap_or_else(|error| panic!("{script}: {error}"));
    transaction.apply(rig).await.unwrap_or_else(|error| panic!("applying {script}: {error}"));
    assert_clean(rig, script).await;
}

/// The refusal of a `Prepare`, which must leave nothing behind.
async fn refusal(rig: &mut Rig, script: &str) -> RegionError {
    let error = plan(rig, script).prepare(rig).await.expect_err(script);
    assert_clean(rig, script).await;
    error
}

async fn assert_clean(rig: &Rig, after: &str) {
    rig.verify(after).await;
    let staged = "SELECT name FROM (
            SELECT relname FROM pg_class UNION ALL SELECT proname FROM pg_proc UNION ALL SELECT typname FROM pg_type
            UNION ALL SELECT tgname FROM pg_trigger UNION ALL SELECT conname FROM pg_constraint WHERE contype <> 'n'
            UNION ALL SELECT attname FROM pg_attribute JOIN pg_class ON oid = attrelid WHERE relkind = 'r'
        ) objects (name) WHERE name ~ '^_?staged'";
    assert_eq!(texts(&connect(rig).await, staged).await.unwrap(), [""; 0], "after {after}");
}

async fn connect(rig: &Rig) -> Client {
    let (client, connection) = tokio_postgres::connect(&rig.storage.engine(), NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// Rows as [`Rig::rows`] gives them, or else the error.
async fn texts(client: &Client, sql: &str) -> Result<Vec<String>, String> {
    let messages = client.simple_query(sql).await.map_err(|error| format!("{:?}", error.as_db_error()))?;
    let line = |message| match message {
        tokio_postgres::SimpleQueryMessage::Row(row) => {
            Some((0..row.len()).map(|position| row.get(position).unwrap_or("~")).collect::<Vec<_>>().join("|"))
        }
        _ => None,
    };
    let mut rows: Vec<_> = messages.into_iter().filter_map(line).collect();
    rows.sort();
    Ok(rows)
}

fn admin(rig: &Rig, sql: &str) -> String {
    let Storage::Postgres { server, database, .. } = &rig.storage else { unreachable!() };
    let sql = sql.replace("{t}", &format!("metasrv_1.r{}", rig.region()));
    server.admin_sql(database, &format!("{} {sql}", Postgres::AS_DATANODE))
}

/// A table that is too large to be staged in one transaction.
async fn with_rows(rig: &mut Rig) {
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b text)").await;
    rig.behind_its_back("INSERT INTO {t} SELECT n, n, md5(n::text) FROM generate_series(1, 5000) n");
}

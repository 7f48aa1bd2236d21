//! `demo`: real processes, a schema, `kill -9` in the middle of it, and the recovery.
//!
//! A schema applies in milliseconds, too fast to aim a kill at. So a datanode is frozen first, which holds the change
//! with only some of its regions made.

mod process;

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use metasrv_client::Client;
use metasrv_client::v1::planned_work::Action;
use metasrv_client::v1::{
    ExecuteResponse, ExecuteSqlRequest, ListRegionsRequest, ListTablesRequest, Procedure, ProcedureState,
};
use rustix::process::Signal;
use serde_json::json;
use tokio::signal::unix::SignalKind;
use tokio::time::Instant;

use self::process::{Processes, Started};
use crate::commands::catalog::FindingLine;
use crate::commands::procedure_view::live_descendant;
use crate::commands::sql::locate;
use crate::error::{Error, Result};
use crate::input::Source;
use crate::limits::{MAX_SHOWN_ITEMS, MAX_SQL_BYTES, STARTUP_PATIENCE};
use crate::output::{Output, count, join, listing, one_line, table};
use crate::services::await_nodes;
use crate::signals::{cancel_on, stop_requests};

const DATANODES: u64 = 3;
const ANY_PORT: &str = "127.0.0.1:0";
/// How long a step must stand still to count as held by the frozen datanode.
const STANDSTILL: Duration = Duration::from_millis(400);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

pub(crate) async fn run(file: Option<&Path>, output: &Output) -> Result {
    let (sql, file_name) = match file.map(Source::new) {
        Some(source) => (source.read_text(MAX_SQL_BYTES)?, source.name()),
        None => (include_str!("shop.sql").to_owned(), "shop.sql".to_owned()),
    };
    let request =
        ExecuteSqlRequest { sql, file_name, skip_unsupported: true, list_problems: true, ..Default::default() };
    let stop = stop_requests()?;
    cancel_on(SignalKind::hangup(), &stop)?;
    let folder = tempfile::Builder::new().prefix("metasrv-demo-").tempdir();
    let folder =
        folder.map_err(|error| Error::failed(format!("cannot make a temporary folder: {error}. Set TMPDIR")))?;
    let mut demo = Demo { output, processes: Processes::new(folder.path()), step: 0 };
    let result = stop.run_until_cancelled(demo.play(folder.path(), request)).await;
    demo.processes.kill_all().await;
    result.unwrap_or_else(|| Err(Error::failed("interrupted; the demo's processes and files are gone")))
}

struct Demo<'a> {
    output: &'a Output,
    processes: Processes,
    step: u32,
}

impl Demo<'_> {
    async fn play(&mut self, folder: &Path, request: ExecuteSqlRequest) -> Result {
        self.heading(format_args!("Start a cluster of real processes in {}", folder.display()))?;
        let server = self.start_server(ANY_PORT).await?;
        let nodes = self.start_nodes(&server).await?;
        let client = Client::new([&server.address])?.with_timeout(STARTUP_PATIENCE).with_requester("demo");
        await_nodes(&client, DATANODES).await?;
        let rows = (1..).zip(&nodes).map(|(id, node)| process_row(format!("datanode {id}"), node));
        self.say(table(&[], [process_row("server".into(), &server)].into_iter().chain(rows)))?;

        let plan = execute(&client, ExecuteSqlRequest { dry_run: true, ..request.clone() }).await?;
        if plan.plan.is_empty() {
            return Err(Error::failed(format!("{} has no statement to run", request.file_name)));
        }
        self.heading(format_args!(
            "Apply {}: {}, as one procedure",
            request.file_name,
            count(plan.plan.len(), "statement")
        ))?;
        let frozen = self.freeze(&nodes, &plan)?;
        let id = execute(&client, request).await?.procedure.unwrap_or_default().id;
        let before = standstill(&client, &id).await?;
        self.say(steps(&before, 0))?;

        self.heading(format_args!("kill -9 the server (pid {})", server.pid))?;
        self.processes.kill(&server).await?;
        self.say(match before.state().is_final() {
            true => "The schema needs no datanode, so it was applied already. It must survive all the same.",
            false => "It dies in the middle of that step, with no chance to clean up.",
        })?;
        frozen.iter().try_for_each(|node| self.processes.signal(node, Signal::CONT))?;

        self.heading("Start the server again")?;
        self.recover(&client, &server.address, &id, &before).await?;
        self.heading("Verify: compare the catalog with what the datanodes really hold")?;
        self.verify(&client).await?;
        self.output.item(
            &json!({ "state": "done", "procedure_id": id }),
            "\nThe change survived the crash. For a cluster of your own, run: metasrv dev",
        )
    }

    async fn start_server(&mut self, address: &str) -> Result<Started> {
        // The long node time-out keeps the frozen datanode in use, however slow the machine.
        let args =
            ["server", "--store", "sqlite:meta.db", "--listen", address, "--http", ANY_PORT, "--node-timeout", "10m"];
        self.processes.start("server", &args).await
    }

    async fn start_nodes(&mut self, server: &Started) -> Result<Vec<Started>> {
        let mut nodes = Vec::new();
        for id in 1..=DATANODES {
            let (name, engine) = (format!("datanode{id}"), format!("sqlite:node{id}"));
            let args = ["datanode", "--id", &id.to_string(), "--server", &server.address, "--engine", &engine];
            nodes.push(self.processes.start(&name, &args).await?);
        }
        Ok(nodes)
    }

    /// Freezes the last datanode, or all of them if the schema has too few regions to be sure to reach it.
    fn freeze<'n>(&self, nodes: &'n [Started], plan: &ExecuteResponse) -> Result<&'n [Started]> {
        let work =
            plan.plan.iter().flat_map(|statement| &statement.work).filter(|work| work.action() == Action::Create);
        let (frozen, who) = match work.flat_map(|work| &work.routes).any(|route| route.node_id == DATANODES) {
            true => (&nodes[nodes.len() - 1..], format!("Datanode {DATANODES} is")),
            false => (nodes, "The datanodes are".to_owned()),
        };
        frozen.iter().try_for_each(|node| self.processes.signal(node, Signal::STOP))?;
        if !plan.skipped.is_empty() {
            let skipped = count(plan.skipped.len(), "unsupported statement");
            self.say(format_args!("Skipping {skipped}; `metasrv sql --dry-run -f FILE` lists them."))?;
        }
        self.say(format_args!("{who} frozen for now, to hold the change still halfway."))?;
        Ok(frozen)
    }

    async fn recover(&mut self, client: &Client, address: &str, id: &str, before: &Procedure) -> Result {
        let started = Instant::now();
        let server = self.start_server(address).await?;
        let term = client.leader().await?.term;
        self.say(format_args!(
            "pid {} leads in term {term}, and finds the procedure in its store. Nothing is sent again.",
            server.pid
        ))?;
        let (after, elapsed) = (client.wait(id).await?, started.elapsed());
        self.say(steps(&client.procedure(&before.id).await?, finished_steps(before).count()))?;
        if after.state() != ProcedureState::Done {
            let cause = after.error.as_deref().unwrap_or_default();
            return Err(Error::failed(format!("the procedure ended as {}: {cause}", after.state().name())));
        }
        self.say(format_args!("Finished {} ms after the restart.", elapsed.as_millis()))
    }

    async fn verify(&self, client: &Client) -> Result {
        let findings: Vec<_> = client.verify().await?.into_iter().map(FindingLine::from).collect();
        if !findings.is_empty() {
            self.say(listing(&findings))?;
            return Err(Error::failed(format!("verify found {}", count(findings.len(), "problem"))));
        }
        let tables = client.tables(ListTablesRequest::default()).await?;
        let regions = client.regions(ListRegionsRequest::default()).await?;
        let rows = tables.iter().take(MAX_SHOWN_ITEMS).map(|table| {
            let nodes = regions.iter().filter(|region| region.table == table.name).map(|region| region.node_id);
            let nodes: std::collections::BTreeSet<_> = nodes.collect();
            let place = format!("on {} {}", if nodes.len() == 1 { "datanode" } else { "datanodes" }, join(nodes));
            vec![table.name.clone().unwrap_or_default().name, count(table.regions, "region"), place]
        });
        self.say(table(&[], rows))?;
        let (tables, regions) = (count(tables.len(), "table"), count(regions.len(), "region"));
        self.say(format_args!("{tables} and {regions}: none is missing, orphaned or different."))
    }

    fn heading(&mut self, text: impl Display) -> Result {
        self.step += 1;
        let (gap, text) = (if self.step > 1 { "\n" } else { "" }, one_line(&text.to_string()));
        self.output.item(&json!({ "step": self.step, "text": text }), format_args!("{gap}{}. {text}", self.step))
    }

    fn say(&self, text: impl Display) -> Result {
        let say = |line: &str| self.output.item(&json!({ "step": self.step, "text": line }), format_args!("   {line}"));
        text.to_string().lines().try_for_each(say)
    }
}

fn process_row(name: String, process: &Started) -> Vec<String> {
    vec![name, format!("pid {}", process.pid), process.address.clone()]
}

async fn execute(client: &Client, request: ExecuteSqlRequest) -> Result<ExecuteResponse> {
    let origin = request.file_name.clone();
    let response = client.execute_sql(request).await?;
    if response.problems.is_empty() {
        return Ok(response);
    }
    let error = Error::failed(format!("{origin} has {}:", count(response.problems.len(), "problem")));
    Err(response.problems.iter().map(|problem| locate(&origin, problem)).fold(error, Error::and))
}

/// Waits until the procedure has ended, or is held in a call to the datanodes. Returns it, or its child that is held.
async fn standstill(client: &Client, id: &str) -> Result<Procedure> {
    let (mut position, mut since) = (None, Instant::now());
    loop {
        let procedure = client.wait_for(id, POLL_INTERVAL).await?;
        let active = live_descendant(client, &procedure).await?.unwrap_or_else(|| procedure.clone());
        let patience = if active.step.starts_with("Datanode") { STANDSTILL } else { STARTUP_PATIENCE };
        let now = Some((active.id.clone(), active.step));
        if now != position {
            (position, since) = (now, Instant::now());
        }
        if procedure.state().is_final() || since.elapsed() >= patience {
            return Ok(client.procedure(&active.id).await?);
        }
    }
}

fn finished_steps(procedure: &Procedure) -> impl Iterator<Item = &str> {
    let ends = procedure.events.iter().filter(|event| matches!(event.kind.as_str(), "step" | "done"));
    ends.map(|event| event.step.as_str())
}

/// The steps that are done, from the `skip`th on, and then the step that is under way.
fn steps(procedure: &Procedure, skip: usize) -> String {
    let done = finished_steps(procedure).skip(skip).map(|step| vec!["done".to_owned(), format!("step {step}")]);
    let state = procedure.state();
    let current = (!state.is_final()).then(|| vec![state.name().to_owned(), format!("at step {}", procedure.step)]);
    table(&[], done.chain(current))
}

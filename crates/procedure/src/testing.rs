//! A test kit that runs a procedure once for each thing that can go wrong at each of its writes.
//!
//! Run it on tokio's paused clock (`#[tokio::test(start_paused = true)]`), so that leases and back-offs take no time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use metasrv_kv::testing::{Call, CallKind, Fault, FaultyBackend};
use metasrv_kv::{Candidate, Store, Term};
use tokio_util::sync::CancellationToken;

use crate::{Cancellation, Dump, Error, Manager, Options, Procedure, ProcedureInfo, Registry, Result, Submission};

/// Virtual time after which a procedure counts as stuck.
const PATIENCE: Duration = Duration::from_secs(3_600);

const FAULTS: [MishapKind; 4] =
    [MishapKind::CrashBefore, MishapKind::CrashAfter, MishapKind::LostRequest, MishapKind::LostReply];

/// A procedure under test, with the world that it acts on. A fresh one is made for each run.
#[async_trait]
pub trait Scenario: Send {
    /// The procedure's type.
    type Procedure: Procedure;

    /// The loaders, for the first term and again after each crash.
    async fn registry(&mut self, term: &Term) -> Registry;

    /// The procedure to submit. After a crash it is sent again under the same request id, as a client would.
    fn procedure(&self) -> Self::Procedure;

    /// Asserts that the outcome and the world are right. `mishap` is `None` in the undisturbed run.
    async fn check(&mut self, outcome: &ProcedureInfo, term: &Term, mishap: Option<Mishap>);
}

/// What goes wrong in one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mishap {
    /// At which transaction, counted from 0.
    pub write: usize,
    /// What happens there.
    pub kind: MishapKind,
}

/// The kinds of [`Mishap`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MishapKind {
    /// The process dies, and the write never arrives.
    CrashBefore,
    /// The write applies, and the process dies before it hears so.
    CrashAfter,
    /// The write is lost on its way.
    LostRequest,
    /// The write applies, and its reply is lost.
    LostReply,
    /// An operator cancels the procedure. Only [`cancel_at_every_write`] does so.
    Cancel,
}

/// Runs the scenario undisturbed, then with each crash and each loss at each write. Returns how many writes there are.
///
/// # Panics
/// If a check fails, or the procedure does not end, or it leaves a lock behind.
pub async fn at_every_write<S: Scenario>(scenario: impl FnMut() -> S) -> usize {
    run_all(scenario, &FAULTS, None).await
}

/// Runs the scenario undisturbed, then with a cancel at each write. Returns how many writes there are.
///
/// # Panics
/// As [`at_every_write`], and if a cancel that promised to undo the procedure does not.
pub async fn cancel_at_every_write<S: Scenario>(scenario: impl FnMut() -> S) -> usize {
    run_all(scenario, &[MishapKind::Cancel], None).await
}

/// [`at_every_write`], from a dump that an earlier build wrote: `{"version":1,"state":...}`, as `procedure show --json`
/// prints it. The scenario's world must be as that build left it.
///
/// # Panics
/// As [`at_every_write`], and if the dump cannot be loaded.
pub async fn from_dump<S: Scenario>(json: &str, scenario: impl FnMut() -> S) -> usize {
    run_all(scenario, &FAULTS, Some(&serde_json::from_str(json).expect("a dump has a version and a state"))).await
}

async fn run_all<S: Scenario>(mut scenario: impl FnMut() -> S, kinds: &[MishapKind], dump: Option<&Dump>) -> usize {
    let writes = run(scenario(), None, dump).await;
    for write in 0..writes {
        for kind in kinds {
            run(scenario(), Some(Mishap { write, kind: *kind }), dump).await;
        }
    }
    writes
}

/// What the store's script tells the run.
#[derive(Clone, Default)]
struct Cues {
    crashed: CancellationToken,
    cancel: CancellationToken,
}

async fn run<S: Scenario>(mut scenario: S, mishap: Option<Mishap>, dump: Option<&Dump>) -> usize {
    let (writes, cues) = (Arc::new(AtomicUsize::new(0)), Cues::default());
    let healthy = Store::memory();
    let script = script(mishap, writes.clone(), cues.clone());
    let faulty = Store::new(Arc::new(FaultyBackend::new(healthy.backend(), script)));
    let candidate = Candidate::new("test");

    let mut term = faulty.campaign(&candidate).await.expect("the memory store elects");
    let first = tokio::select! {
        biased;
        outcome = serve(&mut scenario, &term, dump, &cues) => Some(outcome),
        // The pause lets a write that is meant to apply do so.
        () = async { cues.crashed.cancelled().await; tokio::time::sleep(Duration::from_millis(1)).await } => None,
    };
    let outcome = match first {
        Some(outcome) => outcome,
        None => {
            term.end();
            term = healthy.campaign(&candidate).await.expect("the memory store elects");
            serve(&mut scenario, &term, dump, &cues).await
        }
    };
    let outcome = outcome.unwrap_or_else(|error| panic!("with {mishap:?}: {error}"));
    let writes = writes.load(Ordering::Relaxed);
    scenario.check(&outcome, &term, mishap).await;
    term.end();
    writes
}

fn script(mishap: Option<Mishap>, writes: Arc<AtomicUsize>, cues: Cues) -> impl FnMut(&Call) -> Fault {
    move |call| {
        if cues.crashed.is_cancelled() {
            return Fault::HangBefore;
        }
        let write = (call.kind == CallKind::Commit).then(|| writes.fetch_add(1, Ordering::Relaxed));
        let fault = match mishap.filter(|mishap| Some(mishap.write) == write).map(|mishap| mishap.kind) {
            None => return Fault::None,
            Some(MishapKind::LostRequest) => return Fault::LoseRequest,
            Some(MishapKind::LostReply) => return Fault::LoseReply,
            Some(MishapKind::Cancel) => {
                cues.cancel.cancel();
                return Fault::None;
            }
            Some(MishapKind::CrashBefore) => Fault::HangBefore,
            Some(MishapKind::CrashAfter) => Fault::HangAfter,
        };
        cues.crashed.cancel();
        fault
    }
}

async fn serve<S: Scenario>(
    scenario: &mut S,
    term: &Term,
    dump: Option<&Dump>,
    cues: &Cues,
) -> Result<Arc<ProcedureInfo>> {
    let (registry, fresh) = (scenario.registry(term).await, scenario.procedure());
    let procedure = match dump {
        Some(dump) => registry.load(fresh.type_name(), dump).unwrap_or_else(|error| panic!("cannot load: {error}")),
        None => Box::new(fresh),
    };
    let manager = Manager::start(term.clone(), registry, Options::default()).await?;
    let id = manager.submit_boxed(procedure, Submission::new().request_id("test").fingerprint(b"test")).await?;
    let wrong_state = |message| Err(Error::WrongState { message });
    let ending = async {
        if let Some(outcome) = cues.cancel.run_until_cancelled(manager.wait(id)).await {
            return outcome;
        }
        let (answer, outcome) = (manager.cancel(id, "test").await?, manager.wait(id).await?);
        if answer == Cancellation::WillUndo && !outcome.state.is_undone() {
            return wrong_state(format!("a cancel was to undo it, and it ended {}", outcome.state));
        }
        Ok(outcome)
    };
    let Ok(outcome) = tokio::time::timeout(PATIENCE, ending).await else {
        let stuck = manager.get(id).await?;
        return wrong_state(format!("it stays {} at step {}: {:?}", stuck.state, stuck.step, stuck.error));
    };
    match manager.locks()?.first() {
        Some(lock) => wrong_state(format!("the lock {} is left behind", lock.key)),
        None => outcome,
    }
}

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

use crate::{Error, Manager, Options, Procedure, ProcedureInfo, Registry, Result, Submission};

/// Virtual time after which a procedure counts as stuck.
const PATIENCE: Duration = Duration::from_secs(3_600);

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
}

/// Runs the scenario undisturbed, then with each [`MishapKind`] at each write. Returns how many writes there are.
///
/// # Panics
/// If a check fails, or the procedure does not end, or it leaves a lock behind.
pub async fn at_every_write<S: Scenario>(mut scenario: impl FnMut() -> S) -> usize {
    use MishapKind::*;
    let writes = run(scenario(), None).await;
    for write in 0..writes {
        for kind in [CrashBefore, CrashAfter, LostRequest, LostReply] {
            run(scenario(), Some(Mishap { write, kind })).await;
        }
    }
    writes
}

async fn run<S: Scenario>(mut scenario: S, mishap: Option<Mishap>) -> usize {
    let (writes, crashed) = (Arc::new(AtomicUsize::new(0)), CancellationToken::new());
    let healthy = Store::memory();
    let script = script(mishap, writes.clone(), crashed.clone());
    let faulty = Store::new(Arc::new(FaultyBackend::new(healthy.backend(), script)));
    let candidate = Candidate::new("test");

    let mut term = faulty.campaign(&candidate).await.expect("the memory store elects");
    let first = tokio::select! {
        biased;
        outcome = serve(&mut scenario, &term) => Some(outcome),
        // The pause lets a write that is meant to apply do so.
        () = async { crashed.cancelled().await; tokio::time::sleep(Duration::from_millis(1)).await } => None,
    };
    let outcome = match first {
        Some(outcome) => outcome,
        None => {
            term.end();
            term = healthy.campaign(&candidate).await.expect("the memory store elects");
            serve(&mut scenario, &term).await
        }
    };
    let outcome = outcome.unwrap_or_else(|error| panic!("with {mishap:?}: {error}"));
    let writes = writes.load(Ordering::Relaxed);
    scenario.check(&outcome, &term, mishap).await;
    term.end();
    writes
}

fn script(mishap: Option<Mishap>, writes: Arc<AtomicUsize>, crashed: CancellationToken) -> impl FnMut(&Call) -> Fault {
    move |call| {
        if crashed.is_cancelled() {
            return Fault::HangBefore;
        }
        let write = (call.kind == CallKind::Commit).then(|| writes.fetch_add(1, Ordering::Relaxed));
        let fault = match mishap.filter(|mishap| Some(mishap.write) == write).map(|mishap| mishap.kind) {
            None => return Fault::None,
            Some(MishapKind::LostRequest) => return Fault::LoseRequest,
            Some(MishapKind::LostReply) => return Fault::LoseReply,
            Some(MishapKind::CrashBefore) => Fault::HangBefore,
            Some(MishapKind::CrashAfter) => Fault::HangAfter,
        };
        crashed.cancel();
        fault
    }
}

async fn serve<S: Scenario>(scenario: &mut S, term: &Term) -> Result<Arc<ProcedureInfo>> {
    let manager = Manager::start(term.clone(), scenario.registry(term).await, Options::default()).await?;
    let id = manager.submit(scenario.procedure(), Submission::new().request_id("test").fingerprint(b"test")).await?;
    let wrong_state = |message| Err(Error::WrongState { message });
    let Ok(outcome) = tokio::time::timeout(PATIENCE, manager.wait(id)).await else {
        let stuck = manager.get(id).await?;
        return wrong_state(format!("it stays {} at step {}: {:?}", stuck.state, stuck.step, stuck.error));
    };
    match manager.locks()?.first() {
        Some(lock) => wrong_state(format!("the lock {} is left behind", lock.key)),
        None => outcome,
    }
}

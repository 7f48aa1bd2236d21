//! A procedure that follows a script, a world that records its effects, and a cluster of one leader at a time.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use metasrv_procedure::kv::{Candidate, Store, Term, WriteBatch};
use metasrv_procedure::*;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Takes a fence and makes the named thing, unless the world has a fault set for it.
    Make(String),
    /// Stages a key in the store.
    Put(String),
    /// Reports progress, and then acts like `Make`.
    Report(String, u64, u64),
    Commit,
    Spawn(Vec<Job>, usize),
    GiveUp,
    Become(String),
    Lift(String),
    /// Asks for another lock each time.
    Crave,
}

pub fn make(name: &str) -> Step {
    Step::Make(name.into())
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    pub steps: Vec<Step>,
    pub at: usize,
    pub locks: LockKey,
    pub poisons: Vec<String>,
    pub irreversible: bool,
    pub in_memory: bool,
    pub is_saga: bool,
    pub type_name: Option<String>,
    #[serde(skip)]
    pub sql: String,
}

pub fn job(lock: &str, steps: impl IntoIterator<Item = Step>) -> Job {
    let locks = if lock.is_empty() { LockKey::new() } else { LockKey::new().exclusive(lock) };
    Job { steps: steps.into_iter().collect(), locks, ..Job::default() }
}

#[derive(Clone)]
pub enum Fault {
    Error(StepError),
    Hang,
    Panic,
}

#[derive(Default)]
pub struct Facts {
    pub made: BTreeSet<String>,
    /// Every effect in order: the name, or `undo name`.
    pub log: Vec<String>,
    pub fences: Vec<Fence>,
    faults: HashMap<String, Fault>,
    /// Locks that every job wants on top of its own.
    pub extra_locks: Vec<String>,
}

#[derive(Clone, Default)]
pub struct World(pub Arc<Mutex<Facts>>);

impl World {
    pub fn fail(&self, effect: &str, fault: Fault) {
        self.0.lock().faults.insert(effect.into(), fault);
    }

    pub fn heal(&self) {
        self.0.lock().faults.clear();
    }

    pub fn made(&self) -> Vec<String> {
        self.0.lock().made.iter().cloned().collect()
    }

    pub fn log(&self) -> Vec<String> {
        self.0.lock().log.clone()
    }

    pub fn registry(&self) -> Registry {
        ["Job", "Successor"].into_iter().fold(Registry::new(), |registry, name| {
            let world = self.clone();
            registry.register(name, move |dump| Ok(world.scripted(dump.read(1)?)))
        })
    }

    pub fn scripted(&self, job: Job) -> Scripted {
        Scripted { job, world: self.clone() }
    }

    async fn act(&self, context: &mut Context, effect: &str) -> Result<(), StepError> {
        let fence = context.fence().await?;
        self.0.lock().fences.push(fence);
        loop {
            let fault = self.0.lock().faults.get(effect).cloned();
            match fault {
                Some(Fault::Error(error)) => return Err(error),
                Some(Fault::Hang) => tokio::time::sleep(Duration::from_millis(10)).await,
                Some(Fault::Panic) => panic!("{effect} blew up"),
                None => break,
            }
        }
        let mut facts = self.0.lock();
        facts.log.push(effect.into());
        match effect.strip_prefix("undo ") {
            Some(name) => facts.made.remove(name),
            None => facts.made.insert(effect.into()),
        };
        Ok(())
    }
}

pub struct Scripted {
    job: Job,
    world: World,
}

#[async_trait]
impl Procedure for Scripted {
    fn type_name(&self) -> &str {
        self.job.type_name.as_deref().unwrap_or("Job")
    }

    fn step(&self) -> &str {
        match self.job.steps.get(self.job.at) {
            Some(Step::Make(name)) => name,
            Some(_) => "other",
            None => "end",
        }
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        let Some(step) = self.job.steps.get(self.job.at).cloned() else { return Ok(Status::done(self.job.at)) };
        // Moving on first shows that a failed step's changes to `self` are forgotten.
        self.job.at += 1;
        match step {
            Step::Make(name) => self.world.act(context, &name).await?,
            Step::Report(name, done, total) => {
                context.report_progress(done, total);
                self.world.act(context, &name).await?;
            }
            Step::Put(key) if key == "refuse" => return Err(StepError::refused("not allowed")),
            Step::Put(keys) => {
                let mut writes = WriteBatch::new();
                for key in keys.split(' ') {
                    writes.put(key, "set");
                }
                context.stage(writes);
            }
            Step::Commit => {
                context.pass_point_of_no_return();
                context.set_poison("in progress");
            }
            Step::Spawn(jobs, concurrency) => {
                let children = jobs.into_iter().map(|job| Box::new(self.world.scripted(job)) as _).collect();
                return Ok(Status::Suspended { children, concurrency });
            }
            Step::Become(name) => {
                let successor = self.world.scripted(Job { type_name: Some(name), ..self.job.clone() });
                return Ok(Status::Become(Box::new(successor)));
            }
            Step::Crave => {
                self.job.at -= 1;
                return Ok(Status::Relock(LockKey::new().exclusive(context.locks().iter().count().to_string())));
            }
            Step::GiveUp => return Ok(Status::Poisoned { cause: "it broke".into() }),
            Step::Lift(key) => context.lift_poison(key),
        }
        Ok(Status::next())
    }

    async fn rollback(&mut self, context: &mut Context) -> Result<(), StepError> {
        for step in self.job.steps.iter().take(self.job.at + 1).rev() {
            if let Step::Make(name) = step
                && !name.starts_with("undo ")
            {
                self.world.act(context, &format!("undo {name}")).await?;
            }
        }
        for name in self.world.made().iter().rev().filter(|_| self.job.is_saga) {
            let undo = job(name, [make(&format!("undo {name}"))]);
            context.compensate(Box::new(self.world.scripted(undo)));
        }
        Ok(())
    }

    fn rollback_supported(&self) -> bool {
        !self.job.irreversible
    }

    fn keeps_finished_children(&self) -> bool {
        !self.job.is_saga
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(1, &self.job)
    }

    fn lock_key(&self) -> LockKey {
        self.world.0.lock().extra_locks.iter().fold(self.job.locks.clone(), |locks, name| locks.exclusive(name))
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        self.job.poisons.iter().map(|key| PoisonKey::new(key).remedy("Lift it")).collect()
    }

    fn user_metadata(&self) -> Option<Value> {
        Some(json!({ "steps": self.job.steps.len() }))
    }

    fn sql(&self) -> String {
        self.job.sql.clone()
    }

    fn subjects(&self) -> Vec<String> {
        self.job.locks.iter().map(|(name, _)| name.to_owned()).collect()
    }

    fn starts_in_memory(&self) -> bool {
        self.job.in_memory
    }
}

pub struct Cluster {
    pub world: World,
    pub term: Term,
    pub manager: Manager,
    store: Store,
    options: Options,
}

impl Cluster {
    pub async fn start() -> Self {
        Self::with(|_| {}).await
    }

    pub async fn with(adjust: impl FnOnce(&mut Options)) -> Self {
        let mut options = Options::default();
        options.clock = Clock::following_tokio(SystemTime::now());
        options.max_attempts = 3;
        adjust(&mut options);
        let (world, store) = (World::default(), Store::memory());
        let term = store.campaign(&Candidate::new("test")).await.unwrap();
        let manager = Manager::start(term.clone(), world.registry(), options.clone()).await.unwrap();
        Self { world, term, manager, store, options }
    }

    pub async fn crash(&mut self) {
        self.elect().await;
        self.resume_with(self.world.registry()).await;
    }

    /// Ends the term and takes the next, with no manager yet.
    pub async fn elect(&mut self) {
        self.term.end();
        self.term = self.store.campaign(&Candidate::new("test")).await.unwrap();
    }

    pub async fn resume_with(&mut self, registry: Registry) {
        self.manager = Manager::start(self.term.clone(), registry, self.options.clone()).await.unwrap();
    }

    pub async fn try_submit(&self, job: Job, submission: Submission) -> Result<ProcedureId> {
        self.manager.submit(self.world.scripted(job), submission).await
    }

    pub async fn submit(&self, job: Job) -> ProcedureId {
        self.try_submit(job, Submission::new().requester("tester")).await.unwrap()
    }

    /// Submits a job and waits until it hangs in the step that makes `name`.
    pub async fn hang_at(&self, name: &str, job: Job) -> ProcedureId {
        self.world.fail(name, Fault::Hang);
        let id = self.submit(job).await;
        self.until(id, |info| info.step == name && info.attempts > 0).await;
        id
    }

    pub async fn run(&self, job: Job) -> Arc<ProcedureInfo> {
        self.end(self.submit(job).await).await
    }

    pub async fn end(&self, id: ProcedureId) -> Arc<ProcedureInfo> {
        tokio::time::timeout(Duration::from_secs(600), self.manager.wait(id)).await.expect("it never ends").unwrap()
    }

    pub async fn reaches(&self, id: ProcedureId, state: State) -> Arc<ProcedureInfo> {
        self.until(id, |info| info.state == state).await
    }

    pub async fn until(&self, id: ProcedureId, condition: impl Fn(&ProcedureInfo) -> bool) -> Arc<ProcedureInfo> {
        for _ in 0..20_000 {
            tokio::time::sleep(Duration::from_millis(5)).await;
            if let Some(info) = self.manager.get(id).await.ok().filter(|info| condition(info)) {
                return info;
            }
        }
        panic!("the condition never holds: {:#?}", self.manager.get(id).await);
    }
}

pub fn event_kinds(info: &ProcedureInfo) -> Vec<&str> {
    info.detail.iter().flat_map(|detail| &detail.events).map(|event| event.kind.as_str()).collect()
}

pub fn child_states(info: &ProcedureInfo) -> Vec<Option<State>> {
    info.detail.iter().flat_map(|detail| &detail.children).map(|child| child.state).collect()
}

pub fn error_of(info: &ProcedureInfo) -> &str {
    info.error.as_deref().unwrap_or_default()
}

use metasrv_procedure::kv::{Candidate, Store, Term};
use metasrv_procedure::testing::{Mishap, Scenario, from_dump};
use metasrv_procedure::*;
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
struct First {
    who: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Greet {
    name: Option<String>,
    #[serde(skip)]
    is_first: bool,
}

fn greet(name: &str, is_first: bool) -> Greet {
    Greet { name: Some(name.into()), is_first }
}

#[async_trait]
impl Procedure for Greet {
    fn type_name(&self) -> &str {
        "Greet"
    }

    fn step(&self) -> &str {
        "Greet"
    }

    fn lock_key(&self) -> LockKey {
        LockKey::new()
    }

    fn dump(&self) -> Result<Dump, StepError> {
        if self.is_first { Dump::new(1, &serde_json::json!({ "who": self.name })) } else { Dump::new(2, self) }
    }

    async fn execute(&mut self, _context: &mut Context) -> Result<Status, StepError> {
        Ok(Status::done(self.name.clone()))
    }
}

fn registry(_term: &Term) -> Registry {
    let renamed = |First { who }| Greet { name: who, is_first: false };
    Registry::new().register("Greet", move |dump| dump.upgrade(1, renamed)?.read::<Greet>(2))
}

#[test]
fn an_older_dump_is_never_read_as_the_new_type_unasked() {
    let error = greet("ada", true).dump().unwrap().read::<Greet>(2).err().unwrap();
    assert!(error.to_string().contains("add Dump::upgrade(1, ..)"), "{error}");
}

struct Recorded;

#[async_trait]
impl Scenario for Recorded {
    type Procedure = Greet;

    async fn registry(&mut self, term: &Term) -> Registry {
        registry(term)
    }

    fn procedure(&self) -> Greet {
        greet("fresh", false)
    }

    async fn check(&mut self, outcome: &ProcedureInfo, _term: &Term, _mishap: Option<Mishap>) {
        assert_eq!(outcome.output, "ada");
    }
}

#[tokio::test(start_paused = true)]
async fn the_kit_runs_a_recorded_dump() {
    assert!(from_dump(r#"{"version":1,"state":{"who":"ada"}}"#, || Recorded).await > 0);
}

#[tokio::test(start_paused = true)]
async fn a_resend_in_the_next_term_and_shape_finds_the_first_procedure() {
    let (mut ids, mut terms, once) = (Vec::new(), Vec::new(), || Submission::new().request_id("once"));
    let current = std::cell::RefCell::new(None);
    let serve = async |manager: Manager| {
        let (term, is_first): (Term, _) = (current.take().unwrap(), ids.is_empty());
        ids.push(manager.submit(greet("ada", is_first), once()).await?);
        terms.push(term.number());
        if is_first {
            term.end();
            std::future::pending().await
        }
        Ok(manager.submit(greet("grace", true), once()).await)
    };
    let loaders = |term: &Term| registry(current.borrow_mut().insert(term.clone()));
    let other = Manager::lead(&Store::memory(), &Candidate::new("test"), Options::default(), loaders, serve).await;
    assert!(matches!(other, Ok(Err(Error::RequestIdReused { .. }))));
    assert_eq!((ids[0], terms), (ids[1], vec![1, 2]));
}

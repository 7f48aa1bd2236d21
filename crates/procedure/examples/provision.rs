//! A procedure that survives `kill -9`. Run it, kill it midway, and run it again: it carries on where it stopped.
//!
//!     cargo run -p metasrv-procedure --example provision -- /tmp/provision

use std::path::PathBuf;
use std::time::Duration;

use metasrv_procedure::kv::{Candidate, Store};
use metasrv_procedure::{Context, Dump, LockKey, Manager, Options, Procedure, Registry, Status, StepError, Submission};

const PARTS: [&str; 4] = ["network", "disk", "machine", "address"];

#[derive(serde::Serialize, serde::Deserialize)]
struct Provision {
    folder: PathBuf,
    made: usize,
}

#[metasrv_procedure::async_trait]
impl Procedure for Provision {
    fn type_name(&self) -> &str {
        "Provision"
    }

    fn step(&self) -> &str {
        PARTS[self.made]
    }

    fn lock_key(&self) -> LockKey {
        LockKey::new().exclusive(self.folder.to_string_lossy())
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(1, self)
    }

    // A step runs at least once, so it must be safe to repeat.
    async fn execute(&mut self, _context: &mut Context) -> Result<Status, StepError> {
        println!("making the {}", self.step());
        tokio::time::sleep(Duration::from_millis(500)).await;
        std::fs::write(self.folder.join(self.step()), "ready").map_err(StepError::retry)?;
        self.made += 1;
        Ok(if self.made < PARTS.len() { Status::next() } else { Status::done(self.made) })
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: provision FOLDER")?);
    std::fs::create_dir_all(&folder)?;
    let store = Store::open(format!("sqlite:{}", folder.join("procedures.db").display())).await?;
    let registry = Registry::new().register("Provision", |dump| dump.read::<Provision>(1));
    let provision = async |manager: Manager| {
        // The request id makes a second run find the first one's procedure.
        let procedure = Provision { folder: folder.clone(), made: 0 };
        manager.wait(manager.submit(procedure, Submission::new().request_id("first")).await?).await
    };
    let candidate = Candidate::new("provision");
    let outcome = Manager::lead(&store, &candidate, Options::default(), |_| registry.clone(), provision).await?;
    println!("{} is {}, with {} parts", outcome.id, outcome.state, outcome.output);
    Ok(())
}

//! A metasrv that can also provision a tenant: a schema with its tables, and an account with a billing service.
//!
//! The service is whatever program `BILLING` names. It is run as `open NAME` or `close NAME`, perhaps more than once.

use std::process::ExitCode;

use metasrv::procedure::{Context, Dump, LockKey, PoisonKey, Procedure, State, Status, StepError, async_trait};
use serde::{Deserialize, Serialize};

fn main() -> ExitCode {
    metasrv::Program::new()
        .register("Tenant", load)
        .on_submit("Tenant", |Input { name }| Tenant { name, step: Step::CreateTables })
        .run()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Input {
    name: String,
}

#[derive(Serialize, Deserialize)]
struct Tenant {
    name: String,
    step: Step,
}

#[derive(PartialEq, Serialize, Deserialize)]
enum Step {
    CreateTables,
    OpenAccount,
}

#[derive(Deserialize)]
struct TenantV1 {
    tenant: String,
    step: Step,
}

fn load(dump: &Dump) -> Result<Tenant, StepError> {
    dump.upgrade(1, |TenantV1 { tenant, step }| Tenant { name: tenant, step })?.read(2)
}

#[async_trait]
impl Procedure for Tenant {
    fn type_name(&self) -> &str {
        "Tenant"
    }

    fn step(&self) -> &str {
        match self.step {
            Step::CreateTables => "CreateTables",
            Step::OpenAccount => "OpenAccount",
        }
    }

    fn summary(&self) -> String {
        format!("provision tenant {}", self.name)
    }

    fn dump(&self) -> Result<Dump, StepError> {
        Dump::new(2, self)
    }

    fn lock_key(&self) -> LockKey {
        metasrv::schema_locks("default", &self.name)
    }

    fn poison_keys(&self) -> Vec<PoisonKey> {
        vec![PoisonKey::new(format!("tenant/{}", self.name)).remedy("See whether billing has its account")]
    }

    async fn execute(&mut self, context: &mut Context) -> Result<Status, StepError> {
        match self.step {
            Step::CreateTables => {
                let schema = metasrv::quote_identifier(&self.name);
                let text = format!("CREATE SCHEMA {schema}; CREATE TABLE {schema}.users (id bigint PRIMARY KEY)");
                self.step = Step::OpenAccount;
                Ok(Status::Suspended { children: vec![metasrv::sql("default", &text)?], concurrency: 1 })
            }
            Step::OpenAccount => {
                self.bill(context, "open").await?;
                Ok(Status::done(self.name.clone()))
            }
        }
    }

    fn rollback_supported(&self) -> bool {
        true
    }

    async fn rollback(&mut self, context: &mut Context) -> Result<(), StepError> {
        // If the first child failed, the schema and the account may be an earlier tenant's.
        if context.child_states().first() == Some(&Some(State::Done)) {
            self.bill(context, "close").await?;
            let schema = metasrv::quote_identifier(&self.name);
            context.compensate(metasrv::sql("default", &format!("DROP SCHEMA IF EXISTS {schema} CASCADE"))?);
        }
        Ok(())
    }
}

impl Tenant {
    /// With the fence, the service can refuse a call that arrives after a later one.
    async fn bill(&self, context: &mut Context, verb: &str) -> Result<(), StepError> {
        let program = std::env::var_os("BILLING").ok_or_else(|| StepError::retry("BILLING is not set"))?;
        let fence = context.fence().await?;
        let mut call = tokio::process::Command::new(program);
        call.args([verb, &self.name]).env("FENCE", format!("{} {}", fence.term, fence.sequence)).kill_on_drop(true);
        match call.status().await.map_err(StepError::retry)?.code() {
            Some(0) => Ok(()),
            Some(1) => Err(StepError::fatal(format!("billing refuses to {verb} the account"))),
            _ => Err(StepError::retry("billing is unavailable")),
        }
    }
}

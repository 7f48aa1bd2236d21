//! Runs the commands of docs/stream-jobs.md.

use std::process::Command;
use std::time::Instant;

use metasrv_testing::{PATIENCE, Postgres};

use crate::harness::{Outcome, Running, metasrv, text};

const GUIDE: &str = include_str!("../../../docs/stream-jobs.md");
const POSTGRES_ADDRESS: &str = "127.0.0.1:5432";
const PREAMBLE: &str = r#"set -euo pipefail
metasrv() { "$BINARY" --server "$SERVER" "$@"; }
psql() { "$PSQL" -X -v ON_ERROR_STOP=1 "$@"; }
"#;

/// The language and the text of each fenced block.
fn blocks(page: &str) -> Vec<(&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()).collect()
}

/// A `json` block is what the commands before it print, once the job has caught up.
#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn the_guide_leads_from_an_empty_postgres_to_a_replaced_job() {
    let (postgres, folder) = (Postgres::start(), tempfile::tempdir().unwrap());
    let mut dev = metasrv();
    dev.current_dir(folder.path()).args(["dev", "--json", "--listen", "0", "--http", "0"]);
    let mut dev = Running::start(dev, b"");
    dev.await_output("\"address\"");
    let server = text(&serde_json::from_str(&dev.stdout()).unwrap(), "address");
    let run = |script: &str| {
        let mut bash = Command::new("bash");
        bash.current_dir(folder.path()).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        bash.env("BINARY", metasrv().get_program()).env("SERVER", &server).env("PSQL", Postgres::program("psql"));
        bash.arg("-c").arg(format!("{PREAMBLE}{script}"));
        Outcome::of(bash).expect(0)
    };

    let page = GUIDE.replace(POSTGRES_ADDRESS, postgres.address());
    let (blocks, mut outputs) = (blocks(&page), 0);
    for (index, (_, script)) in blocks.iter().enumerate().filter(|(_, (language, _))| *language == "sh") {
        let mut outcome = run(script);
        let Some(("json", expected)) = blocks.get(index + 1) else { continue };
        let deadline = Instant::now() + PATIENCE;
        while outcome.stdout != *expected {
            assert!(Instant::now() < deadline, "the guide says:\n{expected}{outcome}");
            outcome = run(script);
        }
        outputs += 1;
    }
    assert!(outputs >= 3, "the guide shows only {outputs} outputs");
    assert!(run("metasrv procedure list --state done --json").stdout.contains("ReplaceStreamJob"));
    assert_eq!(postgres.admin_sql("postgres", "SELECT count(*) FROM pg_replication_slots"), "0");
}

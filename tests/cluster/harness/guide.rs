//! Runs the commands of a guide in the manual, against `metasrv dev` and a new PostgreSQL.

use std::process::Command;
use std::time::Instant;

use metasrv_testing::{PATIENCE, Postgres};

use super::{Outcome, Running, metasrv, text};

const POSTGRES_ADDRESS: &str = "127.0.0.1:5432";
const PREAMBLE: &str = r#"set -euo pipefail
metasrv() { "$BINARY" --server "$SERVER" "$@"; }
psql() { "$PSQL" -X -v ON_ERROR_STOP=1 "$@"; }
"#;

/// The language and the text of each fenced block.
fn blocks(page: &str) -> Vec<(&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()).collect()
}

/// A `json` block is what the commands before it print, in the end. Returns the server, and the history of procedures.
pub fn follow_guide(guide: &str, least_outputs: usize) -> (Postgres, String) {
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

    let page = guide.replace(POSTGRES_ADDRESS, postgres.address());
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
    assert!(outputs >= least_outputs, "the guide shows only {outputs} outputs");
    let history = run("metasrv procedure list --state done --json").stdout;
    (postgres, history)
}

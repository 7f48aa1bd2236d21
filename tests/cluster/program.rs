//! examples/tenant: a metasrv with a procedure type of its own, steered by the stock command.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use metasrv_testing::{PATIENCE, Postgres, long, until};
use serde_json::{Value, json};

use crate::harness::{Cli, Cluster, Outcome, text, texts};

/// An account is a file. The service is down for a name while NAME.down exists, and refuses the name `broke`.
const BILLING: &str = r#"#!/bin/sh
cd "$(dirname "$0")"
if [ "$1" = close ]; then rm -f "$2.account"; exit; fi
[ "$2" != broke ] && touch "$2.account" || exit 1
[ ! -e "$2.down" ] || exit 2
"#;

/// A long run builds it as the package that it is, outside the workspace.
fn example() -> PathBuf {
    if !long() {
        return Path::new(env!("CARGO_BIN_EXE_metasrv")).with_file_name("examples/tenant");
    }
    let (mut build, target) = (Command::new(env!("CARGO")), Path::new(env!("CARGO_TARGET_TMPDIR")).join("tenant"));
    build.args(["build", "--target-dir"]).arg(&target);
    assert!(build.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/tenant")).status().unwrap().success());
    target.join("debug/tenant")
}

fn script(path: PathBuf, text: &str) -> PathBuf {
    // Written by another process, since a file that this one has open cannot be run by its other threads' children.
    let mut write = Command::new("sh");
    write.args(["-c", r#"printf %s "$1" >"$0""#]).arg(&path).arg(text);
    Outcome::of(write).expect(0);
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
    path
}

fn submit(cli: &Cli, name: &str, flags: &[&str]) -> Outcome {
    cli.run(&[&["procedure", "submit", "Tenant", "--input", &json!({ "name": name }).to_string()], flags].concat())
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn the_tenant_example_runs_as_three_servers_on_postgres() {
    let (postgres, folder) = (Postgres::shared(), tempfile::tempdir().unwrap());
    let (store, file) = (postgres.url(&postgres.create_database()), |name: &str| folder.path().join(name));
    let billing = script(file("billing"), BILLING);
    let launcher = format!("#!/bin/sh\nBILLING={billing:?} exec {:?} \"$@\"", example());
    let builder = Cluster::builder().program(script(file("tenant"), &launcher)).stores(vec![store; 3]);
    let mut cluster = builder.server_flags(&["--max-attempts", "2"]).nodes(1).start();
    let cli = cluster.cli();
    let has = |name: &str| {
        let has_table = cli.run(&["table", "show", &format!("\"{name}\".users")]).stdout.contains("users");
        assert_eq!(file(&format!("{name}.account")).exists(), has_table, "{name}");
        has_table
    };

    submit(&cli, "Acme; x", &[]).expect(0);
    submit(&cli, "Acme; x", &[]).expect(1).says("already exists").says("rolled_back");
    submit(&cli, "broke", &[]).expect(1).says("billing refuses").says("rolled_back");
    assert_eq!((has("Acme; x"), has("broke")), (true, false));
    cli.run(&["procedure", "submit", "Tenant", "--input", r#"{"nme":"a"}"#]).expect(1).says("unknown field `nme`");
    cli.run(&["procedure", "submit", "Tennant"]).expect(1).says("It has Tenant");

    let names = ["kept", "undone", "left", "later"];
    let [kept, undone, left, later] = names.map(|name| {
        std::fs::write(file(&format!("{name}.down")), "").unwrap();
        text(&submit(&cli, name, &["--no-wait"]).lines()[0], "procedure_id")
    });
    cluster.leader().kill();
    let paused = || texts(&cli.ok(&["procedure", "list", "--state", "paused"]), "type");
    until(PATIENCE, || paused() == ["Tenant"; 4]);
    let blocked = text(&cli.run(&["sql", "--no-wait", "ALTER TABLE kept.users ADD a int"]).lines()[0], "procedure_id");
    assert_eq!(cli.procedure(&blocked)["blocked_by"], json!([kept]));
    assert!(cluster.leader().http_get(&format!("/api/procedure?id={kept}")).contains("provision tenant kept"));
    std::fs::remove_file(file("kept.down")).unwrap();
    cli.ok(&["procedure", "resume", &kept]);
    cli.ok(&["procedure", "wait", &blocked]);
    cli.ok(&["procedure", "cancel", &undone]);
    cli.run(&["procedure", "wait", &undone]).expect(1).says("rolled_back");
    assert_eq!((has("kept"), has("undone")), (true, false));

    cli.ok(&["procedure", "abandon", &left, "--reason", "gone"]);
    submit(&cli, "left", &[]).expect(1).says("poisoned").says("whether billing");
    cli.run(&["poison", "clear", "tenant/left"]).expect(1).says("--force");
    cli.ok(&["poison", "clear", "tenant/left", "--force"]);

    script(file("tenant"), &format!("#!/bin/sh\nexec {:?} \"$@\"", env!("CARGO_BIN_EXE_metasrv")));
    cluster.servers.iter_mut().for_each(|server| server.restart());
    assert_eq!(paused(), ["Tenant"]);
    assert!(
        matches!(&cli.procedure(&later)["error"], Value::String(it) if it.contains(r#"no procedure type "Tenant""#))
    );
}

#[test]
fn the_tutorial_shows_only_code_that_is_compiled() {
    let sources = [
        include_str!("../../examples/tenant/src/main.rs"),
        include_str!("../../crates/procedure/examples/provision.rs"),
        include_str!("../../crates/procedure/tests/procedure/sagas.rs"),
        include_str!("../../crates/procedure/tests/procedure/upgrades.rs"),
    ];
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let blocks: Vec<_> = include_str!("../../docs/procedures.md").split("```rust").skip(1).collect();
    assert!(blocks.len() > 5);
    for block in blocks.iter().map(|rest| rest.split("```").next().unwrap()) {
        assert!(sources.iter().any(|source| squeezed(source).contains(&squeezed(block))), "{block}");
    }
}

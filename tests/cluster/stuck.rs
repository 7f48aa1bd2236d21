//! Stuck procedures: what `procedure show` says of them, and that what an operator does about them outlasts a crash.

use metasrv_kv::{Candidate, Store, WriteBatch};
use metasrv_testing::{PATIENCE, Postgres, until};
use serde_json::{Value, json};

use crate::harness::{Cli, Cluster, Engine, text};

const SCREEN_LINES: usize = 40;
const ON_EVERY_SCREEN: [&str; 5] = ["\nWhat ", "\nAsked by ", "\nSubmitted ", "\nState ", "\nStep "];

/// A table `t` on one datanode, which is then killed.
fn with_a_dead_node(max_attempts: &str) -> Cluster {
    let flags = ["--max-attempts", max_attempts, "--node-timeout", "1h"];
    let mut cluster = Cluster::builder().nodes(1).server_flags(&flags).start();
    cluster.cli().sql("CREATE TABLE t (id int)");
    cluster.node(1).kill();
    cluster
}

/// Waits until the screen shows `state`, and demands that it fits and holds every one of `needles`.
#[track_caller]
fn assert_screen(cli: &Cli, id: &str, state: &str, needles: &[&str]) -> String {
    let mut screen = String::new();
    until(PATIENCE, || {
        screen = cli.plain().run(&["procedure", "show", id]).expect(0).stdout;
        screen.lines().any(|line| line.strip_prefix("State").is_some_and(|rest| rest.trim().starts_with(state)))
    });
    assert!(screen.lines().count() <= SCREEN_LINES, "{screen}");
    for needle in ON_EVERY_SCREEN.iter().chain(needles) {
        assert!(screen.contains(needle), "no {needle:?} in:\n{screen}");
    }
    screen
}

/// Whether the procedure has an event of this kind that names who asked.
fn is_recorded(procedure: &Value, kind: &str) -> bool {
    let by = format!("by {}", text(procedure, "requester"));
    procedure["events"]
        .as_array()
        .unwrap()
        .iter()
        .any(|event| event["kind"] == kind && event["detail"].as_str().is_some_and(|detail| detail.contains(&by)))
}

/// Kills the server, and returns the procedure as the next one knows it.
fn after_a_crash(cluster: &mut Cluster, id: &str) -> Value {
    cluster.servers[0].restart();
    cluster.cli().procedure(id)
}

#[test]
fn the_screen_explains_a_retrying_procedure_and_one_that_it_blocks() {
    let cluster = with_a_dead_node("1000");
    let cli = cluster.cli();
    let (first, second) = (cli.submit("ALTER TABLE t ADD a int"), cli.submit("ALTER TABLE t ADD b int"));
    let (retry, cancel) = (format!("procedure retry {first}"), format!("procedure cancel {first}"));
    // More events than the screen has room for.
    until(PATIENCE, || {
        cli.ok(&["procedure", "retry", &first]);
        cli.procedure(&first)["events"].as_array().unwrap().len() > 20
    });
    let needles = ["ALTER TABLE default.public.t", "DatanodePrepareRegions", "\nSince ", "\nLast error ", "node 1"];
    assert_screen(&cli, &first, "retrying", &needles);
    assert_screen(&cli, &first, "retrying", &["\nNext attempt ", "yes: it would be wholly undone", &retry, &cancel]);

    let (blocker, cancel) = (format!("procedure show {first}"), format!("procedure cancel {second}"));
    assert_screen(&cli, &second, "queued", &["\nSince ", "\nBlocked by ", "\nCancellable ", &blocker, &cancel]);
}

#[test]
fn the_screen_tells_a_paused_change_from_a_paused_undo() {
    let mut cluster = with_a_dead_node("2");
    let cli = cluster.cli();
    let id = cli.submit("ALTER TABLE t ADD a int");
    let [resume, cancel, abandon] = ["resume", "cancel", "abandon"].map(|verb| format!("procedure {verb} {id}"));
    let needles = ["\nSince ", "\nLast error ", "waiting for node 1", "\nCancellable ", &resume, &abandon];
    assert!(assert_screen(&cli, &id, "paused", &needles).contains(&cancel));

    cli.ok(&["procedure", "cancel", &id]);
    let screen = assert_screen(&cli, &id, "paused (stopped while undoing", &needles);
    assert!(screen.contains("it is being undone") && !screen.contains(&cancel), "{screen}");
    cluster.heal();
    cli.await_state(&id, "rolled_back");
    cli.assert_settles();
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn the_screen_of_a_poisoned_procedure_leads_to_its_repair() {
    // Fails the commit of any ALTER TABLE, which no trial run can foresee.
    const VETO: &str = "
        CREATE TABLE public.vetoes (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
        CREATE FUNCTION public.veto() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
            AS 'BEGIN INSERT INTO public.vetoes VALUES (1), (1); END';
        CREATE EVENT TRIGGER veto ON ddl_command_end WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION public.veto()";
    let postgres = Postgres::shared();
    let database = postgres.create_database();
    let mut cluster = Cluster::builder().engines([Engine::Postgres(postgres.url(&database))]).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int)");
    postgres.admin_sql(&database, VETO);
    let id = cli.submit("ALTER TABLE t ADD a int");
    cli.await_state(&id, "poisoned");
    cluster.servers[0].restart();
    let needles = ["DatanodeApplyRegions", "\nLast error ", "on node 1", "\nFinished ", "repair default.public.t"];
    assert_screen(&cli, &id, "poisoned", &needles);
    cli.run(&["sql", "ALTER TABLE t ADD b int"]).expect(1).says(&id);

    // A repair that comes too early leaves the first poison in place, and its page must not call that done.
    let early = text(&cli.run(&["repair", "t"]).expect(1).last(), "procedure_id");
    let moves = crate::console::api::page(&cluster.servers[0], &format!("procedure?id={early}"))["moves"].take();
    assert!(text(&moves[0], "command").ends_with("repair default.public.t"), "{moves}");

    postgres.admin_sql(&database, "DROP EVENT TRIGGER veto");
    cli.ok(&["repair", "t"]);
    cli.put("t", [json!({ "id": 1, "a": 2 })]);
    cli.assert_settles();
}

/// Overwrites all but the header of a live procedure's record. The server must be down.
#[tokio::main]
async fn damage_record(cluster: &Cluster, id: &str) {
    let store = Store::open(format!("sqlite:{}", cluster.folder().join("meta.db").display())).await.unwrap();
    let (term, key) = (store.campaign(&Candidate::new("test")).await.unwrap(), format!("procedure/live/{id}"));
    let record = term.get(&key).await.unwrap().unwrap();
    let header = record.split(|byte| *byte == b'\n').next().unwrap();
    let mut batch = WriteBatch::new();
    batch.put(key, [header, b"\ndamaged"].concat());
    term.commit(batch).await.unwrap();
    term.resign().await;
}

#[test]
fn a_damaged_record_has_a_way_out_that_keeps_the_table() {
    let mut cluster = with_a_dead_node("2");
    let cli = cluster.cli();
    let id = cli.submit("ALTER TABLE t ADD a int");
    cli.await_state(&id, "paused");
    cluster.servers[0].kill();
    damage_record(&cluster, &id);
    cluster.heal();
    cli.run(&["procedure", "resume", &id]).expect(1).says("cannot be loaded");
    cli.ok(&["procedure", "abandon", &id, "--reason", "damaged"]);
    cli.ok(&["repair", "t"]);
    cli.sql("ALTER TABLE t ADD a int");
    cli.assert_settles();
}

#[test]
fn a_refusal_names_its_region_once() {
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int, code int UNIQUE)");
    cli.put("t", [json!({ "code": 1 })]);
    let region = format!("region {}", cli.one(&["region", "list", "t"])["id"]);
    let error = text(&cli.run(&["sql", "ALTER TABLE t ALTER id SET NOT NULL"]).expect(1).last(), "error");
    assert_eq!(error.matches(&region).count(), 1, "{error}");
    let put = cli.stdin(r#"{"code": 1}"#).run(&["rows", "put", "t"]).expect(1);
    assert!(put.stderr.matches(&region).count() <= 1, "{put}");
}

#[test]
fn retry_pause_resume_and_cancel_are_durable_and_recorded() {
    let mut cluster = with_a_dead_node("1000");
    let cli = cluster.cli();
    let id = cli.submit("ALTER TABLE t ADD a int");
    // A retry that comes during an attempt has nothing to skip.
    until(PATIENCE, || {
        cli.ok(&["procedure", "retry", &id]);
        is_recorded(&cli.procedure(&id), "retry_requested")
    });
    assert!(is_recorded(&after_a_crash(&mut cluster, &id), "retry_requested"));

    cli.ok(&["procedure", "pause", &id]);
    assert_eq!(after_a_crash(&mut cluster, &id)["state"], "paused");
    cli.ok(&["procedure", "resume", &id]);
    assert_ne!(after_a_crash(&mut cluster, &id)["state"], "paused");
    cli.ok(&["procedure", "cancel", &id]);
    assert_eq!(after_a_crash(&mut cluster, &id)["undoing"], true);

    cluster.heal();
    cli.await_state(&id, "rolled_back");
    let ended = after_a_crash(&mut cluster, &id);
    for kind in ["retry_requested", "paused", "resumed", "cancelled"] {
        assert!(is_recorded(&ended, kind), "{kind}: {ended:#}");
    }
    cli.assert_settles();
}

#[test]
fn abandon_poison_clear_and_node_remove_are_durable_and_recorded() {
    let mut cluster = with_a_dead_node("2");
    let cli = cluster.cli();
    let id = cli.submit("ALTER TABLE t ADD a int");
    cli.await_state(&id, "paused");
    cli.ok(&["procedure", "abandon", &id, "--reason", "the disk is gone"]);
    let abandoned = after_a_crash(&mut cluster, &id);
    assert!(is_recorded(&abandoned, "abandoned") && text(&abandoned, "error").contains("the disk is gone"));
    let poison = cli.one(&["poison", "list"]);
    assert_eq!(poison["procedure_id"], id);

    let key = text(&poison, "key");
    cli.run(&["poison", "clear", &key]).expect(1).says("--force");
    let clear = text(&cli.one(&["poison", "clear", &key, "--force"]), "procedure_id");
    let cleared = after_a_crash(&mut cluster, &clear);
    assert_eq!((&cleared["output"]["forced"], &cleared["requester"]), (&json!(true), &abandoned["requester"]));
    assert_eq!(cli.ok(&["poison", "list"]).len(), 0);

    let remove = text(&cli.one(&["node", "remove", "1", "--lose-data"]), "procedure_id");
    let removed = after_a_crash(&mut cluster, &remove);
    assert_eq!((&removed["output"]["lost_regions"], &removed["requester"]), (&json!(1), &abandoned["requester"]));
    assert_eq!(cli.ok(&["node", "list"]).len(), 0);
    cli.sql("DROP TABLE t");
    cli.assert_settles();
}

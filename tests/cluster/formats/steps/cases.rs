//! Each procedure of the release at each step that it can store, and how it must end.
//!
//! A table has a region on node 1 and another on node 2, so a trap `on(2)` leaves its step half done. The expected rows
//! include 3 and 8, which the test writes.

use serde_json::json;

use super::recorder::{Case, PARTITIONS, Recorder};
use super::relay::{hold, hold_reply, refuse};

const EMPTY: &str = "id,v 3, 8,";
const UNCHANGED: &str = "id,v 1,10 2,20 3, 7,70 8,";
const WIDENED: &str = "id,v,w 1,10,5 2,20,5 3,,5 7,70,5 8,,5";
const COPIED: &str = "id 1 2 3 7 8";

/// A region that made this change twice would show it in `v`.
const ALTER: &str = "ALTER TABLE $ ALTER v TYPE bigint USING v + 1, ADD w int NOT NULL DEFAULT 5, \
                     ADD UNIQUE (id, v), ADD CHECK (v > 0)";
const ALTERED: &str = "id,v,w 1,11,5 2,21,5 3,,5 7,71,5 8,,5";
const WIDEN: &str = "ALTER TABLE $ ADD w int DEFAULT 5";

pub fn record(r: &mut Recorder) {
    r.add_node();
    r.add_node();
    r.cli.sql(&r.create_source("shop"));
    creates(r);
    alters(r);
    other_changes_of_regions(r);
    drops(r);
    repairs(r);
    new_jobs(r);
    replaced_jobs(r);
    other_changes_of_jobs(r);
    scripts(r);
    // These leave the nodes unevenly loaded, which would put both regions of a later table on one node.
    cascades(r);
    long_script(r);
    moves(r);
    nodes(r);
}

fn create() -> String {
    format!("CREATE TABLE $ (id int PRIMARY KEY, v int) {PARTITIONS}")
}

fn creates(r: &mut Recorder) {
    let (create, half) = (&create(), hold("Create").on(2));
    r.case("create_regions").sql(create, half).at("DatanodeCreateRegions").has(EMPTY);
    r.case("create_metadata")
        .sql(create, hold_reply("Create").on(2))
        .at("DatanodeCreateRegions")
        .advanced_to("CreateMetadata", "CreateMetadata")
        .has(EMPTY);
    r.case("create_undoing").sql(create, half).cancel(hold("Drop").on(1)).at("DatanodeCreateRegions");
    r.case("create_abandoned").sql(create, half).abandon();
    r.table("create_queued").sql("DROP TABLE $", hold("Drop").on(2)).sql(create, None).at("Prepare").has(EMPTY);
    r.table("create_logical")
        .sql("CREATE TABLE $_inside (id int PRIMARY KEY, v int) WITH (on_physical_table = '$')", half)
        .at("DatanodeCreateRegions")
        .has(UNCHANGED)
        .leaves("$_inside", Some(EMPTY));
}

fn alters(r: &mut Recorder) {
    let (preparing, applying) = (hold("Prepare").on(2), hold("Apply").on(2));
    let (late_row, with_late_row) = (json!({ "id": 4, "v": 40 }), "id,v,w 1,11,5 2,21,5 3,,5 4,41,5 7,71,5 8,,5");
    r.table("alter_preparing")
        .sql(ALTER, preparing)
        .at("DatanodePrepareRegions")
        .put(late_row.clone())
        .has(with_late_row);
    r.table("alter_prepared").sql(ALTER, hold("Apply")).at("DatanodeApplyRegions").put(late_row).has(with_late_row);
    r.table("alter_applying").sql(ALTER, applying).at("DatanodeApplyRegions").has(ALTERED).dumps("$_v_check");
    r.table("alter_metadata")
        .sql(ALTER, hold_reply("Apply").on(2))
        .at("DatanodeApplyRegions")
        .advanced_to("UpdateMetadata", "UpdateMetadata")
        .has(ALTERED);
    r.table("alter_queued")
        .sql("ALTER TABLE $ RENAME v TO old", applying)
        .sql("ALTER TABLE $ RENAME old TO v", None)
        .sql(ALTER, None)
        .at("Prepare")
        .has(ALTERED);
    r.table("alter_dropping").sql("ALTER TABLE $ DROP v", applying).has(COPIED);
    r.table("alter_paused").sql(ALTER, preparing).pause().at("DatanodePrepareRegions").has(ALTERED);
    r.table("alter_undoing").sql(ALTER, preparing).cancel(hold("Undo").on(1)).has(UNCHANGED);
    // 70 * 500 does not fit, so the region on node 2 refuses.
    let overflow = "ALTER TABLE $ ALTER v TYPE smallint USING v * 500";
    r.table("alter_refused").sql(overflow, hold("Undo").on(1)).ends("rolled_back").has(UNCHANGED);
    r.table("alter_doomed").sql(overflow, preparing).ends("rolled_back").has(UNCHANGED);
    r.table("alter_poisoned").sql(ALTER, refuse("Apply").on(2)).poisoned().has(ALTERED);
    r.table("alter_abandoned_early").sql(ALTER, preparing).abandon().has(UNCHANGED);
    r.table("alter_abandoned_late").sql(ALTER, applying).abandon().has(ALTERED);
    // Its poison also guards the table that the key refers to.
    r.table("alter_guarding")
        .given(&create().replace('$', "$_parent"))
        .sql(&format!("{WIDEN}, ADD FOREIGN KEY (v) REFERENCES $_parent"), refuse("Apply").on(2))
        .poisoned()
        .has(WIDENED)
        .leaves("$_parent", Some(EMPTY))
        .dumps("$_v_fkey");

    let (serial, numbered) = ("ALTER TABLE $ ADD n serial", "id,n,v 1,1,10 2,2,20 3,4, 7,3,70 8,5,");
    r.table("serial_preparing").sql(serial, preparing).at("DatanodePrepareRegions").has(numbered);
    r.table("serial_prepared").sql(serial, hold("Apply")).at("DatanodeApplyRegions").has(numbered);
    r.table("serial_applying").sql(serial, applying).at("DatanodeApplyRegions").has(numbered);
    r.table("serial_poisoned").sql(serial, refuse("Apply").on(2)).poisoned().has(numbered);
}

fn other_changes_of_regions(r: &mut Recorder) {
    for (step, trap) in [("preparing", hold("Prepare").on(2)), ("applying", hold("Apply").on(2))] {
        // Without a primary key, a row that was inserted twice would show.
        r.case(&format!("insert_{step}"))
            .given(&format!("CREATE TABLE $ (id int, v int) {PARTITIONS}"))
            .sql("INSERT INTO $ VALUES (1, 10), (2, 20), (7, 70)", trap)
            .has(UNCHANGED);
        r.table(&format!("truncate_{step}")).sql("TRUNCATE $", trap).has(EMPTY);
        r.table(&format!("index_{step}")).sql("CREATE UNIQUE INDEX $_v ON $ (v, id)", trap).has(UNCHANGED).dumps("$_v");
    }
    r.table("index_dropping")
        .given("CREATE INDEX $_v ON $ (v)")
        .sql("DROP INDEX $_v", hold("Apply").on(2))
        .has(UNCHANGED);

    let (rename, renamed) =
        ("ALTER TYPE $_mood RENAME VALUE 'sad' TO 'blue'", "id,m,v 1,blue,10 2,blue,20 3,blue, 7,blue,70 8,blue,");
    with_enum(r, "enum_applying").sql(rename, hold("Apply").on(2)).has(renamed).leaves("$_too", Some(renamed));
    with_enum(r, "enum_poisoned")
        .sql(rename, refuse("Apply").on(2))
        .poisoned()
        .has(renamed)
        .leaves("$_too", Some(renamed));
}

/// Two tables that use one enum.
fn with_enum<'a>(r: &'a mut Recorder, name: &str) -> Case<'a> {
    let columns = format!("(id int PRIMARY KEY, v int, m $_mood DEFAULT 'sad') {PARTITIONS}");
    let create =
        format!("CREATE TYPE $_mood AS ENUM ('sad', 'glad'); CREATE TABLE $ {columns}; CREATE TABLE $_too {columns}");
    r.case(name).given(&create).filled("$").filled("$_too")
}

fn drops(r: &mut Recorder) {
    let (drop, half) = ("DROP TABLE $", hold("Drop").on(2));
    r.table("drop_regions").sql(drop, half).at("DatanodeDropRegions");
    r.table("drop_queued").sql(ALTER, hold("Apply").on(2)).sql(drop, None).at("Prepare");
    r.table("drop_abandoned").sql(drop, half).abandon();
    r.table("drop_poisoned").sql(ALTER, refuse("Apply").on(2)).poisoned().sql(drop, half).lifts_the_poison();
}

fn repairs(r: &mut Recorder) {
    const REPAIR: &[&str] = &["repair", "$"];
    r.table("repair_queued").sql(ALTER, hold("Apply").on(2)).start(REPAIR, None).at("Prepare").has(ALTERED);
    r.table("repair_mending").start(REPAIR, hold("Mend").on(2)).at("DatanodeRepairRegions").has(UNCHANGED);
    for (name, trap) in [("repair_finishing", hold("Apply")), ("repair_committing", hold_reply("Apply"))] {
        r.table(name)
            .sql(ALTER, refuse("Apply").on(2))
            .poisoned()
            .start(REPAIR, trap.on(2))
            .at("DatanodeRepairRegions")
            .lifts_the_poison()
            .has(ALTERED);
    }
    r.case("repair_leftovers")
        .sql(&create(), hold("Create").on(2))
        .abandon()
        .start(REPAIR, hold("Drop").on(1))
        .at("DatanodeRepairRegions")
        .lifts_the_poison();
    streamed(r, "repair_replace")
        .sql(ADD_STREAMED, refuse("Apply").on(2))
        .poisoned()
        .start(REPAIR, hold("Apply").on(2))
        .lifts_the_poison()
        .has(WIDENED);
}

const ADD_STREAMED: &str = "ALTER TABLE $ ADD w int";
const SINK_INTO: &str = "CREATE SINK $_feed INTO $_copy AS SELECT id FROM $";

fn stream_from(source: &str) -> String {
    format!("CREATE TABLE $ (id int PRIMARY KEY, v int) FROM {source} TABLE 'public.$' {PARTITIONS}")
}

fn streamed<'a>(r: &'a mut Recorder, name: &str) -> Case<'a> {
    r.source_table(name).given(&stream_from("shop")).fed("$")
}

fn with_copy(case: Case<'_>) -> Case<'_> {
    case.given(&format!("CREATE TABLE $_copy (id int PRIMARY KEY) {PARTITIONS}")).leaves("$_copy", Some(COPIED))
}

/// A sink into a table, and a sink into a file that follows the table's columns.
fn with_sinks(case: Case<'_>) -> Case<'_> {
    let file = "CREATE SINK $_audit FROM $ WITH (connector = 'jsonl', path = '$.jsonl', auto_refresh_schema = true)";
    with_copy(case).given(file).given(SINK_INTO).fed("$_copy")
}

fn new_jobs(r: &mut Recorder) {
    let create = &stream_from("shop");
    r.source_table("feed_describing").sql(create, hold("DescribeSource")).at("Prepare").has(UNCHANGED);
    r.source_table("feed_regions").sql(create, hold("Create").on(2)).at("DatanodePrepareRegions").has(UNCHANGED);
    r.source_table("feed_attaching").sql(create, hold("Attach").on(2)).at("BuildActors").has(UNCHANGED);
    r.source_table("feed_building").sql(create, hold("Build")).at("BuildActors").has(UNCHANGED);
    r.source_table("feed_metadata")
        .sql(create, hold_reply("Build"))
        .at("BuildActors")
        .advanced_to("CreateMetadata", "Barrier")
        .has(UNCHANGED);
    r.source_table("feed_starting").sql(create, hold("Start")).at("StartActors").has(UNCHANGED);
    r.source_table("feed_started")
        .sql(create, hold_reply("Start"))
        .at("StartActors")
        .advanced_to("DropOldActors", "DropOldActors")
        .fed("$")
        .has(UNCHANGED);
    r.source_table("feed_undoing").sql(create, hold("Build")).cancel(hold("Release")).at("BuildActors");
    r.source_table("feed_abandoned").sql(create, hold("Build")).abandon();

    with_copy(r.table("sink_building")).sql(SINK_INTO, hold("Build")).has(UNCHANGED);
    with_copy(r.table("sink_starting")).sql(SINK_INTO, hold("Start")).at("StartActors").has(UNCHANGED);
    let source = r.create_source("$");
    r.case("source_describing").sql(&source, hold("DescribeSource")).at("Prepare").dumps("$");
}

fn replaced_jobs(r: &mut Recorder) {
    let (add, sealing, applying) = (ADD_STREAMED, hold("Seal").on(2), hold("Apply").on(2));
    streamed(r, "replace_preparing").sql(add, hold("Prepare").on(2)).at("DatanodePrepareRegions").has(WIDENED);
    streamed(r, "replace_building").sql(add, hold("Build")).at("BuildActors").has(WIDENED);
    with_sinks(streamed(r, "replace_barrier")).sql(add, sealing).at("Barrier").has(WIDENED);
    with_sinks(streamed(r, "replace_applying")).sql(add, applying).at("DatanodeApplyRegions").has(WIDENED);
    streamed(r, "replace_starting").sql(add, hold("Start")).at("StartActors").has(WIDENED);
    // The first stop is the barrier's.
    streamed(r, "replace_retiring").sql(add, hold("Stop").after(1)).at("DropOldActors").has(WIDENED);
    streamed(r, "replace_undoing").sql(add, sealing).cancel(hold("Start")).at("Barrier").has(UNCHANGED);
    streamed(r, "replace_abandoned_early").sql(add, sealing).abandon().has(UNCHANGED);
    streamed(r, "replace_abandoned_late").sql(add, applying).abandon().has(WIDENED);
    with_sinks(streamed(r, "replace_poisoned")).sql(add, refuse("Apply").on(2)).poisoned().has(WIDENED);
    with_sinks(r.table("replace_sinks")).sql("ALTER TABLE $ DROP v", applying).at("DatanodeApplyRegions").has(COPIED);
    streamed(r, "replace_disconnecting")
        .sql("ALTER TABLE $ DROP CONNECTOR", hold("Release"))
        .at("DropOldActors")
        .has(UNCHANGED);

    let source = r.create_source("$_source");
    let alter = format!("ALTER SOURCE $_source SET (url = '{}?application_name=moved')", r.source_url());
    r.source_table("replace_source")
        .given(&source)
        .given(&stream_from("$_source"))
        .fed("$")
        .sql(&alter, sealing)
        .at("Barrier")
        .has(UNCHANGED)
        .dumps("application_name=moved");
}

fn other_changes_of_jobs(r: &mut Recorder) {
    streamed(r, "job_snapshot").start(&["job", "snapshot", "$"], hold("Start")).at("StartActor").has(UNCHANGED);
    streamed(r, "job_dropping").sql("DROP TABLE $", hold("Release")).at("DatanodeDropRegions");
    streamed(r, "job_drop_abandoned").sql("DROP TABLE $", hold("Release")).abandon();
    with_copy(r.table("sink_dropping"))
        .given(SINK_INTO)
        .fed("$_copy")
        .sql("DROP SINK $_feed", hold("Detach").on(2))
        .at("DatanodeDropRegions")
        .has(UNCHANGED)
        .leaves("$_copy", Some("id 1 2 7"));
    let source = r.create_source("$_source");
    r.source_table("source_dropping")
        .given(&source)
        .given(&stream_from("$_source"))
        .sql("DROP SOURCE $_source CASCADE", hold("Release"))
        .at("DropContents");
}

/// The release committed a file statement by statement, so what it had done stays done.
fn scripts(r: &mut Recorder) {
    let (first, new) = ("INSERT INTO $ VALUES (4, 40)", create().replace('$', "$_new"));
    let script = format!("{first}; {ALTER}; {new}; INSERT INTO $_new VALUES (1, 10), (2, 20), (7, 70)");
    let altered = "id,v,w 1,11,5 2,21,5 3,,5 4,41,5 7,71,5 8,,5";
    // The first statement reaches only node 1.
    let (preparing, applying) = (hold("Prepare").on(2), hold("Apply").on(2));
    for (name, trap) in [("script_preparing", preparing), ("script_applying", applying)] {
        r.table(name).sql(&script, trap).at("RunStatements").midway().has(altered).leaves("$_new", Some(UNCHANGED));
    }
    r.table("script_cancelled")
        .sql(&script, preparing)
        .cancel(hold("Undo").on(1))
        .ends("partial")
        .has("id,v 1,10 2,20 3, 4,40 7,70 8,");
    r.table("script_doomed")
        .sql(&format!("{first}; {ALTER}; INSERT INTO $ VALUES (4, 40); {new}"), applying)
        .midway()
        .ends("partial")
        .has(altered);
}

fn cascades(r: &mut Recorder) {
    r.case("cascade_queued")
        .given(&format!("CREATE SCHEMA $; {}", create().replace('$', "$.t")))
        .sql("ALTER TABLE $.t ADD w int", hold("Apply").on(2))
        .sql("DROP SCHEMA $ CASCADE", None)
        .at("DropContents");
    r.case("cascade_database")
        .given(&format!("CREATE DATABASE $; {}", create().replace('$', "$.public.t")))
        .sql("DROP DATABASE $ CASCADE", hold("Drop").on(2))
        .at("DropContents");
    // Half of them lie on node 2, which is more than are dropped at once.
    let tables: String = (0..72).map(|number| format!("CREATE TABLE $.t{number} (id int);")).collect();
    r.case("cascade_schema")
        .given(&format!("CREATE SCHEMA $; {tables}"))
        .sql("DROP SCHEMA $ CASCADE", hold("Drop").on(2))
        .at("DropContents")
        .midway();
}

/// From 100 statements on, the release ran independent statements at once.
fn long_script(r: &mut Recorder) {
    const TABLES: usize = 50;
    let table =
        |number| format!("CREATE TABLE $_{number} (id int, v int); CREATE INDEX $_{number}_v ON $_{number} (v);");
    let script = (0..TABLES).map(table).collect::<String>() + "INSERT INTO $_0 VALUES (1, 10), (2, 20), (7, 70)";
    let mut case = r.case("long").sql(&script, hold("Create").after(4)).at("RunStatements").midway();
    for number in 0..TABLES {
        case = case.leaves(&format!("$_{number}"), (number == 0).then_some(UNCHANGED)).dumps(&format!("$_{number}_v"));
    }
}

fn moves(r: &mut Recorder) {
    r.table("move_queued").sql(ALTER, hold("Apply")).migrate(None).at("Prepare").has(ALTERED);
    r.table("move_copying").migrate(hold("Copy")).at("DatanodeCopyRegion").has(UNCHANGED);
    r.table("move_sealed").migrate(hold("Finish")).at("DatanodeCopyRegion").has(UNCHANGED);
    r.table("move_activating").migrate(hold("Activate")).at("DatanodeActivateRegion").has(UNCHANGED);
    streamed(r, "move_starting").migrate(hold("Start")).at("StartActors").has(UNCHANGED);
    r.table("move_dropping").migrate(hold("Drop")).at("DatanodeDropSource").has(UNCHANGED);
    r.table("move_undoing").migrate(hold("Finish")).cancel(hold("Release")).has(UNCHANGED);
    r.table("move_abandoned").migrate(hold("Finish")).abandon().has(UNCHANGED);
    r.table("move_poisoned").migrate(refuse("Activate")).poisoned().has(UNCHANGED);
    r.table("move_repairing")
        .migrate(hold("Finish"))
        .abandon()
        .start(&["repair", "$"], hold("Release"))
        .at("DatanodeSettleMove")
        .lifts_the_poison()
        .has(UNCHANGED);
}

/// A new node is the least loaded, so it gets every region of the tables that follow.
fn nodes(r: &mut Recorder) {
    r.add_node();
    // Only the child that moves the job builds an actor.
    streamed(r, "drain_jobs").start(&["node", "drain", "3"], hold("Build")).at("MoveRegions").has(UNCHANGED);

    r.add_node();
    r.case("drain_regions")
        .given("CREATE TABLE $ (id int PRIMARY KEY, v int) PARTITION BY HASH (id) PARTITIONS 7")
        .filled("$")
        .start(&["node", "drain", "4"], hold("Finish").after(1))
        .at("MoveRegions")
        .midway()
        .has(UNCHANGED);

    // This node never returns.
    r.add_node();
    r.case("node_removing")
        .start(&["node", "remove", "5"], hold("Inspect").on(5))
        .start(&["node", "undrain", "5"], None)
        .ends("failed");
}

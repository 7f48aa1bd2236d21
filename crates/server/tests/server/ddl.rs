//! DDL as SQL text.

use metasrv_kv::Store;
use metasrv_proto::limits::MAX_SQL_REQUEST_BYTES;
use metasrv_proto::v1::{self, ExecuteSqlRequest, ProcedureState};
use tonic::Code;

use crate::cluster::{Cluster, Server, name, sql, waiting};

#[tokio::test]
async fn a_create_takes_one_call_and_a_resend_gives_the_same_procedure() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    let options =
        waiting().map(|options| v1::SubmitOptions { request_id: "k".into(), requester: "ann".into(), ..options });
    let request = |text| ExecuteSqlRequest { options: options.clone(), ..sql(text) };

    let first = server.execute(request("CREATE TABLE t (id int)")).await.unwrap().procedure.unwrap();
    assert_eq!(first.state(), ProcedureState::Done);
    assert_eq!((first.request_id.as_str(), first.requester.as_str()), ("k", "ann"));
    assert_eq!(first.tables, ["default.public.t"]);
    assert_eq!(server.execute(request("CREATE TABLE t (id int)")).await.unwrap().procedure.unwrap(), first);

    let status = server.execute(request("CREATE TABLE u (id int)")).await.unwrap_err();
    assert_eq!(status.code(), Code::AlreadyExists);
    assert_eq!(server.table_names().await, ["t"]);
}

#[tokio::test]
async fn bad_requests_get_their_status_and_have_no_effect() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    server.run("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (t int REFERENCES t)").await;
    let nested = format!("CREATE TABLE v (a int CHECK ({}a > 0{}))", "(NOT ".repeat(5000), ")".repeat(5000));
    for (text, code, says) in [
        ("\nCREATE TABLE v (a int,, b int)", Code::InvalidArgument, "line 2, column 23"),
        ("CREATE TABLE v (a int, a int)", Code::InvalidArgument, "more than once"),
        ("CREATE TABLE v (a int) PARTITION ON COLUMNS (a) (a < 2, a > 0)", Code::InvalidArgument, "overlap"),
        ("CREATE TABLE t (a int)", Code::AlreadyExists, "already exists"),
        ("CREATE TABLE v (a int); DROP TABLE w", Code::NotFound, "does not exist"),
        ("DROP TABLE t", Code::FailedPrecondition, "CASCADE"),
        ("DELETE FROM t", Code::Unimplemented, "DELETE"),
        (&nested, Code::OutOfRange, "line 1"),
        (&" ".repeat(metasrv_sql::MAX_SCRIPT_BYTES + 1), Code::OutOfRange, "16 MiB"),
        (&" ".repeat(MAX_SQL_REQUEST_BYTES), Code::OutOfRange, "too large"),
    ] {
        let status = server.execute(sql(text)).await.unwrap_err();
        assert!(status.code() == code && status.message().contains(says), "{text:.80}: {status}");
    }
    assert_eq!(server.table_names().await, ["t", "u"]);
}

#[tokio::test]
async fn a_create_with_no_datanode_is_refused() {
    let server = Server::start(&Store::memory()).await;
    server.await_leading().await;
    let status = server.execute(sql("CREATE TABLE t (id int)")).await.unwrap_err();
    assert!(status.code() == Code::FailedPrecondition && status.message().contains("datanode"), "{status}");
}

#[tokio::test]
async fn every_problem_of_a_file_is_listed_with_its_place() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    let text = format!("CREATE TABLE t (id int);\n  DROP TABLE u;\n{}CREATE TABLE;", "DELETE FROM t;\n".repeat(1000));
    let request = ExecuteSqlRequest { file_name: "app.sql".into(), ..sql(&text) };

    let status = server.execute(request.clone()).await.unwrap_err();
    assert!(status.message().starts_with("app.sql:2:3: ") && status.message().contains("997 more"), "{status}");

    let response = server.execute(ExecuteSqlRequest { list_problems: true, ..request }).await.unwrap();
    let places: Vec<_> = response.problems.iter().map(|problem| (problem.line, problem.skippable)).collect();
    assert_eq!(places, (2..=1003).map(|line| (line, (3..1003).contains(&line))).collect::<Vec<_>>());
    assert_eq!(response.procedure, None);
    assert!(server.table_names().await.is_empty());
}

#[tokio::test]
async fn a_lone_statement_that_is_refused_has_a_place_and_a_procedure() {
    let cluster = Cluster::start(1).await;
    let request = ExecuteSqlRequest { list_problems: true, options: None, ..sql("\n DROP TABLE t") };
    let response = cluster.servers[0].execute(request).await.unwrap();
    assert!(matches!(response.problems[..], [v1::Problem { line: 2, column: 2, .. }]), "{response:?}");
    assert_eq!(response.procedure.unwrap().state(), ProcedureState::Failed);
}

#[tokio::test]
async fn skipped_statements_are_listed_and_recorded() {
    let cluster = Cluster::start(1).await;
    let text = "CREATE TABLE t (id int);\nDELETE FROM t;";
    let response = cluster.servers[0].execute(ExecuteSqlRequest { skip_unsupported: true, ..sql(text) }).await.unwrap();
    let procedure = response.procedure.unwrap();
    assert_eq!(procedure.state(), ProcedureState::Done);
    assert_eq!(response.skipped.iter().map(|skip| skip.line).collect::<Vec<_>>(), [2]);
    assert!(matches!(&response.warnings[..], [skip] if skip.contains("line 2") && skip.contains("DELETE")));
    assert_eq!(procedure.warnings, response.warnings);
}

#[tokio::test]
async fn a_dry_run_shows_regions_and_data_loss_and_changes_nothing() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    server.run("CREATE TABLE t (id int, note text) PARTITION BY HASH (id) PARTITIONS 2").await;
    let before = server.table("t").await.unwrap();

    let text = "CREATE TABLE u (id int);\nALTER TABLE t DROP note";
    let response = server.execute(ExecuteSqlRequest { dry_run: true, ..sql(text) }).await.unwrap();
    let [create, alter] = &response.plan[..] else { panic!("{response:?}") };
    assert_eq!((create.line, create.work[0].action()), (1, v1::planned_work::Action::Create));
    assert_eq!((alter.line, alter.kind.as_str()), (2, "AlterTable"));
    assert_eq!(alter.work[0].routes, before.table.as_ref().unwrap().routes);
    assert!(create.data_loss.is_empty() && alter.data_loss[0].contains("note"));
    assert_eq!(response.procedure, None);
    assert_eq!(server.table("t").await.unwrap(), before);
}

#[tokio::test]
async fn a_file_with_nothing_to_do_is_done() {
    let cluster = Cluster::start(1).await;
    let procedure = cluster.servers[0].run("-- nothing yet\nSET client_encoding = 'UTF8';").await;
    assert!(procedure.tables.is_empty());
}

#[tokio::test]
async fn the_database_of_a_request_is_that_of_its_names() {
    let cluster = Cluster::start(1).await;
    let server = &cluster.servers[0];
    server.run("CREATE DATABASE shop").await;
    let response =
        server.execute(ExecuteSqlRequest { database: "shop".into(), ..sql("CREATE TABLE t (id int)") }).await;
    assert_eq!(response.unwrap().procedure.unwrap().tables, ["shop.public.t"]);

    let repair = |table| v1::RepairRequest { table, lose_data: false, options: waiting() };
    let missing = server.ddl().repair(repair(name("t"))).await.unwrap().into_inner().procedure.unwrap();
    assert_eq!(missing.state(), ProcedureState::Failed);
    let in_shop = name("t").map(|name| v1::Name { database: "shop".into(), ..name });
    let repaired = server.ddl().repair(repair(in_shop)).await.unwrap().into_inner().procedure.unwrap();
    assert_eq!(repaired.state(), ProcedureState::Done);
}

//! Writing and reading rows.

use metasrv_proto::v1::PutRowsRequest;
use tonic::Code;

use crate::rig::Rig;

on_both_engines!(
    every_type_reads_back_as_written,
    a_primary_key_replaces_and_its_absence_appends,
    the_first_bad_row_is_named_and_none_is_written,
    keys_compare_values_and_not_spellings,
    nulls_conflict_only_when_not_distinct,
    any_name_stays_a_name,
    a_table_may_have_1600_columns,
    a_table_may_have_no_columns,
    a_stale_route_is_told_apart,
    a_scan_comes_in_bounded_pages,
);

async fn every_type_reads_back_as_written(mut rig: Rig) {
    let columns = [
        ("boolean", "t", "f"),
        ("smallint", "-32768", "0"),
        ("bigint", "9223372036854775807", "-9223372036854775808"),
        ("real", "0.1", "NaN"),
        ("double precision", "-0", "-Infinity"),
        ("double precision", "1e+300", "0.30000000000000004"),
        ("numeric", "1.50", "NaN"),
        ("money", "$1,234.50", "-$0.01"),
        ("text", "it's \\ \"語\"\n--", "007"),
        ("char(3)", "a  ", "   "),
        ("bytea", "\\x00ff", "\\x"),
        ("date", "2024-02-29", "infinity"),
        ("timestamptz", "2024-01-02 03:04:05.678+00", "0001-01-01 00:00:00+00 BC"),
        ("timetz", "10:00:00+02", "24:00:00+00"),
        ("interval", "1 year 2 days 03:00:00", "-00:00:01"),
        ("uuid", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "~"),
        ("json", "{\"b\":1,  \"a\":2}", "null"),
        ("jsonb", "{\"a\": 2, \"b\": 1.0}", "[]"),
        ("inet", "10.0.0.1/8", "::1"),
        ("bit(3)", "010", "111"),
        ("text[]", "{a,NULL,\"b c\"}", "{}"),
        ("mood", "sad", "so so"),
        ("point", "(1,2)", "~"),
    ];
    let list: Vec<_> = columns.iter().enumerate().map(|(number, column)| format!("c{number} {}", column.0)).collect();
    rig.sql(&format!("CREATE TYPE mood AS ENUM ('sad', 'so so'); CREATE TABLE t ({})", list.join(", "))).await;
    let rows = [columns.map(|column| column.2).join("|"), columns.map(|column| column.1).join("|")];
    rig.put(&rows).await;
    rig.restart().await;
    assert_eq!(rig.rows().await, rows);
}

async fn a_primary_key_replaces_and_its_absence_appends(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int PRIMARY KEY, b text UNIQUE)").await;
    rig.put(&["1|x", "2|y", "1|z", "3|x"]).await;
    rig.put(&["2|y"]).await;
    assert_eq!(rig.rows().await, ["1|z", "2|y", "3|x"]);
    rig.sql("DROP TABLE t; CREATE TABLE t (a int) WITH (skip_wal = true)").await;
    rig.put(&["1", "1"]).await;
    assert_eq!(rig.rows().await, ["1", "1"]);
}

async fn the_first_bad_row_is_named_and_none_is_written(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int PRIMARY KEY, b varchar(2) NOT NULL UNIQUE, c int UNIQUE)").await;
    rig.put(&["1|x|1"]).await;
    for (rows, refusal) in [
        (["2|y|~", "3|~|~", "4|x|~"], "1 b: null value violates NOT NULL"),
        (["2|y|~", "3|z|~", "4|abc|~"], "2 b: value too long for type character varying(2)"),
        (["2|y|~", "3|x|1", "no|z|~"], "1 b: duplicate key value violates unique constraint \"t_b_key\""),
        (["2|y|2", "3|z|~", "1|x|2"], "2 c: duplicate key value violates unique constraint \"t_c_key\""),
    ] {
        assert_eq!(rig.refused(&rows).await, refusal);
    }
    assert!(rig.refused(&["2|y"]).await.starts_with("0 : "));
    let many: Vec<_> =
        (10..1200).map(|a| format!("{a}|{}|{}", char::from_u32(0x4e00 + a).unwrap(), a.min(1110))).collect();
    assert!(rig.refused(&many).await.starts_with("1101 c: duplicate"));
}

async fn keys_compare_values_and_not_spellings(mut rig: Rig) {
    for (data_type, one, same) in [
        ("numeric", "1.0", "1.00"),
        ("float8", "0", "-0"),
        ("interval", "1 day", "24:00:00"),
        ("jsonb", "[1.0]", "[1]"),
        ("bpchar", "a", "a  "),
        ("numeric[]", "{1.0}", "{1}"),
    ] {
        rig.sql(&format!("CREATE TABLE t (a {data_type} PRIMARY KEY, b {data_type} UNIQUE)")).await;
        rig.put(&[format!("{one}|~"), format!("{same}|~")]).await;
        assert_eq!(rig.rows().await, [format!("{same}|~")]);
        rig.sql("ALTER TABLE t DROP CONSTRAINT t_pkey").await;
        assert!(rig.refused(&[format!("{one}|{one}"), format!("{one}|{same}")]).await.starts_with("1 b: duplicate"));
        rig.sql("DROP TABLE t").await;
    }
}

async fn nulls_conflict_only_when_not_distinct(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int UNIQUE, b int, UNIQUE NULLS NOT DISTINCT (b))").await;
    rig.put(&["~|0", "~|~"]).await;
    assert!(rig.refused(&["~|~"]).await.starts_with("0 b: duplicate"));
}

async fn any_name_stays_a_name(mut rig: Rig) {
    let long = "語".repeat(20);
    rig.sql(&format!(
        r#"CREATE TABLE t ("a" int PRIMARY KEY, "A" int, _rowid_ int, rowid int, "x"" y'?/.{{}}" text, "check" int);
           CREATE INDEX "{long}ab" ON t ("A" DESC); CREATE INDEX "{long}ac" ON t (_rowid_);
           CREATE UNIQUE INDEX sqlite_master ON t ("x"" y'?/.{{}}")"#
    ))
    .await;
    rig.put(&["1|2|~|~|'); DROP TABLE data; --|5"]).await;
    rig.sql(r#"ALTER TABLE t RENAME a TO "B"; ALTER TABLE t RENAME "x"" y'?/.{}" TO b; ALTER TABLE t DROP "check""#)
        .await;
    assert_eq!(rig.rows().await, ["1|2|~|~|'); DROP TABLE data; --"]);
}

async fn a_table_may_have_1600_columns(mut rig: Rig) {
    let columns: Vec<_> = (1..1599).map(|number| format!("c{number} smallint")).collect();
    rig.sql(&format!("CREATE TABLE t (id int PRIMARY KEY, {})", columns.join(", "))).await;
    let row = ["1"; 1599].join("|");
    rig.put(&[&row, &row]).await;
    rig.sql("ALTER TABLE t ADD last real DEFAULT 1 UNIQUE").await;
    assert_eq!(rig.rows().await, [row + "|1"]);
}

async fn a_table_may_have_no_columns(mut rig: Rig) {
    rig.sql("CREATE TABLE t ()").await;
    rig.put(&["", ""]).await;
    rig.sql("ALTER TABLE t ADD a int DEFAULT 7").await;
    assert_eq!(rig.rows().await, ["7", "7"]);
    rig.sql("ALTER TABLE t DROP a").await;
    assert_eq!(rig.rows().await, ["", ""]);
}

async fn a_stale_route_is_told_apart(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int)").await;
    let request = rig.put_request(&["1"]);
    for stale in [
        PutRowsRequest { schema_version: 99, ..request.clone() },
        PutRowsRequest { region_id: 99, ..request.clone() },
        PutRowsRequest { node_id: 99, ..request.clone() },
        PutRowsRequest { cluster_id: "other".into(), ..request },
    ] {
        assert_eq!(rig.client.put_rows(stale).await.unwrap_err().code(), Code::FailedPrecondition);
    }
    let planned = rig.plan("ALTER TABLE t ADD b int");
    let calls = rig.calls(&planned, metasrv_catalog::region::RegionAction::Apply);
    rig.send(&calls).await.unwrap();
    assert_eq!(rig.pages().await.unwrap_err().code(), Code::FailedPrecondition);
}

async fn a_scan_comes_in_bounded_pages(mut rig: Rig) {
    rig.sql("CREATE TABLE t (a int PRIMARY KEY, b text)").await;
    let mut rows: Vec<_> = (0..2500).map(|a| format!("{a}|{}", "x".repeat(if a < 30 { 100_000 } else { 1 }))).collect();
    rig.put(&rows).await;
    rows.sort();
    assert!(rig.rows().await == rows);
    for page in rig.pages().await.unwrap() {
        let bytes: usize = page.rows.iter().map(|row| row.cells[1].text().len()).sum();
        assert!(page.rows.len() <= 1000 && bytes < 1_200_000);
    }
}

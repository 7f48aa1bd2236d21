//! Scans go page by page, and hold nothing in between.

use futures::TryStreamExt;
use tonic::Code;

use crate::rig::Rig;

/// More than the buffers between the engine and a reader take.
const WIDE_ROWS: &str = "INSERT INTO {t} SELECT n, repeat('x', 50000) FROM generate_series(1, 300) n";

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn readers_that_stall_hold_up_no_scan_write_or_change() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a text)").await;
    rig.behind_its_back(WIDE_ROWS);
    // More than the node has connections.
    let mut stalled = Vec::new();
    for _ in 0..11 {
        let address = format!("http://{}", rig.address);
        let client = metasrv_proto::v1::region_service_client::RegionServiceClient::connect(address).await;
        let mut pages = client.unwrap().scan_rows(rig.scan_request()).await.unwrap().into_inner();
        stalled.push((pages.message().await.unwrap().unwrap().rows.len(), pages));
    }
    rig.put(&["1|replaced", "300|replaced"]).await;
    assert_eq!(rig.rows().await.len(), 300);
    let (first, rest) = stalled.pop().unwrap();
    let rest: Vec<_> = rest.try_collect().await.unwrap();
    assert_eq!(first + rest.iter().map(|page| page.rows.len()).sum::<usize>(), 300);

    rig.sql("TRUNCATE t").await;
    let ended = stalled.pop().unwrap().1.try_collect::<Vec<_>>().await;
    assert_eq!(ended.err().unwrap().code(), Code::FailedPrecondition);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn each_row_comes_once_whatever_the_key() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TYPE e AS ENUM ('z', 'it''s', 'a')").await;
    for (definition, values) in [
        ("a int", "n % 7"),
        ("a float8 PRIMARY KEY", "CASE n WHEN 64 THEN 'NaN' ELSE n / 7::float8 END"),
        (
            "a e, b char(9), c int[], PRIMARY KEY (a, c, b)",
            "(enum_range(NULL::{e}))[n % 3 + 1], '\\' || n, ARRAY[n % 2]",
        ),
        ("a int4range PRIMARY KEY", "int4range(-n, n)"),
    ] {
        rig.sql(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t ({definition})")).await;
        let first_type = "SELECT atttypid::regtype FROM pg_attribute WHERE attrelid = '{t}'::regclass AND attnum = 1";
        let values = values.replace("{e}", &rig.behind_its_back(first_type));
        rig.behind_its_back(&format!("INSERT INTO {{t}} SELECT {values} FROM generate_series(1, 1320) n"));
        let mut expected: Vec<_> = rig.behind_its_back("TABLE {t}").lines().map(str::to_owned).collect();
        expected.sort();
        assert_eq!(rig.rows().await, expected, "{definition}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_scan_of_a_table_without_a_key_fails_if_its_rows_are_moved() {
    let mut rig = Rig::postgres().await;
    rig.sql("CREATE TABLE t (id int, a text)").await;
    rig.behind_its_back(WIDE_ROWS);
    let mut pages = rig.client.clone().scan_rows(rig.scan_request()).await.unwrap().into_inner();
    pages.message().await.unwrap().unwrap();
    let (client, connection) = tokio_postgres::connect(&rig.storage.engine(), tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client.batch_execute(&format!("VACUUM FULL metasrv_1.r{}", rig.region())).await.unwrap();
    assert_eq!(pages.try_collect::<Vec<_>>().await.err().unwrap().code(), Code::FailedPrecondition);
}

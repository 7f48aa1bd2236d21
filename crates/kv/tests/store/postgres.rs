//! What is particular to a store on PostgreSQL.

use metasrv_kv::{Error, Store};
use metasrv_testing::Postgres;

use crate::support::*;

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_term_outlasts_a_crash_of_the_database_and_ends_if_that_loses_a_commit() {
    let mut postgres = Postgres::start();
    let store = Store::open(postgres.url(&postgres.create_database())).await.unwrap();
    let term = lead(&store).await;
    term.commit(put("k", "kept")).await.unwrap();
    postgres.back_up();
    postgres.stop();
    postgres.restart();
    soon(term.commit(put("k", "lost"))).await.unwrap();

    postgres.restore();
    assert!(matches!(soon(term.get("k")).await, Err(Error::TermEnded)));
    term.resign().await;
    assert_eq!(lead_for(&store, "b", LONG_LEASE).await.get("k").await.unwrap().unwrap(), "kept");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn what_only_an_operator_can_mend_is_refused_by_name_and_without_the_password() {
    let postgres = Postgres::shared();
    let database = postgres.create_database();
    Store::open(postgres.url(&database)).await.unwrap();
    postgres.sql(&database, "UPDATE metasrv_store.election SET format = 2");
    for (database, cause) in [(&*database, "it has format 2"), ("none", "does not exist"), ("postgres", "permission")] {
        let url = postgres.url(database).replace('@', ":secret@");
        let message = Store::open(url).await.unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains("secret"), "{message}");
    }
}

//! One conformance suite for all back ends, and the tests that only one of them can run.

mod conformance;
#[cfg(feature = "etcd")]
mod etcd;
#[cfg(feature = "etcd")]
mod etcd_security;
mod faults;
mod postgres;
mod sqlite;
mod support;

use metasrv_kv::Store;

#[tokio::test]
async fn an_unknown_url_is_refused_without_being_repeated() {
    for url in ["", "meta.db", "redis://me:secret@127.0.0.1", "secret:x"] {
        let message = Store::open(url).await.unwrap_err().to_string();
        assert!(message.contains("write sqlite:FILE, postgres://") && !message.contains("secret"), "{message}");
    }
}

#[cfg(not(feature = "etcd"))]
#[tokio::test]
async fn a_build_without_etcd_names_the_command_that_builds_it_in() {
    let message = Store::open("etcd://me:secret@127.0.0.1:2379").await.unwrap_err().to_string();
    assert!(message.contains("--features etcd") && !message.contains("secret"), "{message}");
}

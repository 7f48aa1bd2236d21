use metasrv_procedure::kv::{Bytes, WriteBatch};
use metasrv_procedure::*;

use crate::support::*;

async fn overwrite(cluster: &Cluster, key: &str, value: impl Into<Bytes>) {
    let mut batch = WriteBatch::new();
    batch.put(key, value);
    cluster.term.commit(batch).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_procedure_of_an_unknown_type_keeps_its_locks_and_resumes_once_loadable() {
    let mut cluster = Cluster::start().await;
    let id = cluster.hang_at("a", job("t", [make("a")])).await;
    cluster.elect().await;
    cluster.world.heal();
    cluster.resume_with(Registry::new()).await;
    assert!(error_of(&*cluster.reaches(id, State::Paused).await).contains("no procedure type \"Job\""));
    assert!(cluster.manager.locks().unwrap().iter().any(|lock| lock.key == "t" && lock.held));
    assert!(matches!(cluster.manager.resume(id, "ann").await, Err(Error::WrongState { .. })));
    assert!(matches!(cluster.manager.cancel(id, "ann").await, Err(Error::WrongState { .. })));
    cluster.crash().await;
    assert_eq!(cluster.end(id).await.state, State::Done);
}

#[tokio::test(start_paused = true)]
async fn a_damaged_or_newer_record_keeps_its_locks_and_is_not_overwritten() {
    type Damage = fn(&str) -> String;
    let damages: [(Damage, &str); 3] = [
        (|record| record[..record.len() - 20].to_owned(), "EOF"),
        (|record| record.replacen("\"format\":1", "\"format\":9", 1), "has format 9"),
        (|record| record.replacen("\"version\":1", "\"version\":9", 1), "has version 9"),
    ];
    for (damage, complaint) in damages {
        let mut cluster = Cluster::start().await;
        let id = cluster.hang_at("a", job("t", [make("a")])).await;
        cluster.elect().await;
        cluster.world.heal();
        let (key, intact) = cluster.term.scan("procedure/live/").await.unwrap().remove(0);
        let damaged = damage(std::str::from_utf8(&intact).unwrap());
        overwrite(&cluster, &key, damaged.clone()).await;
        cluster.resume_with(cluster.world.registry()).await;

        assert!(error_of(&*cluster.reaches(id, State::Paused).await).contains(complaint));
        let waiter = cluster.submit(job("t", [make("b")])).await;
        assert_eq!(cluster.run(job("u", [])).await.state, State::Done);
        assert_eq!(cluster.reaches(waiter, State::Queued).await.blocked_by, [id]);
        cluster.manager.pause(id, "ann").await.unwrap();
        assert_eq!(cluster.term.get(&key).await.unwrap().unwrap(), damaged);

        overwrite(&cluster, &key, intact).await;
        cluster.manager.resume(id, "ann").await.unwrap();
        cluster.end(waiter).await;
        assert_eq!(cluster.world.log(), ["a", "b"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_of_pure_garbage_is_listed_and_can_be_abandoned() {
    let mut cluster = Cluster::start().await;
    let id = cluster.hang_at("a", job("t", [make("a")])).await;
    cluster.elect().await;
    overwrite(&cluster, &format!("procedure/live/{id}"), "garbage").await;
    cluster.resume_with(cluster.world.registry()).await;
    let listed = cluster.manager.list(&Filter::default()).await.unwrap();
    assert_eq!((listed[0].id, listed[0].state), (id, State::Paused));
    cluster.manager.abandon(id, "ann", "lost").await.unwrap();
    cluster.crash().await;
    assert_eq!(cluster.end(id).await.detail.as_ref().unwrap().dump.json(), "\"garbage\"");
}

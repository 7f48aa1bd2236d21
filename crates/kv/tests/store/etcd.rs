//! What only a real etcd does: members that fail, compaction, its quota and its logins.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use etcd_client::{AlarmAction, AlarmOptions, AlarmType, Client, CompactionOptions, ConnectOptions, Permission};
use metasrv_kv::testing::{Call, CallKind, Fault};
use metasrv_kv::{Error, Store, Term};
use metasrv_testing::{Etcd, EtcdOptions, PATIENCE, Proxy, until_async};

use crate::support::*;

async fn admin(etcd: &Etcd) -> Client {
    Client::connect(etcd.addresses(), None).await.unwrap()
}

async fn lead_at(url: impl AsRef<str>) -> Term {
    lead(&Store::open(url).await.unwrap()).await
}

async fn compact(admin: &mut Client) {
    let revision = admin.get("any", None).await.unwrap().header().unwrap().revision();
    admin.compact(revision, Some(CompactionOptions::new().with_physical())).await.unwrap();
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn prefixes_keep_stores_apart_and_a_newer_format_is_refused() {
    let etcd = Etcd::start();
    let (one, two) = (lead_at(etcd.url() + "/shop").await, lead_at(etcd.url() + "/shop2").await);
    two.commit(put("k", "v")).await.unwrap();
    assert_eq!((one.number(), two.number()), (1, 1));
    assert_eq!(one.scan("").await.unwrap(), []);

    let mut admin = admin(&etcd).await;
    assert_eq!(admin.get("/shop2/data/k", None).await.unwrap().kvs()[0].value(), b"v");
    admin.put("/shop/format", "2", None).await.unwrap();
    assert!(Store::open(etcd.url() + "/shop").await.unwrap_err().to_string().contains("Upgrade metasrv"));
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn a_renewal_notices_a_revoked_lease_and_a_deleted_leader_key() {
    let etcd = Etcd::start();
    let (store, spy, mut admin) = (Store::open(etcd.url()).await.unwrap(), Spy::default(), admin(&etcd).await);
    assert_eq!(store.backend().grant(Duration::from_millis(100)).await.unwrap().ttl, Duration::from_secs(2));

    let _term = lead(&spy.watch(&store)).await;
    store.backend().renew(spy.claim()).await.unwrap();
    admin.lease_revoke(spy.claim().lease.0).await.unwrap();
    assert!(matches!(store.backend().renew(spy.claim()).await, Err(Error::TermEnded)));

    let term = lead_for(&store, "a", SHORT_LEASE * 2).await;
    admin.delete("/metasrv/leader", None).await.unwrap();
    soon(term.ended()).await;
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn a_leader_that_is_cut_off_steps_down_and_its_late_write_is_refused() {
    let etcd = Etcd::start();
    let proxy = Proxy::start(&etcd.addresses()[0]);
    let far = Store::open(format!("etcd://{}", proxy.address())).await.unwrap();
    let first = lead_for(&far, "far", SHORT_LEASE).await;
    proxy.black_hole();
    let late = first.submit(put("k", "late")).unwrap();

    let second = lead_at(etcd.url()).await;
    assert!(!first.is_current());
    assert!(matches!(soon(late).await, Err(Error::TermEnded)));
    proxy.heal();
    until_async(PATIENCE, async || far.leader().await.is_ok()).await;
    assert_eq!(second.get("k").await.unwrap(), None);
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn a_commit_whose_connection_breaks_applies_once() {
    let etcd = Etcd::start();
    let proxy = Proxy::start(&etcd.addresses()[0]);
    let (term, mut admin) = (lead_at(format!("etcd://{}", proxy.address())).await, admin(&etcd).await);
    let mut puts = async || admin.get("/metasrv/data/k", None).await.unwrap().kvs().first().map(|key| key.version());
    proxy.hold_replies();
    let write = term.submit(put("k", "v")).unwrap();
    until_async(PATIENCE, async || puts().await.is_some()).await;
    proxy.cut();
    proxy.heal();
    soon(write).await.unwrap();
    assert_eq!(puts().await, Some(1));
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn a_term_outlasts_frozen_and_dead_members_and_a_lost_quorum() {
    let mut etcd = Etcd::cluster();
    let store = Store::open(etcd.url()).await.unwrap();
    let term = lead(&store).await;
    let round_trip = async |value: &'static str| {
        soon(term.commit(put("k", value))).await.unwrap();
        assert_eq!(soon(term.scan("k")).await.unwrap(), [("k".into(), value.into())]);
    };
    for index in [0, etcd.leader()] {
        etcd.member(index).freeze();
        round_trip("frozen").await;
        etcd.member(index).thaw();
        round_trip("thawed").await;
    }
    etcd.member(0).kill();
    round_trip("dead").await;

    etcd.member(1).kill();
    let stalled = term.submit(put("stalled", "v")).unwrap();
    until_async(PATIENCE, async || term.trouble().is_some()).await;
    etcd.member(0).restart();
    soon(stalled).await.unwrap();

    let newcomer = Store::open(etcd.url()).await.unwrap();
    let (next, ()) = tokio::join!(lead(&newcomer), term.resign());
    assert_eq!(next.get("stalled").await.unwrap().unwrap(), "v");
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn a_campaign_waits_for_an_etcd_that_is_down() {
    let mut etcd = Etcd::start();
    etcd.member(0).kill();
    let store = Store::open(etcd.url()).await.unwrap();
    let message = store.leader().await.unwrap_err().to_string();
    assert!(message.contains(&etcd.addresses()[0]) && message.contains("refused"), "{message}");
    let (term, ()) = tokio::join!(lead(&store), async { etcd.member(0).restart() });
    assert_eq!(term.number(), 1);
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn after_a_compaction_pages_go_on_and_a_scan_starts_again() {
    let etcd = Etcd::start();
    let (store, mut admin) = (Store::open(etcd.url()).await.unwrap(), admin(&etcd).await);
    let term = lead(&store).await;
    fill(&term, 600, "old").await;
    let mut pages = term.pages("k/");
    let mut seen = pages.next().await.unwrap().unwrap();
    fill(&term, 600, "mid").await;
    compact(&mut admin).await;
    while let Some(page) = pages.next().await.unwrap() {
        seen.extend(page);
    }
    assert!(seen.iter().map(|(key, _)| key.clone()).eq((0..600).map(|n| format!("k/{n:05}"))));
    term.resign().await;

    // The election reads once and the scan's first page once. Later reads are lost until after the compaction.
    let (reads, compacted) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
    let script = {
        let (reads, compacted) = (reads.clone(), compacted.clone());
        move |call: &Call| match call.kind {
            CallKind::Read if reads.fetch_add(1, SeqCst) >= 2 && !compacted.load(SeqCst) => Fault::LoseRequest,
            _ => Fault::None,
        }
    };
    let term = lead(&wrap(&store, script)).await;
    let (scan, ()) = tokio::join!(soon(term.scan("k/")), async {
        until_async(PATIENCE, async || reads.load(SeqCst) > 2).await;
        fill(&term, 600, "new").await;
        compact(&mut admin).await;
        compacted.store(true, SeqCst);
    });
    let scan = scan.unwrap();
    assert!(scan.len() == 600 && scan.iter().all(|(_, value)| value == "new"));
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn a_reply_that_is_too_long_is_asked_for_in_smaller_pages() {
    let etcd = Etcd::start();
    let term = lead_at(etcd.url()).await;
    // Short values first, so that the pages have grown long when the long values come.
    fill(&term, 600, pattern(0, 60_000)).await;
    fill(&term, 256, "").await;
    let mut pages = term.pages("k/");
    let mut keys = 0;
    while let Some(page) = soon(pages.next()).await.unwrap() {
        assert!(page.iter().map(|(_, value)| value.len()).sum::<usize>() <= 16 << 20);
        keys += page.len();
    }
    assert_eq!(keys, 600);
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn a_full_quota_is_named_and_the_write_lands_once_there_is_room() {
    let etcd = Etcd::with(&EtcdOptions { quota_bytes: Some(2 << 20), ..EtcdOptions::default() });
    let (term, mut admin) = (lead_at(etcd.url()).await, admin(&etcd).await);
    let mut last = 0;
    let stalled = loop {
        last += 1;
        let mut write = term.submit(put("k", pattern(last, 60_000))).unwrap();
        tokio::select! {
            outcome = &mut write => outcome.unwrap(),
            () = until_async(PATIENCE, async || term.trouble().is_some()) => break write,
        }
        // etcd measures its file only when it flushes, ten times a second.
        tokio::time::sleep(Duration::from_millis(10)).await;
    };
    assert!(term.trouble().unwrap().contains("NOSPACE"));

    compact(&mut admin).await;
    admin.defragment().await.unwrap();
    let mut member = AlarmOptions::new();
    member.with_member(admin.status().await.unwrap().leader());
    admin.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(member)).await.unwrap();
    soon(stalled).await.unwrap();
    assert_eq!(term.trouble(), None);
    assert!(term.get("k").await.unwrap().unwrap() == pattern(last, 60_000));
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn logins_are_renewed_and_passwords_never_shown() {
    let etcd = Etcd::with(&EtcdOptions { flags: vec!["--bcrypt-cost=4".into()], ..EtcdOptions::default() });
    let url = |login: &str, prefix: &str| format!("etcd://{login}{}/{prefix}", etcd.addresses()[0]);
    let term = lead_at(url("app:secret%2F@", "shop")).await;

    let mut admin = admin(&etcd).await;
    for (name, password) in [("root", "root"), ("app", "secret/")] {
        admin.role_add(name).await.unwrap();
        admin.user_add(name, password, None).await.unwrap();
        admin.user_grant_role(name, name).await.unwrap();
    }
    admin.role_grant_permission("app", Permission::read_write("/shop/").with_prefix()).await.unwrap();
    admin.auth_enable().await.unwrap();
    soon(term.commit(put("k", "logged in"))).await.unwrap();

    // Setting a password ends the user's tokens, just as their expiry does.
    let as_root = ConnectOptions::new().with_user("root", "root");
    let mut root = Client::connect(etcd.addresses(), Some(as_root)).await.unwrap();
    root.user_change_password("app", "secret/").await.unwrap();
    soon(term.commit(put("k", "logged in again"))).await.unwrap();
    let (next, ()) = tokio::join!(lead_at(url("app:secret%2F@", "shop")), term.resign());
    assert_eq!(next.get("k").await.unwrap().unwrap(), "logged in again");

    for (url, reason) in [
        (url("app:secretive@", "shop"), "refused the user or the password"),
        (url("app:secret%2F@", "other"), "permission denied"),
        (url("", "shop"), "wants a login"),
    ] {
        let message = Store::open(url).await.unwrap_err().to_string();
        assert!(message.contains(reason) && !message.contains("secret"), "{message}");
    }
}

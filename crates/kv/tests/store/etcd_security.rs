//! etcd with TLS, client certificates and logins that expire.

use etcd_client::{Client, ConnectOptions};
use metasrv_kv::Store;
use metasrv_testing::{Authority, Etcd, EtcdOptions, PATIENCE, until_async};

use crate::support::*;

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn a_term_over_tls_outlives_its_logins() {
    let authority = Authority::new("etcd");
    let (app, secret) = (authority.issue("app"), authority.issue("secret").key);
    // Unlike etcd's simple tokens, these expire even while they are in use.
    let flags = vec!["--bcrypt-cost=4".into(), format!("--auth-token=jwt,sign-method=HS256,priv-key={secret},ttl=1s")];
    let etcd = Etcd::with_tls(EtcdOptions { flags, ..EtcdOptions::default() }, &authority);
    let mut admin = Client::connect(etcd.addresses(), None).await.unwrap();
    admin.role_add("root").await.unwrap();
    admin.user_add("root", "secret", None).await.unwrap();
    admin.user_grant_role("root", "root").await.unwrap();
    admin.auth_enable().await.unwrap();

    let files = format!("cacert={}&cert={}&key={}", authority.ca, app.cert, app.key);
    let store = Store::open(format!("etcd://root:secret@{}?{files}", etcd.tls_addresses()[0])).await.unwrap();
    let term = lead(&store).await;
    // A login that is younger than the store's, and that nobody renews, shows when the store's has expired.
    let login = ConnectOptions::new().with_user("root", "secret");
    let witness = Client::connect(etcd.addresses(), Some(login)).await.unwrap();
    until_async(PATIENCE, async || {
        let seen = witness.kv_client().get("any", None).await;
        soon(term.commit(put("k", "still leading"))).await.unwrap();
        seen.is_err_and(|error| error.to_string().contains("invalid auth token"))
    })
    .await;
    let (next, ()) = tokio::join!(lead(&store), term.resign());
    assert_eq!(next.get("k").await.unwrap().unwrap(), "still leading");
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn a_mistake_in_tls_is_not_taken_for_an_outage() {
    let (authority, other) = (Authority::new("etcd"), Authority::new("other"));
    let etcd = Etcd::with_tls(EtcdOptions::default(), &authority);
    let (plain, tls, ca) = (&etcd.addresses()[0], &etcd.tls_addresses()[0], &authority.ca);
    let stranger = other.issue("stranger");
    for (url, reason) in [
        (tls.clone(), "Add ?cacert=FILE"),
        (format!("{plain}?cacert={ca}"), "does not speak TLS"),
        (format!("{tls}?cacert={}", other.ca), &other.ca),
        (format!("{tls}?cacert={ca}"), "demands a client certificate"),
        (format!("{tls}?cacert={ca}&cert={}&key={}", stranger.cert, stranger.key), &stranger.cert),
        (format!("{tls}?cacert={ca}.missing"), "No such file"),
        (format!("{tls}?cert={}", stranger.cert), "?cacert=FILE&cert=FILE&key=FILE"),
    ] {
        let message = Store::open(format!("etcd://{url}")).await.expect_err(&url).to_string();
        assert!(message.contains(reason), "{url}: {message}");
    }
}

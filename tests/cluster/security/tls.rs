//! Certificates that are wrong, and connections that misbehave.

use std::io::Write;
use std::net::TcpStream;

use metasrv_testing::{Authority, Issued, free_address};

use super::{https, secured, status};
use crate::harness::{Cli, Cluster, Keys, Outcome, metasrv};

fn identity(Issued { cert, key }: &Issued) -> [&str; 4] {
    ["--tls-cert", cert, "--tls-key", key]
}

/// With this time-out, only a refusal ends the command.
fn list_tables(server: &str, flags: &[&[&str]]) -> Outcome {
    Cli::new(server).flags(flags.concat()).run(&["table", "list", "--timeout", "1h"])
}

#[test]
fn a_mismatch_is_refused_at_once_and_names_what_to_mend() {
    let (cluster, keys) = secured(1);
    let (server, other) = (cluster.addresses(), Authority::new("other"));
    let (ca, own) = (["--tls-ca", &keys.authority.ca], identity(&keys.identity));
    let stranger = other.issue("stranger");

    list_tables(&server, &[]).expect(1).says("speaks only TLS").says("--tls-ca");
    list_tables(&server, &[&["--tls-ca", &other.ca], &own]).expect(1).says("not signed").says(&other.ca);
    list_tables(&server, &[&ca]).expect(1).says("demands a client certificate").says("--tls-cert");
    list_tables(&server, &[&ca, &identity(&stranger)]).expect(1).says("refused").says(&stranger.cert);
    list_tables(&server, &[&ca, &own, &["--tls-server-name", "db"]]).expect(1).says("not valid for name \"db\"");
    list_tables(&cluster.servers[0].http, &[&ca, &own]).expect(1).says("Check the port");

    let plain = Cluster::builder().nodes(0).start();
    list_tables(&plain.addresses(), &[&ca]).expect(1).says("does not speak TLS").says("--tls-ca");
}

#[test]
fn a_bad_file_stops_the_start_and_is_named() {
    let keys = Keys::generate();
    let (good, expired, other) = (&keys.identity, keys.authority.issue_expired("old"), keys.authority.issue("other"));
    let cut = keys.write("cut.pem", &std::fs::read_to_string(&good.cert).unwrap()[..200]);
    let (missing, store) = (keys.path("missing"), format!("sqlite:{}", keys.path("meta.db")));
    for (cert, key, blamed, reason) in [
        (&expired.cert, &expired.key, &expired.cert, "has expired"),
        (&good.cert, &other.key, &other.key, "is not the key of --tls-cert"),
        (&good.key, &good.key, &good.key, "holds no certificate"),
        (&good.cert, &good.cert, &good.cert, "holds no private key"),
        (&cut, &good.key, &cut, "cut short"),
        (&missing, &good.key, &missing, "No such file"),
    ] {
        let mut command = metasrv();
        command.args(["server", "--store", &store, "--listen", "0", "--http", "0", "--tls-ca", &keys.authority.ca]);
        command.args(["--tls-cert", cert, "--tls-key", key]);
        Outcome::of(command).expect(2).says(blamed).says(reason);
    }
    list_tables(&free_address(), &[&identity(good)]).expect(2).says("--tls-ca");
}

#[test]
fn a_certificate_is_replaced_without_a_restart_and_may_be_self_signed() {
    let keys = Keys::generate();
    let named = keys.authority.issue_for("served", "meta.example");
    let ca = ["--tls-ca", &keys.authority.ca];
    let mut cluster = Cluster::builder().nodes(0).server_flags(&ca).server_flags(&identity(&named)).spawn();
    let server = cluster.addresses();
    list_tables(&server, &[&ca]).expect(1).says("only valid for").says("meta.example");
    list_tables(&server, &[&ca, &["--tls-server-name", "meta.example"]]).expect(0);

    let alone = Authority::new("alone");
    let Issued { cert, key } = alone.itself();
    let windows = format!("\u{feff}{}", std::fs::read_to_string(&cert).unwrap().replace('\n', "\r\n"));
    std::fs::write(&named.cert, windows).unwrap();
    // Halfway through, the old pair still serves.
    list_tables(&server, &[&ca, &["--tls-server-name", "meta.example"]]).expect(0);
    std::fs::copy(key, &named.key).unwrap();
    list_tables(&server, &[&["--tls-ca", &cert]]).expect(0);
    list_tables(&server, &[&ca]).expect(1).says("not signed");
    assert!(cluster.servers[0].terminate().success());
}

#[test]
fn stalled_handshakes_hold_up_nobody() {
    const STALLED: usize = 280;
    let (mut cluster, keys) = secured(0);
    let stall = |(index, address): (usize, &String)| {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.write_all(&[0x16, 3, 1][..index % 4]).unwrap();
        socket
    };
    let server = &cluster.servers[0];
    let addresses = std::iter::repeat_n(&server.address, STALLED).chain([&server.http; 4]);
    let _stalled: Vec<TcpStream> = addresses.enumerate().map(stall).collect();
    cluster.cli().ok(&["table", "list"]);
    assert_eq!(status(&https(&server.http, &keys, None, &["GET /health"])), 200);
    assert!(cluster.servers[0].terminate().success());
}

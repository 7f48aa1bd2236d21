//! The faults that other tests rely on really happen.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use metasrv_testing::{PATIENCE, Postgres, Process, Proxy, free_address, until};

#[test]
fn a_process_restarts_into_the_same_log_and_dies_with_its_handle() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", "echo up; exec sleep 600"]);
    let mut process = Process::spawn(command, folder.path().join("log"));
    until(PATIENCE, || process.log() == "up\n");
    process.freeze();
    assert!(!process.terminate().success());
    process.restart();
    until(PATIENCE, || process.log() == "up\nup\n");

    let id = rustix::process::Pid::from_raw(process.id().cast_signed()).unwrap();
    drop(process);
    assert!(rustix::process::test_kill_process(id).is_err());
}

#[test]
fn a_proxy_holds_delivers_and_cuts() {
    let address = free_address();
    let listener = TcpListener::bind(&address).unwrap();
    let proxy = Proxy::start(&address);
    let mut client = TcpStream::connect(proxy.address()).unwrap();
    let (mut server, _) = listener.accept().unwrap();
    let mut byte = [0];

    proxy.black_hole();
    client.write_all(b"x").unwrap();
    server.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    assert_eq!(server.read(&mut byte).unwrap_err().kind(), ErrorKind::WouldBlock);

    proxy.heal();
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    server.read_exact(&mut byte).unwrap();
    assert_eq!(&byte, b"x");

    proxy.cut();
    assert_eq!(server.read(&mut byte).unwrap(), 0);
}

#[test]
#[ignore = "needs PostgreSQL: run scripts/test"]
fn postgres_serves_an_ordinary_role_and_recovers() {
    let mut postgres = Postgres::start();
    let database = postgres.create_database();
    postgres.sql(&database, "CREATE TABLE t AS SELECT 7 AS n");
    postgres.restart();
    let facts = "SELECT n, current_setting('is_superuser'), current_setting('wal_level') FROM t";
    assert_eq!(postgres.sql(&database, facts), "7|off|logical");
    assert!(postgres.try_sql(&database, "CREATE ROLE other").unwrap_err().contains("permission denied"));
}

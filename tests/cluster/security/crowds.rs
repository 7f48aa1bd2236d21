//! Clients that hold connections open, and the others, who must still get in.

use std::io::Write;
use std::net::TcpStream;

use metasrv_testing::free_address;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;

use crate::harness::{Cluster, Running, metasrv_after};

#[test]
fn silent_connections_shut_nobody_out_of_any_listener() {
    const OPEN_FILES: u64 = 128;
    let cluster = Cluster::builder().nodes(1).start();
    let cli = cluster.cli();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY)");
    let mut watch = cli.spawn(&["procedure", "watch"]);
    watch.await_output("Watching");
    let members = [&cluster.servers[0], &cluster.nodes[0]];
    for member in members {
        let limit = Rlimit { current: Some(OPEN_FILES), maximum: Some(OPEN_FILES) };
        prlimit(Pid::from_raw(member.id() as i32), Resource::Nofile, limit).unwrap();
    }
    for (id, address) in members.iter().flat_map(|member| [&member.http, &member.listen]).enumerate() {
        let stall = |index: u64| {
            let mut socket = TcpStream::connect(address).unwrap();
            socket.write_all(&b"PRI"[..index as usize % 4]).unwrap();
            socket
        };
        let _silent: Vec<_> = (0..OPEN_FILES + 20).map(stall).collect();
        cli.flags(["--timeout", "10"]).put("t", [json!({ "id": id })]);
        assert_eq!(members.map(|member| member.http_status("/health")), [200, 200]);
    }
    cli.sql("CREATE SCHEMA afterwards");
    watch.await_output("afterwards");
    for member in members {
        assert!(member.log().contains("with a limit of 128 open files"), "{}", member.log());
    }
}

#[test]
fn a_service_raises_its_soft_limit_of_open_files() {
    let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
    let mut command = metasrv_after("ulimit -Sn 64");
    command.current_dir(folder.path()).args(["server", "--store", "sqlite:m", "--listen", "0", "--http", &address]);
    let mut server = Running::start(command, b"");
    server.await_output("listening");
    let _silent: Vec<_> = (0..100).map(|_| TcpStream::connect(&address).unwrap()).collect();
    assert!(crate::harness::http_get(&address, "/health").contains("200 OK"));
    assert!(!server.stderr().contains("open files"), "{}", server.stderr());
}

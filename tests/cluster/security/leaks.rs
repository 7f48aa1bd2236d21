//! What other users of the machine, and web pages of other sites, can get at.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use metasrv_testing::{PATIENCE, Signal, until};
use serde_json::json;

use super::status;
use crate::harness::{Cli, Cluster, Running, metasrv_after, text};

fn tree(path: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(path).into_iter().flatten().flat_map(|entry| tree(&entry.unwrap().path()));
    children.chain([path.to_owned()]).collect()
}

fn mode(path: &Path) -> u32 {
    path.metadata().map_or(0, |found| found.permissions().mode() & 0o777)
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn files_are_their_owners_alone_even_those_that_were_left_open() {
    let folder = tempfile::tempdir().unwrap();
    let data = folder.path().join("data");
    let start = || {
        let mut command = metasrv_after("umask 000");
        command.args(["dev", "--json", "--listen", "0", "--http", "0", "--datanodes", "1", "--data-dir"]).arg(&data);
        let mut dev = Running::start(command, b"");
        dev.await_output("\"address\"");
        let cli = Cli::new(&text(&serde_json::from_str(&dev.stdout()).unwrap(), "address"));
        (dev, cli)
    };
    let put = |cli: &Cli, id: u32, sink: &str| {
        cli.put("t", [json!({ "id": id })]);
        let file = data.join("sinks").join(sink);
        until(PATIENCE, || fs::read_to_string(&file).unwrap().contains(&id.to_string()));
    };
    let open = || tree(&data).into_iter().filter(|path| mode(path) & 0o077 != 0).collect::<Vec<_>>();
    let (dev, cli) = start();
    cli.sql("CREATE TABLE t (id int PRIMARY KEY)");
    cli.sql("CREATE SINK s FROM t WITH (connector = 'jsonl', path = 's.jsonl')");
    put(&cli, 111_111, "s.jsonl");
    cli.ok(&["backup", &data.join("meta.db.backup").display().to_string()]);
    assert!(tree(&data).len() > 12 && open().is_empty(), "{:?}", open());

    drop(dev);
    tree(&data).iter().for_each(|path| chmod(path, if path.is_dir() { 0o755 } else { 0o644 }));
    let (mut dev, cli) = start();
    put(&cli, 222_222, "s.jsonl");
    assert_eq!(open(), [] as [PathBuf; 0]);

    // What an operator shares with a group stays shared, and a folder with other things in it is not metasrv's.
    dev.signal(Signal::TERM);
    dev.finish().expect(0);
    let (sink, notes) = (data.join("sinks/s.jsonl"), data.join("notes"));
    fs::write(&notes, "").unwrap();
    let chosen = [(&sink, 0o640), (&notes, 0o644), (&data, 0o755)];
    chosen.iter().for_each(|(path, mode)| chmod(path, *mode));
    let (_dev, cli) = start();
    put(&cli, 333_333, "s.jsonl");
    assert_eq!(chosen.map(|(path, _)| (path, mode(path))), chosen);
}

#[test]
fn without_tokens_pages_are_served_only_under_known_host_names() {
    let cluster = Cluster::builder().nodes(1).server_flags(&["--http-host", "meta.example,Other.example"]).start();
    let get = |address: &str, target: &str, host: &str| {
        let (mut socket, mut response) = (TcpStream::connect(address).unwrap(), String::new());
        socket.write_all(format!("GET {target} HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes()).unwrap();
        socket.read_to_string(&mut response).unwrap();
        status(&response)
    };
    let (server, node) = (&cluster.servers[0].http, &cluster.nodes[0].http);
    for (address, path) in [(server, "/"), (server, "/api/overview"), (server, "/metrics"), (node, "/metrics")] {
        for host in [address, "LOCALHOST.:1", "[::1]:1", "192.0.2.1"] {
            assert_eq!(get(address, path, host), 200, "{path} of {host}");
        }
        for host in ["site.example", "localhost.site.example", "127.0.0.1.site.example:1", "a b", ""] {
            assert_eq!(get(address, path, host), 403, "{path} of {host}");
        }
        assert_eq!(get(address, &format!("http://site.example{path}"), "localhost"), 403);
        assert_eq!(get(address, "/health", "site.example"), 200);
    }
    assert_eq!([server, node].map(|address| get(address, "/metrics", "other.example:4000")), [200, 403]);
}

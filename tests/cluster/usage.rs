//! Flags, configuration and exit codes, without a cluster.

use metasrv_testing::{Signal, free_address};

use crate::harness::{Cli, Outcome, Running, metasrv, text};

fn run(words: &[&str], variables: &[(&str, &str)]) -> Outcome {
    let mut command = metasrv();
    // Should a refusal fail, the default addresses may be someone's real cluster.
    command.env("METASRV_SERVER", free_address()).env("METASRV_LISTEN", "0").env("METASRV_HTTP", "0");
    command.args(words).envs(variables.iter().copied());
    Outcome::of(command)
}

fn config(content: impl AsRef<[u8]>) -> (tempfile::TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("metasrv.toml");
    std::fs::write(&path, content).unwrap();
    (folder, path.display().to_string())
}

#[test]
fn wrong_usage_exits_2() {
    for words in [
        &[][..],
        &["frobnicate"],
        &["sql"],
        &["sql", "SELECT 1", "-f", "x.sql"],
        &["server"],
        &["server", "--store", "meta.db"],
        &["procedure", "list", "--state", "sleepy"],
        &["procedure", "abandon", "id"],
        &["table", "list", "--timeout", "soon"],
        &["table", "list", "--server", "no-port"],
        &["table", "show", "a.b.c.d"],
        &["bench", "create-table", "--clients", "0"],
    ] {
        assert_eq!(run(words, &[]).expect(2).stdout, "");
    }
}

#[test]
fn an_unreachable_cluster_is_an_error_that_names_the_address() {
    let address = free_address();
    let commands = [
        &["table", "list"][..],
        &["sql", "DROP TABLE t", "--timeout", "1s"],
        &["procedure", "watch", "--timeout", "1s"],
    ];
    for running in commands.map(|words| Cli::new(&address).spawn(words)) {
        running.finish().expect(1).says(&address).says("metasrv dev");
    }
}

#[test]
fn a_flag_wins_over_a_variable_and_a_variable_over_the_file() {
    let [in_file, in_variable, in_flag] = [(); 3].map(|()| free_address());
    let (folder, path) =
        config(format!("\u{feff}store = 'sqlite:meta.db'\r\nlisten = '{in_file}'\r\nhttp = 0\r\nlease_ttl = 2\r\n"));
    for (variable, flag, expected) in [
        (None, None, &in_file),
        (Some(&in_variable), None, &in_variable),
        (Some(&in_variable), Some(&in_flag), &in_flag),
    ] {
        let mut command = metasrv();
        command.current_dir(folder.path()).args(["--config", &path, "server", "--json"]);
        command
            .envs(variable.map(|address| ("METASRV_LISTEN", address)))
            .args(flag.map(|address| format!("--listen={address}")));
        let mut server = Running::start(command, b"");
        server.await_output("\"address\"");
        server.signal(Signal::TERM);
        assert_eq!(&text(&server.finish().expect(0).last(), "address"), expected);
    }
}

#[test]
fn a_bad_configuration_file_is_refused_by_key_or_line() {
    for (content, complaint) in [
        ("store = 'sqlite:x'\nlissen = ':1'", "unknown key `lissen`"),
        ("engine = 'sqlite:x'", "unknown key `engine`"),
        ("lease-ttl = 'soon'", "key `lease-ttl`: expected a positive duration"),
        ("lease-ttl = 1\nlease_ttl = 2", "set twice"),
        ("\nstore = sqlite:x", "line 2"),
    ] {
        let (_folder, path) = config(content);
        run(&["server", "--config", &path], &[]).expect(2).says(&path).says(complaint);
    }
}

#[test]
fn a_password_is_never_shown() {
    let url = format!("postgres://app:hunter2@{}/db", free_address());
    let (_folder, broken) = config(format!("engine = \"{url}"));
    let (_folder, valid) = config(format!("engine = \"{url}\""));
    for outcome in [
        run(&["datanode", "--help"], &[("METASRV_ENGINE", &url)]).expect(0),
        run(&["server", "--help"], &[("METASRV_STORE", &url)]).expect(0),
        run(&["datanode", "--config", &valid, "--help"], &[]).expect(0),
        run(&["datanode", "--id", "1", &url], &[]).expect(2),
        run(&["datanode", "--id", &url], &[]).expect(2),
        run(&["datanode", "--config", &broken], &[]).expect(2),
        run(&["node", "list", "--server", &url], &[]).expect(2),
        run(&["server", "--listen", "0", "--http", "0", "--store", &url.replace("postgres", "mysql")], &[]).expect(2),
    ] {
        assert!(!outcome.stdout.contains("hunter2") && !outcome.stderr.contains("hunter2"), "{outcome}");
    }
}

#[test]
fn completions_name_the_commands_and_survive_a_closed_pipe() {
    run(&["completions", "bash"], &[]).expect(0).prints("procedure").prints("--skip-unsupported");

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = metasrv().args(["completions", "zsh"]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr.as_slice()), (Some(0), &b""[..]));
}

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

#[test]
fn the_example_carries_on_after_kill_9() {
    let example = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples/provision");
    assert!(example.exists(), "build it first: cargo build -p metasrv-procedure --examples");
    let folder = tempfile::tempdir().unwrap();

    let mut first = Command::new(&example).arg(folder.path()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(first.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "making the disk"));
    first.kill().unwrap();
    first.wait().unwrap();

    let second = String::from_utf8(Command::new(&example).arg(folder.path()).output().unwrap().stdout).unwrap();
    assert!(!second.contains("network") && second.ends_with("is done, with 4 parts\n"), "{second}");
    assert!(["network", "disk", "machine", "address"].iter().all(|part| folder.path().join(part).exists()));
}

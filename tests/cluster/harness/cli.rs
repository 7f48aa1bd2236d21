//! Runs the command line and reads its JSON.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use metasrv_testing::{PATIENCE, Signal, until};
use rustix::process::{Pid, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{command_of, program_under_test, text};

/// The longest that any one command may run.
const COMMAND_PATIENCE: Duration = Duration::from_secs(70);
pub const LIVE_STATES: [&str; 5] = ["queued", "running", "retrying", "rolling_back", "paused"];

/// The command line, pointed at some servers, with `--json`.
#[derive(Clone, Debug)]
pub struct Cli {
    program: PathBuf,
    flags: Vec<String>,
    json: bool,
    stdin: Vec<u8>,
}

impl Cli {
    pub fn new(servers: &str) -> Self {
        Self {
            program: program_under_test(),
            flags: vec!["--server".into(), servers.into()],
            json: true,
            stdin: Vec::new(),
        }
    }

    /// A copy that passes `--db`.
    pub fn db(&self, database: &str) -> Self {
        self.flags(["--db", database])
    }

    /// A copy that passes more flags.
    pub fn flags(&self, flags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut copy = self.clone();
        copy.flags.extend(flags.into_iter().map(Into::into));
        copy
    }

    /// A copy that runs this binary, in place of the one under test.
    pub fn program(&self, program: PathBuf) -> Self {
        Self { program, ..self.clone() }
    }

    /// A copy that prints for people.
    pub fn plain(&self) -> Self {
        Self { json: false, ..self.clone() }
    }

    /// A copy whose commands read this from standard input.
    pub fn stdin(&self, input: impl Into<Vec<u8>>) -> Self {
        Self { stdin: input.into(), ..self.clone() }
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = command_of(&self.program);
        command.args(&self.flags).args(self.json.then_some("--json")).args(words);
        command
    }

    /// Starts a command and leaves it running.
    pub fn spawn(&self, words: &[&str]) -> Running {
        Running::start(self.command(words), &self.stdin)
    }

    /// Runs a command to its end, whatever its exit code.
    pub fn run(&self, words: &[&str]) -> Outcome {
        self.spawn(words).finish()
    }

    /// Runs a command that must succeed, and returns its JSON lines.
    #[track_caller]
    pub fn ok(&self, words: &[&str]) -> Vec<Value> {
        self.run(words).expect(0).lines()
    }

    /// Runs a command that must succeed, and returns its last JSON line.
    #[track_caller]
    pub fn one(&self, words: &[&str]) -> Value {
        self.run(words).expect(0).last()
    }

    /// Runs SQL that must succeed, and returns the summary line.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> Value {
        self.one(&["sql", "--", sql])
    }

    /// Submits SQL without waiting, and returns the procedure's id.
    #[track_caller]
    pub fn submit(&self, sql: &str) -> String {
        text(&self.one(&["sql", "--no-wait", "--", sql]), "procedure_id")
    }

    /// Writes rows that must fit.
    #[track_caller]
    pub fn put(&self, table: &str, rows: impl IntoIterator<Item = Value>) {
        self.stdin(rows.into_iter().map(|row| format!("{row}\n")).collect::<String>()).ok(&["rows", "put", table]);
    }

    /// A table's rows, sorted by their JSON text.
    #[track_caller]
    pub fn scan(&self, table: &str) -> Vec<Value> {
        let mut rows = self.ok(&["rows", "scan", table]);
        rows.sort_by_cached_key(Value::to_string);
        rows
    }

    /// `procedure show`.
    #[track_caller]
    pub fn procedure(&self, id: &str) -> Value {
        self.one(&["procedure", "show", id])
    }

    /// Waits until a procedure is in this state, and returns it.
    #[track_caller]
    pub fn await_state(&self, id: &str, state: &str) -> Value {
        let mut procedure = Value::Null;
        until(PATIENCE, || {
            procedure = self.procedure(id);
            let reached = procedure["state"] == state;
            assert!(
                reached || LIVE_STATES.iter().any(|live| procedure["state"] == *live),
                "never {state}: {procedure:#}"
            );
            reached
        });
        procedure
    }

    /// Waits until a live procedure's last error holds `needle`, and returns the error.
    #[track_caller]
    pub fn await_error(&self, id: &str, needle: &str) -> String {
        let mut error = String::new();
        until(PATIENCE, || {
            let procedure = self.procedure(id);
            assert!(LIVE_STATES.iter().any(|live| procedure["state"] == *live), "never {needle:?}: {procedure:#}");
            error = procedure["error"].as_str().unwrap_or_default().to_owned();
            error.contains(needle)
        });
        error
    }

    /// Waits until no procedure is live, and then demands that no lock, poison or stray region is left.
    #[track_caller]
    pub fn assert_settles(&self) {
        let deadline = Instant::now() + PATIENCE;
        let is_live = |procedure: &Value| LIVE_STATES.iter().any(|live| procedure["state"] == *live);
        // The leader may start a procedure of its own between the two lists.
        let live = || self.ok(&["procedure", "list"]).iter().find(|it| is_live(it)).map(|it| text(it, "id"));
        while let Some(id) = live().or_else(|| self.ok(&["lock", "list"]).first().map(|it| text(it, "procedure_id"))) {
            assert!(Instant::now() < deadline, "a procedure does not end, or keeps a lock: {:#}", self.procedure(&id));
            self.run(&["procedure", "wait", &id, "--timeout", "2s"]);
        }
        for words in [&["poison", "list"][..], &["verify"]] {
            assert_eq!(self.ok(words), [] as [Value; 0], "{words:?}");
        }
    }
}

/// A command that was started, in a process group of its own. Dropping it kills it.
pub struct Running {
    description: String,
    child: Child,
    folder: TempDir,
}

impl Running {
    pub fn start(mut command: Command, stdin: &[u8]) -> Self {
        let (folder, mut input) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
        input.write_all(stdin).and_then(|()| input.rewind()).unwrap();
        let file = |name| File::create(folder.path().join(name)).unwrap();
        let child =
            command.stdin(input).stdout(file("stdout")).stderr(file("stderr")).process_group(0).spawn().unwrap();
        Self { description: format!("{:?}", command.get_args().collect::<Vec<_>>()), child, folder }
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.folder.path().join(name)).unwrap()).into_owned()
    }

    /// Waits until it has printed `needle`, on either stream.
    #[track_caller]
    pub fn await_output(&mut self, needle: &str) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let ended = self.child.try_wait().unwrap().is_some();
            let output = self.stdout() + &self.stderr();
            if output.contains(needle) {
                return;
            }
            assert!(!ended && Instant::now() < deadline, "{} never printed {needle:?}:\n{output}", self.description);
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// Waits for its end.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        let deadline = Instant::now() + COMMAND_PATIENCE * if metasrv_testing::long() { 4 } else { 1 };
        loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                let description = std::mem::take(&mut self.description);
                return Outcome { description, code: status.code(), stdout: self.stdout(), stderr: self.stderr() };
            }
            assert!(Instant::now() < deadline, "{} does not end:\n{}", self.description, self.stderr());
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    description: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Runs any command to its end.
    pub fn of(command: Command) -> Self {
        Running::start(command, b"").finish()
    }

    /// Demands an exit code.
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self}");
        self
    }

    /// Demands that standard error holds `needle`.
    #[track_caller]
    pub fn says(self, needle: &str) -> Self {
        assert!(self.stderr.contains(needle), "expected {needle:?} on standard error of {self}");
        self
    }

    /// Demands that standard output holds `needle`.
    #[track_caller]
    pub fn prints(self, needle: &str) -> Self {
        assert!(self.stdout.contains(needle), "expected {needle:?} on standard output of {self}");
        self
    }

    /// Standard output, every line of which must be JSON.
    pub fn lines(&self) -> Vec<Value> {
        self.stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {self}")))
            .collect()
    }

    #[track_caller]
    pub fn last(&self) -> Value {
        self.lines().pop().unwrap_or_else(|| panic!("no output from {self}"))
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (exit {:?})\n-- stdout\n{}-- stderr\n{}", self.description, self.code, self.stdout, self.stderr)
    }
}

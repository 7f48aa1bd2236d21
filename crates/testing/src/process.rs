//! A child process that can be signalled and restarted.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{PATIENCE, until};

const LOG_LINES_SHOWN: usize = 40;

/// A running or stopped child. Dropping it kills it, and shows the end of its log if the test is failing.
pub struct Process {
    command: Command,
    log: PathBuf,
    child: Child,
}

impl Process {
    /// Starts a command. Its output, over all restarts, is appended to `log`.
    pub fn spawn(mut command: Command, log: impl Into<PathBuf>) -> Self {
        let log = log.into();
        send_output_to(&log, &mut command);
        let child = start(&mut command);
        Self { command, log, child }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// A frozen process counts as running.
    pub fn is_running(&mut self) -> bool {
        self.exit_status().is_none()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("a child can be waited for")
    }

    /// Does nothing if the process has ended, when its id may be another's.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).expect("a child can be signalled");
        }
    }

    /// SIGSTOP.
    pub fn freeze(&mut self) {
        self.signal(Signal::STOP);
    }

    /// SIGCONT.
    pub fn thaw(&mut self) {
        self.signal(Signal::CONT);
    }

    /// SIGKILL, and waits for the end.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// SIGTERM, and waits for the end.
    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.thaw();
        self.wait()
    }

    /// Waits for the process to end by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        until(PATIENCE, || !self.is_running());
        self.child.wait().expect("a child can be waited for")
    }

    /// Runs the same command again, after killing the process if it still runs.
    pub fn restart(&mut self) {
        self.kill();
        self.child = start(&mut self.command);
    }

    /// From its next restart on, it runs another program, with the same arguments and variables.
    pub fn set_program(&mut self, program: &Path) {
        let mut command = Command::new(program);
        command.args(self.command.get_args());
        for (name, value) in self.command.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        send_output_to(&self.log, &mut command);
        self.command = command;
    }

    /// Waits for a condition, and panics at once if the process ends first.
    #[track_caller]
    pub fn wait_until(&mut self, mut condition: impl FnMut() -> bool) {
        until(PATIENCE, || {
            let status = self.exit_status();
            let holds = condition();
            assert!(holds || status.is_none(), "{:?} ended with {status:?}", self.command.get_program());
            holds
        });
    }

    /// Waits until `address` accepts connections.
    #[track_caller]
    pub fn wait_for_port(&mut self, address: &str) {
        self.wait_until(|| TcpStream::connect(address).is_ok());
    }

    /// All that the process has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

fn send_output_to(log: &Path, command: &mut Command) {
    let open = || File::options().append(true).create(true).open(log).expect("the log file can be written");
    command.stdin(Stdio::null()).stdout(open()).stderr(open());
}

fn start(command: &mut Command) -> Child {
    command.spawn().unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()))
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
            eprintln!("---- the end of {} ----\n{tail}", self.log.display());
        }
    }
}

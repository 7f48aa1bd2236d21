//! The demo's child processes. None outlives the demo, however it ends.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::error::{Error, Result};
use crate::limits::STARTUP_PATIENCE;

/// Starts copies of this program, and keeps them so that they can all be stopped.
pub(super) struct Processes {
    folder: PathBuf,
    children: Vec<Child>,
}

/// A child that is listening.
pub(super) struct Started {
    index: usize,
    pub(super) pid: u32,
    pub(super) address: String,
}

#[derive(Deserialize)]
struct Listening {
    address: String,
}

impl Processes {
    pub(super) fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), children: Vec::new() }
    }

    pub(super) async fn start(&mut self, name: &str, args: &[&str]) -> Result<Started> {
        let log = self.folder.join(format!("{name}.log"));
        let failed = |cause: String| {
            let said = std::fs::read_to_string(&log).unwrap_or_default();
            Error::failed(format!("cannot start {name}: {}", said.lines().last().map_or(cause, Into::into)))
        };
        let mut child = self.spawn(args, &log).map_err(|error| failed(error.to_string()))?;
        let (stdout, pid) = (child.stdout.take(), child.id());
        self.children.push(child);
        let first_line = async { BufReader::new(stdout?).lines().next_line().await.ok()? };
        let line = tokio::time::timeout(STARTUP_PATIENCE, first_line).await.ok().flatten().unwrap_or_default();
        let Listening { address } = serde_json::from_str(&line).map_err(|_| failed("it does not listen".into()))?;
        Ok(Started { index: self.children.len() - 1, pid: pid.unwrap_or_default(), address })
    }

    fn spawn(&self, args: &[&str], log: &Path) -> io::Result<Child> {
        let mut command = Command::new(std::env::current_exe()?);
        // The user's settings are for their own cluster.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"METASRV_")) {
            command.env_remove(name);
        }
        command
            .args(args)
            .args(["--json", "--exit-with-stdin"])
            .current_dir(&self.folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::options().create(true).append(true).open(log)?)
            // In a group of its own, it does not get the terminal's Ctrl-C.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
    }

    pub(super) fn signal(&self, process: &Started, signal: Signal) -> Result {
        let pid = self.children[process.index].id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        let pid = pid.ok_or_else(|| Error::failed(format!("process {} has ended", process.pid)))?;
        // If the demo dies, the kernel wakes only those of its children that have stopped by then.
        let stopped = || {
            waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).map(drop)
        };
        kill_process(pid, signal)
            .and_then(|()| if signal == Signal::STOP { stopped() } else { Ok(()) })
            .map_err(|error| Error::failed(format!("cannot signal process {}: {error}", process.pid)))
    }

    /// SIGKILL, and waits until it is gone.
    pub(super) async fn kill(&mut self, process: &Started) -> Result {
        let killed = self.children[process.index].kill().await;
        killed.map_err(|error| Error::failed(format!("cannot kill process {}: {error}", process.pid)))
    }

    pub(super) async fn kill_all(&mut self) {
        for child in &mut self.children {
            // It fails only for a child that is gone already.
            let _ = child.kill().await;
        }
    }
}

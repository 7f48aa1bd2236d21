//! Finding the worker program, and running it once.

use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use snafu::OptionExt;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use tokio::time::timeout;

use super::script::RESULT_FORMAT;
use crate::error::{Error, NoWorkerSnafu};
use crate::limits::{MAX_DIAGNOSTIC_BYTES, MAX_RESULT_BYTES, PROBE_TIMEOUT};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Worker {
    /// The `clickhouse` program, in its local mode.
    Local(PathBuf),
    Chdb(PathBuf),
}

impl Worker {
    /// Looks in a list of folders, as in `PATH`.
    pub async fn find(search_path: &OsStr) -> Result<Self, Error> {
        if let Some(program) = executable(search_path, "clickhouse") {
            let mut probe = command(&program);
            probe.args(["local", "--version"]).stdout(Stdio::null()).stderr(Stdio::null());
            if matches!(timeout(PROBE_TIMEOUT, probe.status()).await, Ok(Ok(status)) if status.success()) {
                return Ok(Self::Local(program));
            }
        }
        executable(search_path, "chdb").map(Self::Chdb).context(NoWorkerSnafu)
    }

    /// What the script prints, up to [`MAX_RESULT_BYTES`].
    pub(super) async fn run(&self, script: &str, folder: &Path) -> Result<Vec<u8>, String> {
        let (program, arguments) = match self {
            Self::Local(program) => (program, vec!["local", "--output-format", RESULT_FORMAT, "--query", script]),
            Self::Chdb(program) => (program, vec![script, RESULT_FORMAT]),
        };
        let broken = |error| format!("cannot run {}: {error}", program.display());
        let mut command = command(program);
        command.args(arguments).current_dir(folder).env("TMPDIR", folder).env("PYTHONIOENCODING", "utf-8");
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(broken)?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (output, diagnostics) =
            tokio::try_join!(read(stdout, MAX_RESULT_BYTES), read(stderr, MAX_DIAGNOSTIC_BYTES)).map_err(broken)?;
        let status = child.wait().await.map_err(broken)?;
        // A worker whose output is cut off fails for that reason alone.
        if status.success() || output.len() == MAX_RESULT_BYTES {
            return Ok(output);
        }
        let diagnostics = String::from_utf8_lossy(&diagnostics);
        Err(exception(&diagnostics).map(str::to_owned).unwrap_or_else(|| {
            let last_words = diagnostics.trim().lines().last().unwrap_or("it gave no reason");
            format!("{} ended with {status}: {last_words}", program.display())
        }))
    }
}

fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

fn executable(search_path: &OsStr, name: &str) -> Option<PathBuf> {
    let runs =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    std::path::absolute(std::env::split_paths(search_path).map(|folder| folder.join(name)).find(runs)?).ok()
}

/// Closes the pipe at its end or at the limit.
async fn read(pipe: Option<impl AsyncRead + Unpin>, max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(max_bytes as u64).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}

/// ClickHouse's own message, without Python's traceback or the list of all that a syntax error might have been.
fn exception(diagnostics: &str) -> Option<&str> {
    let (_, message) = diagnostics.rsplit_once("DB::Exception: ")?;
    Some(message.split(" Expected one of").next()?.trim())
}

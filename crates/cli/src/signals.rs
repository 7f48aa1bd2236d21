//! Requests to stop: Ctrl-C, SIGTERM, a closed terminal, or the end of the parent process.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};

/// From now on Ctrl-C and SIGTERM cancel the token in place of ending the process.
pub(crate) fn stop_requests() -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    cancel_on(SignalKind::interrupt(), &stop)?;
    cancel_on(SignalKind::terminate(), &stop)?;
    Ok(stop)
}

pub(crate) fn cancel_on(kind: SignalKind, stop: &CancellationToken) -> Result {
    let mut signals = signal(kind).map_err(|error| Error::failed(format!("cannot handle signals: {error}")))?;
    let stop = stop.clone();
    tokio::spawn(async move {
        signals.recv().await;
        stop.cancel();
    });
    Ok(())
}

/// Ends the process when standard input closes. A parent that holds the pipe leaves no orphan, however it dies.
pub(crate) fn exit_with_stdin() {
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0);
    });
}

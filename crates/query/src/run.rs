//! A run: numbered frames, of which the last and only the last is a terminal.
//!
//! An engine can only send data. The terminal is what its task returns, so there is one even if the task panics.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::Row;
use crate::limits::BUFFERED_FRAMES;

/// Names a run to the engine that started it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RunId(u64);

#[derive(Debug, Default)]
pub(crate) struct RunIds(AtomicU64);

impl RunIds {
    pub(crate) fn take(&self) -> RunId {
        RunId(self.0.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    /// Counts from 0, without gaps.
    pub number: u64,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    Data(Data),
    Terminal(Terminal),
}

/// Rows of the result. A run that does not fail has at least one such frame, even if it has no rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Data {
    /// No two are alike.
    pub columns: Arc<[String]>,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Terminal {
    Complete,
    /// The result has more rows than were delivered.
    Truncated(Bound),
    /// Any rows that were delivered are not the whole result.
    Failed(String),
}

/// What cut a result short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    Rows,
    Bytes,
}

pub(crate) type Outlet = mpsc::Sender<Data>;

/// The reading end of a run. The engine gives up a run that nobody reads.
#[derive(Debug)]
pub struct Run {
    id: RunId,
    frames_read: u64,
    data: mpsc::Receiver<Data>,
    /// `None` once the terminal has been read.
    task: Option<JoinHandle<Terminal>>,
}

impl Run {
    pub(crate) fn start(id: RunId, spawn: impl FnOnce(Outlet) -> JoinHandle<Terminal>) -> Self {
        let (outlet, data) = mpsc::channel(BUFFERED_FRAMES);
        Self { id, frames_read: 0, data, task: Some(spawn(outlet)) }
    }

    pub fn id(&self) -> RunId {
        self.id
    }

    /// The next frame, or `None` after the terminal. Cancel-safe.
    pub async fn next(&mut self) -> Option<Frame> {
        let body = match self.data.recv().await {
            Some(data) => Body::Data(data),
            None => {
                let ended = self.task.as_mut()?.await;
                self.task = None;
                Body::Terminal(ended.unwrap_or_else(|error| Terminal::Failed(format!("the engine stopped: {error}"))))
            }
        };
        self.frames_read += 1;
        Some(Frame { number: self.frames_read - 1, body })
    }
}

/// Numbers the repeats of a name, since a JSON object would keep only one of them.
pub(crate) fn distinct<'a>(names: impl IntoIterator<Item = &'a str>) -> Arc<[String]> {
    let mut distinct: Vec<String> = Vec::new();
    for name in names {
        let mut candidates = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}_{number}")));
        distinct.extend(candidates.find(|candidate| !distinct.contains(candidate)));
    }
    distinct.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_engine_that_panics_still_ends_with_one_terminal() {
        let data = Data { columns: distinct(["a", "a", "a"]), rows: Vec::new() };
        assert_eq!(*data.columns, ["a", "a_2", "a_3"]);
        let sent = data.clone();
        let mut run = Run::start(RunId(0), |outlet| {
            tokio::spawn(async move {
                outlet.send(sent).await.unwrap();
                panic!("a bug");
            })
        });
        assert_eq!(run.next().await, Some(Frame { number: 0, body: Body::Data(data) }));
        assert!(matches!(run.next().await, Some(Frame { number: 1, body: Body::Terminal(Terminal::Failed(_)) })));
        assert_eq!(run.next().await, None);
    }
}

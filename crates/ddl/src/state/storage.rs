//! What the leader remembers of a datanode's storage, and how it tells an older or a second copy from the real one.

use metasrv_catalog::region::{Mark, NodeMarks, StoreMark};
use metasrv_types::NodeId;
use serde::{Deserialize, Serialize};

use super::{Finding, FindingKind};

/// The furthest that the storage was seen to come. It is blank for a datanode that keeps no marks.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Storage {
    pub run: Option<Mark>,
    /// Where the run before it had ended, in the storage that this run started on.
    previous: Option<Mark>,
    store: Option<StoreMark>,
    lineage: String,
}

/// What a heartbeat's marks say of the storage.
pub(super) enum Verdict {
    SameRun,
    /// Another process has started on it, or on a copy that lacks nothing.
    NewRun,
    /// The process is one whose place another has taken.
    Superseded {
        has_written_since: bool,
    },
    Behind {
        cause: String,
    },
}

impl Storage {
    pub fn of(marks: &NodeMarks) -> Self {
        let previous = marks.runs.0.iter().rev().nth(1).copied();
        Self { run: marks.runs.last(), previous, store: marks.store, lineage: marks.lineage.clone() }
    }

    pub fn is_run_of(&self, marks: &NodeMarks) -> bool {
        self.run.zip(marks.runs.last()).is_some_and(|(known, run)| known.is_in_epoch_of(run))
    }

    /// `is_suspect` says that the storage was found behind before. It then has to show the run itself, since a node that
    /// is restarted often enough forgets what it lacks.
    pub fn judge(&self, marks: &NodeMarks, is_suspect: bool) -> Verdict {
        let Some(known) = self.run else {
            return if marks.runs.0.is_empty() { Verdict::SameRun } else { Verdict::NewRun };
        };
        let superseded = self.previous.zip(marks.runs.last()).filter(|(ended, run)| ended.is_in_epoch_of(*run));
        let lacks_run = if is_suspect { !marks.runs.contains(known) } else { marks.runs.lacks(known) };
        if self.is_run_of(marks) {
            Verdict::SameRun
        } else if let Some((ended, run)) = superseded {
            Verdict::Superseded { has_written_since: run.count > ended.count }
        } else if marks.lineage != self.lineage {
            let (now, before) = (&marks.lineage, &self.lineage);
            Verdict::Behind { cause: format!("another server has taken over its database ({now}; it was {before})") }
        } else if lacks_run || self.store.is_some_and(|store| store.is_after(marks.store)) {
            Verdict::Behind { cause: "its storage is an older copy".to_owned() }
        } else {
            Verdict::NewRun
        }
    }

    /// Takes in a heartbeat of the same run, which may be a late one.
    pub fn advance(&mut self, marks: &NodeMarks) {
        self.run = self.run.into_iter().chain(marks.runs.last()).max_by_key(|run| run.count);
        self.store = marks.store.filter(|store| store.is_after(self.store)).or(self.store);
    }
}

/// A state of a node's storage that lasts until an operator ends it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Suspicion {
    /// `offered` is the storage that was turned away.
    Behind {
        cause: String,
        offered: Storage,
    },
    /// The operator has accepted that storage, and the node has yet to start on it.
    Accepted {
        offered: Storage,
    },
    Twin {
        address: String,
    },
}

impl Suspicion {
    /// Whether `marks` are those of the storage that was turned away, started once more.
    pub fn concerns(&self, marks: &NodeMarks) -> bool {
        let (Self::Behind { offered, .. } | Self::Accepted { offered }) = self else { return false };
        offered.lineage == marks.lineage && offered.run.is_none_or(|run| marks.runs.contains(run))
    }

    pub fn finding(&self, node: NodeId) -> Option<Finding> {
        let accept = format!("metasrv node accept {node}");
        let (kind, detail) = match self {
            Self::Behind { cause, .. } => {
                let ways =
                    format!("Start it on the newer storage, or go on from this one with `{accept}`, and start it");
                (FindingKind::NodeBehind, format!("{cause}, and may lack rows that were acknowledged. {ways}"))
            }
            Self::Twin { address } => {
                let way = format!("Put those rows again, and then run `{accept}`");
                let cause = format!("a second process at {address} took writes on a copy of its storage");
                (FindingKind::Twin, format!("{cause}, and they are only in that copy. {way}"))
            }
            Self::Accepted { .. } => return None,
        };
        Some(Finding::of_node(node, kind, detail))
    }
}

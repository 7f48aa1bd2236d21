//! Marks of progress, by which storage that goes back in time is noticed.
//!
//! A restored disk looks healthy, so the evidence has to be elsewhere: the leader remembers each datanode's mark, and
//! the datanodes remember the store's. Storage whose [`History`] lacks a mark that it once gave out is an older copy.

use serde::{Deserialize, Serialize};

use crate::MAX_HISTORY_EPOCHS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// The leader's term, or the number of the datanode's run.
    pub epoch: u64,
    /// Random, so that two copies which go on separately differ.
    pub nonce: u64,
    pub count: u64,
}

impl Mark {
    pub fn is_in_epoch_of(self, other: Self) -> bool {
        (self.epoch, self.nonce) == (other.epoch, other.nonce)
    }
}

/// The last mark of each recent epoch, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History(pub Vec<Mark>);

impl History {
    pub fn last(&self) -> Option<Mark> {
        self.0.last().copied()
    }

    /// Where the epoch of `mark` ended, or stands.
    pub fn end_of(&self, mark: Mark) -> Option<Mark> {
        self.0.iter().copied().find(|end| end.is_in_epoch_of(mark))
    }

    pub fn contains(&self, mark: Mark) -> bool {
        self.end_of(mark).is_some_and(|end| mark.count <= end.count)
    }

    /// Whether the storage has lost `mark`. A mark that is older than all that it remembers proves nothing.
    pub fn lacks(&self, mark: Mark) -> bool {
        let is_forgotten = self.0.len() >= MAX_HISTORY_EPOCHS && mark.epoch < self.0[0].epoch;
        !self.contains(mark) && !is_forgotten
    }

    /// Starts an epoch, whose count goes on from that of the last.
    pub fn begin(&mut self, epoch: u64, nonce: u64) {
        self.0.push(Mark { epoch, nonce, count: self.last().map_or(0, |last| last.count) });
        self.0.drain(..self.0.len().saturating_sub(MAX_HISTORY_EPOCHS));
    }

    /// Sets the count of the last epoch.
    pub fn set_count(&mut self, count: u64) {
        if let Some(last) = self.0.last_mut() {
            last.count = count;
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreMark {
    pub mark: Mark,
    /// How many values all sequences together have served. No one sequence can have moved further than this has.
    pub values: u64,
}

impl StoreMark {
    pub fn is_after(self, other: Option<Self>) -> bool {
        other.is_none_or(|other| (self.mark.epoch, self.mark.count) > (other.mark.epoch, other.mark.count))
    }
}

/// The marks in a datanode's storage. The node shows them to nobody before they are durable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeMarks {
    /// An epoch for each start of a process. The count rises when rows have been written.
    pub runs: History,
    pub store: Option<StoreMark>,
    /// PostgreSQL's system identifier and timeline.
    pub lineage: String,
}

impl NodeMarks {
    pub fn begin_run(&mut self, nonce: u64) {
        self.runs.begin(self.runs.last().map_or(1, |last| last.epoch + 1), nonce);
    }

    pub fn count_writes(&mut self) {
        self.runs.set_count(self.runs.last().map_or(0, |last| last.count + 1));
    }

    /// Keeps the later of the two marks, since a deposed leader's may arrive late.
    pub fn witness(&mut self, mark: Option<StoreMark>) {
        self.store = mark.filter(|mark| mark.is_after(self.store)).or(self.store);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_lacks_what_the_original_did_afterwards_however_far_it_goes_on() {
        let mut original = NodeMarks::default();
        original.begin_run(11);
        let (mut copy, shared) = (original.clone(), original.runs.last().unwrap());
        original.count_writes();
        let written = original.runs.last().unwrap();
        original.begin_run(12);
        copy.begin_run(13);
        (0..5).for_each(|_| copy.count_writes());

        assert!(!copy.runs.lacks(shared) && !original.runs.lacks(written));
        assert!(copy.runs.lacks(written) && copy.runs.lacks(original.runs.last().unwrap()));
    }

    #[test]
    fn a_mark_older_than_the_whole_history_proves_nothing() {
        let mut marks = NodeMarks::default();
        marks.begin_run(0);
        let first = marks.runs.last().unwrap();
        (1..=MAX_HISTORY_EPOCHS as u64).for_each(|nonce| marks.begin_run(nonce));
        assert_eq!(marks.runs.0.len(), MAX_HISTORY_EPOCHS);
        assert!(!marks.runs.contains(first) && !marks.runs.lacks(first));
    }
}

//! Fences: rising numbers that let the receiver of a call refuse one that arrives late.

use std::collections::BTreeSet;

/// Permission to act on the outside world, for the rest of one attempt of a step.
///
/// Send all of it with each call. A receiver that refuses anything below the highest `(term, sequence)` that it has
/// seen for a resource never applies a late call after its successor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fence {
    /// The leader's term.
    pub term: u64,
    /// Higher than any issued before in this term.
    pub sequence: u64,
    /// The lowest sequence of this term that is still in use. The receiver may refuse everything below it, and then
    /// needs no memory of lower ones.
    pub floor: u64,
}

#[derive(Default)]
pub(crate) struct Fences {
    last: u64,
    outstanding: BTreeSet<u64>,
}

impl Fences {
    pub(crate) fn issue(&mut self, term: u64) -> Fence {
        self.last += 1;
        let floor = self.outstanding.first().copied().unwrap_or(self.last);
        self.outstanding.insert(self.last);
        Fence { term, sequence: self.last, floor }
    }

    pub(crate) fn retire(&mut self, sequence: u64) {
        self.outstanding.remove(&sequence);
    }
}

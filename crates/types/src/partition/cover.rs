//! Proves that range partitions cover every row exactly once, and keeps the proof as a search tree.
//!
//! The first column is swept from low to high. Between two of its cuts the same blocks apply, so those must cover the
//! remaining columns exactly once, and so on. With one column this takes O(n log n).

use std::collections::BTreeSet;

use super::ranges::{Block, Cut, check_complexity};
use crate::value::error::Result;
use crate::{Columns, Value, ValueError, encode_key, quote_identifier};

#[derive(Clone, Debug)]
pub(super) struct Cover {
    /// The distinct cuts of each column, in order. The tree refers to them by rank.
    cuts: Vec<Vec<Cut>>,
    root: Tree,
}

#[derive(Clone, Debug)]
enum Tree {
    Partition(usize),
    /// The ranges of one column, each with the rank of the cut that starts it.
    Split(Vec<(usize, Tree)>),
}

impl Cover {
    pub(super) fn new(columns: Columns<'_>, partitions: Vec<Vec<Block>>) -> Result<Self> {
        let cuts_of = |column: usize| {
            let written = partitions.iter().flatten().flat_map(|block| block[column].clone());
            let mut cuts: Vec<Cut> = Cut::ends().into_iter().chain(written).collect();
            cuts.sort_by(|a, b| a.key.cmp(&b.key));
            cuts.dedup_by(|a, b| a.key == b.key);
            cuts
        };
        let cuts: Vec<_> = (0..columns.len()).map(cuts_of).collect();
        let mut blocks = Vec::new();
        for (partition, own) in partitions.iter().enumerate() {
            let ranks = |(range, cuts): (&[Cut; 2], &Vec<Cut>)| range.each_ref().map(|cut| rank(cuts, &cut.key));
            blocks.extend(
                own.iter().map(|block| Ranked { partition, ranges: block.iter().zip(&cuts).map(ranks).collect() }),
            );
        }
        let mut sweep = Sweep { columns, cuts: &cuts, blocks: &blocks, path: Vec::new(), steps: 0 };
        let root = sweep.tree(&(0..blocks.len()).collect())?;
        Ok(Self { cuts, root })
    }

    /// The partition for the values of the partition columns. NULL counts as lower than every value.
    pub(super) fn find<'a>(&self, values: impl Iterator<Item = &'a Value>) -> usize {
        let mut columns = values.zip(&self.cuts);
        let mut tree = &self.root;
        loop {
            let ranges = match tree {
                Tree::Partition(partition) => return *partition,
                Tree::Split(ranges) => ranges,
            };
            let present = columns.next().filter(|(value, _)| !value.is_null());
            let rank = present.map_or(0, |(value, cuts)| rank(cuts, &encode_key([value])));
            tree = &ranges[ranges.partition_point(|(start, _)| *start <= rank) - 1].1;
        }
    }
}

/// The last cut at or below a key. The first cut is below every key.
fn rank(cuts: &[Cut], key: &[u8]) -> usize {
    cuts.partition_point(|cut| cut.key.as_slice() <= key) - 1
}

struct Ranked {
    partition: usize,
    ranges: Vec<[usize; 2]>,
}

struct Sweep<'a> {
    columns: Columns<'a>,
    cuts: &'a [Vec<Cut>],
    blocks: &'a [Ranked],
    /// The range being looked at in each of the columns so far.
    path: Vec<[usize; 2]>,
    steps: usize,
}

impl Sweep<'_> {
    /// `blocks` are those that contain all of `self.path`.
    fn tree(&mut self, blocks: &BTreeSet<usize>) -> Result<Tree> {
        self.steps += blocks.len();
        check_complexity(0, self.steps)?;
        let column = self.path.len();
        let mut partitions = blocks.iter().map(|block| self.blocks[*block].partition);
        let Some(first) = partitions.next() else {
            return Err(ValueError::invalid(format!("the partitions leave a gap: none holds {}", self.describe())));
        };
        if column < self.columns.len() {
            return self.split(column, blocks);
        }
        match partitions.find(|other| *other != first) {
            None => Ok(Tree::Partition(first)),
            Some(second) => Err(ValueError::invalid(format!(
                "partitions {} and {} overlap: both hold {}",
                first + 1,
                second + 1,
                self.describe()
            ))),
        }
    }

    fn split(&mut self, column: usize, blocks: &BTreeSet<usize>) -> Result<Tree> {
        let edges = blocks.iter().flat_map(|block| self.blocks[*block].ranges[column].map(|rank| (rank, *block)));
        let mut edges: Vec<(usize, usize)> = edges.collect();
        edges.sort_unstable();
        let mut edges = edges.into_iter().peekable();
        let last = self.cuts[column].len() - 1;
        let (mut active, mut ranges, mut start) = (BTreeSet::new(), Vec::new(), 0);
        while start < last {
            while let Some((_, block)) = edges.next_if(|(rank, _)| *rank == start) {
                if !active.remove(&block) {
                    active.insert(block);
                }
            }
            let end = edges.peek().map_or(last, |(rank, _)| *rank);
            self.path.push([start, end]);
            ranges.push((start, self.tree(&active)?));
            self.path.pop();
            start = end;
        }
        Ok(Tree::Split(ranges))
    }

    /// The current path as a condition.
    fn describe(&self) -> String {
        let mut terms = Vec::new();
        for (((name, _), cuts), range) in self.columns.iter().zip(self.cuts).zip(&self.path) {
            for (rank, operators) in range.iter().zip([[">=", ">"], ["<", "<="]]) {
                if let Some((literal, after)) = &cuts[*rank].origin {
                    terms.push(format!("{} {} {literal}", quote_identifier(name), operators[usize::from(*after)]));
                }
            }
        }
        if terms.is_empty() { "every row".to_owned() } else { terms.join(" AND ") }
    }
}

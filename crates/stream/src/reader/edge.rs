//! The rows of a join table as the edges of a graph.

use std::sync::Arc;

use super::writer::column_indexes;
use crate::Result;
use crate::regions::TextRow;
use crate::source::{Feed, TableFacts};

pub(super) struct Edge {
    pub kind: Arc<EdgeType>,
    /// The row's primary key.
    pub id: TextRow,
    /// The key of the row that the first foreign key refers to.
    pub from: TextRow,
    pub to: TextRow,
    pub properties: TextRow,
}

/// A join table, and which of its columns make each part of an edge.
pub(super) struct EdgeType {
    width: usize,
    id: Vec<usize>,
    from: Vec<usize>,
    to: Vec<usize>,
    properties: Vec<usize>,
}

impl EdgeType {
    pub fn new(feed: Feed<'_>, facts: &TableFacts) -> Result<Self> {
        let [from, to] = facts.ends(feed)?.map(|columns| column_indexes(feed.table, &columns));
        let (width, id) = (feed.table.columns.len(), column_indexes(feed.table, feed.key()));
        let properties =
            (0..width).filter(|index| ![&id, &from, &to].iter().any(|part| part.contains(index))).collect();
        Ok(Self { width, id, from, to, properties })
    }

    pub fn edge(self: &Arc<Self>, mut row: TextRow) -> Edge {
        // The id often shares its columns with the ends.
        let [id, from, to] =
            [&self.id, &self.from, &self.to].map(|part| part.iter().map(|index| row[*index].clone()).collect());
        let properties = self.properties.iter().map(|index| row[*index].take()).collect();
        Edge { kind: self.clone(), id, from, to, properties }
    }
}

impl Edge {
    /// The row that holds the edge, under the source's own column names.
    pub fn into_row(self) -> TextRow {
        let Self { kind, id, from, to, properties } = self;
        let mut row = vec![None; kind.width];
        for (indexes, texts) in [(&kind.id, id), (&kind.from, from), (&kind.to, to), (&kind.properties, properties)] {
            indexes.iter().zip(texts).for_each(|(index, text)| row[*index] = text);
        }
        row
    }
}

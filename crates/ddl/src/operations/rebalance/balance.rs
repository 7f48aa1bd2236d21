//! Chooses a few moves that even out the nodes' bytes and counts. It does no I/O.
//!
//! Each move is from a full node to an empty one, and lowers the sum of the squared distances from the two means. Bytes
//! weigh more, so where the two goals conflict, the counts give way. No region moves twice.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_types::{NodeId, RegionId};

use crate::limits::{MAX_DRAIN_MOVES, REBALANCE_GOAL, REBALANCE_TRIGGER};

const COUNT_WEIGHT: f64 = 0.2;
/// The fullest and the emptiest nodes that are tried, and the regions on each side of the best size.
const NODES_TRIED: usize = 4;
const REGIONS_TRIED: usize = 64;
/// What a move must gain. Sizes vary a little, and that must not make regions go back and forth.
const LEAST_GAIN: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Transfer {
    pub region: RegionId,
    pub from: NodeId,
    pub to: NodeId,
}

/// A node's bytes and its count of regions.
type Load = [f64; 2];

struct Nodes {
    loads: BTreeMap<NodeId, Load>,
    /// The regions that have not moved, by size.
    movable: BTreeMap<NodeId, BTreeSet<(u64, RegionId)>>,
    mean: Load,
}

/// `regions` has an entry for each node that takes part.
pub(super) fn balance(
    regions: BTreeMap<NodeId, BTreeSet<(u64, RegionId)>>,
    fits: impl Fn(RegionId, NodeId) -> bool,
) -> Vec<Transfer> {
    let load = |own: &BTreeSet<(u64, RegionId)>| [own.iter().map(|(bytes, _)| *bytes as f64).sum(), own.len() as f64];
    let loads: BTreeMap<_, Load> = regions.iter().map(|(node, own)| (*node, load(own))).collect();
    let mean = [0, 1].map(|kind| loads.values().map(|load| load[kind]).sum::<f64>() / loads.len().max(1) as f64);
    let (mut nodes, mut transfers) = (Nodes { loads, movable: regions, mean }, Vec::new());
    while transfers.len() < MAX_DRAIN_MOVES
        && !nodes.is_within(if transfers.is_empty() { REBALANCE_TRIGGER } else { REBALANCE_GOAL })
        && let Some((bytes, transfer)) = nodes.best_move(&fits)
    {
        nodes.apply(bytes, transfer);
        transfers.push(transfer);
    }
    transfers
}

impl Nodes {
    fn is_within(&self, share: f64) -> bool {
        let [bytes, count] = self.mean;
        let is_close = |load: &Load| {
            (load[0] - bytes).abs() <= share * bytes && (load[1] - count).abs() <= (share * count).max(0.99)
        };
        self.loads.values().all(is_close)
    }

    /// The nodes with the most of either kind, or with `sign` negative the least.
    fn extremes(&self, sign: f64) -> BTreeSet<NodeId> {
        let of = |kind: usize| {
            let mut nodes: Vec<_> = self.loads.iter().collect();
            nodes.sort_by(|(_, one), (_, other)| (sign * other[kind]).total_cmp(&(sign * one[kind])));
            nodes.into_iter().take(NODES_TRIED).map(|(node, _)| *node)
        };
        of(0).chain(of(1)).collect()
    }

    /// How much moving a region of this size lowers the sum, if that is enough.
    fn gain(&self, from: Load, to: Load, bytes: u64) -> Option<f64> {
        let step = [bytes as f64, 1.0];
        let sum = |term: &dyn Fn(usize) -> f64| {
            term(0) / self.mean[0].max(1.0).powi(2) + COUNT_WEIGHT * term(1) / self.mean[1].max(1.0).powi(2)
        };
        let gain = sum(&|kind| step[kind] * (from[kind] - to[kind] - step[kind]));
        (gain > LEAST_GAIN * sum(&|kind| step[kind].powi(2))).then_some(gain)
    }

    /// A move that takes neither node past the mean comes first, since a later one would have to make up for that.
    fn best_move(&self, fits: impl Fn(RegionId, NodeId) -> bool) -> Option<(u64, Transfer)> {
        let (sources, targets) = (self.extremes(1.0), self.extremes(-1.0));
        let best_for = |overshoots: bool| {
            let mut options = Vec::new();
            for (&from, &to) in sources.iter().flat_map(|from| targets.iter().map(move |to| (from, to))) {
                let (full, empty) = (self.loads[&from], self.loads[&to]);
                let room = |kind: usize| (full[kind] - self.mean[kind]).min(self.mean[kind] - empty[kind]);
                if from == to || (!overshoots && room(0) <= 0.0 && room(1) <= 0.0) {
                    continue;
                }
                let wanted = if overshoots { (full[0] - empty[0]) / 2.0 } else { room(0) / room(1).max(1.0) };
                let (regions, wanted) = (&self.movable[&from], (wanted as u64, RegionId(u64::MAX)));
                let fit = |(_, region): &&(u64, RegionId)| fits(*region, to);
                let below = regions.range(..wanted).rev().take(REGIONS_TRIED).find(fit);
                let above = regions.range(wanted..).take(REGIONS_TRIED).find(fit);
                let option = |&(bytes, region): &(u64, RegionId)| {
                    Some((self.gain(full, empty, bytes)?, bytes, Transfer { region, from, to }))
                };
                options.extend(below.into_iter().chain(above).filter_map(option));
            }
            options
                .into_iter()
                .max_by(|one, other| one.0.total_cmp(&other.0))
                .map(|(_, bytes, transfer)| (bytes, transfer))
        };
        best_for(false).or_else(|| best_for(true))
    }

    fn apply(&mut self, bytes: u64, Transfer { region, from, to }: Transfer) {
        self.movable.entry(from).or_default().remove(&(bytes, region));
        for (node, sign) in [(from, -1.0), (to, 1.0)] {
            let load = self.loads.entry(node).or_default();
            *load = [load[0] + sign * bytes as f64, load[1] + sign];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Cluster = BTreeMap<NodeId, BTreeSet<(u64, RegionId)>>;

    /// Three full nodes and an empty one.
    fn grown(count: u64, mut size: impl FnMut() -> u64) -> Cluster {
        let own = |node: u64| {
            (NodeId(node), (0..count).filter(|_| node < 3).map(|it| (size(), RegionId(node * count + it))).collect())
        };
        (0..4).map(own).collect()
    }

    /// Rebalances as the procedure does, and returns the number of moves.
    fn settle(cluster: &mut Cluster) -> usize {
        let mut moves = 0;
        for _ in 0..crate::limits::MAX_REBALANCE_ROUNDS {
            for Transfer { region, from, to } in balance(cluster.clone(), |_, _| true) {
                let entry = *cluster[&from].iter().find(|(_, id)| *id == region).unwrap();
                cluster.get_mut(&from).unwrap().remove(&entry);
                cluster.get_mut(&to).unwrap().insert(entry);
                moves += 1;
            }
        }
        assert_eq!(balance(cluster.clone(), |_, _| true), []);
        moves
    }

    #[test]
    fn equal_regions_and_empty_ones_take_the_fewest_moves() {
        for size in [0, 1 << 20] {
            let mut cluster = grown(8, || size);
            assert_eq!(settle(&mut cluster), 6);
            assert!(cluster.values().all(|own| own.len() == 6));
        }
    }

    #[test]
    fn regions_of_mixed_sizes_end_within_a_tenth_of_the_mean() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let count = random.u64(16..80);
            let mut cluster = grown(count, || random.u64(1..100).pow(2) << 16);
            let moves = settle(&mut cluster) as u64;
            let bytes: Vec<u64> = cluster.values().map(|own| own.iter().map(|(bytes, _)| bytes).sum()).collect();
            let mean = bytes.iter().sum::<u64>() / 4;
            assert!(bytes.iter().all(|own| own.abs_diff(mean) <= mean / 10), "seed {seed}: {bytes:?}");
            assert!(
                cluster.values().all(|own| (own.len() as u64 * 4).abs_diff(count * 3) <= count * 3 / 10 + 4),
                "seed {seed}"
            );
            assert!(moves <= count * 5 / 4, "seed {seed}: {moves} moves of {count} regions a node");
        }
    }

    #[test]
    fn a_region_stays_where_it_alone_fits_or_would_only_trade_places() {
        assert_eq!(balance(grown(8, || 1 << 20), |_, _| false), []);
        assert_eq!(balance(grown(1, || 1 << 20), |_, _| true), []);
    }
}

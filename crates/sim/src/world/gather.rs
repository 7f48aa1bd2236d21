//! The simulated datanodes' part in a repartition.

use std::collections::{BTreeMap, BTreeSet};

use metasrv_catalog::Route;
use metasrv_catalog::region::{Gathering, MoveCall, MovePhase, MoveProgress, RegionError, RegionErrorKind};
use metasrv_types::Value;

use super::State;

fn sources(gathering: &Gathering) -> Vec<Route> {
    let nodes = gathering.sources.iter();
    nodes.flat_map(|source| source.regions.iter().map(|region| Route { region: *region, node: source.node })).collect()
}

impl State {
    /// It takes two calls.
    pub(super) fn gather(
        &mut self,
        address: &str,
        call: &MoveCall,
        gathering: &Gathering,
    ) -> Result<MoveProgress, RegionError> {
        self.take_steps(address, call)?;
        for source in sources(gathering) {
            if !self.node(source.node).up {
                return Err(RegionError::new(RegionErrorKind::Busy, "a source does not answer"));
            }
            if !matches!(self.phase(source, call), Some(MovePhase::Leaving | MovePhase::Closed)) {
                return Err(RegionError::new(RegionErrorKind::Failed, "a source is not leaving"));
            }
        }
        let caught_up = self.node(call.node).moves.gatherings.insert(call.move_id.clone(), gathering.clone()).is_some();
        Ok(MoveProgress { caught_up, ..MoveProgress::default() })
    }

    pub(super) fn finish_gathering(&mut self, address: &str, call: &MoveCall) -> Result<MoveProgress, RegionError> {
        let gathering = self.node(call.node).moves.gatherings[&call.move_id].clone();
        let (sources, mut keys, mut states) = (sources(&gathering), Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for source in &sources {
            if !self.node(source.node).up || self.phase(*source, call) != Some(MovePhase::Closed) {
                return Ok(MoveProgress::default());
            }
            let node = self.node(source.node);
            keys.extend(node.rows.get(&source.region).into_iter().flatten().copied());
            for ((_, state), held) in node.streams.states.iter().filter(|((on, _), _)| *on == source.region) {
                states.entry(*state).or_default().push(held.clone());
            }
        }
        if states.values().any(|held| BTreeSet::from_iter(held.iter().map(|held| held.position)).len() > 1) {
            return Err(RegionError::new(RegionErrorKind::Busy, "the sources stand at different positions"));
        }
        self.take_steps(address, call)?;
        let key = &gathering.schema.columns[0];
        let router =
            gathering.partition.router(&[(key.name.as_str(), &key.data_type)]).expect("the rule is on the key");
        let target = self.node(call.node);
        for region in &call.regions {
            let belongs = |key: &i64| gathering.regions[router.route(&[Value::Integer(*key)])] == *region;
            target.rows.insert(*region, keys.iter().copied().filter(belongs).collect());
            target.streams.states.retain(|(on, _), _| on != region);
            target.streams.states.extend(states.iter().map(|(state, held)| ((*region, *state), held[0].clone())));
            target.moves.origins.insert(*region, sources.clone());
        }
        Ok(MoveProgress { caught_up: true, ..MoveProgress::default() })
    }

    fn phase(&mut self, route: Route, call: &MoveCall) -> Option<MovePhase> {
        self.node(route.node).region(route.region)?.phase_in(&call.move_id)
    }

    /// A row must never have two regions that take it.
    pub(super) fn check_gathered(&mut self) {
        let serves =
            |route: &&Route| self.nodes.iter().any(|it| it.id == route.node && !it.lost && it.serves(route.region));
        for node in self.nodes.iter().filter(|node| !node.lost) {
            for (region, origins) in node.moves.origins.iter().filter(|(region, _)| node.serves(**region)) {
                if let Some(origin) = origins.iter().find(serves) {
                    self.journal.violation(format!("region {region} takes writes, and so does its source {origin:?}"));
                }
            }
        }
    }
}

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_types::{NodeId, RegionId, TableId};

use super::RegionErrorKind::{Failed, StaleFence, StaleTerm, WrongNode};
use super::*;

const REGION: RegionId = RegionId(7);

/// The least that a datanode can be.
struct Node {
    admission: Admission,
    entries: BTreeMap<RegionId, RegionEntry>,
}

impl Node {
    fn new() -> Self {
        Self { admission: Admission::new("c", NodeId(1)), entries: BTreeMap::new() }
    }

    fn run(&mut self, call: &RegionCall) -> Result<RegionEffect, RegionErrorKind> {
        self.admission.admit(call).map_err(|error| error.kind)?;
        self.entries.retain(|_, entry| self.admission.keeps(entry));
        let region = call.regions[0].region;
        let step = self.admission.transition(call, region, self.entries.get(&region)).map_err(|error| error.kind)?;
        self.entries.insert(region, step.entry);
        Ok(step.effect)
    }

    fn prepared(&self) -> Option<String> {
        self.entries[&REGION].state.as_ref().unwrap().report(REGION, Vec::new()).prepared
    }
}

fn call(sequence: u64, change_id: &str, action: RegionAction) -> RegionCall {
    RegionCall {
        cluster_id: "c".into(),
        node: NodeId(1),
        fence: Fence { term: 1, sequence },
        floor: Fence::default(),
        change_id: change_id.into(),
        action,
        regions: vec![REGION.into()],
    }
}

fn schema(version: u64) -> RegionSchema {
    RegionSchema::new(TableId(3), version, Vec::new())
}

fn create(sequence: u64) -> RegionCall {
    call(sequence, "create", RegionAction::Create(Arc::new(schema(1))))
}

fn change(from: u64, to: u64) -> Arc<RegionChange> {
    Arc::new(RegionChange::new(from, schema(to)))
}

#[test]
fn a_duplicate_is_admitted_and_does_nothing() {
    let mut node = Node::new();
    assert!(matches!(node.run(&create(1)), Ok(RegionEffect::Create(_))));
    assert_eq!(node.run(&create(1)), Ok(RegionEffect::None));
}

#[test]
fn a_create_cannot_follow_its_undo() {
    for undo in [RegionAction::Drop, RegionAction::Undo] {
        let mut node = Node::new();
        node.run(&call(2, "create", undo)).unwrap();
        assert_eq!(node.run(&create(1)), Err(StaleFence));
    }
}

#[test]
fn the_floor_takes_over_from_a_tombstone() {
    let mut node = Node::new();
    node.run(&call(2, "drop", RegionAction::Drop)).unwrap();
    let floor = Fence { term: 1, sequence: 3 };
    node.run(&RegionCall { floor, regions: vec![RegionId(8).into()], ..create(3) }).unwrap();
    assert!(!node.entries.contains_key(&REGION));
    assert_eq!(node.run(&create(1)), Err(StaleFence));
}

#[test]
fn a_new_term_shuts_out_the_old_one_on_every_region() {
    let mut node = Node::new();
    let fence = Fence { term: 2, sequence: 1 };
    node.run(&RegionCall { fence, regions: vec![RegionId(8).into()], ..create(0) }).unwrap();
    assert_eq!(node.run(&create(99)), Err(StaleTerm));
}

#[test]
fn a_call_for_another_node_changes_nothing() {
    let mut node = Node::new();
    assert_eq!(node.run(&RegionCall { node: NodeId(2), ..create(1) }), Err(WrongNode));
    assert_eq!(node.run(&RegionCall { cluster_id: "other".into(), ..create(1) }), Err(WrongNode));
    assert_eq!(node.admission, Node::new().admission);
}

#[test]
fn a_change_applies_once_even_if_it_keeps_the_version() {
    for to in [1, 2] {
        let mut node = Node::new();
        node.run(&create(1)).unwrap();
        let apply = |sequence| call(sequence, "a", RegionAction::Apply(change(1, to)));
        assert!(matches!(node.run(&apply(2)), Ok(RegionEffect::Apply { .. })));
        assert_eq!(node.run(&apply(3)), Ok(RegionEffect::None));
        assert_eq!(node.run(&call(4, "a", RegionAction::Undo)), Err(Failed));
    }
}

#[test]
fn an_undo_touches_only_its_own_change() {
    let mut node = Node::new();
    node.run(&create(1)).unwrap();
    node.run(&call(2, "a", RegionAction::Prepare(change(1, 2)))).unwrap();
    assert_eq!(node.run(&call(3, "b", RegionAction::Undo)), Ok(RegionEffect::None));
    assert_eq!(node.prepared().as_deref(), Some("a"));
    assert_eq!(node.run(&call(4, "a", RegionAction::Undo)), Ok(RegionEffect::Undo));
    assert_eq!(node.prepared(), None);
}

#[test]
fn no_action_skips_a_version() {
    let mut node = Node::new();
    node.run(&create(1)).unwrap();
    assert_eq!(node.run(&call(2, "a", RegionAction::Prepare(change(2, 3)))), Err(Failed));
    assert_eq!(node.run(&call(3, "a", RegionAction::Apply(change(2, 3)))), Err(Failed));
    assert_eq!(node.run(&call(4, "a", RegionAction::Mend(Arc::new(schema(2))))), Err(Failed));
}

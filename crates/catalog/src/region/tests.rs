use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_types::{ColumnId, NodeId, RegionId, SequenceId, TableId, Value};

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
        in_slices: false,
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

#[test]
fn a_change_stored_in_the_flat_form_is_read_as_steps() {
    let read = |fields: &str| {
        let json = format!(r#"{{"from_version":1,"target":{{"table":3,"version":2,"columns":[]}}{fields}}}"#);
        let change: RegionChange = serde_json::from_str(&json).unwrap();
        assert_eq!(serde_json::from_value::<RegionChange>(serde_json::to_value(&change).unwrap()).unwrap(), change);
        change.steps
    };
    assert_eq!(read(""), change(1, 2).steps);
    assert_eq!(read(r#","steps":[]"#), []);
    assert_eq!(read(r#","truncate":true"#), [RegionStep::Truncate]);
    let (rows, on_conflict) = (vec![vec![Value::Integer(4), Value::Null]], OnConflict::DoNothing(vec![ColumnId(1)]));
    let insert = r#","insert":[[{"integer":4},"null"]],"on_conflict":{"do_nothing":[1]}"#;
    assert_eq!(read(insert), [RegionStep::Insert { rows, on_conflict }]);
}

#[test]
fn a_serial_fill_wraps_as_its_sequence_does() {
    let numbers = |increment, cycle, first| {
        let fill = SerialFill { column: ColumnId(1), sequence: SequenceId(1), increment, cycle };
        Vec::from_iter((0..6).map(|ordinal| fill.number(first, ordinal)))
    };
    assert_eq!(numbers(2, None, 4), [4, 6, 8, 10, 12, 14]);
    assert_eq!(numbers(2, Some((1, 6)), 4), [4, 6, 1, 3, 5, 1]);
    assert_eq!(numbers(-3, Some((1, 6)), 2), [2, 6, 3, 6, 3, 6]);
}

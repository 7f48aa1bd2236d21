use std::collections::BTreeMap;

use super::*;
use crate::ProcedureId;

fn id(ticket: Ticket) -> ProcedureId {
    ProcedureId::generate(ticket, &mut fastrand::Rng::with_seed(0))
}

fn table_lock(name: &str) -> LockKey {
    LockKey::new().shared("schema").exclusive(name)
}

fn request(table: &mut LockTable, ticket: Ticket, key: LockKey) -> Vec<ProcedureId> {
    table.request(ticket, id(ticket), None, &key)
}

#[test]
fn a_later_shared_request_waits_behind_an_exclusive_waiter() {
    let mut table = LockTable::default();
    assert_eq!(request(&mut table, 1, table_lock("a")), [id(1)]);
    assert_eq!(request(&mut table, 2, LockKey::new().exclusive_yielding("schema")), []);
    assert_eq!(request(&mut table, 3, table_lock("b")), []);
    assert_eq!(table.blockers(2), [id(1)]);
    assert_eq!(table.blockers(3), [id(2)]);
    assert_eq!(table.release(1), [id(2)]);
    assert_eq!(table.release(2), [id(3)]);
}

#[test]
fn a_yielding_waiter_lets_others_pass_only_while_its_blocker_is_stuck() {
    let mut table = LockTable::default();
    request(&mut table, 1, table_lock("a"));
    request(&mut table, 2, LockKey::new().exclusive_yielding("schema"));
    request(&mut table, 3, table_lock("b"));
    assert_eq!(table.mark_stuck(1, true), [id(3)]);
    assert_eq!(request(&mut table, 4, table_lock("c")), [id(4)]);
    assert_eq!(table.mark_stuck(1, false), []);
    assert_eq!(request(&mut table, 5, table_lock("d")), []);
    assert_eq!([table.release(1), table.release(3), table.release(4)].concat(), [id(2)]);
}

#[test]
fn a_yielding_waiter_keeps_its_place_on_its_other_names() {
    let mut table = LockTable::default();
    request(&mut table, 1, table_lock("a"));
    request(&mut table, 2, LockKey::new().exclusive_yielding("schema").exclusive("b").shared("c"));
    table.mark_stuck(1, true);
    assert_eq!(request(&mut table, 3, table_lock("b")), []);
    assert_eq!(request(&mut table, 4, table_lock("c")), []);
    assert_eq!(request(&mut table, 5, table_lock("d")), [id(5)]);
}

#[test]
fn a_yielding_waiter_sees_a_stuck_procedure_through_another_waiter() {
    let mut table = LockTable::default();
    request(&mut table, 1, LockKey::new().exclusive("elsewhere"));
    request(&mut table, 2, table_lock("a").shared("elsewhere"));
    request(&mut table, 3, LockKey::new().exclusive_yielding("schema"));
    request(&mut table, 4, table_lock("b"));
    assert_eq!(table.mark_stuck(1, true), [id(4)]);
}

#[test]
fn a_request_that_grows_keeps_its_place() {
    let mut table = LockTable::default();
    request(&mut table, 1, table_lock("a"));
    request(&mut table, 2, table_lock("b"));
    request(&mut table, 3, table_lock("a"));
    assert_eq!(request(&mut table, 1, table_lock("a").exclusive("b")), []);
    assert_eq!(table.release(2), [id(1)]);
    assert_eq!(table.release(1), [id(3)]);
}

#[test]
fn scopes_do_not_conflict() {
    let mut table = LockTable::default();
    request(&mut table, 1, table_lock("a"));
    assert_eq!(table.request(2, id(2), Some(id(1)), &table_lock("a")), [id(2)]);
    assert_eq!(table.request(3, id(3), Some(id(1)), &table_lock("a")), []);
}

#[test]
fn random_requests_never_conflict_and_nobody_waits_without_a_blocker() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut table = LockTable::default();
        let mut keys = BTreeMap::new();
        for ticket in 1..80 {
            let mut key = LockKey::new();
            for _ in 0..random.usize(1..4) {
                let mode = [Mode::Shared, Mode::Shared, Mode::Yielding, Mode::Exclusive][random.usize(..4)];
                key = key.with(random.u8(..5).to_string(), mode);
            }
            request(&mut table, ticket, key.clone());
            keys.insert(ticket, key);
            let other = random.choice(keys.keys().copied().collect::<Vec<_>>()).unwrap();
            if random.u8(..4) == 0 {
                table.mark_stuck(other, random.bool());
            } else {
                table.release(other);
                keys.remove(&other);
            }
            let mut held = BTreeMap::new();
            for (name, _, exclusive, _) in table.list().filter(|lock| lock.3) {
                let before = held.insert(name, exclusive);
                assert!(before.is_none() || (before == Some(false) && !exclusive), "seed {seed}: {name} held twice");
            }
            for &ticket in keys.keys() {
                assert_eq!(table.is_held(ticket), table.blockers(ticket).is_empty(), "seed {seed}, ticket {ticket}");
            }
        }
    }
}

//! Procedures as messages. These conversions are here so that `metasrv-proto` need not depend on the framework.

use std::time::{Duration, UNIX_EPOCH};

use metasrv_ddl::ShardActivity;
use metasrv_procedure::{ChildInfo, Event, LockInfo, Poison, ProcedureInfo, Progress, State};
use metasrv_proto::v1;
use prost_types::Timestamp;

pub(super) fn timestamp(epoch_ms: u64) -> Timestamp {
    (UNIX_EPOCH + Duration::from_millis(epoch_ms)).into()
}

fn state(state: State) -> i32 {
    v1::ProcedureState::from_name(state.as_str()).unwrap_or_default().into()
}

/// Without its locks, children, events and dump, and with only the start of long SQL.
pub(crate) fn procedure(info: &ProcedureInfo) -> v1::Procedure {
    let progress = v1::Progress { done: info.children_done as u64, total: info.children_total as u64 };
    v1::Procedure {
        id: info.id.to_string(),
        r#type: info.type_name.clone(),
        state: state(info.state),
        step: info.step.clone(),
        activity: info.activity.clone().unwrap_or_default(),
        attempts: info.attempts,
        error: info.error.clone(),
        blocked_by: info.blocked_by.iter().map(ToString::to_string).collect(),
        summary: info.summary.clone(),
        sql: info.sql.clone(),
        step_progress: info.progress.map(|Progress { done, total }| v1::Progress { done, total }),
        tables: info.subjects.clone(),
        requester: info.requester.clone(),
        request_id: info.request_id.clone().unwrap_or_default(),
        parent_id: info.parent.map(|id| id.to_string()).unwrap_or_default(),
        progress: (progress.total > 0).then_some(progress),
        submitted_at: Some(timestamp(info.submitted_ms)),
        step_since: Some(timestamp(info.step_since_ms)),
        finished_at: info.finished_ms.map(timestamp),
        next_attempt_at: info.next_attempt_ms.map(timestamp),
        waiting_for: info.waiting_for.clone().unwrap_or_default(),
        cancellable: info.cancellable,
        warnings: info.warnings.clone(),
        output_json: if info.output.is_null() { String::new() } else { info.output.to_string() },
        undoing: info.undoing,
        past_point_of_no_return: info.past_point_of_no_return,
        keeps_work: info.keeps_work,
        undoes_children: info.undoes_children,
        reason: if info.state == State::Failed { super::refusal::failure(info).0.name().into() } else { String::new() },
        shards: metasrv_ddl::shard_activity(info).into_iter().map(shard).collect(),
        ..Default::default()
    }
}

pub(super) fn procedure_with_events(info: &ProcedureInfo) -> v1::Procedure {
    let Some(detail) = &info.detail else { return procedure(info) };
    let events = detail.events.iter().map(event).collect();
    v1::Procedure { events, dropped_events: detail.dropped_events, ..procedure(info) }
}

pub(super) fn procedure_in_full(info: &ProcedureInfo) -> v1::Procedure {
    let Some(detail) = &info.detail else { return procedure(info) };
    v1::Procedure {
        locks: detail.locks.iter().map(|(key, exclusive)| v1::LockKey { key: key.to_owned(), exclusive }).collect(),
        children: detail.children.iter().map(child).collect(),
        sql: detail.sql.to_string(),
        dump_json: format!(r#"{{"version":{},"state":{}}}"#, detail.dump.version(), metasrv_ddl::shown_dump(info)),
        ..procedure_with_events(info)
    }
}

fn shard(activity: ShardActivity) -> v1::ShardActivity {
    let ShardActivity { shard, state, line, statement, millis, blocker, blocks_reads, blocks_writes, rewrites } =
        activity;
    let time = Duration::from_millis(millis).try_into().ok();
    v1::ShardActivity { shard, state, line, statement, time, blocker, blocks_reads, blocks_writes, rewrites }
}

fn child(child: &ChildInfo) -> v1::Procedure {
    v1::Procedure {
        id: child.id.to_string(),
        r#type: child.type_name.clone(),
        summary: child.summary.clone(),
        state: child.state.map(state).unwrap_or_default(),
        ..Default::default()
    }
}

fn event(event: &Event) -> v1::ProcedureEvent {
    v1::ProcedureEvent {
        time: Some(timestamp(event.at_ms)),
        kind: event.kind.clone(),
        step: event.step.clone(),
        detail: event.detail.clone(),
        user_metadata_json: event.user_metadata.as_ref().map(ToString::to_string).unwrap_or_default(),
    }
}

pub(super) fn lock(lock: LockInfo) -> v1::Lock {
    v1::Lock { key: lock.key, procedure_id: lock.procedure_id.to_string(), exclusive: lock.exclusive, held: lock.held }
}

pub(super) fn poison(poison: Poison) -> v1::Poison {
    v1::Poison {
        key: poison.key,
        procedure_id: poison.procedure_id.to_string(),
        cause: poison.cause,
        remedy: poison.remedy,
        since: Some(timestamp(poison.since_ms)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_protocol_and_the_framework_agree_on_states() {
        for &wire in v1::ProcedureState::ALL {
            let parsed: State = wire.name().parse().unwrap();
            assert_eq!(state(parsed), i32::from(wire));
            assert_eq!(parsed.is_finished(), wire.is_final());
        }
    }
}

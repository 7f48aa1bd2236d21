//! How a procedure is shown: as JSON, as one screen, and as advice on what to type.

use std::time::{Duration, SystemTime};

use indicatif::HumanCount;
use metasrv_client::Client;
use metasrv_client::v1::{Procedure, ProcedureEvent, ProcedureState as State, Progress};
pub(super) use metasrv_explain::meaning;
use metasrv_explain::{Hindrance, Move, cancel_outlook, hindrance, sql_line, standing};
use prost_types::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::fleet::ActivityLine;
use crate::limits::{MAX_CELL_CHARS, MAX_SHOWN_ITEMS, MAX_SHOWN_SQL_CHARS, MAX_SHOWN_SQL_LINES};
use crate::output::{Listed, count, fields, indent, join, listing, one_line, table};

/// A procedure without its history.
#[derive(Serialize)]
pub(super) struct Brief<'a> {
    id: &'a str,
    r#type: &'a str,
    state: &'a str,
    step: &'a str,
    attempts: u32,
    error: Option<&'a str>,
    blocked_by: &'a [String],
    summary: &'a str,
    sql: Option<&'a str>,
    tables: &'a [String],
    parent_id: Option<&'a str>,
    progress: Option<Value>,
    step_progress: Option<Value>,
    activity: Option<&'a str>,
    requester: Option<&'a str>,
    request_id: Option<&'a str>,
    submitted_at: Option<String>,
    step_since: Option<String>,
    next_attempt_at: Option<String>,
    finished_at: Option<String>,
    waiting_for: Option<&'a str>,
    cancellable: bool,
    undoing: bool,
    past_point_of_no_return: bool,
    warnings: &'a [String],
    #[serde(skip)]
    procedure: &'a Procedure,
}

impl<'a> Brief<'a> {
    pub(super) fn new(procedure: &'a Procedure) -> Self {
        let filled = |text: &'a String| Some(text.as_str()).filter(|text| !text.is_empty());
        let counts = |Progress { done, total }| json!({ "done": done, "total": total });
        Self {
            id: &procedure.id,
            r#type: &procedure.r#type,
            state: procedure.state().name(),
            step: &procedure.step,
            attempts: procedure.attempts,
            error: procedure.error.as_deref(),
            blocked_by: &procedure.blocked_by,
            summary: &procedure.summary,
            sql: filled(&procedure.sql),
            tables: &procedure.tables,
            parent_id: filled(&procedure.parent_id),
            progress: procedure.progress.map(counts),
            step_progress: procedure.step_progress.map(counts),
            activity: filled(&procedure.activity),
            requester: filled(&procedure.requester),
            request_id: filled(&procedure.request_id),
            submitted_at: rfc3339(procedure.submitted_at),
            step_since: rfc3339(procedure.step_since),
            next_attempt_at: rfc3339(procedure.next_attempt_at),
            finished_at: rfc3339(procedure.finished_at),
            waiting_for: filled(&procedure.waiting_for),
            cancellable: procedure.cancellable,
            undoing: procedure.undoing,
            past_point_of_no_return: procedure.past_point_of_no_return,
            warnings: &procedure.warnings,
            procedure,
        }
    }
}

impl Listed for Brief<'_> {
    const HEADER: &'static [&'static str] = &["ID", "STATE", "STEP", "SUBMITTED", "WHAT", "SQL", "NOTE"];

    fn cells(&self) -> Vec<String> {
        let procedure = self.procedure;
        let step = if procedure.state() == State::Done { String::new() } else { step(procedure) };
        let submitted = time(procedure.submitted_at).map(relative).unwrap_or_default();
        let sql = sql_line(&procedure.sql, MAX_CELL_CHARS);
        vec![self.id.into(), self.state.into(), step, submitted, clip(self.summary), sql, clip(&remark(procedure))]
    }
}

/// A procedure with all that is known of it.
#[derive(Serialize)]
pub(super) struct Full<'a> {
    #[serde(flatten)]
    brief: Brief<'a>,
    locks: Vec<Value>,
    children: Vec<Value>,
    shards: Vec<ActivityLine<'a>>,
    events: Vec<Value>,
    dump: Value,
    output: Value,
}

impl<'a> Full<'a> {
    pub(super) fn new(procedure: &'a Procedure) -> Self {
        let child = |child: &Procedure| json!({ "id": child.id, "type": child.r#type, "state": child_state(child), "summary": child.summary });
        Self {
            brief: Brief::new(procedure),
            locks: procedure.locks.iter().map(|lock| json!({ "key": lock.key, "exclusive": lock.exclusive })).collect(),
            children: procedure.children.iter().map(child).collect(),
            shards: ActivityLine::all(&procedure.shards),
            events: procedure.events.iter().map(event_line).collect(),
            dump: embedded(&procedure.dump_json),
            output: embedded(&procedure.output_json),
        }
    }
}

pub(super) fn event_line(event: &ProcedureEvent) -> Value {
    json!({
        "time": rfc3339(event.time),
        "kind": event.kind,
        "step": event.step,
        "detail": event.detail,
        "user_metadata": embedded(&event.user_metadata_json),
    })
}

/// A record that cannot be read is shown as the text that it is.
fn embedded(json: &str) -> Value {
    if json.is_empty() { Value::Null } else { serde_json::from_str(json).unwrap_or_else(|_| json.into()) }
}

pub(super) fn headline(procedure: &Procedure) -> String {
    format!("{}: {} (procedure {})", procedure.state().name(), one_line(&procedure.summary), procedure.id)
}

/// One line of `procedure watch`.
pub(super) fn change_line(procedure: &Procedure) -> String {
    let (id, state) = (&procedure.id, procedure.state().name());
    let line =
        format!("{id}  {state:<12}  {:<21}  {}  {}", step(procedure), clip(&procedure.summary), remark(procedure));
    one_line(line.trim_end())
}

/// Why a live procedure is not advancing, if it is not.
pub(super) fn trouble(procedure: &Procedure) -> Option<String> {
    let Hindrance { predicate, cause } = hindrance(procedure)?;
    let cause = cause.map(|error| format!(": {error}")).unwrap_or_default();
    Some(one_line(&format!("procedure {} ({}) {predicate}{cause}", procedure.id, clip(&procedure.summary))))
}

pub(crate) fn has_started(child: &Procedure) -> bool {
    child.state() != State::Unspecified
}

fn child_state(child: &Procedure) -> &'static str {
    if has_started(child) { child.state().name() } else { "not_started" }
}

/// The child, or grandchild, that a parent is waiting for.
pub(crate) async fn live_descendant(client: &Client, parent: &Procedure) -> metasrv_client::Result<Option<Procedure>> {
    let mut found: Option<Procedure> = None;
    loop {
        let current = found.as_ref().unwrap_or(parent);
        if current.progress.is_none() || current.state() == State::Paused {
            return Ok(found);
        }
        let children = client.procedure(&current.id).await?.children;
        let live = children.iter().filter(|child| has_started(child) && !child.state().is_final());
        match live.min_by_key(|child| child.state() != State::Paused) {
            Some(child) => found = Some(client.procedure(&child.id).await?),
            None => return Ok(found),
        }
    }
}

/// The commands that make sense now, each with what it does.
pub(super) fn next_moves(procedure: &Procedure, program: &str) -> Vec<String> {
    let line = |Move { purpose, arguments }| match arguments {
        Some(arguments) => format!("{purpose}: {program} {arguments}"),
        None => one_line(&purpose),
    };
    metasrv_explain::next_moves(procedure).into_iter().map(line).collect()
}

/// `procedure show`, for people. `active` is the descendant that a parent waits for.
pub(super) fn screen(procedure: &Procedure, active: Option<&Procedure>, program: &str) -> String {
    let mut sections = vec![facts(procedure, active)];
    let shards = ActivityLine::all(&procedure.shards);
    sections.extend((!shards.is_empty()).then(|| format!("Shards\n{}", indent(&listing(&shards)))));
    sections.extend(sql_section(&procedure.sql));
    let children = procedure.children.iter().filter(|child| has_started(child));
    let children = children.map(|child| vec![child.id.clone(), child_state(child).to_owned(), clip(&child.summary)]);
    sections.extend(tail("Children", children.collect()));
    sections.extend(tail("Warnings", procedure.warnings.iter().map(|warning| vec![warning.clone()]).collect()));
    let events = procedure.events.iter().map(|event| {
        vec![rfc3339(event.time).unwrap_or_default(), event.kind.clone(), event.step.clone(), clip(&event.detail)]
    });
    sections.extend(tail("Events", events.collect()));
    let moves = next_moves(active.filter(|child| trouble(child).is_some()).unwrap_or(procedure), program);
    if !moves.is_empty() {
        sections.push(format!("Next\n{}", indent(&moves.join("\n"))));
    }
    sections.join("\n\n")
}

fn facts(procedure: &Procedure, active: Option<&Procedure>) -> String {
    let state = procedure.state();
    let live = |text: String| if state.is_final() { String::new() } else { text };
    let locks = procedure.locks.iter().take(MAX_SHOWN_ITEMS);
    let locks = join(locks.map(|lock| format!("{}{}", lock.key, if lock.exclusive { "" } else { " (shared)" })));
    fields([
        ("Procedure", procedure.id.clone()),
        ("What", procedure.summary.clone()),
        ("Type", procedure.r#type.clone()),
        ("Part of", procedure.parent_id.clone()),
        ("Asked by", procedure.requester.clone()),
        ("Request id", procedure.request_id.clone()),
        ("Submitted", moment(procedure.submitted_at)),
        ("State", format!("{} ({})", state.name(), standing(procedure))),
        ("Step", step(procedure)),
        ("Progress", procedure.step_progress.map(bar).or_else(|| work(procedure)).unwrap_or_default()),
        ("Under way", active.and_then(under_way).unwrap_or_default()),
        ("Since", live(moment(procedure.step_since))),
        ("Attempts", if procedure.attempts == 0 { String::new() } else { procedure.attempts.to_string() }),
        ("Last error", procedure.error.clone().unwrap_or_default()),
        ("Next attempt", moment(procedure.next_attempt_at)),
        ("Waiting for", procedure.waiting_for.clone()),
        ("Held up by", active.and_then(trouble).unwrap_or_default()),
        ("Blocked by", join(&procedure.blocked_by)),
        ("Locks", live(locks)),
        ("Cancellable", live(cancel_outlook(procedure).to_owned())),
        ("Finished", moment(procedure.finished_at)),
    ])
}

fn under_way(child: &Procedure) -> Option<String> {
    Some(format!("{}: {}", child.summary, work(child)?))
}

/// How far a long step has come, if it says.
fn work(procedure: &Procedure) -> Option<String> {
    procedure.step_progress.map(rows_done).or_else(|| Some(procedure.activity.clone()).filter(|text| !text.is_empty()))
}

pub(super) fn rows_done(Progress { done, total }: Progress) -> String {
    format!("{} of {}", HumanCount(done), count(HumanCount(total), "row"))
}

fn bar(progress: Progress) -> String {
    const WIDTH: usize = 20;
    let percent = percent(progress);
    format!("[{:-<WIDTH$}] {percent}%, {}", "#".repeat(WIDTH * percent / 100), rows_done(progress))
}

/// Writes go on while a step counts, so `done` may pass `total`.
pub(super) fn percent(Progress { done, total }: Progress) -> usize {
    (done.saturating_mul(100) / total.max(1)).min(100) as usize
}

/// The first lines, as they were sent.
fn sql_section(sql: &str) -> Option<String> {
    let sql = sql.trim_start_matches(['\r', '\n']).trim_end().replace('\t', "    ");
    let (shown, total): (Vec<_>, _) = (sql.lines().take(MAX_SHOWN_SQL_LINES).collect(), sql.lines().count());
    let cut = if total > shown.len() {
        format!(" (the first {} of {total} lines; --json has all)", shown.len())
    } else if shown.iter().any(|line| line.chars().count() > MAX_SHOWN_SQL_CHARS) {
        " (long lines are cut; --json has all)".to_owned()
    } else {
        String::new()
    };
    let lines = shown.iter().map(|line| one_line(&clip_to(line, MAX_SHOWN_SQL_CHARS)));
    (total > 0).then(|| format!("SQL{cut}\n{}", indent(&lines.collect::<Vec<_>>().join("\n"))))
}

/// The last few rows under a title, or nothing if there are none.
fn tail(title: &str, mut rows: Vec<Vec<String>>) -> Option<String> {
    let total = rows.len();
    let shown = rows.split_off(total.saturating_sub(MAX_SHOWN_ITEMS));
    let cut =
        if rows.is_empty() { String::new() } else { format!(" (the last {} of {total}; --json has all)", shown.len()) };
    (total > 0).then(|| format!("{title}{cut}\n{}", indent(&table(&[], shown))))
}

/// What a parent's children are.
pub(super) fn child_noun(parent: &Procedure) -> &'static str {
    match parent.r#type.strip_prefix(metasrv_ddl::TYPE_PREFIX) {
        Some("DrainNode" | "Rebalance") => "move",
        Some(_) => "transaction",
        None => "part",
    }
}

fn step(procedure: &Procedure) -> String {
    match procedure.progress {
        Some(progress) => format!("{} of {}", progress.done, count(progress.total, child_noun(procedure))),
        None => procedure.step.clone(),
    }
}

fn remark(procedure: &Procedure) -> String {
    match procedure.blocked_by.first() {
        Some(blocker) => format!("blocked by {blocker}"),
        None => procedure.error.clone().or_else(|| work(procedure)).unwrap_or_default(),
    }
}

fn clip(text: &str) -> String {
    clip_to(text, MAX_CELL_CHARS)
}

fn clip_to(text: &str, max_chars: usize) -> String {
    text.char_indices().nth(max_chars).map_or_else(|| text.to_owned(), |(end, _)| format!("{}...", &text[..end]))
}

fn time(timestamp: Option<Timestamp>) -> Option<SystemTime> {
    // humantime panics outside the years 1970 to 9999.
    timestamp.filter(|timestamp| (0..253_402_300_000).contains(&timestamp.seconds))?.try_into().ok()
}

pub(super) fn rfc3339(timestamp: Option<Timestamp>) -> Option<String> {
    Some(humantime::format_rfc3339_millis(time(timestamp)?).to_string())
}

fn moment(timestamp: Option<Timestamp>) -> String {
    time(timestamp)
        .map(|time| format!("{} ({})", humantime::format_rfc3339_seconds(time), relative(time)))
        .unwrap_or_default()
}

fn relative(time: SystemTime) -> String {
    let rough = |span: Duration| match span.as_secs() {
        seconds @ 0..120 => format!("{seconds}s"),
        seconds @ 120..7_200 => format!("{}m", seconds / 60),
        seconds @ 7_200..172_800 => format!("{}h", seconds / 3_600),
        seconds => format!("{}d", seconds / 86_400),
    };
    match time.elapsed() {
        Ok(past) => format!("{} ago", rough(past)),
        Err(future) => format!("in {}", rough(future.duration())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_step_shows_its_rows_and_is_not_called_stuck() {
        let at = |done| Procedure {
            state: State::Running.into(),
            step_since: Some(SystemTime::UNIX_EPOCH.into()),
            step_progress: Some(Progress { done, total: 1_000_000 }),
            ..Default::default()
        };
        assert!(screen(&at(250_000), None, "").contains("[#####---------------] 25%, 250,000 of 1,000,000 rows"));
        assert!(screen(&at(1_200_000), None, "").contains("[####################] 100%"));
        assert_eq!(trouble(&at(1)), None);
        assert!(trouble(&Procedure { step_progress: None, ..at(1) }).is_some());
    }

    #[test]
    fn shown_sql_is_bounded_and_cannot_drive_the_terminal() {
        assert_eq!(sql_section("\nA\r\n\tB \u{1b}[2J\n").unwrap(), "SQL\n  A\n      B \\u{1b}[2J");
        let long = sql_section(&format!("{}\n", "x".repeat(1_000)).repeat(1_000)).unwrap();
        assert!(long.starts_with("SQL (the first 20 of 1000 lines") && long.len() < 5_000, "{long}");
        assert_eq!(sql_section(""), None);
    }
}

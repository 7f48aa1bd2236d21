//! From format 1 to format 2. The first leader of this build runs it once, before any procedure resumes.
//!
//! In the catalog, only [`constraints`] differ. In format 1, five procedures ran a change, each in an order of its own. Their
//! records become the step of [`ChangeProcedure`] that does what they had left to do. Each record is one commit, so a
//! crash midway is taken up by the next leader. A record that cannot be read is left as it is, and shows as paused.

mod constraints;

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::job::Job;
use metasrv_catalog::{Catalog, Change, RegionWork, TaskKind};
use metasrv_kv::WriteBatch;
use metasrv_procedure::{Dump, Procedure, StepError, StoredProcedure};
use metasrv_types::{ObjectId, QualifiedName, RegionId};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use self::constraints::Constraints;
use crate::change::{ChangeProcedure, Finish, FinishStep, Kind, Planned, Script, StageStep, Step, output};
use crate::datanodes::Cleanup;
use crate::operations::Repair;
use crate::poison::PoisonDetail;
use crate::state::{TermState, stored};
use crate::{Result, Statement, Transaction};

/// The steps of CreateTable, DropTable, DropSink, and AlterTable with all the statements that ran as it did.
#[derive(Deserialize)]
enum StatementStep {
    Prepare(Box<Statement>),
    DatanodeCreateRegions(Change),
    CreateMetadata(Change),
    DatanodePrepareRegions(OldPlanned),
    DatanodeApplyRegions(Decided),
    UpdateMetadata(Decided),
    DatanodeDropRegions {
        regions: Vec<RegionWork>,
        #[serde(default)]
        jobs: Cleanup,
        was_poisoned: bool,
    },
}

#[derive(Deserialize)]
struct OldPlanned {
    change: Change,
    new_objects: Vec<ObjectId>,
}

#[derive(Deserialize)]
struct Decided {
    planned: OldPlanned,
    first_values: Vec<(RegionId, Vec<i64>)>,
}

#[derive(Deserialize)]
enum JobStep {
    DatanodePrepareRegions(Change),
    BuildActors(Change),
    Barrier(Change),
    DatanodeApplyRegions(Switched),
    StartActors(Switched),
    DropOldActors(Switched),
}

#[derive(Deserialize)]
struct Switched {
    regions: Decided,
    jobs: Vec<Arc<Job>>,
    cleanup: Cleanup,
    output: Value,
}

#[derive(Deserialize)]
enum ScriptStep {
    Prepare { statements: Vec<Statement> },
    RunStatements(IgnoredAny),
}

#[derive(Deserialize)]
struct OldRepair {
    table: QualifiedName,
    siblings: Vec<QualifiedName>,
    after_move: bool,
}

pub(crate) async fn run(state: &Arc<TermState>) -> Result<()> {
    state.term.commit(stored::format_write(&state.cluster_id, true)).await?;
    let procedures = StoredProcedure::all(&state.term).await?;
    let planned: Vec<_> = procedures.iter().filter_map(planned_job_change).collect();
    let constraints = Constraints::new(state, planned.iter().flat_map(Change::created_jobs));
    constraints.convert_catalog().await?;
    for mut procedure in procedures {
        let mut batch = WriteBatch::new();
        match convert(state, &constraints, &mut procedure) {
            Ok(Some(change)) => state.change_writer(change.edits, change.sequence_restarts)(&mut batch),
            Ok(None) => {}
            Err(error) => {
                tracing::warn!(procedure_id = %procedure.id(), %error, "cannot upgrade a procedure");
                mark_unconverted(&mut procedure);
            }
        }
        batch.append(procedure.writes());
        state.term.commit(batch).await?;
    }
    StoredProcedure::forget_dumps(&state.term, held_rows).await?;
    Ok(state.term.commit(stored::format_write(&state.cluster_id, false)).await?)
}

/// Format 1 kept an INSERT's values in history. A file's own dump has them only if the file never started.
fn held_rows(type_name: &str, dump: &Dump) -> bool {
    type_name == Kind::Statement(TaskKind::Insert).type_name()
        || (type_name == Script::TYPE_NAME && matches!(dump.read(1), Ok(ScriptStep::Prepare { .. })))
}

/// The change of a live procedure that may yet create a job.
fn planned_job_change(procedure: &StoredProcedure) -> Option<Change> {
    let (type_name, dump) = procedure.dump();
    let is_wanted = procedure.is_live() && dump.version() == 1 && type_name == Kind::CreateStreamJob.type_name();
    match is_wanted.then(|| dump.read(1))?.ok()? {
        JobStep::DatanodePrepareRegions(change) | JobStep::BuildActors(change) | JobStep::Barrier(change) => {
            Some(change)
        }
        _ => None,
    }
}

/// Only its dump says whether such a procedure had begun to apply a change, so `repair` must not take its poison as whole.
fn mark_unconverted(procedure: &mut StoredProcedure) {
    for poison in &mut procedure.poisons {
        let detail = PoisonDetail { unfinished: vec![String::new()], ..PoisonDetail::glimpse(&poison.detail) };
        poison.detail = serde_json::to_value(detail).expect("a detail serializes");
    }
}

/// Returns the edits that must commit with the converted record, if any.
fn convert(
    state: &Arc<TermState>,
    constraints: &Constraints,
    procedure: &mut StoredProcedure,
) -> Result<Option<Change>, StepError> {
    let kinds: BTreeMap<_, _> = Kind::all().map(|kind| (kind.type_name(), kind)).collect();
    for (type_name, dump) in procedure.children().filter(|(_, dump)| dump.version() == 1) {
        if let Some(kind) = kinds.get(type_name) {
            *dump = convert_change(state, constraints, *kind, dump)?.0.dump()?;
        }
    }
    let (type_name, dump) = procedure.dump();
    if dump.version() != 1 {
        return Ok(None);
    }
    match (type_name, kinds.get(type_name)) {
        (_, Some(kind)) => {
            let (converted, mut committed) = convert_change(state, constraints, *kind, dump)?;
            // A plan from a backup knows nothing of the values served since, so its sequences are raised like the others.
            if let Some(change) = committed.as_mut().filter(|_| state.is_from_backup(procedure.id())) {
                change.sequence_restarts.clear();
            }
            convert_poisons(procedure, &converted, committed.as_ref(), &state.catalog.snapshot());
            procedure.replace(&converted)?;
            return Ok(committed);
        }
        (Script::TYPE_NAME, _) => {
            if let ScriptStep::Prepare { statements } = dump.read(1)? {
                // Its statements were submitted to commit one by one.
                let transactions = statements.into_iter().map(alone).collect();
                procedure.replace(&Script::new(transactions, String::new(), state))?;
            }
        }
        // A repair can start over, since the poisons that it works from go only at its end.
        (Repair::TYPE_NAME, _) if procedure.is_live() => {
            let OldRepair { table, siblings, after_move } = dump.read(1)?;
            procedure.replace(&Repair::of(table, siblings, after_move, state))?;
        }
        _ => {}
    }
    Ok(None)
}

fn alone(statement: Statement) -> Transaction {
    Transaction { statements: vec![statement], sql: String::new() }
}

fn convert_change(
    state: &Arc<TermState>,
    constraints: &Constraints,
    kind: Kind,
    dump: &Dump,
) -> Result<(ChangeProcedure, Option<Change>), StepError> {
    let planned = |change| Arc::new(Planned { change: constraints.convert_change(change), ..Planned::default() });
    let stage = |change: Change| match StageStep::after(None, &change) {
        _ if change.regions.iter().any(RegionWork::is_uncounted) => {
            Step::CountRows { statements: Arc::default(), planned: planned(change) }
        }
        Some(step) => Step::Stage(step, planned(change)),
        None => Step::Commit(planned(change)),
    };
    let finish = |step, work: Finish, output| Step::Finish { step, work: work.into(), output };
    let switched = |step, Switched { regions, jobs, cleanup, output }| {
        finish(step, Finish { alters: regions.planned.change.regions, jobs, cleanup, ..Finish::default() }, output)
    };
    let step = match kind {
        Kind::Statement(TaskKind::DropDatabase | TaskKind::DropSchema | TaskKind::DropSource) => {
            return Ok((Script::child(alone(dump.read(1)?), state), None));
        }
        Kind::CreateStreamJob | Kind::ReplaceStreamJob => match dump.read(1)? {
            JobStep::DatanodePrepareRegions(change) => stage(change),
            JobStep::BuildActors(change) => Step::Stage(StageStep::BuildActors, planned(change)),
            JobStep::Barrier(change) => Step::Commit(planned(change)),
            JobStep::DatanodeApplyRegions(work) => switched(FinishStep::ApplyRegions, work),
            JobStep::StartActors(work) => switched(FinishStep::StartActors, work),
            JobStep::DropOldActors(work) => switched(FinishStep::DropRemains, work),
        },
        Kind::Statement(_) | Kind::Transaction | Kind::RepartitionTable => match dump.read(1)? {
            StatementStep::Prepare(statement) => return Ok((Script::child(alone(*statement), state), None)),
            StatementStep::DatanodeCreateRegions(change)
            | StatementStep::DatanodePrepareRegions(OldPlanned { change, .. }) => stage(change),
            StatementStep::CreateMetadata(change) => Step::Commit(planned(change)),
            StatementStep::DatanodeDropRegions { regions, jobs, was_poisoned } => {
                let work = Finish { drops: regions, cleanup: jobs, was_poisoned, ..Finish::default() };
                finish(FinishStep::DropRemains, work, output(&Change::default()))
            }
            // AlterTable passed its point of no return first, and committed last. So its commit is made up for here.
            StatementStep::DatanodeApplyRegions(decided) | StatementStep::UpdateMetadata(decided) => {
                let mut change = constraints.convert_change(decided.into_change(&state.catalog.snapshot()));
                let work = Finish { alters: std::mem::take(&mut change.regions), ..Finish::default() };
                let step = finish(FinishStep::ApplyRegions, work, output(&change));
                return Ok((ChangeProcedure::at(kind, step, state), Some(change).filter(|change| !change.is_empty())));
            }
        },
    };
    Ok((ChangeProcedure::at(kind, step, state), None))
}

impl Decided {
    /// The change, less its part in objects that were dropped or changed while it stood poisoned.
    fn into_change(self, catalog: &Catalog) -> Change {
        let OldPlanned { mut change, new_objects } = self.planned;
        let planned: BTreeMap<_, _> = change.tables().map(|table| (table.id, table.clone())).collect();
        let is_outdated =
            |id| planned.get(&id).zip(catalog.table_by_id(id)).is_some_and(|(new, now)| now.version >= new.version);
        let outdated: Vec<ObjectId> = planned.keys().filter(|id| is_outdated(**id)).map(|id| (*id).into()).collect();
        let stays =
            |id: ObjectId| (catalog.object(id).is_some() || new_objects.contains(&id)) && !outdated.contains(&id);
        change.edits.retain(|edit| stays(edit.object().id()));
        change.sequence_restarts.retain(|(id, _)| stays((*id).into()));
        let first_values: BTreeMap<_, _> = self.first_values.into_iter().collect();
        change.regions.retain_mut(|work| {
            let numbered = work.routes.iter().filter_map(|route| first_values.get_key_value(&route.region));
            work.first_values = numbered.map(|(region, values)| (*region, values.clone())).collect();
            let Some(table) = work.alter().map(|alter| alter.target.table).filter(|id| stays((*id).into())) else {
                return false;
            };
            work.table = planned.get(&table).map_or(&work.table, |table| &table.name).clone();
            true
        });
        change
    }
}

/// A live procedure no longer poisons its tables ahead of time. One that has ended leaves its work in its poisons.
fn convert_poisons(
    procedure: &mut StoredProcedure,
    converted: &ChangeProcedure,
    committed: Option<&Change>,
    catalog: &Catalog,
) {
    if procedure.is_live() {
        return procedure.poisons.clear();
    }
    let mut keys: BTreeMap<_, _> =
        converted.poison_keys_in_full().into_iter().map(|key| (key.key.clone(), key)).collect();
    let renames = committed
        .into_iter()
        .flat_map(Change::tables)
        .filter_map(|new| Some((&catalog.table_by_id(new.id)?.name, &new.name)));
    let renames: BTreeMap<_, _> =
        renames.map(|(old, new)| (metasrv_plan::table_key(old), metasrv_plan::table_key(new))).collect();
    for poison in &mut procedure.poisons {
        if let Some(key) = keys.remove(renames.get(&poison.key).unwrap_or(&poison.key)) {
            (poison.key, poison.remedy, poison.detail) = (key.key, key.remedy, key.detail);
        }
    }
}

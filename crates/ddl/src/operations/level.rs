//! Brings a region that has missed changes up to its table's version, with the rows that it has.
//!
//! History keeps what each change did to regions, so the region is taken through the same steps as the others. Where
//! history has lost a change, only the two schemas are left to go by: columns are matched by id.

use std::collections::BTreeMap;
use std::sync::Arc;

use metasrv_catalog::region::{ColumnSource, RegionAction, RegionChange, RegionSchema, RegionStep};
use metasrv_catalog::{Column, RegionWork, Route, Table};
use metasrv_procedure::{Context, Filter, ProcedureId, ProcedureInfo, StepError};
use metasrv_types::{DataType, Expr, RegionId};

use crate::change::Step;
use crate::common::{DUMP_VERSION, shell_word};
use crate::datanodes::{self, Answer, CallError, Work, change_id, refusal_of};
use crate::limits::MAX_REPLAYED_PROCEDURES;
use crate::state::TermState;

/// The committed changes of one table, by the version that each starts from.
pub(super) struct Missed(BTreeMap<u64, (ProcedureId, RegionWork)>);

impl Missed {
    /// Those from the version `oldest` on, as far as history has them.
    pub async fn read(context: &Context, table: &Table, oldest: u64) -> Result<Self, StepError> {
        let mut missed = Self(BTreeMap::new());
        // History lists a change under the name that the table had then.
        for subject in [Some(table.name.to_string()), None] {
            let mut filter = Filter::default();
            (filter.subject, filter.limit) = (subject, MAX_REPLAYED_PROCEDURES);
            for listed in context.procedures(&filter).await? {
                if let Ok(procedure) = context.procedure(listed.id).await {
                    missed.add(&procedure, table, oldest);
                }
                if (oldest..table.region_version).all(|version| missed.0.contains_key(&version)) {
                    return Ok(missed);
                }
            }
        }
        Ok(missed)
    }

    /// Only a change that has committed has the step Finish.
    fn add(&mut self, procedure: &ProcedureInfo, table: &Table, oldest: u64) {
        let step = procedure.detail.as_ref().and_then(|detail| detail.dump.read_any(1..=DUMP_VERSION).ok());
        let Some(Step::Finish { work: finish, .. }) = step else { return };
        for work in &finish.alters {
            let Some(alter) = work.alter().filter(|alter| alter.target.table == table.id) else { continue };
            if (oldest..alter.target.version).contains(&alter.from_version) {
                self.0.entry(alter.from_version).or_insert_with(|| (procedure.id, work.clone()));
            }
        }
    }
}

/// One region that is behind.
pub(super) struct Leveller<'a> {
    pub state: &'a TermState,
    pub table: &'a Table,
    pub route: Route,
    pub missed: &'a Missed,
}

impl Leveller<'_> {
    /// Takes the region from the schema `held` to at least the version `goal`.
    pub async fn run(&self, context: &mut Context, mut held: RegionSchema, goal: u64, lose_data: bool) -> Answer {
        let (Route { region, node }, from) = (self.route, held.version);
        let mut later = self.missed.0.range(from..goal).filter_map(|(_, (_, work))| work.alter());
        // The rows need not fit the changes that came before a TRUNCATE.
        let mut is_emptied = later.any(|change| change.truncates());
        if is_emptied {
            self.empty(context, &held).await?;
        }
        while held.version < goal {
            let known = self.missed.0.get(&held.version).and_then(|(id, work)| Some((*id, work, work.alter()?)));
            let (id, change, first_values) = match known {
                Some((id, work, change)) => {
                    // The parents that its foreign keys name have moved on since.
                    let change = RegionChange { references: None, ..RegionChange::clone(change) };
                    (change_id(id), Arc::new(change), work.first_values.as_slice())
                }
                None => (change_id(context.procedure_id()), Arc::new(self.by_schemas(&held, is_emptied)), &[][..]),
            };
            match refusal_of(self.change(context, &id, &change, first_values).await)? {
                None if known.is_none() && !is_emptied => context.warn(format!(
                    "history no longer has all the changes that region {region} missed. Its columns were matched by \
                     id, and any UPDATE, TRUNCATE or USING among those changes was not applied to its rows"
                )),
                None => {}
                Some(cause) if is_emptied => return Err(CallError::Refused(cause)),
                Some(cause) if lose_data => {
                    self.empty(context, &held).await?;
                    context.warn(format!("emptied region {region} on node {node}, since {cause}"));
                    is_emptied = true;
                    continue;
                }
                Some(cause) => {
                    return Err(CallError::Refused(format!(
                        "{cause}. The region has missed that change. Mend its rows in the engine and repair again, or \
                         give them up with: metasrv repair {} --lose-data",
                        shell_word(&self.table.name.to_string())
                    )));
                }
            }
            held = change.target.clone();
        }
        context.warn(format!("brought region {region} on node {node} from schema version {from} to {}", held.version));
        Ok(())
    }

    async fn empty(&self, context: &mut Context, held: &RegionSchema) -> Answer {
        let truncate = RegionChange {
            from_version: held.version,
            target: held.clone(),
            steps: vec![RegionStep::Truncate],
            references: None,
        };
        let id = format!("{}-truncate", change_id(context.procedure_id()));
        self.change(context, &id, &Arc::new(truncate), &[]).await
    }

    /// Stages the change first, so that a refusal leaves the region as it was.
    async fn change(
        &self,
        context: &mut Context,
        id: &str,
        change: &Arc<RegionChange>,
        first_values: &[(RegionId, Vec<i64>)],
    ) -> Answer {
        let work =
            |action| [Work { first_values, ..Work::new(&self.table.name, std::slice::from_ref(&self.route), action) }];
        loop {
            match datanodes::dispatch_for(self.state, context, id, &work(RegionAction::Prepare(change.clone()))).await {
                Ok(done) if done.values().any(|done| done.rows_left.is_some()) => {}
                Ok(_) => break,
                Err(refusal @ CallError::Refused(_)) => {
                    datanodes::dispatch_for(self.state, context, id, &work(RegionAction::Undo)).await?;
                    return Err(refusal);
                }
                Err(interrupted) => return Err(interrupted),
            }
        }
        datanodes::dispatch_for(self.state, context, id, &work(RegionAction::Apply(change.clone()))).await.map(drop)
    }

    /// One step to the table's schema. A new column takes its default, and a retyped one its old value, cast.
    fn by_schemas(&self, held: &RegionSchema, is_empty: bool) -> RegionChange {
        let source = |column: &Column| {
            let enum_of = |data_type: &DataType| data_type.enum_ref().map(|used| used.id);
            let expr = match held.column(column.id) {
                Some(old) if old.data_type == column.data_type => return None,
                Some(old) if enum_of(&old.data_type).is_some_and(|id| Some(id) == enum_of(&column.data_type)) => {
                    return None;
                }
                _ if is_empty => Expr::Null,
                Some(old) => Expr::Column(old.name.clone()),
                None => column.default.as_deref().filter(|default| default.sequences().is_empty())?.clone(),
            };
            let mut expr = expr.cast(column.data_type.unconstrained());
            expr.fold_now(self.state.now_micros());
            Some(ColumnSource { column: column.id, expr })
        };
        let (target, sources) = (self.table.region_schema(), self.table.columns.iter().filter_map(source).collect());
        let alter = RegionStep::Alter { schema: target.clone(), sources, serial_fills: Vec::new() };
        RegionChange { from_version: held.version, target, steps: vec![alter], references: None }
    }
}

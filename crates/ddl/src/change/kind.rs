//! The names under which a transaction and its steps are listed. They tell what it does, and choose no code.

use metasrv_catalog::job::JobWork;
use metasrv_catalog::{Change, TaskKind};
use strum::IntoEnumIterator;

use super::{FinishStep, StageStep, Step};
use crate::{Statement, TYPE_PREFIX};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// A lone statement, such as `CreateTable`.
    Statement(TaskKind),
    /// A lone statement, once its plan turns out to create a job, to replace one, or to fill new regions.
    CreateStreamJob,
    ReplaceStreamJob,
    RepartitionTable,
    Transaction,
}

impl Kind {
    pub fn all() -> impl Iterator<Item = Self> {
        TaskKind::iter().map(Self::Statement).chain([
            Self::CreateStreamJob,
            Self::ReplaceStreamJob,
            Self::RepartitionTable,
            Self::Transaction,
        ])
    }

    pub fn of(statements: &[Statement]) -> Self {
        if let [lone] = statements { Self::Statement(lone.task.kind()) } else { Self::Transaction }
    }

    pub fn for_change(self, change: &Change) -> Self {
        let drops = || change.regions.iter().any(|work| work.drops() || work.hides);
        match self {
            _ if change.repartition.is_some() => Self::RepartitionTable,
            Self::Statement(_) if change.replacements().next().is_some() && !drops() => Self::ReplaceStreamJob,
            Self::Statement(_) if change.jobs.iter().any(|work| matches!(work, JobWork::Create(_))) => {
                Self::CreateStreamJob
            }
            same => same,
        }
    }

    pub fn type_name(self) -> String {
        match self {
            Self::Statement(kind) => format!("{TYPE_PREFIX}{kind}"),
            Self::CreateStreamJob => format!("{TYPE_PREFIX}CreateStreamJob"),
            Self::ReplaceStreamJob => format!("{TYPE_PREFIX}ReplaceStreamJob"),
            Self::RepartitionTable => format!("{TYPE_PREFIX}RepartitionTable"),
            Self::Transaction => format!("{TYPE_PREFIX}Transaction"),
        }
    }

    pub fn step_name(self, step: &Step) -> &'static str {
        let creates = matches!(self, Self::Statement(TaskKind::CreateTable) | Self::CreateStreamJob);
        match step {
            Step::Plan { .. } => "Prepare",
            Step::CountRows { .. } => "DatanodeCountRows",
            Step::Stage(StageStep::CreateRegions, _) if self != Self::CreateStreamJob => "DatanodeCreateRegions",
            Step::Stage(StageStep::CreateRegions | StageStep::PrepareRegions, _) => "DatanodePrepareRegions",
            Step::Stage(StageStep::BuildActors, _) => "BuildActors",
            Step::Stage(StageStep::CopyRows, _) => "DatanodeCopyRows",
            Step::Commit(planned) if planned.change.replacements().next().is_some() => "Barrier",
            Step::Commit(_) if creates => "CreateMetadata",
            Step::Commit(_) => "UpdateMetadata",
            Step::Finish { step: FinishStep::ApplyRegions, .. } => "DatanodeApplyRegions",
            Step::Finish { step: FinishStep::StartActors, .. } => "StartActors",
            Step::Finish { work, .. } if work.only_retires() => "DropOldActors",
            Step::Finish { .. } => "DatanodeDropRegions",
        }
    }
}

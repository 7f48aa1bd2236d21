//! The names and meaning of procedure states.

use crate::v1::ProcedureState;

impl ProcedureState {
    /// Every state that a procedure can be in, live ones first.
    pub const ALL: &[Self] = &[
        Self::Queued,
        Self::Running,
        Self::Retrying,
        Self::RollingBack,
        Self::Paused,
        Self::Done,
        Self::Failed,
        Self::RolledBack,
        Self::Partial,
        Self::Poisoned,
        Self::Abandoned,
    ];

    /// The name that people and scripts see, such as `rolled_back`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "unknown",
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Retrying => "retrying",
            Self::RollingBack => "rolling_back",
            Self::Paused => "paused",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::RolledBack => "rolled_back",
            Self::Partial => "partial",
            Self::Poisoned => "poisoned",
            Self::Abandoned => "abandoned",
        }
    }

    /// The inverse of [`name`](Self::name), in any letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|state| state.name().eq_ignore_ascii_case(name))
    }

    /// Whether the procedure has ended.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::RolledBack | Self::Partial | Self::Poisoned | Self::Abandoned)
    }
}

//! Who may call what, on servers and datanodes alike. A method that is not listed is refused to everyone.

use std::fmt;

use axum::http::Method;

use self::Access::{Admin, AnyRole, Anyone, Metrics, Node, Read, Write};

/// What a token is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Admin,
    ReadWrite,
    ReadOnly,
    Metrics,
    Node,
}

/// Who is let in. An admin always is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Even without a token.
    Anyone,
    Metrics,
    /// Every role that makes calls, which leaves out `metrics`.
    AnyRole,
    Read,
    Write,
    Node,
    Admin,
}

const METHODS: &[(&str, Access)] = &[
    ("/grpc.health.v1.Health/Check", Anyone),
    ("/grpc.health.v1.Health/Watch", Anyone),
    ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", AnyRole),
    ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", AnyRole),
    // Servers
    ("/metasrv.v1.CatalogService/Dump", Read),
    ("/metasrv.v1.CatalogService/GetTable", Read),
    ("/metasrv.v1.CatalogService/ListDatabases", Read),
    ("/metasrv.v1.CatalogService/ListRegions", Read),
    ("/metasrv.v1.CatalogService/ListSchemas", Read),
    ("/metasrv.v1.CatalogService/ListTables", Read),
    ("/metasrv.v1.CatalogService/ReserveSequenceValues", Write),
    ("/metasrv.v1.CatalogService/Verify", Read),
    ("/metasrv.v1.CatalogService/WatchCatalog", Read),
    ("/metasrv.v1.ClusterService/DrainNode", Admin),
    ("/metasrv.v1.ClusterService/Follow", Admin),
    ("/metasrv.v1.ClusterService/FollowCatalog", Admin),
    ("/metasrv.v1.ClusterService/Freeze", Admin),
    ("/metasrv.v1.ClusterService/GetLeader", AnyRole),
    ("/metasrv.v1.ClusterService/Heartbeat", Node),
    ("/metasrv.v1.ClusterService/ListNodes", AnyRole),
    ("/metasrv.v1.ClusterService/ListServers", Read),
    ("/metasrv.v1.ClusterService/MigrateRegion", Admin),
    ("/metasrv.v1.ClusterService/PlanRebalance", Read),
    ("/metasrv.v1.ClusterService/Rebalance", Admin),
    ("/metasrv.v1.ClusterService/RemoveNode", Admin),
    ("/metasrv.v1.ClusterService/ResignLeader", Admin),
    ("/metasrv.v1.ClusterService/UndrainNode", Admin),
    ("/metasrv.v1.ClusterService/Unfreeze", Admin),
    ("/metasrv.v1.ConsoleService/GetPage", Read),
    ("/metasrv.v1.DdlService/Execute", Admin),
    ("/metasrv.v1.DdlService/ExecuteSql", Admin),
    ("/metasrv.v1.DdlService/Repair", Admin),
    ("/metasrv.v1.FleetService/AddShard", Admin),
    ("/metasrv.v1.FleetService/ListMigrations", Read),
    ("/metasrv.v1.FleetService/ListShards", Read),
    ("/metasrv.v1.FleetService/RemoveShard", Admin),
    ("/metasrv.v1.FleetService/RepairFleet", Admin),
    ("/metasrv.v1.JobService/GetJob", Read),
    ("/metasrv.v1.JobService/ListJobs", Read),
    ("/metasrv.v1.JobService/SnapshotJob", Admin),
    ("/metasrv.v1.ProcedureService/AbandonProcedure", Admin),
    ("/metasrv.v1.ProcedureService/CancelProcedure", Admin),
    ("/metasrv.v1.ProcedureService/ClearPoison", Admin),
    ("/metasrv.v1.ProcedureService/SubmitProcedure", Admin),
    ("/metasrv.v1.ProcedureService/ExportProcedures", Read),
    ("/metasrv.v1.ProcedureService/GetProcedure", Read),
    ("/metasrv.v1.ProcedureService/ListLocks", Read),
    ("/metasrv.v1.ProcedureService/ListPoisons", Read),
    ("/metasrv.v1.ProcedureService/ListProcedures", Read),
    ("/metasrv.v1.ProcedureService/PauseProcedure", Admin),
    ("/metasrv.v1.ProcedureService/ResumeProcedure", Admin),
    ("/metasrv.v1.ProcedureService/RetryProcedure", Admin),
    ("/metasrv.v1.ProcedureService/WaitProcedure", Read),
    ("/metasrv.v1.ProcedureService/WatchProcedures", Read),
    ("/metasrv.v1.RecoveryService/AcceptStorage", Admin),
    ("/metasrv.v1.RecoveryService/AdoptTable", Admin),
    ("/metasrv.v1.RecoveryService/Backup", Admin),
    ("/metasrv.v1.RecoveryService/DropRegions", Admin),
    ("/metasrv.v1.RecoveryService/ResumeJob", Admin),
    ("/metasrv.v1.RowRulesService/GetRowRules", Node),
    // Datanodes
    ("/metasrv.v1.ActorService/DescribeSource", Admin),
    ("/metasrv.v1.ActorService/Execute", Admin),
    ("/metasrv.v1.ActorService/ListActors", Admin),
    ("/metasrv.v1.RegionKeyService/FindKeys", Node),
    ("/metasrv.v1.RegionMoveService/Execute", Admin),
    ("/metasrv.v1.RegionMoveService/Fetch", Node),
    ("/metasrv.v1.RegionMoveService/Measure", Node),
    ("/metasrv.v1.RegionService/ExchangeMarks", Admin),
    ("/metasrv.v1.RegionService/Execute", Admin),
    ("/metasrv.v1.RegionService/Identify", Read),
    ("/metasrv.v1.RegionService/Inspect", Read),
    ("/metasrv.v1.RegionService/PutRows", Write),
    ("/metasrv.v1.RegionService/ScanRows", Read),
    ("/metasrv.v1.RegionStreamService/Access", Node),
    ("/metasrv.v1.ShardService/Execute", Admin),
];

impl Access {
    pub(crate) fn of_method(path: &str) -> Option<Self> {
        METHODS.iter().find(|(listed, _)| *listed == path).map(|(_, access)| *access)
    }

    pub(crate) fn of_page(method: &Method, path: &str) -> Self {
        match (method, path) {
            (&Method::GET | &Method::HEAD, "/health" | "/ready") => Anyone,
            (&Method::GET | &Method::HEAD, "/metrics") => Metrics,
            (&Method::GET | &Method::HEAD, _) => Read,
            _ => Admin,
        }
    }

    pub(crate) fn admits(self, role: Role) -> bool {
        match role {
            Role::Admin => true,
            Role::ReadWrite => matches!(self, Anyone | Metrics | AnyRole | Read | Write),
            Role::ReadOnly => matches!(self, Anyone | Metrics | AnyRole | Read),
            Role::Metrics => matches!(self, Anyone | Metrics),
            Role::Node => matches!(self, Anyone | AnyRole | Node),
        }
    }

    /// The least role that is let in.
    pub(crate) fn needs(self) -> Role {
        match self {
            Anyone | Metrics => Role::Metrics,
            AnyRole | Read => Role::ReadOnly,
            Write => Role::ReadWrite,
            Node => Role::Node,
            Admin => Role::Admin,
        }
    }
}

impl Role {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "admin" => Some(Self::Admin),
            "read-only" | "read_only" | "readonly" => Some(Self::ReadOnly),
            "read-write" | "read_write" | "readwrite" => Some(Self::ReadWrite),
            "metrics" => Some(Self::Metrics),
            "node" => Some(Self::Node),
            _ => None,
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Admin => "admin",
            Self::ReadWrite => "read-write",
            Self::ReadOnly => "read-only",
            Self::Metrics => "metrics",
            Self::Node => "node",
        })
    }
}

//! FleetService, and SQL for a fleet.

use std::sync::Arc;

use async_trait::async_trait;
use metasrv_catalog::fleet::ShardScript;
use metasrv_catalog::job::Connection;
use metasrv_ddl::{Difference, Direction, FleetRequest, Manner, Migration, Standing};
use metasrv_proto::v1;
use metasrv_proto::v1::finding::Kind;
use metasrv_proto::v1::fleet_service_server::FleetService;
use tonic::Request;

use super::api::{Api, Reply, Stream};
use super::refusal::{Result, invalid};
use super::script::{Problems, check_file_name};
use super::submit::read_options;
use super::view;
use crate::leadership::LeaderServices;
use crate::limits::INLINE_REQUEST_BYTES;

#[async_trait]
impl FleetService for Api {
    type ListShardsStream = Stream<v1::ListShardsResponse>;
    type ListMigrationsStream = Stream<v1::ListMigrationsResponse>;

    async fn add_shard(&self, request: Request<v1::AddShardRequest>) -> Reply<v1::SubmitResponse> {
        let v1::AddShardRequest { database, name, url, password_secret, schema, options } = request.into_inner();
        let connection = Connection { url, password_secret };
        self.submit(options, |leader, origin| async move {
            leader.add_shard(database, name, connection, schema, origin).await
        })
        .await
    }

    async fn remove_shard(&self, request: Request<v1::RemoveShardRequest>) -> Reply<v1::SubmitResponse> {
        let v1::RemoveShardRequest { database, name, options } = request.into_inner();
        self.submit(options, |leader, origin| async move { leader.remove_shard(database, name, origin).await }).await
    }

    async fn repair_fleet(&self, request: Request<v1::RepairFleetRequest>) -> Reply<v1::SubmitResponse> {
        let v1::RepairFleetRequest { database, adopt, options } = request.into_inner();
        self.submit(options, |leader, origin| async move { leader.repair_fleet(database, adopt, origin).await }).await
    }

    async fn list_shards(&self, request: Request<v1::ListShardsRequest>) -> Reply<Self::ListShardsStream> {
        let database = request.into_inner().database;
        self.stream(|services, sink| async move {
            for database in if database.is_empty() { services.leader.fleets()? } else { vec![database] } {
                let status = services.leader.fleet_status(&database).await?;
                let shards = status.shards.iter().cloned().map(|shard| v1::Shard {
                    database: database.clone(),
                    name: shard.name,
                    url: shard.url,
                    schema: shard.schema,
                    state: shard.standing.name().into(),
                    version: shard.version,
                    position: shard.position,
                    detail: shard.detail,
                });
                sink.send_pages(shards, |shards| v1::ListShardsResponse { shards }).await?;
            }
            Ok(())
        })
        .await
    }

    async fn list_migrations(&self, request: Request<v1::ListMigrationsRequest>) -> Reply<Self::ListMigrationsStream> {
        let database = request.into_inner().database;
        self.stream(|services, sink| async move {
            let all = services.leader.read(|catalog, _| catalog.databases().map(|it| it.name.clone()).collect())?;
            for database in if database.is_empty() { all } else { vec![database] } {
                let migrations = services.leader.migrations(&database)?.into_iter().map(|info| v1::AppliedMigration {
                    database: database.clone(),
                    version: info.migration.version,
                    file: info.migration.file,
                    checksum: info.migration.checksum,
                    state: info.state.into(),
                    applied_at: Some(view::timestamp(info.at_ms)),
                    by: info.by,
                    procedure_id: info.procedure.to_string(),
                    repeatable: info.migration.direction == Direction::Repeat,
                });
                sink.send_pages(migrations, |migrations| v1::ListMigrationsResponse { migrations }).await?;
            }
            Ok(())
        })
        .await
    }
}

impl Api {
    pub(super) async fn run_on_fleet(
        &self,
        services: Arc<LeaderServices>,
        mut request: v1::ExecuteSqlRequest,
    ) -> Result<v1::ExecuteResponse> {
        let (origin, wait) = read_options(request.options.take())?;
        let (manner, later_files) = match (request.rollout, request.rehearsal) {
            (Some(_), Some(_)) => return Err(invalid("a rehearsal is rolled back, so it cannot be a rollout")),
            (Some(v1::Rollout { canary, wave }), None) => {
                (Manner::Rolling { canary, wave: wave.max(1) as usize }, Vec::new())
            }
            (None, Some(rehearsal)) => (Manner::Rehearse, rehearsal.later_files),
            (None, None) => (Manner::Atomic, Vec::new()),
        };
        let migration = request.migration.filter(|_| manner != Manner::Rehearse).map(migration);
        let is_baseline = migration.as_ref().is_some_and(|it| it.direction == Direction::Baseline);
        let first =
            v1::SqlFile { file_name: request.file_name, sql: if is_baseline { String::new() } else { request.sql } };
        let files: Vec<_> = [first].into_iter().chain(later_files).collect();
        let bytes = files.iter().map(|file| file.sql.len()).sum();
        let read = async move { split(&files, request.no_transaction, request.list_problems) };
        let read = if bytes > INLINE_REQUEST_BYTES { self.heavy_jobs.run(bytes, read).await } else { read.await };
        let (scripts, sql) = match read? {
            Split::Scripts(scripts, sql) => (scripts, sql),
            Split::Refused(problems) => return Ok(v1::ExecuteResponse { problems, ..Default::default() }),
        };
        if request.dry_run {
            let statements = scripts.into_iter().flat_map(|script| script.statements);
            let plan =
                statements.map(|it| v1::PlannedStatement { line: it.line, summary: it.shown, ..Default::default() });
            let warnings = vec!["a dry run on a fleet checks nothing and finds no loss of data. Use --rehearse".into()];
            return Ok(v1::ExecuteResponse { plan: plan.collect(), warnings, ..Default::default() });
        }
        let change =
            FleetRequest { database: request.database, scripts, migration, manner, more_follow: request.more_follow };
        let id = services.leader.change_fleet(change, sql, origin).await?;
        let procedure = wait.on(services.leader.procedures(), id).await?;
        let (warnings, procedure) = (procedure.warnings.clone(), Some(view::procedure(&procedure)));
        Ok(v1::ExecuteResponse { procedure, warnings, ..Default::default() })
    }
}

enum Split {
    /// With the text as history may keep it.
    Scripts(Vec<ShardScript>, String),
    Refused(Vec<v1::Problem>),
}

fn split(files: &[v1::SqlFile], is_stepwise: bool, lists_problems: bool) -> Result<Split> {
    let (mut scripts, mut kept) = (Vec::new(), Vec::new());
    for v1::SqlFile { file_name, sql } in files {
        check_file_name(file_name)?;
        match metasrv_sql::split_for_shards(sql, file_name) {
            Ok((script, sql)) => {
                scripts.push(ShardScript { is_stepwise: script.is_stepwise || is_stepwise, ..script });
                kept.push(sql);
            }
            // A listed problem does not name its file.
            Err(problem) => {
                return Problems::of(file_name, problem)
                    .report(lists_problems && scripts.is_empty())
                    .map(Split::Refused);
            }
        }
    }
    Ok(Split::Scripts(scripts, kept.join("\n")))
}

pub(super) fn migration(message: v1::Migration) -> Migration {
    let direction = match message.direction() {
        v1::migration::Direction::Baseline => Direction::Baseline,
        v1::migration::Direction::Down => Direction::Down,
        v1::migration::Direction::Repeat => Direction::Repeat,
        _ => Direction::Up,
    };
    let v1::Migration { version, file, checksum, after, .. } = message;
    Migration { version, file, checksum, direction, after }
}

pub(super) fn finding(Difference { database, shard, standing, object, detail }: Difference) -> v1::Finding {
    let kind = match standing {
        Standing::Behind => Kind::ShardBehind,
        Standing::Ahead => Kind::ShardAhead,
        Standing::Unreachable(_) => Kind::Unreachable,
        Standing::Current | Standing::Unknown | Standing::Drifted => Kind::Drifted,
    };
    v1::Finding { kind: kind.into(), database, shard, object, detail, ..Default::default() }
}

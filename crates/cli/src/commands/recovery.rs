//! `backup` and `restore`, and what follows a restore: `repair --adopt`, `region drop`, `job resume` and `accept`.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use clap::Args;
use metasrv_client::v1::{AcceptStorageRequest, AdoptTableRequest, DropRegionsRequest, Name, ResumeJobRequest};
use metasrv_ddl::procedure::Clock;
use metasrv_ddl::{BACKUP_SIGNATURE, BackupError, BackupSummary, check_backup, restore_backup};
use metasrv_kv::Store;
use serde_json::json;
use tokio::time::Instant;

use super::follow::start_and_follow;
use super::{Context, reach};
use crate::args::{Global, SubmitArgs};
use crate::error::{Error, Result};
use crate::limits::BACKUP_ATTEMPTS;
use crate::output::{Output, count, note, one_line};
use crate::services::store_error;
use crate::signals::stop_requests;

#[derive(Args)]
pub(crate) struct RestoreArgs {
    /// What `metasrv backup` wrote
    file: PathBuf,
    /// The empty store to fill: sqlite:FILE, postgres://USER@HOST/DATABASE or etcd://ADDR[,ADDR...][/PREFIX]
    #[arg(long, env = "METASRV_STORE", hide_env_values = true)]
    store: String,
}

#[derive(Args)]
pub(crate) struct RepairArgs {
    /// Without one, the fleet that --db names
    pub(super) table: Option<String>,
    /// Take what the datanodes or the shards hold as the truth, as after a restore, and change the catalog
    #[arg(long)]
    pub(super) adopt: bool,
    /// Give the table, which must be empty or not exist, the orphan regions of this table id, as verify shows it
    #[arg(long, value_name = "TABLE_ID", requires = "adopt", requires = "table")]
    from: Option<u64>,
    /// Empty a region that has missed changes, if its rows do not fit them
    #[arg(long, conflicts_with = "adopt", requires = "table")]
    pub(super) lose_data: bool,
    #[command(flatten)]
    pub(super) submit: SubmitArgs,
}

#[derive(Args)]
pub(crate) struct DropRegionsArgs {
    #[arg(value_name = "REGION", required = true)]
    regions: Vec<u64>,
    #[command(flatten)]
    submit: SubmitArgs,
}

#[derive(Args)]
pub(crate) struct ResumeJobArgs {
    name: String,
    #[command(flatten)]
    submit: SubmitArgs,
}

/// The file takes its name only once it is whole, checked and on disk. Only its owner may read it.
pub(super) async fn backup(context: &Context, path: &Path) -> Result {
    let failed = |cause: &dyn Display| Error::failed(format!("cannot write the backup {}: {cause}", path.display()));
    if path == Path::new("-") {
        return Err(Error::usage("a backup goes to a file, not to standard output. Name one"));
    }
    require_replaceable(path).map_err(|error| failed(&error))?;
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let stop = stop_requests()?;
    let mut file =
        tempfile::Builder::new().prefix(".metasrv-backup-").tempfile_in(folder).map_err(|error| failed(&error))?;
    let downloaded = stop.run_until_cancelled(context.read(download(context, file.as_file_mut()))).await;
    downloaded.ok_or_else(|| failed(&"it was interrupted"))??.map_err(|error| failed(&error))?;

    file.as_file().sync_all().and_then(|()| file.rewind()).map_err(|error| failed(&error))?;
    let summary = check_backup(BufReader::new(file.as_file())).map_err(|error| failed(&error))?;
    file.persist(path).map_err(|error| failed(&error))?;
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(|error| failed(&error))?;
    print(&context.output, "wrote", path, &summary)
}

/// An earlier backup is replaced, and no other file.
fn require_replaceable(path: &Path) -> io::Result<()> {
    let mut start = Vec::new();
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Ok(found) if !found.is_file() => return Err(io::Error::other("it is not a plain file. Name one")),
        _ => File::open(path)?.take(BACKUP_SIGNATURE.len() as u64).read_to_end(&mut start)?,
    };
    match BACKUP_SIGNATURE.as_bytes().starts_with(&start) {
        true => Ok(()),
        false => Err(io::Error::other("the file exists, and is not a backup. Name another")),
    }
}

/// Starts over if the leader is lost midway. The inner error is the file's.
async fn download(context: &Context, file: &mut File) -> metasrv_client::Result<io::Result<()>> {
    let mut attempts = 1;
    let mut backup = context.client.backup().await?;
    loop {
        let written = match backup.next().await {
            Ok(Some(bytes)) => file.write_all(&bytes),
            Ok(None) => return Ok(Ok(())),
            Err(metasrv_client::Error::Unreachable { .. }) if attempts < BACKUP_ATTEMPTS => {
                attempts += 1;
                backup = context.client.backup().await?;
                file.set_len(0).and_then(|()| file.rewind())
            }
            Err(error) => return Err(error),
        };
        if written.is_err() {
            return Ok(written);
        }
    }
}

pub(crate) async fn restore(
    RestoreArgs { file: path, store }: RestoreArgs,
    global: &Global,
    output: &Output,
) -> Result {
    global.credentials.check_store(&store)?;
    let failed = |cause: &dyn Display| format!("cannot restore {}: {cause}", path.display());
    let file = File::open(&path).map_err(|error| Error::failed(failed(&error)))?;
    let clock = Clock::new(SystemTime::now);
    let summary = tokio::select! {
        summary = restore_backup(BufReader::new(file), Store::open(&store), &clock) => summary,
        () = reach(global.timeout.map(|timeout| Instant::now() + timeout)) => {
            return Err(Error::unfinished(failed(&"--timeout has passed. Check the store, and run this again")));
        }
    };
    let summary = summary.map_err(|error| match error {
        BackupError::Store { .. } => store_error(&store, failed(&error)),
        _ => Error::failed(failed(&error)),
    })?;
    print(output, "restored", &path, &summary)?;
    note("Start the servers on this store, and every datanode. Then see what has changed since with: metasrv verify");
    Ok(())
}

fn print(output: &Output, verb: &str, path: &Path, summary: &BackupSummary) -> Result {
    let BackupSummary { cluster_id, taken_ms, tables, keys } = summary;
    let taken = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(*taken_ms)).to_string();
    let file = path.display().to_string();
    let item = json!({ "file": file, "cluster_id": cluster_id, "taken": taken, "tables": tables, "keys": keys });
    let text = format!("{verb} {file}: {} of cluster {cluster_id}, as of {taken}", count(tables, "table"));
    output.item(&item, one_line(&text))
}

pub(super) async fn adopt(context: &Context, table: &str, args: RepairArgs) -> Result {
    let (table, from_table_id) = (Some(Name::from(&context.table_name(table)?)), args.from);
    let request = |options| AdoptTableRequest { table, from_table_id, options: Some(options) };
    start_and_follow(context, args.submit, async |options| context.client.adopt_table(request(options)).await).await
}

/// Without a node it is the store that is accepted.
pub(super) async fn accept(context: &Context, node_id: Option<u64>, submit: SubmitArgs) -> Result {
    let request = |options| AcceptStorageRequest { node_id, options: Some(options) };
    start_and_follow(context, submit, async |options| context.client.accept_storage(request(options)).await).await
}

pub(super) async fn drop_regions(context: &Context, DropRegionsArgs { regions, submit }: DropRegionsArgs) -> Result {
    let request = |options| DropRegionsRequest { region_ids: regions, options: Some(options) };
    start_and_follow(context, submit, async |options| context.client.drop_regions(request(options)).await).await
}

pub(super) async fn resume_job(context: &Context, args: ResumeJobArgs) -> Result {
    let name = Some(Name::from(&context.table_name(&args.name)?));
    let send = async |options| context.client.resume_job(ResumeJobRequest { name, options: Some(options) }).await;
    start_and_follow(context, args.submit, send).await
}

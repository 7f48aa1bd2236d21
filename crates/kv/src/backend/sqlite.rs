//! The embedded back end: one SQLite file, written by one thread of one process.
//!
//! A file lock keeps other processes out, so leases live in memory and a restarted server leads at once. Only the term
//! counter and the keys are stored.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags, params};
use snafu::ensure;
use tokio::sync::oneshot;

use super::election::Election;
use super::{Backend, Claim, Keys, Leader, Lease, LeaseId, Page, Read, Transaction, View, prefix_end};
use crate::error::{Error, Result, TermEndedSnafu};
use crate::limits::{FILE_LOCK_WAIT, FIRST_RETRY_DELAY};

const FORMAT: i64 = 1;
/// "mskv", in the file's header.
const APPLICATION_ID: i64 = 0x6d73_6b76;

type Job = Box<dyn FnOnce(&mut Database) + Send>;
type Reason = Box<dyn std::error::Error + Send + Sync>;

pub(crate) struct SqliteBackend {
    path: PathBuf,
    election: Election,
    jobs: mpsc::Sender<Job>,
}

impl SqliteBackend {
    pub async fn open(path: &Path) -> Result<Self> {
        let unusable = |reason: Reason| Error::Unusable {
            store: format!("sqlite:{}", path.display()),
            reason: reason.to_string(),
        };
        let (jobs, queue) = mpsc::channel::<Job>();
        let (opened, outcome) = oneshot::channel();
        let file = path.to_owned();
        let serve = move || match Database::open(&file) {
            Ok(mut database) => {
                let _ = opened.send(Ok(database.applied.0));
                queue.into_iter().for_each(|job| job(&mut database));
            }
            Err(reason) => drop(opened.send(Err(reason))),
        };
        std::thread::Builder::new().name("kv-sqlite".into()).spawn(serve).map_err(|error| unusable(error.into()))?;
        let term = outcome.await.map_err(|error| unusable(error.into()))?.map_err(unusable)?;
        Ok(Self { path: path.to_owned(), election: Election::after_term(term), jobs })
    }

    async fn run<T: Send + 'static>(&self, job: impl FnOnce(&mut Database) -> Result<T> + Send + 'static) -> Result<T> {
        let (done, outcome) = oneshot::channel();
        // If the thread is gone the job is dropped, which the receiver reports.
        let _ = self.jobs.send(Box::new(move |database| drop(done.send(job(database)))));
        outcome.await.map_err(|_| Error::unavailable(format!("the thread of {} has stopped", self.path.display())))?
    }
}

#[async_trait]
impl Backend for SqliteBackend {
    async fn leader(&self) -> Result<Option<Leader>> {
        Ok(self.election.leader())
    }

    async fn vacancy(&self) -> Result<bool> {
        Ok(self.election.vacancy().await)
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        Ok(self.election.grant(ttl))
    }

    async fn elect(&self, lease: LeaseId, address: &str) -> Result<Option<u64>> {
        let Some(term) = self.election.elect(lease, address) else { return Ok(None) };
        self.run(move |database| database.begin_term(term)).await?;
        Ok(Some(term))
    }

    async fn renew(&self, claim: Claim) -> Result<()> {
        self.election.renew(claim)
    }

    async fn release(&self, lease: LeaseId) -> Result<()> {
        self.election.release(lease);
        Ok(())
    }

    async fn depose(&self, term: u64) -> Result<()> {
        self.election.depose(term);
        Ok(())
    }

    async fn commit(&self, claim: Claim, transaction: &Arc<Transaction>) -> Result<()> {
        self.election.check(claim)?;
        let transaction = transaction.clone();
        self.run(move |database| database.commit(claim, &transaction)).await
    }

    async fn read(&self, claim: Claim, read: &Read) -> Result<Option<Page>> {
        self.election.check(claim)?;
        let read = read.clone();
        self.run(move |database| database.read(claim, &read)).await
    }

    async fn peek(&self, keys: &Keys) -> Result<Page> {
        let keys = keys.clone();
        self.run(move |database| select(&database.connection, &keys).map_err(|error| database.failure(error))).await
    }

    async fn pass_term(&self, claim: Claim, term: u64) -> Result<()> {
        self.election.pass_term(claim, term)?;
        self.run(move |database| {
            let update = database.connection.execute("UPDATE election SET term = max(term, ?1)", [term.cast_signed()]);
            update.map(drop).map_err(|error| database.failure(error))
        })
        .await
    }
}

struct Database {
    path: PathBuf,
    connection: Connection,
    /// The stored term, and the sequence number of its last transaction. No resend outlives the process.
    applied: (u64, u64),
    /// Declared last, so that it is released after the connection has closed.
    _lock: File,
}

impl Database {
    fn open(path: &Path) -> Result<Self, Reason> {
        let path = create_file(path)?;
        let lock = lock(&path)?;
        let connection = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        let is_new = check_format(&connection)?;
        make_private(&path);
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")?;
        if is_new {
            connection.execute_batch(&format!(
                "BEGIN;
                 CREATE TABLE entry (key BLOB PRIMARY KEY NOT NULL, value BLOB NOT NULL) STRICT;
                 CREATE TABLE election (term INTEGER NOT NULL) STRICT;
                 INSERT INTO election VALUES (0);
                 PRAGMA application_id = {APPLICATION_ID};
                 PRAGMA user_version = {FORMAT};
                 COMMIT"
            ))?;
        }
        let term: i64 = connection.query_row("SELECT term FROM election", [], |row| row.get(0))?;
        Ok(Self { path, connection, applied: (term.try_into()?, 0), _lock: lock })
    }

    fn failure(&self, error: rusqlite::Error) -> Error {
        let place = self.path.display();
        match error.sqlite_error_code() {
            Some(rusqlite::ErrorCode::DatabaseCorrupt) | None => {
                Error::Corrupt { key: place.to_string(), reason: error.to_string() }
            }
            Some(_) => Error::unavailable(format!("{place}: {error}")),
        }
    }

    fn begin_term(&mut self, term: u64) -> Result<()> {
        if term > self.applied.0 {
            let update = self.connection.execute("UPDATE election SET term = ?1", [term.cast_signed()]);
            update.map_err(|error| self.failure(error))?;
            self.applied = (term, 0);
        }
        Ok(())
    }

    fn commit(&mut self, claim: Claim, transaction: &Transaction) -> Result<()> {
        // The claim was checked before this job was queued, and an election may have overtaken it.
        ensure!(claim.term == self.applied.0, TermEndedSnafu);
        if transaction.sequence > self.applied.1 {
            write(&mut self.connection, transaction).map_err(|error| self.failure(error))?;
            self.applied.1 = transaction.sequence;
        }
        Ok(())
    }

    fn read(&self, claim: Claim, read: &Read) -> Result<Option<Page>> {
        ensure!(claim.term == self.applied.0, TermEndedSnafu);
        let page = match &read.view {
            View::Latest => select(&self.connection, &read.keys),
            View::Pin => self.pin(&read.keys),
            View::At(snapshot) => match snapshot.downcast_ref::<Mutex<Connection>>() {
                Some(connection) => select(&connection.lock(), &read.keys),
                None => return Ok(None),
            },
        };
        page.map(Some).map_err(|error| self.failure(error))
    }

    /// A snapshot is a connection of its own, left inside a read transaction.
    fn pin(&self, keys: &Keys) -> rusqlite::Result<Page> {
        let connection = Connection::open_with_flags(&self.path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        connection.execute_batch("BEGIN")?;
        let page = select(&connection, keys)?;
        Ok(Page { snapshot: Some(Arc::new(Mutex::new(connection))), ..page })
    }
}

/// Returns the file's one true path, so that every name for it leads to the same lock.
fn create_file(path: &Path) -> Result<PathBuf, Reason> {
    if path.is_dir() {
        return Err(format!("it is a folder. Name a file, such as sqlite:{}", path.join("meta.db").display()).into());
    }
    // An existing file is not opened here: closing it would drop the POSIX locks that SQLite holds in this process.
    if !path.exists() {
        path.parent().map_or(Ok(()), |folder| DirBuilder::new().recursive(true).mode(0o700).create(folder))?;
        File::options().append(true).create(true).mode(0o600).open(path)?;
    }
    Ok(path.canonicalize()?)
}

fn sibling(database: &Path, suffix: &str) -> PathBuf {
    [database.as_os_str(), suffix.as_ref()].join(std::ffi::OsStr::new("")).into()
}

/// An earlier release left the files open to every user. SQLite gives the files that it makes the database's mode.
fn make_private(database: &Path) {
    for path in ["", "-wal", "-shm", "-lock"].map(|suffix| sibling(database, suffix)) {
        let is_open = path.metadata().is_ok_and(|file| file.permissions().mode() & 0o007 != 0);
        if is_open && let Err(error) = fs::set_permissions(&path, Permissions::from_mode(0o600)) {
            tracing::warn!("{} is open to other users, and its mode cannot be changed: {error}", path.display());
        }
    }
}

/// Waits a moment for the lock, since a server that was just stopped may still be closing the file.
fn lock(database: &Path) -> Result<File, Reason> {
    let path = sibling(database, "-lock");
    let mut file = File::options().write(true).create(true).truncate(false).open(&path)?;
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => break,
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) if started.elapsed() < FILE_LOCK_WAIT => {
                std::thread::sleep(FIRST_RETRY_DELAY)
            }
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(&path).ok().and_then(|text| text.parse::<u32>().ok());
                let holder = pid.map(|pid| format!(" (process {pid})")).unwrap_or_default();
                let advice = "Stop that one, or use a postgres:// or etcd:// store to run several";
                return Err(format!("it is in use by another server{holder}. {advice}").into());
            }
        }
    }
    file.set_len(0)?;
    write!(file, "{}", std::process::id())?;
    Ok(file)
}

/// Returns whether the file is still empty. Changes nothing, since the file may be somebody else's.
fn check_format(connection: &Connection) -> Result<bool, Reason> {
    let header = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
                  FROM pragma_application_id, pragma_user_version";
    let not_ours = || "the file is not a metasrv store. Name a new file, or one that metasrv made".into();
    match connection.query_row(header, [], |row| <(i64, i64, i64)>::try_from(row)) {
        Ok((0, 0, 0)) => Ok(true),
        Ok((APPLICATION_ID, FORMAT, _)) => Ok(false),
        Ok((APPLICATION_ID, format, _)) if format > FORMAT => Err(super::newer_format(format, FORMAT).into()),
        Ok(_) => Err(not_ours()),
        Err(error) if error.sqlite_error_code() == Some(rusqlite::ErrorCode::NotADatabase) => Err(not_ours()),
        Err(error) => Err(error.into()),
    }
}

fn write(connection: &mut Connection, transaction: &Transaction) -> rusqlite::Result<()> {
    let writing = connection.transaction()?;
    {
        let mut put = writing
            .prepare_cached("INSERT INTO entry VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = excluded.value")?;
        let mut delete = writing.prepare_cached("DELETE FROM entry WHERE key = ?1")?;
        for (key, value) in &transaction.ops {
            match value {
                Some(value) => put.execute([key.as_bytes(), value])?,
                None => delete.execute([key.as_bytes()])?,
            };
        }
    }
    writing.commit()
}

fn select(connection: &Connection, keys: &Keys) -> rusqlite::Result<Page> {
    let (from, end, limit) = match keys {
        Keys::One(key) => (key, [key.as_bytes(), b"\0"].concat(), 1),
        Keys::Range { prefix, from, limit } => (from, prefix_end(prefix), *limit),
    };
    let mut query =
        connection.prepare_cached("SELECT key, value FROM entry WHERE key >= ?1 AND key < ?2 ORDER BY key")?;
    let entries = query.query_map(params![from.as_bytes(), end], |row| {
        let key = str::from_utf8(row.get_ref(0)?.as_blob()?)?.to_owned();
        Ok((key, Bytes::from(row.get::<_, Vec<u8>>(1)?)))
    })?;
    Page::fill(entries, limit)
}

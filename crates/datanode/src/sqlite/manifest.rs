//! The node's manifest: held in memory, and changed only by one thread that commits whatever has gathered.
//!
//! The regions that one call touches get equal entries, so an entry is stored once and regions point to it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use metasrv_catalog::region::{Admission, NodeMarks, RegionEntry};
use metasrv_types::{NodeId, RegionId};
use parking_lot::{Mutex, RwLock};
use rusqlite::{Connection, OptionalExtension};
use tokio::sync::oneshot;

use super::{FORMAT, stopped};
use crate::engine::{check_format, check_owner};
use crate::fault::{Fault, Result};
use crate::limits::OWNERSHIP_WAIT;

const TABLES: &str = "
    CREATE TABLE node (instance TEXT NOT NULL, admission TEXT NOT NULL);
    CREATE TABLE entries (id INTEGER PRIMARY KEY, entry TEXT NOT NULL);
    CREATE TABLE regions (id INTEGER PRIMARY KEY, entry INTEGER NOT NULL, has_file INTEGER NOT NULL);";

/// Format 1 lacked these.
const PROGRESS_TABLES: &str = "
    CREATE TABLE IF NOT EXISTS progress (id INTEGER PRIMARY KEY, marks TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS file_writes (region INTEGER PRIMARY KEY, writes INTEGER NOT NULL);";

#[derive(Clone)]
pub(super) struct Record {
    pub entry: Arc<RegionEntry>,
    pub has_file: bool,
}

impl Record {
    pub fn is_live(&self) -> bool {
        self.entry.state.is_some()
    }

    /// Dropped, with a file yet to delete.
    pub fn is_doomed(&self) -> bool {
        self.has_file && !self.is_live()
    }
}

/// Each region's record, and the row id of its entry.
type Records = Arc<RwLock<HashMap<RegionId, (Record, i64)>>>;

pub(super) struct Manifest {
    records: Records,
    progress: Arc<Mutex<Progress>>,
    committer: Mutex<Option<(mpsc::Sender<Request>, JoinHandle<()>)>>,
}

#[derive(Default)]
struct Progress {
    marks: NodeMarks,
    /// How many writes each region's file is known to have had.
    file_writes: HashMap<RegionId, i32>,
    /// The regions whose count has yet to be stored. It rides in the next commit.
    unsaved: HashSet<RegionId>,
}

enum Write {
    Records(Vec<(RegionId, Record)>),
    Admission(Admission),
    Marks(NodeMarks),
}

struct Request {
    write: Write,
    reply: oneshot::Sender<Result<()>>,
}

/// A write on its way. Once it has succeeded it is durable, and [`Manifest::get`] sees it.
#[must_use]
pub(super) struct Pending(oneshot::Receiver<Result<()>>);

impl Pending {
    pub async fn wait(self) -> Result<()> {
        self.0.await.map_err(|_| stopped())?
    }

    pub fn wait_blocking(self) -> Result<()> {
        self.0.blocking_recv().map_err(|_| stopped())?
    }
}

impl Manifest {
    /// Also returns the stored admission state and the instance id.
    pub fn open(path: &Path, node: NodeId) -> Result<(Self, Admission, String)> {
        let mut connection = Connection::open(path)?;
        connection.busy_timeout(OWNERSHIP_WAIT)?;
        let format = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        check_format(format, FORMAT)?;
        connection.pragma_update(None, "journal_mode", "wal")?;
        connection.pragma_update(None, "synchronous", "full")?;
        if format == 0 {
            initialize(&mut connection, node)?;
        }
        let (instance, admission): (String, String) =
            connection.query_row("SELECT instance, admission FROM node", [], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let admission: Admission = serde_json::from_str(&admission)?;
        check_owner(admission.node, node)?;
        if (1..FORMAT).contains(&format) {
            connection.pragma_update(None, "user_version", FORMAT)?;
        }
        connection.execute_batch(PROGRESS_TABLES)?;

        let committer = Committer::load(connection)?;
        let (records, progress) = (committer.state.records.clone(), committer.progress.clone());
        let (sender, requests) = mpsc::channel();
        let thread = std::thread::Builder::new().name("manifest".to_owned()).spawn(move || committer.run(&requests))?;
        Ok((Self { records, progress, committer: Mutex::new(Some((sender, thread))) }, admission, instance))
    }

    pub fn get(&self, region: RegionId) -> Option<Record> {
        self.records.read().get(&region).map(|(record, _)| record.clone())
    }

    pub fn regions(&self, filter: impl Fn(&Record) -> bool) -> Vec<RegionId> {
        self.records.read().iter().filter(|(_, (record, _))| filter(record)).map(|(region, _)| *region).collect()
    }

    /// The caller holds each region's lock until the write has ended.
    pub fn put(&self, records: Vec<(RegionId, Record)>) -> Pending {
        self.submit(Write::Records(records))
    }

    pub fn save(&self, admission: Admission) -> Pending {
        self.submit(Write::Admission(admission))
    }

    pub fn marks(&self) -> NodeMarks {
        self.progress.lock().marks.clone()
    }

    pub fn save_marks(&self, marks: NodeMarks) -> Pending {
        self.submit(Write::Marks(marks))
    }

    pub fn file_writes(&self, region: RegionId) -> Option<i32> {
        self.progress.lock().file_writes.get(&region).copied()
    }

    /// The caller holds the region's lock, and the writes are durable. The count is forgotten with the file.
    pub fn note_file_writes(&self, region: RegionId, writes: i32) {
        if self.get(region).is_some_and(|record| record.has_file) {
            let mut progress = self.progress.lock();
            if progress.file_writes.insert(region, writes) != Some(writes) {
                progress.unsaved.insert(region);
            }
        }
    }

    /// Ends the writes already submitted, and refuses any more.
    pub fn close(&self) {
        let committer = self.committer.lock().take();
        if let Some((sender, thread)) = committer {
            drop(sender);
            thread.join().ok();
        }
    }

    fn submit(&self, write: Write) -> Pending {
        let (reply, pending) = oneshot::channel();
        if let Some((sender, _)) = &*self.committer.lock() {
            sender.send(Request { write, reply }).ok();
        }
        Pending(pending)
    }
}

impl Drop for Manifest {
    fn drop(&mut self) {
        self.close();
    }
}

fn initialize(connection: &mut Connection, node: NodeId) -> Result<()> {
    let transaction = connection.transaction()?;
    transaction.execute_batch(TABLES)?;
    let row = (uuid::Uuid::new_v4().to_string(), serde_json::to_string(&Admission::new("", node))?);
    transaction.execute("INSERT INTO node VALUES (?, ?)", row)?;
    transaction.pragma_update(None, "user_version", FORMAT)?;
    Ok(transaction.commit()?)
}

struct Committer {
    connection: Connection,
    state: Committed,
    progress: Arc<Mutex<Progress>>,
}

/// What the database holds.
#[derive(Default)]
struct Committed {
    records: Records,
    /// How many regions point to each entry.
    references: HashMap<i64, usize>,
    tombstones: HashSet<RegionId>,
}

/// What one transaction changes. `None` removes.
#[derive(Default)]
struct Staged {
    records: HashMap<RegionId, Option<(Record, i64)>>,
    references: HashMap<i64, usize>,
}

impl Committer {
    fn load(connection: Connection) -> Result<Self> {
        let mut state = Committed::default();
        let mut staged = Staged::default();
        let mut entries = HashMap::new();
        {
            let sql = "SELECT regions.id, regions.entry, has_file, entries.entry \
                       FROM regions LEFT JOIN entries ON entries.id = regions.entry";
            let mut select = connection.prepare(sql)?;
            let mut rows = select.query([])?;
            while let Some(row) = rows.next()? {
                let (region, entry_id) = (RegionId(row.get::<_, i64>(0)?.cast_unsigned()), row.get(1)?);
                let entry: &Arc<RegionEntry> = match entries.entry(entry_id) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => new.insert(serde_json::from_str(&row.get::<_, String>(3)?)?),
                };
                staged.set(&state, region, Some((Record { entry: entry.clone(), has_file: row.get(2)? }, entry_id)));
            }
        }
        state.publish(staged);
        let progress = Arc::new(Mutex::new(Progress::load(&connection)?));
        Ok(Self { connection, state, progress })
    }

    fn run(mut self, requests: &mpsc::Receiver<Request>) {
        while let Ok(first) = requests.recv() {
            let batch = std::iter::once(first).chain(requests.try_iter());
            let (writes, replies): (Vec<_>, Vec<_>) = batch.map(|request| (request.write, request.reply)).unzip();
            // A region's file may have changed already, so no failure here can promise that nothing did.
            let result =
                self.commit(writes).map_err(|fault| Fault::unavailable(format!("cannot write the manifest: {fault}")));
            for reply in replies {
                reply.send(result.clone()).ok();
            }
        }
    }

    fn commit(&mut self, writes: Vec<Write>) -> Result<()> {
        let transaction = self.connection.transaction()?;
        let (mut staged, mut saved_marks) = (Staged::default(), None);
        for write in writes {
            match write {
                Write::Records(records) => staged.put(&self.state, &transaction, records)?,
                Write::Admission(admission) => staged.save(&self.state, &transaction, &admission)?,
                Write::Marks(marks) => {
                    transaction.execute("REPLACE INTO progress VALUES (1, ?)", [serde_json::to_string(&marks)?])?;
                    saved_marks = Some(marks);
                }
            }
        }
        let counts = self.progress.lock().counts_to_store(&staged);
        for (region, writes) in &counts {
            let id = region.0.cast_signed();
            match writes {
                Some(writes) => {
                    transaction.prepare_cached("REPLACE INTO file_writes VALUES (?, ?)")?.execute((id, writes))?
                }
                None => transaction.prepare_cached("DELETE FROM file_writes WHERE region = ?")?.execute([id])?,
            };
        }
        for (entry_id, _) in staged.references.iter().filter(|(_, count)| **count == 0) {
            transaction.prepare_cached("DELETE FROM entries WHERE id = ?")?.execute([entry_id])?;
        }
        transaction.commit()?;
        self.state.publish(staged);
        self.progress.lock().publish(saved_marks, counts);
        Ok(())
    }
}

impl Progress {
    fn load(connection: &Connection) -> Result<Self> {
        let marks: Option<String> =
            connection.query_row("SELECT marks FROM progress", [], |row| row.get(0)).optional()?;
        let mut select = connection.prepare("SELECT region, writes FROM file_writes")?;
        let counts = select.query_map([], |row| Ok((RegionId(row.get::<_, i64>(0)?.cast_unsigned()), row.get(1)?)))?;
        Ok(Self {
            marks: marks.map(|json| serde_json::from_str(&json)).transpose()?.unwrap_or_default(),
            file_writes: counts.collect::<Result<_, _>>()?,
            unsaved: HashSet::new(),
        })
    }

    /// `None` for a file that the transaction records as gone.
    fn counts_to_store(&self, staged: &Staged) -> HashMap<RegionId, Option<i32>> {
        let unsaved = self.unsaved.iter().map(|region| (*region, self.file_writes.get(region).copied()));
        let gone = staged.records.iter().filter(|(region, record)| {
            self.file_writes.contains_key(*region) && record.as_ref().is_none_or(|(record, _)| !record.has_file)
        });
        unsaved.chain(gone.map(|(region, _)| (*region, None))).collect()
    }

    fn publish(&mut self, marks: Option<NodeMarks>, counts: HashMap<RegionId, Option<i32>>) {
        if let Some(marks) = marks {
            self.marks = marks;
        }
        for (region, writes) in counts {
            if writes.is_none() {
                self.file_writes.remove(&region);
            }
            if self.file_writes.get(&region).copied() == writes {
                self.unsaved.remove(&region);
            }
        }
    }
}

impl Staged {
    fn put(&mut self, state: &Committed, connection: &Connection, records: Vec<(RegionId, Record)>) -> Result<()> {
        let mut insert_entry = connection.prepare_cached("INSERT INTO entries (entry) VALUES (?)")?;
        let mut put_region = connection.prepare_cached("INSERT OR REPLACE INTO regions VALUES (?, ?, ?)")?;
        for run in records.chunk_by(|(_, a), (_, b)| Arc::ptr_eq(&a.entry, &b.entry)) {
            let entry_id = insert_entry.insert([serde_json::to_string(&run[0].1.entry)?])?;
            for (region, record) in run {
                put_region.execute((region.0.cast_signed(), entry_id, record.has_file))?;
                self.set(state, *region, Some((record.clone(), entry_id)));
            }
        }
        Ok(())
    }

    fn save(&mut self, state: &Committed, connection: &Connection, admission: &Admission) -> Result<()> {
        connection.execute("UPDATE node SET admission = ?", [serde_json::to_string(admission)?])?;
        for &region in &state.tombstones {
            if self.get(state, region).is_some_and(|(record, _)| !record.has_file && !admission.keeps(&record.entry)) {
                connection.prepare_cached("DELETE FROM regions WHERE id = ?")?.execute([region.0.cast_signed()])?;
                self.set(state, region, None);
            }
        }
        Ok(())
    }

    fn get(&self, state: &Committed, region: RegionId) -> Option<(Record, i64)> {
        self.records.get(&region).cloned().unwrap_or_else(|| state.records.read().get(&region).cloned())
    }

    fn set(&mut self, state: &Committed, region: RegionId, record: Option<(Record, i64)>) {
        if let Some((_, entry_id)) = self.get(state, region) {
            *self.references(state, entry_id) -= 1;
        }
        if let Some((_, entry_id)) = &record {
            *self.references(state, *entry_id) += 1;
        }
        self.records.insert(region, record);
    }

    fn references(&mut self, state: &Committed, entry_id: i64) -> &mut usize {
        self.references.entry(entry_id).or_insert_with(|| state.references.get(&entry_id).copied().unwrap_or(0))
    }
}

impl Committed {
    fn publish(&mut self, staged: Staged) {
        for (entry_id, count) in staged.references {
            match count {
                0 => self.references.remove(&entry_id),
                _ => self.references.insert(entry_id, count),
            };
        }
        let mut records = self.records.write();
        for (region, record) in staged.records {
            match &record {
                Some((record, _)) if !record.is_live() => self.tombstones.insert(region),
                _ => self.tombstones.remove(&region),
            };
            match record {
                Some(record) => records.insert(region, record),
                None => records.remove(&region),
            };
        }
    }
}

//! A PostgreSQL server.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{Issued, Process, Signal, free_address, tool};

const SUPERUSER: &str = "postgres";
pub(crate) const OWNER: &str = "app";
const SETTINGS: [&str; 10] = [
    "listen_addresses=127.0.0.1",
    "unix_socket_directories=",
    "wal_level=logical",
    "max_replication_slots=40",
    "max_wal_senders=40",
    "fsync=off",
    "jit=off",
    "hot_standby_feedback=on",
    "max_connections=300",
    "shared_buffers=32MB",
];

/// A script that prints a line for each column, constraint, relation, sequence and enum, to compare two schemas by.
/// It leaves out the names that PostgreSQL 18 makes up for NOT NULL, which metasrv does not keep.
pub const SCHEMA_FACTS: &str = "
SET search_path = '';
CREATE TEMP VIEW own AS SELECT oid FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema)';
SELECT concat_ws(' ', attrelid::regclass, row_number() OVER (PARTITION BY attrelid ORDER BY attnum), attname,
                 format_type(atttypid, atttypmod), attcollation::regcollation, attnotnull, attidentity,
                 pg_get_expr(adbin, adrelid), col_description(attrelid, attnum))
  FROM pg_attribute JOIN pg_class c ON c.oid = attrelid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
 WHERE relnamespace IN (TABLE own) AND relkind = 'r' AND attnum > 0 AND NOT attisdropped;
SELECT concat_ws(' ', conrelid::regclass, conname, pg_get_constraintdef(oid), obj_description(oid, 'pg_constraint'))
  FROM pg_constraint WHERE connamespace IN (TABLE own) AND NOT (contype = 'n' AND conname ~ '_not_null[0-9]*$');
SELECT concat_ws(' ', oid::regclass, relkind, pg_get_indexdef(oid), obj_description(oid, 'pg_class'))
  FROM pg_class WHERE relnamespace IN (TABLE own);
SELECT concat_ws(' ', seqrelid::regclass, seqtypid::regtype, seqstart, seqincrement, seqmin, seqmax, seqcache, seqcycle,
                 (SELECT refobjid::regclass FROM pg_depend WHERE objid = seqrelid AND refobjsubid > 0))
  FROM pg_sequence;
SELECT concat_ws(' ', enumtypid::regtype, array_agg(enumlabel ORDER BY enumsortorder)) FROM pg_enum GROUP BY enumtypid;
";

/// Stock PostgreSQL, from the folder that `METASRV_TEST_POSTGRES` names. It trusts every connection from loopback.
pub struct Postgres {
    process: Process,
    address: String,
    databases_made: AtomicUsize,
    folder: TempDir,
}

impl Postgres {
    /// A server of the caller's own, ready to serve.
    pub fn start() -> Self {
        let postgres = Self::start_on(|data, account| {
            let mut initdb = server_command("initdb", data, account);
            initdb.args(["--no-sync", "--auth=trust", "--encoding=UTF8", "--locale=C.UTF-8", "--username", SUPERUSER]);
            initdb.arg("--wal-segsize=1");
            initdb
        });
        postgres.admin_sql("postgres", &format!("CREATE ROLE {OWNER} LOGIN REPLICATION"));
        postgres
    }

    /// A standby that follows this server, and is ready to copy its failover slots.
    pub fn standby(&self) -> Self {
        Self::start_on(|data, account| {
            let mut copy = server_command("pg_basebackup", data, account);
            copy.args(["--no-sync", "--checkpoint=fast", "--write-recovery-conf", "--create-slot", "--slot=standby"]);
            copy.args(["--dbname", &self.admin_url("postgres")]);
            copy
        })
    }

    fn start_on(make_data: impl FnOnce(&Path, Option<(u32, u32)>) -> Command) -> Self {
        let folder = TempDir::with_prefix("metasrv-postgres-").expect("a temporary folder can be made");
        let account = unprivileged_account();
        if let Some((user, group)) = account {
            std::os::unix::fs::chown(folder.path(), Some(user), Some(group)).expect("root can give a folder away");
        }
        let data = folder.path().join("data");
        output_of(&mut make_data(&data, account)).unwrap_or_else(|error| panic!("no data folder: {error}"));

        let address = free_address();
        let (_, port) = address.split_once(':').expect("an address has a port");
        let mut command = server_command("postgres", &data, account);
        command.env("LOCPATH", format!("{}:/usr/lib/locale", folder.path().display()));
        command.args(["-p", port]).args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        let process = Process::spawn(command, folder.path().join("postgres.log"));
        let mut postgres = Self { process, address, databases_made: AtomicUsize::new(0), folder };
        postgres.wait_until_ready();
        postgres
    }

    /// One server for all the tests that are running at the moment. Each should work in a database of its own.
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Postgres>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock();
        shared.upgrade().unwrap_or_else(|| {
            let postgres = Arc::new(Self::start());
            *shared = Arc::downgrade(&postgres);
            postgres
        })
    }

    /// The path of one of PostgreSQL's programs, such as `pg_dump`.
    pub fn program(name: &str) -> PathBuf {
        tool("METASRV_TEST_POSTGRES").join(name)
    }

    /// `HOST:PORT`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Makes a database with a new name, owned by the role `app`, which is no superuser. Returns the name.
    pub fn create_database(&self) -> String {
        let name = format!("test{}", self.databases_made.fetch_add(1, Ordering::Relaxed));
        self.admin_sql("postgres", &format!("CREATE DATABASE {name} OWNER {OWNER}"));
        name
    }

    /// Connects as the owner.
    pub fn url(&self, database: &str) -> String {
        format!("postgres://{OWNER}@{}/{database}", self.address)
    }

    /// Connects as the superuser.
    pub fn admin_url(&self, database: &str) -> String {
        format!("postgres://{SUPERUSER}@{}/{database}", self.address)
    }

    /// Starts a script that is to write to a region's table, which refuses every session but its datanode's.
    pub const AS_DATANODE: &str = "SET metasrv.writer = datanode;";

    /// Runs a psql script as the owner. Returns a line for each row with `|` between columns, or else the first error.
    pub fn try_sql(&self, database: &str, script: &str) -> Result<String, String> {
        psql(&self.url(database), script)
    }

    /// [`try_sql`](Self::try_sql), for a script that must succeed.
    #[track_caller]
    pub fn sql(&self, database: &str, script: &str) -> String {
        self.try_sql(database, script).expect("PostgreSQL accepts the script")
    }

    /// [`sql`](Self::sql) as the superuser.
    #[track_caller]
    pub fn admin_sql(&self, database: &str, script: &str) -> String {
        psql(&self.admin_url(database), script).expect("PostgreSQL accepts the script")
    }

    /// Stops without a checkpoint, as a crash would. SIGKILL would leave the server's children and shared memory behind.
    pub fn stop(&mut self) {
        self.process.signal(Signal::QUIT);
        self.process.wait();
    }

    /// Stops the server if it runs, starts it on the same data and address, and waits until it has recovered.
    pub fn restart(&mut self) {
        self.stop();
        self.process.restart();
        self.wait_until_ready();
    }

    /// Restarts, and keeps a copy of the data folder for [`restore`](Self::restore).
    pub fn back_up(&mut self) {
        self.restart_after_copying("data", "backup");
    }

    /// Restarts on the last backup. Neither the system identifier nor the timeline changes.
    pub fn restore(&mut self) {
        self.restart_after_copying("backup", "data");
    }

    fn restart_after_copying(&mut self, from: &str, to: &str) {
        self.stop();
        let [from, to] = [from, to].map(|name| self.folder.path().join(name));
        output_of(Command::new("rm").arg("-rf").arg(&to)).expect("a folder can be removed");
        output_of(Command::new("cp").arg("-a").arg(from).arg(to)).expect("a folder can be copied");
        self.restart();
    }

    /// Restarts with the locale `yen`, whose currency has no cents.
    pub fn restart_with_yen(&mut self) {
        let compiled = self.folder.path().join("yen");
        output_of(Command::new("localedef").args(["-f", "UTF-8", "-i", "ja_JP"]).arg(compiled)).expect("it compiles");
        self.restart();
    }

    /// The major version.
    pub fn version(&self) -> u32 {
        self.admin_sql("postgres", "SHOW server_version_num").parse::<u32>().expect("it is a number") / 10_000
    }

    /// Restarts as a hot standby that has no primary.
    pub fn restart_as_standby(&mut self) {
        self.admin_sql("postgres", "CHECKPOINT");
        std::fs::write(self.folder.path().join("data/standby.signal"), "").expect("the signal can be written");
        self.restart();
    }

    /// Restarts with TLS, trusting client certificates from `ca`. `rules` are the lines of `pg_hba.conf` for everyone
    /// but the superuser.
    pub fn restart_with_tls(&mut self, own: &Issued, ca: &str, rules: &str) {
        let data = self.folder.path().join("data");
        for (name, source) in [("server.crt", own.cert.as_str()), ("server.key", &own.key), ("root.crt", ca)] {
            std::fs::copy(source, data.join(name)).expect("a certificate can be copied");
            if let Some((user, group)) = unprivileged_account() {
                std::os::unix::fs::chown(data.join(name), Some(user), Some(group)).expect("root can give a file away");
            }
        }
        let rules = format!("host all {SUPERUSER} 127.0.0.1/32 trust\n{rules}\n");
        std::fs::write(data.join("pg_hba.conf"), rules).expect("the rules can be written");
        self.admin_sql("postgres", "ALTER SYSTEM SET ssl = on; ALTER SYSTEM SET ssl_ca_file = 'root.crt'; CHECKPOINT");
        self.restart();
    }

    /// All that the server has logged.
    pub fn log(&self) -> String {
        self.process.log()
    }

    fn wait_until_ready(&mut self) {
        let url = self.admin_url("postgres");
        self.process.wait_until(|| psql(&url, "SELECT 1").is_ok());
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The user and group to run the server as, which refuses to run as root.
pub(crate) fn unprivileged_account() -> Option<(u32, u32)> {
    let id = |flag, user| output_of(Command::new("id").args([flag, user])).ok()?.parse().ok();
    let account = |user| id("-u", user).zip(id("-g", user));
    let is_root = rustix::process::geteuid().is_root();
    is_root.then(|| account("postgres").or_else(|| account("nobody")).expect("the user postgres or nobody exists"))
}

fn server_command(program: &str, data: &Path, account: Option<(u32, u32)>) -> Command {
    let mut command = Command::new(Postgres::program(program));
    command.arg("-D").arg(data).current_dir("/").env("TZ", "UTC");
    if let Some((user, group)) = account {
        command.uid(user).gid(group);
    }
    command
}

fn psql(url: &str, script: &str) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().expect("a temporary file can be made");
    std::fs::write(&file, script).expect("a temporary file can be written");
    let mut command = Command::new(Postgres::program("psql"));
    output_of(command.args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-d", url, "-f"]).arg(file.path()))
}

fn output_of(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
    let text = |bytes| String::from_utf8_lossy(bytes).trim_end_matches('\n').to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

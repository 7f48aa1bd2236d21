//! Which files of a folder are migrations. What could be one and cannot be run refuses the folder.

use std::collections::BTreeMap;
use std::path::Path;

use sha2::{Digest, Sha256};

use super::{Folder, Key, Migration, Order, Sql, sections};
use crate::error::{Error, Result};
use crate::input::Source;
use crate::limits::{
    MAX_CONFIG_BYTES, MAX_MIGRATION_DEPTH, MAX_MIGRATION_ENTRIES, MAX_MIGRATIONS_BYTES, MAX_SQL_BYTES,
};

const CODE: [&str; 21] = [
    "go", "py", "rb", "js", "mjs", "cjs", "ts", "java", "kt", "scala", "groovy", "class", "php", "exs", "rs", "cs",
    "sh", "bash", "ps1", "pgsql", "psql",
];
/// How Flyway's callbacks start.
const CALLBACKS: [&str; 4] = ["beforemigrate", "aftermigrate", "beforeeachmigrate", "aftereachmigrate"];
const UP_ENDINGS: [&str; 2] = [".up", ".do"];
const DOWN_ENDINGS: [&str; 3] = [".down", ".undo", ".rollback"];
/// These may also end an up file's description, so they count only beside another file of the same version.
const LOOSE_DOWN_ENDINGS: [&str; 6] = ["_down", "-down", "_rollback", "-rollback", "_undo", "-undo"];

/// A file, by its path within the folder.
struct Entry {
    path: String,
    depth: usize,
    /// Of its name, in lower case.
    stem: String,
    extension: String,
}

struct Reader<'a> {
    root: &'a Path,
    entries: Vec<Entry>,
    folders: Vec<String>,
    bytes: std::cell::Cell<usize>,
}

fn refuse<T>(message: String) -> Result<T> {
    Err(Error::failed(crate::output::one_line(&message)))
}

impl Folder {
    pub(crate) fn read(root: &Path) -> Result<Self> {
        let mut reader = Reader { root, entries: Vec::new(), folders: Vec::new(), bytes: 0.into() };
        reader.walk("", 0)?;
        let first = |wanted: &dyn Fn(&Entry) -> bool| reader.entries.iter().find(|entry| wanted(entry));
        let nested =
            first(&|entry| entry.depth == 1 && entry.is_sql() && ["up", "migration"].contains(&entry.stem.as_str()));
        let numbered =
            first(&|entry| entry.depth == 0 && entry.is_sql() && entry.stem.starts_with(|c: char| c.is_ascii_digit()));
        let is_own = |entry: &Entry| entry.depth == 0 || (nested.is_none() && numbered.is_none());
        let flyway = first(&|entry| entry.is_sql() && is_own(entry) && flyway_name(&entry.stem).is_some());
        let mut folder = match [nested, numbered, flyway].into_iter().flatten().collect::<Vec<_>>()[..] {
            [one, other, ..] => {
                return refuse(format!("{} and {} are named as different tools name migrations", one.path, other.path));
            }
            _ if flyway.is_some() => reader.flyway()?,
            _ => nested.map_or_else(|| reader.numbered(), |entry| reader.nested(&entry.stem))?,
        };
        if folder.versioned.len() + folder.repeatable.len() + folder.snapshots.len() == 0 {
            return refuse(format!(
                "{} has no migrations. Name the folder that holds the files themselves",
                root.display()
            ));
        }
        for migrations in [&mut folder.versioned, &mut folder.snapshots] {
            migrations.sort_by_cached_key(|migration| folder.order.key(&migration.version));
            let is_doubled =
                |pair: &&[Migration]| folder.order.key(&pair[0].version) == folder.order.key(&pair[1].version);
            if let Some([one, other]) = migrations.windows(2).find(is_doubled) {
                return refuse(format!(
                    "{} and {} have the same version, {}",
                    one.up.file, other.up.file, other.version
                ));
            }
        }
        Ok(folder)
    }

    fn new(order: Order) -> Self {
        Self { order, versioned: Vec::new(), repeatable: Vec::new(), snapshots: Vec::new(), strays: Vec::new() }
    }

    /// Gives each migration its down file.
    fn pair(&mut self, downs: Vec<(String, Sql)>) -> Result {
        let mut by_version = BTreeMap::<Key, Sql>::new();
        for (version, down) in downs {
            if let Some(other) = by_version.insert(self.order.key(&version), down.clone()) {
                return refuse(format!("{} and {} undo the same version, {version}", other.file, down.file));
            }
        }
        for migration in &mut self.versioned {
            migration.down = by_version.remove(&self.order.key(&migration.version)).or(migration.down.take());
        }
        self.strays.extend(by_version.into_values().map(|down| down.file));
        Ok(())
    }
}

impl Entry {
    fn is_sql(&self) -> bool {
        self.extension == "sql"
    }

    fn is_code(&self) -> bool {
        CODE.contains(&self.extension.as_str()) && !self.stem.ends_with("_test")
    }

    fn cannot_run<T>(&self) -> Result<T> {
        refuse(format!("{} is a migration that is no .sql file, and metasrv runs only those", self.path))
    }
}

/// The kind (`v`, `u`, `b` or `r`) and version of a name such as `v1_2__add_orders`.
fn flyway_name(stem: &str) -> Option<(char, String)> {
    let (head, _) = stem.split_once("__")?;
    let (kind, version) = (head.chars().next()?, head.get(1..)?.replace('_', "."));
    let is_version = version.split('.').all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()));
    (if kind == 'r' { version.is_empty() } else { "vub".contains(kind) && is_version }).then_some((kind, version))
}

/// The digits that a name starts with, and any further groups of them, as in `2024-01-05_orders`.
fn leading_version(stem: &str) -> Option<&str> {
    let stem = stem.strip_prefix('v').unwrap_or(stem);
    let digits = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
    let mut end = Some(digits(stem)).filter(|count| *count > 0)?;
    while let Some(rest) = stem[end..].strip_prefix(['.', '-'])
        && let count @ 1.. = digits(rest)
        && !rest[count..].starts_with(char::is_alphabetic)
    {
        end += 1 + count;
    }
    Some(&stem[..end])
}

impl Reader<'_> {
    fn walk(&mut self, within: &str, depth: usize) -> Result {
        let folder = self.root.join(within);
        let unreadable = |error| Error::failed(format!("cannot read the folder {}: {error}", folder.display()));
        let mut children =
            folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>).map_err(unreadable)?;
        children.sort_by_key(std::fs::DirEntry::file_name);
        for child in children {
            let name =
                child.file_name().into_string().or_else(|name| refuse(format!("the name {name:?} is not UTF-8")))?;
            let (path, lowercase) = (format!("{within}{name}"), name.to_lowercase());
            if name.starts_with(['.', '#']) || ["__pycache__", "__macosx", "node_modules"].contains(&lowercase.as_str())
            {
                continue;
            }
            if self.entries.len() + self.folders.len() >= MAX_MIGRATION_ENTRIES || depth > MAX_MIGRATION_DEPTH {
                let limits = format!("{MAX_MIGRATION_ENTRIES} files, or {MAX_MIGRATION_DEPTH} levels");
                return refuse(format!(
                    "{} has more than {limits}. Name the folder of migrations itself",
                    self.root.display()
                ));
            }
            if child.path().is_dir() {
                self.folders.push(path.clone());
                self.walk(&format!("{path}/"), depth + 1)?;
            } else {
                let (stem, extension) = lowercase.rsplit_once('.').unwrap_or((&lowercase, ""));
                self.entries.push(Entry { path, depth, stem: stem.into(), extension: extension.into() });
            }
        }
        Ok(())
    }

    fn text(&self, path: &str, limit: u64) -> Result<String> {
        let text = Source::new(&self.root.join(path)).read_text(limit)?.replace("\r\n", "\n");
        self.bytes.set(self.bytes.get() + text.len());
        if self.bytes.get() > MAX_MIGRATIONS_BYTES {
            return refuse(format!("the folder holds more than {} MiB of SQL", MAX_MIGRATIONS_BYTES >> 20));
        }
        Ok(text)
    }

    /// A setting of a file in `key = value` form, in lower case. The file need not exist.
    fn setting(&self, path: &str, key: &str) -> Result<Option<String>> {
        if !self.root.join(path).is_file() {
            return Ok(None);
        }
        let text = self.text(path, MAX_CONFIG_BYTES)?.to_lowercase();
        let pairs = text.lines().filter_map(|line| line.split('#').next()?.split_once('='));
        let mut values = pairs.filter(|(name, _)| name.trim().trim_start_matches("flyway.") == key.to_lowercase());
        Ok(values.next_back().map(|(_, value)| value.trim().trim_matches(['"', '\'']).to_owned()))
    }

    /// Also says whether the file has a marker for its up section.
    fn migration(&self, entry: &Entry, version: &str, is_plain: bool) -> Result<(Migration, bool)> {
        let text = self.text(&entry.path, MAX_SQL_BYTES)?;
        let checksum = Sha256::digest(text.trim_end_matches('\n')).iter().map(|byte| format!("{byte:02x}")).collect();
        let sections::Sections { up, down, is_marked } =
            sections::read(&entry.path, &text, is_plain).or_else(refuse)?;
        Ok((Migration { version: version.to_owned(), checksum, up, down }, is_marked))
    }

    /// A down file may carry a down marker too.
    fn down(&self, entry: &Entry) -> Result<Sql> {
        let (Migration { up, down, .. }, _) = self.migration(entry, "", false)?;
        Ok(down.unwrap_or(up))
    }

    /// golang-migrate, goose, dbmate, sqlx and plain files.
    fn numbered(&self) -> Result<Folder> {
        let (mut folder, mut downs, mut forms) = (Folder::new(Order::Numeric), Vec::new(), BTreeMap::new());
        let numbered = |entry: &Entry| leading_version(&entry.stem).filter(|_| entry.depth == 0).map(str::to_owned);
        let mut files = BTreeMap::<Key, usize>::new();
        for version in self.entries.iter().filter(|entry| entry.is_sql()).filter_map(numbered) {
            *files.entry(folder.order.key(&version)).or_default() += 1;
        }
        for entry in &self.entries {
            let Some(version) = numbered(entry) else {
                folder.strays.extend(entry.is_sql().then(|| entry.path.clone()));
                continue;
            };
            let has = |endings: &[&str]| {
                endings.iter().any(|it| entry.stem.ends_with(it) || entry.stem.contains(&format!("{version}{it}.")))
            };
            if entry.is_code() {
                return entry.cannot_run();
            } else if !entry.is_sql() {
                continue;
            } else if has(&DOWN_ENDINGS) || (has(&LOOSE_DOWN_ENDINGS) && files[&folder.order.key(&version)] > 1) {
                downs.push((version, self.down(entry)?));
                continue;
            }
            let (migration, is_marked) = self.migration(entry, &version, !has(&UP_ENDINGS))?;
            let form =
                [(has(&UP_ENDINGS), "is named as an up file"), (is_marked, "has an up marker"), (true, "is plain")];
            forms.entry(form.into_iter().find(|(is, _)| *is).unwrap_or_default().1).or_insert(&entry.path);
            folder.versioned.push(migration);
        }
        if let Some((plain, (form, other))) = forms.remove("is plain").zip(forms.pop_first()) {
            return refuse(format!(
                "{other} {form}, unlike {plain}. Make it alike if it is a migration, or move it away"
            ));
        }
        folder.pair(downs)?;
        Ok(folder)
    }

    /// Diesel's folders with `up.sql`, or Prisma's with `migration.sql`.
    fn nested(&self, up: &str) -> Result<Folder> {
        if let Some(provider) =
            self.setting("migration_lock.toml", "provider")?.filter(|it| !it.starts_with("postgres"))
        {
            return refuse(format!("migration_lock.toml says that these migrations are for {provider}"));
        }
        let (mut folder, mut files) = (Folder::new(Order::Textual), BTreeMap::new());
        for entry in self.entries.iter().filter(|entry| entry.is_sql() || entry.is_code()) {
            match entry.path.split_once('/').filter(|_| entry.depth == 1 && [up, "down"].contains(&entry.stem.as_str()))
            {
                Some(_) if entry.is_code() => return entry.cannot_run(),
                Some((name, _)) => drop(files.insert((name, entry.stem.as_str()), entry)),
                None if entry.is_sql() => folder.strays.push(entry.path.clone()),
                None if entry.depth == 0 && leading_version(&entry.stem).is_some() => return entry.cannot_run(),
                None => {}
            }
        }
        let is_numbered = |name: &str| leading_version(&name.to_lowercase()).is_some();
        let has_numbers = self.folders.iter().any(|name| is_numbered(name) && !name.contains('/'));
        for name in self.folders.iter().filter(|name| !name.contains('/')) {
            let entry = match (files.get(&(name.as_str(), up)), is_numbered(name) || !has_numbers) {
                (Some(entry), true) => entry,
                (Some(entry), false) => {
                    return refuse(format!(
                        "{} has no version, as the others do. Give it one, or move it away",
                        entry.path
                    ));
                }
                (None, _) if is_numbered(name) => {
                    return refuse(format!("{name} has no {up}.sql, and metasrv runs nothing else"));
                }
                (None, _) => continue,
            };
            let version =
                if up == "up" { name.split('_').next().unwrap_or(name).replace('-', "") } else { name.clone() };
            let (mut migration, _) = self.migration(entry, &version, false)?;
            migration.down = files.get(&(name.as_str(), "down")).map(|entry| self.down(entry)).transpose()?;
            if self.setting(&format!("{name}/metadata.toml"), "run_in_transaction")?.is_some_and(|it| it == "false") {
                [&mut migration.up].into_iter().chain(&mut migration.down).for_each(|sql| sql.no_transaction = true);
            }
            folder.versioned.push(migration);
        }
        Ok(folder)
    }

    fn flyway(&self) -> Result<Folder> {
        let (mut folder, mut downs) = (Folder::new(Order::Numeric), Vec::new());
        for entry in self.entries.iter().filter(|entry| entry.is_sql() || entry.is_code()) {
            let Some((kind, version)) = flyway_name(&entry.stem) else {
                if CALLBACKS.iter().any(|name| entry.stem.starts_with(name)) {
                    return refuse(format!("{} is a callback, which metasrv does not run. Move it away", entry.path));
                } else if entry.is_sql() && entry.stem.starts_with('v') && leading_version(&entry.stem).is_some() {
                    return refuse(format!("{} needs two underscores after its version", entry.path));
                }
                folder.strays.extend(entry.is_sql().then(|| entry.path.clone()));
                continue;
            };
            if entry.is_code() {
                return entry.cannot_run();
            }
            let (mut migration, _) = self.migration(entry, &version, false)?;
            let own = format!("{}.conf", entry.path);
            let is_off = |key| {
                let values =
                    [self.setting(&own, key)?, self.setting("flyway.conf", key)?, self.setting("flyway.toml", key)?];
                Ok::<_, Error>(values.into_iter().flatten().next().is_some_and(|value| value == "false"))
            };
            if self.setting(&own, "shouldExecute")?.is_some() {
                return refuse(format!("{own} has shouldExecute, which metasrv cannot evaluate"));
            }
            if let Some(line) =
                placeholder(&migration.up.text).filter(|_| !is_off("placeholderReplacement").unwrap_or(false))
            {
                return refuse(format!(
                    "{}:{line} has a placeholder. Write it out, or put placeholderReplacement=false in {own}",
                    entry.path
                ));
            }
            migration.up.no_transaction |= is_off("executeInTransaction")?;
            match kind {
                'v' => folder.versioned.push(migration),
                'b' => folder.snapshots.push(migration),
                'u' => downs.push((version, migration.up)),
                _ => {
                    let name = entry.path.rsplit('/').next().unwrap_or_default();
                    folder
                        .repeatable
                        .push(Migration { version: format!("R{}", &name[1..name.len() - ".sql".len()]), ..migration });
                }
            }
        }
        folder.repeatable.sort_by_cached_key(|migration| migration.version.replace('_', " "));
        if let Some([one, other]) = folder.repeatable.windows(2).find(|pair| pair[0].version == pair[1].version) {
            return refuse(format!("{} and {} have the same description", one.up.file, other.up.file));
        }
        folder.pair(downs)?;
        Ok(folder)
    }
}

/// The first line with a `${name}` outside a comment line.
fn placeholder(text: &str) -> Option<usize> {
    let has_one = |line: &str| {
        !line.trim_start().starts_with("--") && line.split_once("${").is_some_and(|(_, rest)| rest.contains('}'))
    };
    text.lines().position(has_one).map(|index| index + 1)
}

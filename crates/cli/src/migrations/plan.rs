//! Which files are to run, given the migrations that are applied. All that is wrong is refused before any of them runs.

use std::collections::BTreeMap;

use metasrv_client::v1::AppliedMigration;
use metasrv_client::v1::migration::Direction;

use super::{Folder, Key, Migration, Sql};
use crate::error::{Error, Result};
use crate::output::one_line;

#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    /// To a version, or to the end.
    Up(Option<&'a str>),
    Baseline(&'a str),
    DownTo(&'a str),
}

pub(crate) struct Plan<'a> {
    pub(crate) steps: Vec<Step<'a>>,
    /// The files that are applied, and that the folder lacks.
    pub(crate) absent: Vec<String>,
}

pub(crate) struct Step<'a> {
    pub(crate) version: String,
    /// With the checksum, that of the up file.
    pub(crate) file: String,
    pub(crate) checksum: String,
    pub(crate) direction: Direction,
    /// The version that comes before.
    pub(crate) after: Option<String>,
    pub(crate) sql: &'a Sql,
}

fn refuse<T>(message: String) -> Result<T> {
    Err(Error::failed(one_line(&message)).and("Nothing was run."))
}

fn is_whole(applied: &AppliedMigration) -> bool {
    ["applied", "baseline"].contains(&applied.state.as_str())
}

impl Migration {
    fn step<'a>(&self, version: &str, direction: Direction, after: Option<String>, sql: &'a Sql) -> Step<'a> {
        Step {
            version: version.to_owned(),
            file: self.up.file.clone(),
            checksum: self.checksum.clone(),
            direction,
            after,
            sql,
        }
    }
}

impl Folder {
    pub(crate) fn plan(&self, listed: &[AppliedMigration], goal: Goal) -> Result<Plan<'_>> {
        let applied: BTreeMap<Key, _> =
            listed.iter().filter(|it| !it.repeatable).map(|it| (self.order.key(&it.version), it)).collect();
        let files = self.files(&applied, goal);
        let absent =
            applied.iter().filter(|(key, _)| !files.contains_key(*key)).map(|(_, it)| it.file.clone()).collect();
        let steps = match goal {
            Goal::DownTo(version) => self.down(&files, &applied, version)?,
            Goal::Baseline(version) => self.up(&files, &applied, Some(version), Direction::Baseline)?,
            Goal::Up(Some(version)) => self.up(&files, &applied, Some(version), Direction::Up)?,
            Goal::Up(None) => {
                let is_current = |it: &Migration| {
                    listed.iter().any(|old| old.version == it.version && old.checksum == it.checksum && is_whole(old))
                };
                let changed = self.repeatable.iter().filter(|it| !is_current(it));
                let repeats = changed.map(|it| it.step(&it.version, Direction::Repeat, None, &it.up));
                self.up(&files, &applied, None, Direction::Up)?.into_iter().chain(repeats).collect()
            }
        };
        Ok(Plan { steps, absent })
    }

    /// As in Flyway, a database with no history starts from the newest snapshot, in place of the files that it stands for.
    fn files<'a>(&'a self, applied: &BTreeMap<Key, &AppliedMigration>, goal: Goal) -> BTreeMap<Key, &'a Migration> {
        let is_start = |snapshot: &&Migration| match (applied.values().next(), goal) {
            (Some(first), _) => first.file == snapshot.up.file,
            (None, Goal::Up(to)) => to.is_none_or(|to| self.order.key(&snapshot.version) <= self.order.key(to)),
            (None, _) => false,
        };
        let keyed = |migration: &'a Migration| (self.order.key(&migration.version), migration);
        let start = self.snapshots.iter().rfind(is_start).map(keyed);
        let later =
            self.versioned.iter().map(keyed).filter(|(key, _)| start.as_ref().is_none_or(|(start, _)| key > start));
        later.collect::<Vec<_>>().into_iter().chain(start).collect()
    }

    /// A version may be given as its file or folder starts.
    fn find(&self, files: &BTreeMap<Key, &Migration>, version: &str) -> Result<Key> {
        if files.contains_key(&self.order.key(version)) {
            return Ok(self.order.key(version));
        }
        let starts = |file: &str| {
            file.strip_prefix(version).is_some_and(|rest| rest.is_empty() || rest.starts_with(['_', '/', '.']))
        };
        match files.iter().filter(|(_, it)| starts(&it.up.file)).collect::<Vec<_>>()[..] {
            [(key, _)] => Ok(key.clone()),
            [] => refuse(format!("the folder has no version {version}")),
            [(_, one), (_, other), ..] => {
                refuse(format!("version {version} may be {} or {}", one.version, other.version))
            }
        }
    }

    fn up<'a>(
        &self,
        files: &BTreeMap<Key, &'a Migration>,
        applied: &BTreeMap<Key, &AppliedMigration>,
        to: Option<&str>,
        direction: Direction,
    ) -> Result<Vec<Step<'a>>> {
        let (to, newest) = (to.map(|to| self.find(files, to)).transpose()?, applied.last_key_value());
        let mut after = applied.values().rfind(|it| is_whole(it)).map(|it| it.version.clone());
        let mut steps = Vec::new();
        for (key, migration) in files {
            let file = &migration.up.file;
            let version = match (applied.get(key), newest) {
                (Some(old), _) if !is_whole(old) => &old.version,
                (Some(old), _) if old.checksum == migration.checksum => continue,
                (Some(old), _) => {
                    return refuse(format!(
                        "{file} was edited after it was applied, as {}. Put it back, and add a new file",
                        old.file
                    ));
                }
                (None, Some((newest, old))) if key < newest => {
                    return refuse(format!(
                        "{file} is not applied, and is older than {}, which is. Give it a later version",
                        old.file
                    ));
                }
                (None, _) => &migration.version,
            };
            if to.as_ref().is_none_or(|to| key <= to) {
                steps.push(migration.step(version, direction, after.replace(version.clone()), &migration.up));
            }
        }
        Ok(steps)
    }

    fn down<'a>(
        &self,
        files: &BTreeMap<Key, &'a Migration>,
        applied: &BTreeMap<Key, &AppliedMigration>,
        to: &str,
    ) -> Result<Vec<Step<'a>>> {
        let kept = match self.find(files, to) {
            Err(_) if to == "0" => None,
            found => Some(found?),
        };
        let undo = |(key, old): (&Key, &&AppliedMigration)| match files.get(key).copied() {
            None => refuse(format!("{} is applied, and is not in the folder to be undone", old.file)),
            Some(migration @ Migration { down: Some(down), .. }) => {
                Ok(Step { checksum: old.checksum.clone(), ..migration.step(&old.version, Direction::Down, None, down) })
            }
            Some(migration) => refuse(format!("{} has no down file or section", migration.up.file)),
        };
        applied.iter().rev().filter(|(key, _)| Some(*key) > kept.as_ref()).map(undo).collect()
    }
}

//! A folder of migrations, as the application's own tool keeps it.
//!
//! | Module | Reads |
//! |---|---|
//! | `layout` | which files are migrations, and their versions |
//! | `sections` | a file's up and down sections, and its no-transaction marker |
//! | `plan` | which of them are to run, given those that are applied |

mod layout;
mod plan;
mod sections;
#[cfg(test)]
mod tests;

pub(crate) use self::plan::{Goal, Plan, Step};

pub(crate) struct Folder {
    order: Order,
    /// In their order.
    versioned: Vec<Migration>,
    /// Flyway's `R__` files, by name.
    repeatable: Vec<Migration>,
    /// Flyway's `B` files, each of which stands for all up to its version.
    snapshots: Vec<Migration>,
    /// SQL files that are no migrations.
    pub(crate) strays: Vec<String>,
}

#[derive(Clone)]
struct Migration {
    version: String,
    /// Of the whole file, with `\n` line endings.
    checksum: String,
    up: Sql,
    down: Option<Sql>,
}

/// What runs of a file. The lines of any other section are blank, so that line numbers stay right.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Sql {
    /// Within the folder.
    pub(crate) file: String,
    pub(crate) text: String,
    pub(crate) no_transaction: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    /// Part by part, so that 1.10 follows 1.9, and 007 is 7.
    Numeric,
    /// As Diesel and Prisma do.
    Textual,
}

/// Versions compare as these do.
type Key = Vec<(usize, String)>;

impl Order {
    fn key(self, version: &str) -> Key {
        if self == Self::Textual {
            return vec![(0, version.to_owned())];
        }
        let number = |part: &str| (part.trim_start_matches('0').len(), part.trim_start_matches('0').to_owned());
        let mut key: Key = version.trim_start_matches(['v', 'V']).split(['.', '-', '_']).map(number).collect();
        while key.pop_if(|(digits, _)| *digits == 0).is_some() {}
        key
    }
}

//! Small files of credentials: reading them as people save them, and noticing when they are replaced.

use std::fmt;
use std::path::PathBuf;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::limits::{MAX_FILE_BYTES, RELOAD_INTERVAL};
use crate::text::read_text;

/// A file, with the flag or URL parameter that names it.
#[derive(Clone, Debug)]
pub struct File {
    pub(crate) setting: &'static str,
    path: PathBuf,
}

impl File {
    /// Nothing is read yet.
    pub fn new(setting: &'static str, path: impl Into<PathBuf>) -> Self {
        Self { setting, path: path.into() }
    }

    /// An error that names the setting and the path.
    pub fn unusable(&self, reason: impl ToString) -> Error {
        Error::File { setting: self.setting, path: self.path.clone(), reason: reason.to_string() }
    }

    /// The text, with `\n` line endings and no byte order marks.
    pub fn read(&self) -> Result<String> {
        let text = std::fs::File::open(&self.path).and_then(|file| read_text(file, MAX_FILE_BYTES));
        let text = text.map_err(|error| self.unusable(error))?;
        // Files joined with `cat` keep their byte order marks.
        Ok(text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n"))
    }

    /// Changes when the content does. A pipe has none, since it cannot be read twice.
    fn stamp(&self) -> Stamp {
        let metadata = self.path.metadata().ok().filter(std::fs::Metadata::is_file)?;
        Some((metadata.len(), metadata.modified().ok(), metadata.created().ok()))
    }
}

impl fmt::Display for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.setting, self.path.display())
    }
}

type Stamp = Option<(u64, Option<SystemTime>, Option<SystemTime>)>;

/// A value that is loaded again when its files change. While they are unusable, the last good value stays.
pub struct Reloading<T> {
    files: Vec<File>,
    load: Box<dyn Fn() -> Result<T> + Send + Sync>,
    state: Mutex<State<T>>,
}

struct State<T> {
    value: T,
    loaded: Vec<Stamp>,
    /// The last version that failed to load, so that each is reported once.
    reported: Vec<Stamp>,
    checked: Instant,
}

impl<T: Clone> Reloading<T> {
    /// Fails if the first load does.
    pub fn new(files: Vec<File>, load: impl Fn() -> Result<T> + Send + Sync + 'static) -> Result<Self> {
        let loaded = files.iter().map(File::stamp).collect();
        let state = State { value: load()?, loaded, reported: Vec::new(), checked: Instant::now() };
        Ok(Self { files, load: Box::new(load), state: Mutex::new(state) })
    }

    /// The value as of a moment ago.
    pub fn get(&self) -> T {
        let mut state = self.state.lock();
        if state.checked.elapsed() >= RELOAD_INTERVAL {
            self.refresh(&mut state);
        }
        state.value.clone()
    }

    /// The value as the files are now.
    pub fn latest(&self) -> T {
        let mut state = self.state.lock();
        self.refresh(&mut state);
        state.value.clone()
    }

    fn refresh(&self, state: &mut State<T>) {
        state.checked = Instant::now();
        let stamps: Vec<Stamp> = self.files.iter().map(File::stamp).collect();
        if stamps == state.loaded {
            return;
        }
        match (self.load)() {
            Ok(value) => {
                tracing::info!("reloaded {}", self.files.iter().map(File::to_string).collect::<Vec<_>>().join(", "));
                (state.value, state.loaded) = (value, stamps);
            }
            Err(_) if stamps == state.reported => {}
            Err(error) => {
                tracing::warn!("{error}. What was read before stays in force");
                state.reported = stamps;
            }
        }
    }
}

/// Leaves out the value, which is secret.
impl<T> fmt::Debug for Reloading<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.files).finish()
    }
}

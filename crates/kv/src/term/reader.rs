//! Reads: paging at one snapshot, and joining values that are stored in parts.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use snafu::{OptionExt, ensure};

use super::Shared;
use super::layout::{Blob, DATA, data_key, is_pointer};
use super::window::Window;
use crate::backend::{Backend, Keys, Page, Read, View};
use crate::error::{CorruptSnafu, Result};
use crate::limits::{FIRST_PAGE_KEYS, MAX_PAGE_KEYS, PAGE_BYTES};

/// `None` if the snapshot is gone.
async fn read(shared: &Shared, keys: Keys, view: View) -> Result<Option<Page>> {
    let read = Read { keys, view };
    let page = shared.persist("read", || shared.backend.read(shared.claim, &read), |_| ()).await?;
    let mut stats = shared.stats.lock();
    stats.reads += 1;
    stats.keys_read += page.as_ref().map_or(0, |page| page.entries.len() as u64);
    Ok(page)
}

/// A key's present value as the back end holds it, and the view in which to read its parts.
pub(super) async fn stored_value(shared: &Shared, key: &str, view: View) -> Result<(Option<Bytes>, View)> {
    loop {
        if let Some(mut page) = read(shared, Keys::One(key.to_owned()), view.clone()).await? {
            return Ok((page.entries.pop().map(|(_, value)| value), page.snapshot.map_or(view, View::At)));
        }
    }
}

pub(super) async fn get(shared: &Shared, key: &str) -> Result<Option<Bytes>> {
    let stored_key = data_key(key);
    // Few values are in parts, so a snapshot is taken only once one turns out to be.
    let mut wanted = View::Latest;
    loop {
        match stored_value(shared, &stored_key, wanted).await? {
            (Some(pointer), view) if is_pointer(&pointer) => {
                if matches!(view, View::At(_))
                    && let Some(value) = join(shared, key, &pointer, &view).await?
                {
                    return Ok(Some(value));
                }
            }
            (value, _) => return Ok(value),
        }
        wanted = View::Pin;
    }
}

pub(crate) async fn first_keys(backend: &dyn Backend, prefix: &str, limit: usize) -> Result<Vec<String>> {
    let (prefix, mut keys) = (data_key(prefix), Vec::new());
    let mut from = Some(prefix.clone());
    while let Some(start) = from.filter(|_| keys.len() < limit) {
        let page =
            backend.peek(&Keys::Range { prefix: prefix.clone(), from: start, limit: limit - keys.len() }).await?;
        from = page.entries.last().filter(|_| page.more).map(|(key, _)| format!("{key}\0"));
        keys.extend(page.entries.iter().map(|(key, _)| key[DATA.len()..].to_owned()));
    }
    Ok(keys)
}

/// The value that a pointer stands for. `None` if the snapshot is gone.
async fn join(shared: &Shared, key: &str, pointer: &[u8], view: &View) -> Result<Option<Bytes>> {
    let blob = Blob::from_pointer(pointer).context(CorruptSnafu { key, reason: "it points to no parts" })?;
    let mut value = Vec::with_capacity(blob.bytes);
    for part_key in blob.part_keys() {
        let Some(page) = read(shared, Keys::One(part_key), view.clone()).await? else { return Ok(None) };
        let (_, part) = page.entries.first().context(CorruptSnafu { key, reason: "one of its parts is missing" })?;
        value.extend_from_slice(part);
    }
    ensure!(value.len() == blob.bytes, CorruptSnafu { key, reason: "its parts have the wrong length" });
    Ok(Some(value.into()))
}

/// Pages through the back end's keys as they are stored.
pub(super) struct Cursor {
    prefix: String,
    /// `None` at the end.
    window: Option<Window>,
    limit: usize,
    view: View,
    /// Whether the first snapshot was lost.
    moved: bool,
}

impl Cursor {
    pub fn new(prefix: String) -> Self {
        let window = Some(Window::new(&prefix, prefix.clone()));
        Self { window, prefix, limit: FIRST_PAGE_KEYS, view: View::Pin, moved: false }
    }

    /// Empty at the end.
    pub async fn next(&mut self, shared: &Shared) -> Result<Vec<(String, Bytes)>> {
        while let Some(window) = &self.window {
            let from = window.from().to_owned();
            let keys = Keys::Range { prefix: window.prefix().to_owned(), from: from.clone(), limit: self.limit };
            let Some(page) = read(shared, keys, self.view.clone()).await? else {
                self.resume_at_present(from);
                continue;
            };
            if let Some(snapshot) = page.snapshot {
                self.view = View::At(snapshot);
            }
            let ends = page.entries.first().zip(page.entries.last()).map(|(first, last)| (&*first.0, &*last.0));
            self.window = self.window.take().and_then(|window| window.after(ends, page.more));
            if page.entries.is_empty() {
                continue;
            }
            let bytes: usize = page.entries.iter().map(|(key, value)| key.len() + value.len()).sum();
            self.limit = (PAGE_BYTES.saturating_mul(page.entries.len()) / bytes.max(1)).clamp(1, MAX_PAGE_KEYS);
            return Ok(page.entries);
        }
        Ok(Vec::new())
    }

    fn resume_at_present(&mut self, from: String) {
        self.window = Some(Window::new(&self.prefix, from));
        self.view = View::Pin;
        self.moved = true;
    }
}

/// The keys with a prefix, a page at a time, in bytewise order.
///
/// All pages show one moment for as long as the store keeps it. If etcd compacts that moment away, the remaining keys
/// come from a later one: no key is repeated, and none that existed throughout is missed.
pub struct Pages {
    shared: Arc<Shared>,
    cursor: Cursor,
    /// Read, but not yet joined.
    stored: VecDeque<(String, Bytes)>,
    /// Joined, but not yet returned. Kept here so that `next` is cancel-safe.
    ready: Vec<(String, Bytes)>,
}

impl Pages {
    pub(super) fn new(shared: Arc<Shared>, prefix: &str) -> Self {
        Self { shared, cursor: Cursor::new(data_key(prefix)), stored: VecDeque::new(), ready: Vec::new() }
    }

    /// The next page, which is never empty, or `None` at the end. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Vec<(String, Bytes)>>> {
        while self.ready.is_empty() {
            if self.stored.is_empty() {
                self.stored = self.cursor.next(&self.shared).await?.into();
            }
            if self.stored.is_empty() {
                self.cursor.view = View::Latest;
                return Ok(None);
            }
            self.join_some().await?;
        }
        Ok(Some(std::mem::take(&mut self.ready)))
    }

    /// Whether all pages so far show the same moment.
    pub fn is_one_moment(&self) -> bool {
        !self.cursor.moved
    }

    async fn join_some(&mut self) -> Result<()> {
        let mut joined_bytes = 0;
        while joined_bytes < PAGE_BYTES
            && let Some((key, value)) = self.stored.front_mut()
        {
            if is_pointer(value) {
                let Some(joined) = join(&self.shared, &key[DATA.len()..], value, &self.cursor.view).await? else {
                    self.cursor.resume_at_present(std::mem::take(key));
                    self.stored.clear();
                    break;
                };
                joined_bytes += joined.len();
                *value = joined;
            }
            key.drain(..DATA.len());
            self.ready.extend(self.stored.pop_front());
        }
        Ok(())
    }

    /// All pages of one moment, starting again if that moment is lost.
    pub(super) async fn collect(mut self) -> Result<Vec<(String, Bytes)>> {
        let mut entries = Vec::new();
        loop {
            match self.next().await? {
                _ if self.cursor.moved => {
                    entries.clear();
                    self.stored.clear();
                    self.cursor = Cursor::new(self.cursor.prefix);
                }
                Some(page) => entries.extend(page),
                None => return Ok(entries),
            }
        }
    }
}

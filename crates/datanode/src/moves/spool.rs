//! A bounded queue of records in a file without a name, which no crash leaves behind.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::fault::{Fault, Result};

const HEADER_BYTES: usize = size_of::<u64>();

pub(super) struct Spool {
    folder: PathBuf,
    capacity: u64,
    ring: Arc<Mutex<Ring>>,
    /// To be read without waiting for the disk.
    bytes: Arc<AtomicU64>,
}

struct Ring {
    file: File,
    capacity: u64,
    /// Positions that wrap at `capacity`.
    held: Range<u64>,
}

impl Spool {
    pub fn new(folder: PathBuf, capacity: u64) -> Result<Self> {
        let file = tempfile::tempfile_in(&folder).map_err(|error| unusable(&folder, &error))?;
        let ring = Arc::new(Mutex::new(Ring { file, capacity, held: 0..0 }));
        Ok(Self { folder, capacity, ring, bytes: Arc::default() })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Acquire)
    }

    pub fn has_room(&self, record: &[u8]) -> bool {
        self.bytes() + (HEADER_BYTES + record.len()) as u64 <= self.capacity
    }

    /// False if there is no room.
    pub async fn push(&self, record: Vec<u8>) -> Result<bool> {
        self.with_ring(move |ring| {
            let fits = ring.held.end - ring.held.start + (HEADER_BYTES + record.len()) as u64 <= ring.capacity;
            if fits {
                ring.write(&(record.len() as u64).to_le_bytes())?;
                ring.write(&record)?;
            }
            Ok(fits)
        })
        .await
    }

    /// The oldest records, up to the one that takes them past `budget` bytes.
    pub async fn take(&self, budget: usize) -> Result<Vec<Vec<u8>>> {
        self.with_ring(move |ring| {
            let (mut records, mut bytes) = (Vec::new(), 0);
            while bytes < budget && !ring.held.is_empty() {
                let mut header = [0; HEADER_BYTES];
                ring.read(&mut header)?;
                let mut record = vec![0; u64::from_le_bytes(header) as usize];
                ring.read(&mut record)?;
                bytes += record.len();
                records.push(record);
            }
            if ring.held.is_empty() {
                ring.held = 0..0;
            }
            Ok(records)
        })
        .await
    }

    async fn with_ring<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Ring) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (ring, bytes) = (self.ring.clone(), self.bytes.clone());
        let task = tokio::task::spawn_blocking(move || {
            let mut ring = ring.lock();
            let result = work(&mut ring);
            if result.is_err() {
                // Half a record must not be read as a whole one.
                ring.capacity = 0;
                ring.held = 0..0;
            }
            bytes.store(ring.held.end - ring.held.start, Ordering::Release);
            result
        });
        task.await?.map_err(|error| unusable(&self.folder, &error))
    }
}

impl Ring {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let offset = self.held.end % self.capacity;
        let (first, wrapped) = bytes.split_at(bytes.len().min((self.capacity - offset) as usize));
        self.file.write_all_at(first, offset)?;
        self.file.write_all_at(wrapped, 0)?;
        self.held.end += bytes.len() as u64;
        Ok(())
    }

    fn read(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        let (offset, length) = (self.held.start % self.capacity, bytes.len());
        let (first, wrapped) = bytes.split_at_mut(length.min((self.capacity - offset) as usize));
        self.file.read_exact_at(first, offset)?;
        self.file.read_exact_at(wrapped, 0)?;
        self.held.start += length as u64;
        Ok(())
    }
}

fn unusable(folder: &Path, error: &io::Error) -> Fault {
    Fault::failed(format!("cannot keep its copy in {}: {error}. Make room there, or set TMPDIR", folder.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn records_come_back_in_order_across_the_wrap_and_a_full_spool_refuses() {
        let spool = Spool::new(std::env::temp_dir(), 100).unwrap();
        let record = |number: u8| vec![number; 20 + usize::from(number % 7)];
        assert!(spool.push(record(0)).await.unwrap());
        for number in 1..50 {
            assert!(spool.push(record(number)).await.unwrap());
            assert!(!spool.has_room(&[0; 40]) && !spool.push(vec![0; 40]).await.unwrap());
            assert_eq!(spool.take(1).await.unwrap(), [record(number - 1)]);
        }
        assert_eq!(spool.take(1000).await.unwrap(), [record(49)]);
        assert_eq!(spool.bytes(), 0);
    }
}

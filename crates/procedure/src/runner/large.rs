//! Keeps a large procedure from holding up the async workers, on which the term's lease is renewed too.

use std::future::poll_fn;
use std::pin::pin;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::block_in_place;

use super::{Flow, Runner};
use crate::Result;
use crate::limits::LARGE_DUMP_BYTES;

impl Runner {
    /// One turn. Loading, locking, stepping and storing all compute for as long as the dump is large, so for a large
    /// one the worker first hands its other tasks to another thread.
    pub(super) async fn nonblocking_turn(&mut self) -> Result<Flow> {
        let blocks = self.read(|record| record.body.dump.json().len() + record.body.sql.len() > LARGE_DUMP_BYTES)
            && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread;
        let mut turn = pin!(self.turn());
        poll_fn(|context| {
            let mut poll = || turn.as_mut().poll(context);
            if blocks { block_in_place(poll) } else { poll() }
        })
        .await
    }
}

//! The calls of [`Regions`] as values, so that a transport carries one kind of message and a region serves one.

use std::time::Duration;

use async_trait::async_trait;
use metasrv_catalog::Route;
use metasrv_catalog::job::{Epoch, InputState};
use metasrv_types::StateTableId;

use super::{Batch, CursorState, OutboxPage, Regions, RegionsError, RegionsErrorKind};

#[derive(Clone, Debug, PartialEq)]
pub struct Access {
    pub state: StateTableId,
    pub epoch: Epoch,
    pub request: Request,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    OpenInput,
    Write(Batch),
    OpenCursor,
    Read { after: u64, wait: Duration },
    Acknowledge { through: u64, vouches: bool },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Done,
    Input(InputState),
    Cursor(CursorState),
    Page(OutboxPage),
}

impl Request {
    /// How long the caller would wait for something other than an empty page.
    pub fn wait(&self) -> Duration {
        if let Self::Read { wait, .. } = self { *wait } else { Duration::ZERO }
    }
}

impl Reply {
    pub fn is_empty_page(&self) -> bool {
        matches!(self, Self::Page(page) if page.records.is_empty())
    }
}

/// Whatever takes an access to its region is a [`Regions`].
#[async_trait]
pub trait Transport: Send + Sync {
    async fn access(&self, route: Route, access: Access) -> Result<Reply, RegionsError>;
}

#[async_trait]
impl<T: Transport> Regions for T {
    async fn open_input(&self, route: Route, state: StateTableId, epoch: Epoch) -> Result<InputState, RegionsError> {
        match self.access(route, Access { state, epoch, request: Request::OpenInput }).await? {
            Reply::Input(input) => Ok(input),
            _ => Err(mismatch(route)),
        }
    }

    async fn write(&self, route: Route, state: StateTableId, epoch: Epoch, batch: &Batch) -> Result<(), RegionsError> {
        self.access(route, Access { state, epoch, request: Request::Write(batch.clone()) }).await.map(drop)
    }

    async fn open_cursor(&self, route: Route, state: StateTableId, epoch: Epoch) -> Result<CursorState, RegionsError> {
        match self.access(route, Access { state, epoch, request: Request::OpenCursor }).await? {
            Reply::Cursor(cursor) => Ok(cursor),
            _ => Err(mismatch(route)),
        }
    }

    async fn read(
        &self,
        route: Route,
        state: StateTableId,
        epoch: Epoch,
        after: u64,
        wait: Duration,
    ) -> Result<OutboxPage, RegionsError> {
        match self.access(route, Access { state, epoch, request: Request::Read { after, wait } }).await? {
            Reply::Page(page) => Ok(page),
            _ => Err(mismatch(route)),
        }
    }

    async fn acknowledge(
        &self,
        route: Route,
        state: StateTableId,
        epoch: Epoch,
        through: u64,
    ) -> Result<(), RegionsError> {
        let request = Request::Acknowledge { through, vouches: true };
        self.access(route, Access { state, epoch, request }).await.map(drop)
    }
}

fn mismatch(route: Route) -> RegionsError {
    RegionsError::new(RegionsErrorKind::Retry, format!("node {} gave the wrong kind of answer", route.node))
}

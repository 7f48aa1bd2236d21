//! The Region service's calls, with time-outs, and with a node's own statuses told apart from the transport's.

use std::error::Error as _;
use std::time::Duration;

use metasrv_net::Channel;
use metasrv_proto::limits::MAX_MESSAGE_BYTES;
use metasrv_proto::v1;
use metasrv_proto::v1::region_service_client::RegionServiceClient;
use tonic::{Code, Response, Status, Streaming};

use crate::{BrokenSnafu, Failure, Result, UnansweredSnafu};

/// What a node answered: a message, or a status of its own.
pub(crate) type Answer<T> = std::result::Result<T, Status>;

pub(crate) struct Wire {
    client: RegionServiceClient<Channel>,
    pub(crate) patience: Duration,
}

impl Wire {
    pub(crate) fn new(channel: Channel, patience: Duration) -> Self {
        Self { client: RegionServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES), patience }
    }

    pub(crate) async fn identify(&self) -> Result<v1::IdentifyResponse> {
        let answer = self.answer("Identify", self.client.clone().identify(v1::IdentifyRequest {})).await?;
        succeeded("Identify", answer).map(Response::into_inner)
    }

    /// The results, in the order of the calls.
    pub(crate) async fn execute(&self, calls: &[v1::RegionCall]) -> Result<Vec<v1::RegionCallResult>> {
        let request = v1::ExecuteCallsRequest { calls: calls.to_vec() };
        let answer = self.answer("Execute", pages(self.client.clone().execute(request))).await?;
        let mut results: Vec<_> = succeeded("Execute", answer)?.into_iter().flat_map(|page| page.results).collect();
        results.sort_by_key(|result| result.call);
        let positions: Vec<usize> = results.iter().map(|result| result.call as usize).collect();
        if !positions.iter().copied().eq(0..calls.len()) {
            return BrokenSnafu { what: format!("{} calls got results for positions {positions:?}", calls.len()) }
                .fail();
        }
        for (call, result) in calls.iter().zip(&results).filter(|(_, result)| result.error.is_none()) {
            let asked = sorted(call.regions.iter().map(|target| target.region_id));
            let answered = sorted(result.regions.iter().map(|outcome| outcome.region_id));
            if asked != answered {
                return BrokenSnafu { what: format!("a call on regions {asked:?} got outcomes for {answered:?}") }
                    .fail();
            }
        }
        Ok(results)
    }

    pub(crate) async fn inspect(&self, request: v1::InspectRequest) -> Result<Answer<Vec<v1::RegionReport>>> {
        let answer = self.answer("Inspect", pages(self.client.clone().inspect(request))).await?;
        Ok(answer.map(|pages| pages.into_iter().flat_map(|page| page.reports).collect()))
    }

    pub(crate) async fn put(&self, request: v1::PutRowsRequest) -> Result<Answer<Option<v1::RowRefusal>>> {
        let answer = self.answer("PutRows", self.client.clone().put_rows(request)).await?;
        Ok(answer.map(|response| response.into_inner().refusal))
    }

    pub(crate) async fn scan(&self, request: v1::ScanRowsRequest) -> Result<Answer<Vec<v1::RegionRow>>> {
        let answer = self.answer("ScanRows", pages(self.client.clone().scan_rows(request))).await?;
        Ok(answer.map(|pages| pages.into_iter().flat_map(|page| page.rows).collect()))
    }

    async fn answer<T>(&self, name: &str, call: impl Future<Output = Answer<T>>) -> Result<Answer<T>> {
        let cause = match tokio::time::timeout(self.patience, call).await {
            Err(_) => format!("{name} was not answered within {:?}", self.patience),
            Ok(Ok(message)) => return Ok(Ok(message)),
            Ok(Err(status)) if matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied) => {
                format!("{name} was refused: {}. The test needs an admin token", status.message())
            }
            // Only a status made by the local transport has a source.
            Ok(Err(status)) => match std::iter::successors(status.source(), |&cause| cause.source()).last() {
                Some(cause) => format!("{name} was not answered: {cause}"),
                None => return Ok(Err(status)),
            },
        };
        UnansweredSnafu { cause }.fail()
    }
}

async fn pages<T>(call: impl Future<Output = Answer<Response<Streaming<T>>>>) -> Answer<Vec<T>> {
    let (mut stream, mut pages) = (call.await?.into_inner(), Vec::new());
    while let Some(page) = stream.message().await? {
        pages.push(page);
    }
    Ok(pages)
}

pub(crate) fn succeeded<T>(what: &str, answer: Answer<T>) -> Result<T> {
    answer.map_err(|status| Failure::Broken { what: format!("{what} failed with {}", describe(&status)) })
}

/// Demands that a request fails with one of `codes`.
pub(crate) fn failed_with<T>(what: &str, answer: Answer<T>, codes: &[Code]) -> Result {
    let got = match answer {
        Err(status) if codes.contains(&status.code()) => return Ok(()),
        Err(status) => format!("failed with {}", describe(&status)),
        Ok(_) => "was served".to_owned(),
    };
    BrokenSnafu { what: format!("{what} {got}, and must fail with {:?}", codes[0]) }.fail()
}

fn describe(status: &Status) -> String {
    match status.message() {
        "" => format!("{:?}", status.code()),
        message => format!("{:?} ({message})", status.code()),
    }
}

pub(crate) fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort();
    items
}

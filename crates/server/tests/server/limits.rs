//! Watchers that are too many or too slow, and requests of too many statements.

use std::time::Duration;

use metasrv_kv::Store;
use metasrv_proto::status::is_retryable;
use metasrv_proto::v1;
use metasrv_proto::v1::catalog_service_client::CatalogServiceClient;
use metasrv_proto::v1::procedure_service_client::ProcedureServiceClient;
use metasrv_server::StreamLimits;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Streaming};

use crate::catalog::watch;
use crate::cluster::{Server, listen, next, sql, until, within};

/// It has room for one watcher, so that a second being let in shows that the first has gone.
async fn server_for_one_watcher() -> Server {
    let streams = StreamLimits { max_watchers: 1, stall_timeout: Duration::from_millis(200) };
    let server = Server::start_with(&Store::memory(), listen().await.0, |options| options.streams = streams).await;
    server.await_leading().await;
    server
}

/// A connection on which little can be sent that the client has not read.
fn narrow_channel(server: &Server) -> Channel {
    Endpoint::from_shared(format!("http://{}", server.address)).unwrap().initial_stream_window_size(1024).connect_lazy()
}

async fn refusal_of_another_watcher(server: &Server) -> Option<Code> {
    watch(server, None).await.message().await.err().map(|status| status.code())
}

/// Makes changes with large messages until the one watcher has been cut off, and returns how many.
async fn outrun_the_watcher(server: &Server) -> usize {
    assert_eq!(refusal_of_another_watcher(server).await, Some(Code::ResourceExhausted));
    let (mut changes, text) = (0, "x".repeat(8000));
    until("the watcher is cut off", async || {
        changes += 1;
        // The warning is long, and goes with the procedure; the comment goes with the schema.
        let skipped = "GRANT ALL ON t TO someone_with_a_long_name;".repeat(100);
        let request = sql(&format!("{skipped} COMMENT ON SCHEMA public IS '{changes}{text}'"));
        server.execute(v1::ExecuteSqlRequest { skip_unsupported: true, ..request }).await.unwrap();
        refusal_of_another_watcher(server).await.is_none().then_some(())
    })
    .await;
    changes
}

async fn read_to_the_cut<T>(stream: &mut Streaming<T>) -> Vec<T> {
    let mut messages = Vec::new();
    loop {
        match within("the cut", stream.message()).await {
            Ok(message) => messages.push(message.unwrap()),
            Err(status) => {
                assert!(is_retryable(&status) && status.message().contains("cut off"), "{status}");
                return messages;
            }
        }
    }
}

/// The first message of a watch, once the last has given up its place.
async fn reopen<T>(mut open: impl AsyncFnMut() -> Streaming<T>) -> (T, Streaming<T>) {
    until("there is room", async || {
        let mut stream = open().await;
        Some((stream.message().await.ok()??, stream))
    })
    .await
}

#[tokio::test]
async fn a_slow_catalog_watcher_is_cut_off_and_resumes_without_a_gap() {
    let server = server_for_one_watcher().await;
    let request = v1::WatchCatalogRequest::default();
    let mut slow =
        CatalogServiceClient::new(narrow_channel(&server)).watch_catalog(request).await.unwrap().into_inner();
    let first = next(&mut slow).await.revision.unwrap();
    let changes = outrun_the_watcher(&server).await;

    let mut seen = read_to_the_cut(&mut slow).await;
    assert!(seen.len() < changes);
    let last = seen.last().unwrap().revision;
    let (message, mut resumed) = reopen(async || watch(&server, last).await).await;
    seen.push(message);
    while seen.len() < changes {
        seen.push(next(&mut resumed).await);
    }
    assert!((first + 1..).zip(&seen).all(|(revision, message)| !message.reset && message.revision == Some(revision)));
}

#[tokio::test]
async fn a_slow_procedure_watcher_is_cut_off_and_misses_no_end() {
    let server = server_for_one_watcher().await;
    let open = async |channel, after_cursor| {
        let request = v1::WatchProceduresRequest { after_cursor };
        ProcedureServiceClient::<Channel>::new(channel).watch_procedures(request).await.unwrap().into_inner()
    };
    let mut slow = open(narrow_channel(&server), None).await;
    let first = next(&mut slow).await.cursor;
    let changes = outrun_the_watcher(&server).await as u64;

    let mut seen = read_to_the_cut(&mut slow).await;
    let last = seen.last().unwrap().cursor;
    assert!(last < first + changes);
    let (_, mut resumed) = reopen(async || open(server.channel.clone(), Some(last)).await).await;
    while seen.last().unwrap().cursor < first + changes {
        seen.push(next(&mut resumed).await);
    }
    seen.retain(|message| message.procedure.as_ref().is_some_and(|it| it.state() == v1::ProcedureState::Done));
    assert_eq!(Vec::from_iter(seen.iter().map(|end| end.cursor)), Vec::from_iter(first + 1..=first + changes));
}

#[tokio::test]
async fn a_file_of_too_many_statements_is_refused() {
    let server = server_for_one_watcher().await;
    let refusal = server.execute(sql(&"DROP TABLE t;".repeat(50_001))).await.unwrap_err();
    assert!(refusal.code() == Code::OutOfRange && refusal.message().contains("the limit is 50000"), "{refusal}");
}

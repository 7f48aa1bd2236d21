//! The commands that run until they are stopped: `server`, `datanode` and `dev`.
//! Each prints one line with its addresses once it listens.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use metasrv_client::Client;
use metasrv_datanode::{Datanode, Folders};
use metasrv_ddl::Extensions;
use metasrv_guard::Security;
use metasrv_kv::Store;
use metasrv_net::internal::make_folder_private;
use metasrv_types::NodeId;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::args::{DEFAULT_ADDRESS, DatanodeArgs, DevArgs, FolderArgs, Global, ServerArgs, ServiceArgs};
use crate::error::{Error, Result};
use crate::limits::STARTUP_PATIENCE;
use crate::node_http::{self, LocalNodes};
use crate::output::{Output, count, note};
use crate::security::Credentials;
use crate::signals::stop_requests;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const DEFAULT_HTTP_ADDRESS: SocketAddr = SocketAddr::new(LOOPBACK, 4000);

pub(crate) async fn server(
    args: ServerArgs,
    extensions: Extensions,
    credentials: &Credentials,
    output: &Output,
) -> Result {
    let mut security = args.service.guard.for_member(credentials, args.service.listen, args.service.http)?;
    security.guard = security.guard.with_host_names(&args.advertise);
    let url = args.store.as_deref().unwrap_or_default();
    credentials.check_store(url)?;
    let stop = stop_requests()?;
    let Some(store) = stop.run_until_cancelled(open_store(url)).await.transpose()? else { return Ok(()) };
    let listeners = Listeners::for_server(&args.service).await?;
    let mut options = server_options(&args.service, extensions, listeners.advertise(args.advertise)?);
    options.lease_ttl = args.lease_ttl;
    options.security = security;
    output.item(&listeners.to_json(), format_args!("metasrv server is listening on {listeners}"))?;
    metasrv_server::run(store, options, listeners.grpc, listeners.http, stop).await.map_err(Error::failed)
}

pub(crate) async fn datanode(args: DatanodeArgs, global: &Global, output: &Output) -> Result {
    let (servers, mut security) = (&global.server, args.guard.for_member(&global.credentials, args.listen, args.http)?);
    security.guard = security.guard.with_host_names(&args.advertise);
    let stop = stop_requests()?;
    Client::new([servers])?;
    let folders = job_folders(args.folders)?;
    let Some(node) = stop.run_until_cancelled(open_node(args.id, &args.engine, security)).await.transpose()? else {
        return Ok(());
    };
    let listeners = Listeners::bind(args.listen, args.http).await?;
    let advertise = listeners.advertise(args.advertise)?;
    output.item(&listeners.to_json(), format_args!("metasrv datanode {} is listening on {listeners}", args.id))?;
    if let Some(http) = listeners.http {
        tokio::spawn(serve_http(node.clone(), http));
    }
    node.run(vec![servers.to_owned()], advertise, folders, listeners.grpc, stop).await.map_err(Error::failed)
}

pub(crate) async fn dev(args: DevArgs, extensions: Extensions, credentials: &Credentials, output: &Output) -> Result {
    let (as_server, as_node) = args.service.guard.for_dev(credentials, args.service.listen, args.service.http)?;
    let stop = stop_requests()?;
    let folder = prepare_folder(&args.data_dir, args.datanodes)?;
    let folders = dev_folders(args.folders, &args.data_dir)?;
    let store = open_store(&format!("sqlite:{folder}/meta.db")).await?;
    let listeners = Listeners::for_server(&args.service).await?;
    let (address, addresses) = (reachable(listeners.address).to_string(), listeners.to_json());
    let flag = if address == DEFAULT_ADDRESS { String::new() } else { format!(" --server {address}") };
    let flag = flag + &args.service.guard.client_flags(credentials);
    let banner = format!(
        "metasrv is listening on {listeners}, with {} and its data in {folder}\n\
         Try: metasrv{flag} sql \"CREATE TABLE t (id bigint PRIMARY KEY, name text)\"",
        count(args.datanodes, "datanode")
    );

    let mut parts = JoinSet::new();
    let (mut options, ip) = (server_options(&args.service, extensions, address.clone()), listeners.address.ip());
    let nodes = Arc::new(LocalNodes::default());
    options.other_metrics = Some(nodes.clone());
    options.security = as_server;
    let serving = metasrv_server::run(store, options, listeners.grpc, listeners.http, stop.clone());
    parts.spawn(async { serving.await.map_err(Error::failed) });
    for id in 1..=args.datanodes {
        let (engine, security) = (format!("sqlite:{folder}/node{id}"), as_node.clone());
        let opening = async move { open_node(id, &engine, security).await };
        parts.spawn(dev_node(opening, folders.clone(), ip, address.clone(), nodes.clone(), stop.clone()));
    }
    let client = Client::new([&address])?.with_connector(as_node.connector);
    let (mut running, mut is_announced) = (args.datanodes, false);
    let first = loop {
        tokio::select! {
            ready = await_nodes(&client, running), if !is_announced => {
                match ready.and_then(|()| output.item(&addresses, &banner)) {
                    Ok(()) => is_announced = true,
                    failed => break failed,
                }
            }
            Some(ended) = parts.join_next() => match ended.map_err(Error::failed).flatten() {
                // Short of a stop, only a datanode that the cluster has turned away ends without an error.
                Ok(()) if !stop.is_cancelled() => running = running.saturating_sub(1),
                ended => break ended,
            },
        }
    };
    stop.cancel();
    parts.join_all().await.into_iter().fold(first, Result::and)
}

async fn dev_node(
    opening: impl Future<Output = Result<Datanode>>,
    folders: Folders,
    ip: IpAddr,
    server: String,
    nodes: Arc<LocalNodes>,
    stop: CancellationToken,
) -> Result {
    let node = opening.await?;
    nodes.add(node.clone()).await;
    let listeners = Listeners::bind(SocketAddr::new(ip, 0), None).await?;
    let advertise = reachable(listeners.address).to_string();
    match node.run(vec![server], advertise, folders, listeners.grpc, stop).await {
        // A node that was removed must not take the cluster with it.
        Err(refusal @ metasrv_datanode::Error::Refused { .. }) => {
            note(format_args!("warning: going on without a datanode: {refusal}"));
            Ok(())
        }
        ended => ended.map_err(Error::failed),
    }
}

/// Secrets are read at each connection, so their folder may yet be mounted.
fn job_folders(FolderArgs { sink_dir, secrets_dir }: FolderArgs) -> Result<Folders> {
    if let Some(folder) = &sink_dir {
        let refused = |error| Error::failed(format!("cannot create --sink-dir {}: {error}", folder.display()));
        std::fs::create_dir_all(folder).map_err(refused)?;
    }
    if let Some(folder) = secrets_dir.as_ref().filter(|folder| !folder.is_dir()) {
        note(format_args!("warning: --secrets-dir {} is not a folder", folder.display()));
    }
    Ok(Folders { sinks: sink_dir, secrets: secrets_dir })
}

fn dev_folders(mut args: FolderArgs, data_dir: &Path) -> Result<Folders> {
    args.sink_dir.get_or_insert_with(|| data_dir.join("sinks"));
    if args.secrets_dir.is_none() {
        let folder = args.secrets_dir.insert(data_dir.join("secrets"));
        let created = std::fs::create_dir_all(&*folder);
        created.map_err(|error| Error::failed(format!("cannot create {}: {error}", folder.display())))?;
    }
    job_folders(args)
}

fn prepare_folder(folder: &Path, datanodes: u64) -> Result<&str> {
    let name = folder.to_str().ok_or_else(|| Error::usage("--data-dir must be valid UTF-8"))?;
    std::fs::create_dir_all(folder).map_err(|error| Error::failed(format!("cannot create {name}: {error}")))?;
    let existing = (1..).take_while(|id| folder.join(format!("node{id}")).exists()).count() as u64;
    if existing > datanodes {
        return Err(Error::usage(format!(
            "{name} holds the regions of {existing} datanodes. Pass --datanodes {existing}"
        )));
    }
    let is_node = |entry: &str| entry.strip_prefix("node").is_some_and(|id| id.parse::<u64>().is_ok());
    let is_own = |entry: &str| is_node(entry) || entry.starts_with("meta.db") || ["sinks", "secrets"].contains(&entry);
    make_folder_private(folder, is_own).map_err(|error| Error::failed(format!("cannot read {name}: {error}")))?;
    Ok(name)
}

/// Waits until `expected` datanodes are alive.
pub(crate) async fn await_nodes(client: &Client, expected: u64) -> Result {
    let client = client.clone().with_timeout(STARTUP_PATIENCE);
    let waiting = async {
        while (client.nodes().await?.iter().filter(|node| node.alive).count() as u64) < expected {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    };
    let late = |_| Error::failed(format!("the datanodes did not register within {STARTUP_PATIENCE:?}"));
    tokio::time::timeout(STARTUP_PATIENCE, waiting).await.map_err(late)?
}

async fn open_store(url: &str) -> Result<Store> {
    Store::open(url).await.map_err(|error| store_error(url, error))
}

/// A URL that names no kind of store is wrong usage.
pub(crate) fn store_error(url: &str, error: impl ToString) -> Error {
    let known = ["sqlite:", "etcd:", "postgres:", "postgresql:"]
        .iter()
        .any(|scheme| url.trim().to_ascii_lowercase().starts_with(scheme));
    if known { Error::failed(error) } else { Error::usage(error) }
}

async fn open_node(id: u64, engine: &str, security: Security) -> Result<Datanode> {
    let opened = Datanode::open_secured(NodeId(id), engine, security).await;
    opened.map_err(|error| if error.is_usage() { Error::usage(error) } else { Error::failed(error) })
}

fn server_options(args: &ServiceArgs, extensions: Extensions, advertise: String) -> metasrv_server::Options {
    let mut options = metasrv_server::Options::new(advertise);
    let ddl = &mut options.ddl;
    ddl.extensions = extensions;
    ddl.node_timeout = args.node_timeout.unwrap_or(ddl.node_timeout);
    ddl.rewrite_timeout = args.rewrite_timeout.unwrap_or(ddl.rewrite_timeout);
    ddl.keep_dropped = args.keep_dropped.unwrap_or(ddl.keep_dropped);
    let procedures = &mut ddl.procedures;
    procedures.max_attempts = args.max_attempts.unwrap_or(procedures.max_attempts);
    procedures.step_timeout = args.step_timeout.unwrap_or(procedures.step_timeout);
    procedures.history_age = args.history_age.unwrap_or(procedures.history_age);
    procedures.history_count = args.history_count.map_or(procedures.history_count, |count| count as usize);
    options
}

async fn serve_http(node: Datanode, listener: TcpListener) {
    let routes = node_http::router(node.clone());
    if let Err(error) = node.guard().serve_http(listener, routes, std::future::pending()).await {
        tracing::error!(%error, "the HTTP listener stopped");
    }
}

struct Listeners {
    grpc: TcpListener,
    address: SocketAddr,
    http: Option<TcpListener>,
}

impl Listeners {
    async fn bind(grpc: SocketAddr, http: Option<SocketAddr>) -> Result<Self> {
        let grpc = bind(grpc, "--listen").await?;
        let http = match http {
            Some(address) => Some(bind(address, "--http").await?),
            None => None,
        };
        Ok(Self { address: grpc.local_addr().map_err(Error::failed)?, grpc, http })
    }

    async fn for_server(args: &ServiceArgs) -> Result<Self> {
        let mut listeners = Self::bind(args.listen, args.http).await?;
        if listeners.http.is_none() {
            let bound = bind(DEFAULT_HTTP_ADDRESS, "--http").await;
            listeners.http = bound.inspect_err(|error| note(format_args!("warning: no HTTP listener: {error}"))).ok();
        }
        Ok(listeners)
    }

    fn advertise(&self, given: Option<String>) -> Result<String> {
        let Some(address) = given else {
            let address = reachable(self.address);
            if address != self.address {
                note(format_args!(
                    "warning: advertising {address}, which other machines cannot reach. Set --advertise"
                ));
            }
            return Ok(address.to_string());
        };
        if address.contains(',') {
            return Err(Error::usage("--advertise takes one HOST:PORT"));
        }
        Client::new([&address]).map_err(|error| Error::usage(format!("--advertise: {error}")))?;
        Ok(address.trim().trim_start_matches("http://").trim_end_matches('/').to_owned())
    }

    fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref()?.local_addr().ok()
    }

    fn to_json(&self) -> serde_json::Value {
        json!({ "address": self.address, "http": self.http_address() })
    }
}

impl std::fmt::Display for Listeners {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.address)?;
        self.http_address().map_or(Ok(()), |http| write!(f, " (HTTP on {http})"))
    }
}

async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let refused =
        |error| Error::failed(format!("cannot listen on {address}: {error}. Choose another address with {flag}"));
    TcpListener::bind(address).await.map_err(refused)
}

/// Nobody can connect to the wildcard address that a listener may have.
fn reachable(address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() { SocketAddr::new(LOOPBACK, address.port()) } else { address }
}
